"""How idle threads wait, and reading ahead or writing behind on a thread."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

# About 50 microseconds, which is what waking a sleeping thread takes. GNU OpenMP's own default is 300,000.
SPIN_COUNT = 2000


def shorten_spinning() -> None:
    """Makes the threads of torch and Numba sleep soon when idle, unless the user has chosen how they wait.

    On a busy machine, a thread that spins keeps the one that it waits for off the core. This has no effect on a
    torch that is already imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def prefetched[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yields the items, while a thread produces each next one. No item may be None."""
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(next, items, None)
        while (item := future.result()) is not None:
            future = thread.submit(next, items, None)
            yield item


@contextmanager
def write_behind[Item](write: Callable[[Item], object]) -> Iterator[Callable[[Item], None]]:
    """Yields a `write` that runs on a thread, one item at a time. An error is raised at the next call, or the end."""
    pending: list[Future[object]] = []

    def wait() -> None:
        if pending:
            pending.pop().result()

    def submit(item: Item) -> None:
        wait()
        pending.append(thread.submit(write, item))

    with ThreadPoolExecutor(1) as thread:
        yield submit
        wait()
