"""Runs a training job on this machine: in this process, or on several ranks that talk over loopback."""

import json
import os
import pickle
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

import torch

from clickcross.common import progress
from clickcross.common.errors import ClickcrossError
from clickcross.train.backends.devices import device_type
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.settings import DistributedBackend, require_backend


class LocalLaunch(NamedTuple):
    """The ranks to start on this machine."""

    workers: int
    backend: DistributedBackend
    device: str
    timeout: timedelta

    @property
    def ranks(self) -> int:
        """The size of the group."""
        return self.workers

    @classmethod
    def choose(
        cls, workers: int, backend: DistributedBackend, device: str, timeout: timedelta
    ) -> "LocalLaunch":
        """Returns the launch with each `auto` resolved. Raises `InputError` if a GPU or Horovod is missing."""
        device = device_type(device, workers)
        require_backend(backend)
        if backend == "auto":
            backend = "horovod" if find_spec("horovod") else "torch"
        return cls(workers, backend, device, timeout)

    def run[Result](self, work: Callable[[ProcessGroup, torch.device], Result]) -> list[Result]:
        """Returns every rank's result of `work`, which must pickle. When one rank fails, all are ended."""
        if self.workers == 1:
            return [work(ProcessGroup(), torch.device(self.device))]
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clickcross-ranks-")))
            (folder / "work.pickle").write_bytes(pickle.dumps((self, work)))
            (folder / "path.json").write_text(json.dumps(sys.path))
            shared = (
                stack.enter_context(_horovod_rendezvous(self.workers)) if self.backend == "horovod" else {}
            )
            ranks = [
                stack.enter_context(self._start_rank(rank, folder, shared)) for rank in range(self.workers)
            ]
            _wait_for(ranks, folder)
            return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(self.workers)]

    @contextmanager
    def _start_rank(
        self, rank: int, folder: Path, shared: dict[str, str]
    ) -> Iterator["subprocess.Popen[bytes]"]:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        env = {
            **os.environ,
            **shared,
            **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE"], loopback),
            **dict.fromkeys(["HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "RANK"], str(rank)),
            "WORLD_SIZE": str(self.workers),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self.workers)),
        }
        # -P keeps the working folder, with whatever modules it holds, off the import path.
        command = [sys.executable, "-P", "-m", "clickcross.train.distributed.worker", str(folder), str(rank)]
        with (
            (folder / f"{rank}.log").open("wb") as log,
            subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            ) as process,
        ):
            try:
                yield process
            finally:
                process.kill()


def _wait_for(ranks: list["subprocess.Popen[bytes]"], folder: Path) -> None:
    """Relays the ranks' progress until all have ended well, or one has not."""
    events: queue.Queue[tuple[int, bytes | None]] = queue.Queue()

    def listen(rank: int, pipe: IO[bytes]) -> None:
        for line in pipe:
            events.put((rank, line))
        events.put((rank, None))

    for rank, process in enumerate(ranks):
        threading.Thread(target=listen, args=(rank, process.stdout), daemon=True).start()
    running = len(ranks)
    while running:
        rank, line = events.get()
        if line is not None:
            progress.report(*json.loads(line))
        elif (status := ranks[rank].wait()) == 0:
            running -= 1
        elif errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
            raise pickle.loads(errors[0].read_bytes())
        else:
            output = (folder / f"{rank}.log").read_text(errors="replace")[-3000:]
            raise ClickcrossError(f"Rank {rank} ended with status {status}.\n{output}".strip())


@contextmanager
def _horovod_rendezvous(workers: int) -> Iterator[dict[str, str]]:
    """Serves Horovod's store on loopback. It has no authentication, and Horovod would serve it everywhere."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=False) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield {
                "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
                "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.server_address[1]),
                "HOROVOD_CONTROLLER": "gloo",
                "HOROVOD_CPU_OPERATIONS": "gloo",
                "HOROVOD_HOSTNAME": "localhost",
                "HOROVOD_SIZE": str(workers),
                "HOROVOD_LOCAL_SIZE": str(workers),
                "HOROVOD_CROSS_RANK": "0",
                "HOROVOD_CROSS_SIZE": "1",
            }
        finally:
            server.shutdown()
