"""Running one side of a comparison in a process of its own."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import psutil

COMMAND = Path(sys.executable).with_name("clickcross")
# These peers keep OpenMP's own default, which is the faster on a quiet machine. Importing clickcross would shorten it.
TORCH_PEERS = ("peers.deepctr", "peers.deepctr_din", "peers.petastorm_loaders")
PEER_ENV = {"GOMP_SPINCOUNT": "300000"}


def measure(name: str, *arguments: object) -> Any:
    """Calls `module.function` of this package. The result also goes to standard error, as it comes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_call, name, *arguments).result()
    print(name, *arguments, "->", json.dumps(result, default=str), file=sys.stderr, flush=True)
    return result


def _call(name: str, *arguments: object) -> Any:
    module, function = name.rsplit(".", 1)
    if module in TORCH_PEERS:
        os.environ.update(PEER_ENV)
    with redirect_stdout(sys.stderr):
        return getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


def command(*arguments: object) -> dict[str, Any]:
    """Runs a command of `clickcross`, and returns its JSON result."""
    result = json.loads(subprocess.check_output([COMMAND, *arguments, "--json"]))
    print(*arguments, "->", result["seconds"], file=sys.stderr, flush=True)
    return result


def seconds_of(work: Callable[[], object], tries: int = 1) -> float:
    """Returns the median seconds that `work` takes."""
    spent = []
    for _ in range(tries):
        started = time.perf_counter()
        work()
        spent.append(time.perf_counter() - started)
    return median(spent)


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Samples the resident bytes of this process and all below it, the JVM and Spark's workers among them."""
    peak = [0]
    finished = threading.Event()
    root = psutil.Process()

    def watch() -> None:
        while not finished.wait(0.1):
            with suppress(psutil.Error):
                peak[0] = max(
                    peak[0],
                    sum(process.memory_info().rss for process in [root, *root.children(recursive=True)]),
                )

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        finished.set()
        watcher.join()
