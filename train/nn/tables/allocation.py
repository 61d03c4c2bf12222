"""The memory of a network's tables, which a network that takes stored weights does without."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import torch

from clickcross.train.backends import CPU
from clickcross.train.distributed.sharding import WHOLE, Shard

# torch draws this many normals at a time. Chunks of whole blocks, with any rest in the last, draw as one call does.
DRAW_BLOCK = 16
CHUNK_NUMBERS = 1 << 20

_is_deferred = ContextVar("is_deferred", default=False)


def table_memory(rows: int, dim: int, init_std: float = 0, shard: Shard = WHOLE) -> torch.Tensor:
    """Returns a shard of a table of zeros, or of normal draws with this deviation.

    Every shard takes the whole table's draws from torch's generator, so the weights do not depend on the ranks.
    Inside `unallocated_tables`, it returns only the shape.
    """
    if _is_deferred.get():
        return torch.empty(rows, dim, device="meta")
    table = CPU.table_zeros(shard.count(rows), dim)
    if not init_std:
        return table
    if shard == WHOLE:
        return table.normal_().mul_(init_std)
    step = DRAW_BLOCK * (CHUNK_NUMBERS // (DRAW_BLOCK * dim) + 1)
    for start, stop in pairwise([*range(0, max(rows - DRAW_BLOCK, 1), step), rows]):
        draws = torch.empty(stop - start, dim).normal_()
        table[shard.local(slice(start, stop))] = draws[shard.within(start)]
    return table.mul_(init_std)


@contextmanager
def unallocated_tables() -> Iterator[None]:
    """Leaves the tables that are built in the block on torch's meta device, until weights are assigned to them."""
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)
