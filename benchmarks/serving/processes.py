"""The processes that are measured. Each has one thread on the last core, and the load comes from the first."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.serving.load import HOST, Load, encoded
from benchmarks.serving.models import CLICKCROSS
from benchmarks.serving.traffic import Body

CORES = sorted(os.sched_getaffinity(0))
START_SECONDS = 120


class Server(NamedTuple):
    """A server that has answered its first request."""

    process: subprocess.Popen
    port: int

    def answer(self, body: Body) -> dict[str, Any]:
        """Returns its answer to one body."""
        return json.loads(Load(self.port, iter([encoded(body)])).run().last_answer)


class ScorerProcess(NamedTuple):
    """A `Scorer` that has given its first answer."""

    process: subprocess.Popen

    def time_calls(self, bodies: Path, seconds: float) -> list[float]:
        """Scores the bodies in this file for so long, and returns the time of each call."""
        print(json.dumps([str(bodies), seconds]), file=self.process.stdin, flush=True)
        return _read_answer(self.process)


def resident_mb(process: subprocess.Popen) -> float:
    """Returns the resident memory of a process and all below it."""
    root = psutil.Process(process.pid)
    return sum(member.memory_info().rss for member in [root, *root.children(recursive=True)]) / 1e6


@contextmanager
def on_first_core() -> Iterator[None]:
    """Keeps this process off the core of those that it measures."""
    os.sched_setaffinity(0, CORES[:1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


@contextmanager
def server(model: Path, first: Body, is_peer: bool = False) -> Iterator[Server]:
    """Starts `clickcross serve`, or the peer, and waits until it answers the first body."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    ours = [
        *CLICKCROSS,
        "serve",
        "--model",
        model,
        "--host",
        HOST,
        "--port",
        port,
        "--workers",
        1,
        "--threads",
        1,
    ]
    with _running([*_script("peer.py"), model, port] if is_peer else ours, stdout=sys.stderr) as process:
        started = Server(process, port)
        _wait_for_answer(started, first)
        yield started


@contextmanager
def scorer(model: Path, first: Body, baseline_env: dict[str, str] | None = None) -> Iterator[ScorerProcess]:
    """Starts a process with a `Scorer`, and waits until it has scored the first body's row."""
    # The earlier commit has no such option, and follows OMP_NUM_THREADS.
    options = {} if baseline_env else {"threads": 1}
    command = [*_script("scorer_process.py"), model, json.dumps(options), json.dumps(*first["rows"])]
    with _running(command, baseline_env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        _read_answer(process)
        yield ScorerProcess(process)


def _script(name: str) -> list[object]:
    return [sys.executable, "-P", Path(__file__).with_name(name)]


@contextmanager
def _running(
    command: list[object], env: dict[str, str] | None = None, **streams: Any
) -> Iterator[subprocess.Popen]:
    pinned = ["taskset", "--cpu-list", CORES[-1], *command]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    with subprocess.Popen(list(map(str, pinned)), env=env, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def _wait_for_answer(server: Server, body: Body) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        # It may listen before it is ready.
        with suppress(ConnectionError, RuntimeError):
            server.answer(body)
            return
        time.sleep(0.02)
    raise SystemExit(f"{' '.join(server.process.args)} did not answer.")


def _read_answer(process: subprocess.Popen) -> list[float]:
    if not (line := process.stdout.readline()):
        raise SystemExit("The scorer's process failed.")
    return json.loads(line)
