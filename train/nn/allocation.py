"""The memory of a network's tables, which a network that takes stored weights does without."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from clickcross.train.backends import CPU

_is_deferred = ContextVar("is_deferred", default=False)


def table_memory(rows: int, dim: int, init_std: float = 0) -> torch.Tensor:
    """Returns a table of zeros, or of normal draws with this deviation. Inside `unallocated_tables`, only its shape."""
    if _is_deferred.get():
        return torch.empty(rows, dim, device="meta")
    table = CPU.table_zeros(rows, dim)
    return table.normal_().mul_(init_std) if init_std else table


@contextmanager
def unallocated_tables() -> Iterator[None]:
    """Leaves the tables that are built in the block on torch's meta device, until weights are assigned to them."""
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)
