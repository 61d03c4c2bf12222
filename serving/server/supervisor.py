"""Opens the server's socket, and runs its workers. With several, this process loads no model."""

import gc
import ipaddress
import logging
import multiprocessing
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.startup import quick_imports
from clickcross.serving.server.settings import TOKEN_VARIABLE, ServerSettings

log = logging.getLogger(__name__)

# How long a worker that cannot load the model waits before the next try.
RETRY_SECONDS = 5


def bind(host: str, port: int, settings: ServerSettings) -> socket.socket:
    """Returns a socket that listens at this address.

    Raises:
        InputError: The address is unknown or in use, or it is not loopback and there is no token.
    """
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # Of the two addresses of localhost, IPv4's is the one that every client tries.
        family, _, _, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.token or settings.no_auth):
            raise InputError(
                f"Other machines can reach {host}, so it needs a token: set {TOKEN_VARIABLE}, or pass --token-file. "
                "--no-auth waives that."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}.") from None


def run_server(listener: socket.socket, settings: ServerSettings, on_ready: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT. `on_ready` is called with the model's id once every worker takes requests.

    Raises:
        ClickcrossError: A worker cannot start. It is an `InputError` if the model does not load.
    """
    if settings.workers == 1:
        with quick_imports():
            from clickcross.serving.server.worker import Worker
        Worker(settings, on_ready).serve_on(listener)
        return
    with (
        tempfile.TemporaryDirectory(prefix="clickcross-") as metrics_folder,
        _until_signal(),
    ):
        _Supervisor(listener, settings, Path(metrics_folder)).run(on_ready)


@contextmanager
def _until_signal() -> Iterator[None]:
    """Ends the block quietly at SIGTERM or SIGINT."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Supervisor:
    """Keeps the workers running. uvicorn's would end them all when one replacement cannot load the model."""

    def __init__(self, listener: socket.socket, settings: ServerSettings, metrics_folder: Path) -> None:
        self._listener = listener
        self._settings = settings
        self._metrics_folder = metrics_folder
        self._processes: dict[int, BaseProcess] = {}

    def run(self, on_ready: Callable[[str], None]) -> None:
        try:
            reports = [self._start(index) for index in range(self._settings.workers)]
            on_ready([*map(_await_ready, reports)][-1])
            while True:
                wait([process.sentinel for process in self._processes.values()])
                for index, process in self._processes.items():
                    if not process.is_alive():
                        self._replace(index, process.exitcode)
        finally:
            self._stop()

    def _start(self, index: int) -> Connection:
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        arguments = (self._listener, self._settings, index, self._metrics_folder, sender)
        with sender:
            process = context.Process(target=_work, args=arguments)
            process.start()
        self._processes[index] = process
        return receiver

    def _replace(self, index: int, exit_code: int | None) -> None:
        log.warning("Worker %d ended with status %s, so another takes its place.", index, exit_code)
        try:
            _await_ready(self._start(index))
        except ClickcrossError as error:
            log.warning("It did not start: %s", error)
            time.sleep(RETRY_SECONDS)

    def _stop(self) -> None:
        # A second SIGTERM must not cut the wait short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._listener.close()
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join()


def _await_ready(report: Connection) -> str:
    """Returns the id of the model that a new worker serves, or raises its error."""
    try:
        with report:
            outcome = report.recv()
    except EOFError:
        raise ClickcrossError("A worker ended before it was ready.") from None
    if isinstance(outcome, ClickcrossError):
        raise outcome
    return outcome


def _work(
    listener: socket.socket, settings: ServerSettings, index: int, folder: Path, report: Connection
) -> None:
    """The main function of a worker's process."""
    # Ctrl-C reaches every process of the terminal, and the supervisor passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # As in the command's own process: at the default threshold, collections would show in the latency.
    gc.set_threshold(50_000)
    supervisor = multiprocessing.parent_process()
    assert supervisor
    logging.basicConfig(format=f"worker {index}: %(message)s")
    logging.getLogger("clickcross").setLevel(logging.INFO)
    with quick_imports():
        from clickcross.serving.server.worker import Worker

    try:
        worker = Worker(settings, report.send, index, folder, lambda: not supervisor.is_alive())
    except (ClickcrossError, OSError) as error:
        report.send(error if isinstance(error, ClickcrossError) else ClickcrossError(str(error)))
        return
    worker.serve_on(listener)
