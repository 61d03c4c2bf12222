"""Running a Numba kernel on the threads that it shares with torch."""

from typing import Any

import numba
import torch


def threaded(kernel: Any, shards: int) -> Any:
    """Returns the kernel with a thread for each shard. One shard needs no OpenMP, which a forked process cannot use."""
    if shards == 1:
        return kernel.py_func
    threads = torch.get_num_threads()
    numba.set_num_threads(min(shards, numba.config.NUMBA_NUM_THREADS))
    # As Numba starts, it sets the size of the pool that it shares with torch.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return kernel
