"""How the host's memory is allocated."""

import ctypes
import platform
from math import prod

import numpy as np
import torch

# The numbers of two `mallopt` parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# The largest block that glibc can keep.
LARGEST_KEPT_BYTES = 32 << 20
CACHE_LINE_BYTES = 64
LINE_FLOATS = CACHE_LINE_BYTES // 4


def aligned_zeros(*shape: int) -> torch.Tensor:
    """Returns float32 zeros that start on a cache line. NumPy asks for huge pages, which make random rows cheaper."""
    memory = np.zeros(prod(shape) + LINE_FLOATS, np.float32)
    start = -memory.ctypes.data % CACHE_LINE_BYTES // 4
    return torch.from_numpy(memory[start : start + prod(shape)].reshape(shape))


def keep_freed_memory() -> None:
    """Stops glibc from returning each step's arrays to the kernel, only for the next step to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BYTES)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 16 * LARGEST_KEPT_BYTES)
