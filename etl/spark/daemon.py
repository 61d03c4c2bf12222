"""Spark's Python daemon, with less overhead for each worker and each task."""

import gc
import os
import socket
import sys
from collections.abc import Callable
from functools import partial

from clickcross.common.startup import skip_pandas

# An environment variable that marks the workers of clickcross's own tasks. Spark keeps others for a user's.
ARROW_ONLY = "CLICKCROSS_ARROW_ONLY"


def _run_task(
    worker: Callable[[socket.socket, bool], int], connection: socket.socket, authenticated: bool
) -> int:
    """Runs one task, and then hides the modules that it imported from the garbage collector.

    Spark collects garbage after every task. Going through pyarrow, Polars and Numba each time would take longer than
    a small task does.
    """
    module_count = len(sys.modules)
    if ARROW_ONLY in os.environ and "pyarrow" not in sys.modules:
        skip_pandas()
    exit_code = worker(connection, authenticated)
    if len(sys.modules) > module_count:
        # First, so that the task's own garbage is not kept for good.
        gc.collect()
        gc.freeze()
    return exit_code


def use_installed_pyspark() -> None:
    """Takes Spark's zipped pyspark and py4j off the path. They hold no bytecode, so each worker would compile them."""
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(("pyspark.zip", "-src.zip", ".jar"))]


def main() -> None:
    """Forks workers for Spark until it closes standard input."""
    # At the default threshold, garbage collection takes a fifth of the time of the imports.
    gc.set_threshold(50_000)
    use_installed_pyspark()
    from pyspark import daemon

    daemon.worker = partial(_run_task, daemon.worker)
    daemon.manager()


if __name__ == "__main__":
    main()
