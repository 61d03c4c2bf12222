"""The shuffled stream of batches over a pinned set of row groups.

An epoch is a seeded list of blocks of row groups. Each block's rows are divided evenly among the ranks, even
through the middle of a row group, so all ranks take the same steps and no row is dropped or repeated.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from clickcross.features.columns import LABEL, ORDER
from clickcross.features.errors import ClickcrossError
from clickcross.features.rowgroups import RowGroup
from clickcross.train.batch import Batch
from clickcross.train.collectives import Group
from clickcross.train.petastorm_adapter import read_row_groups
from clickcross.train.selection import Selection

# The shuffle buffer of each rank. Two are in memory: one in use, and one being read.
BLOCK_ROWS = 500_000


class Share(NamedTuple):
    """The selected rows start..stop of one row group."""

    group: RowGroup
    start: int
    stop: int


class Stream:
    def __init__(
        self, selection: Selection, columns: Sequence[str], batch_size: int, group: Group, seed: Sequence[int]
    ) -> None:
        """One pass over the selection. `batch_size` counts the rows of all ranks together."""
        self._selection, self._columns, self._group, self._seed = selection, columns, group, seed
        self._batch_size = batch_size
        order = np.random.default_rng(seed).permutation(len(selection.groups))
        count = ceil(selection.rows / (BLOCK_ROWS * group.size))
        # Sorted, so that a small window's stream does not depend on where its row groups happen to end.
        self._blocks = [sorted(block) for block in np.array_split(order, max(count, 1)) if len(block)]
        self.steps = self.steps_from(0)

    def steps_from(self, block: int) -> int:
        return sum(map(self._steps_in, self._blocks[block:]))

    def rows_from(self, block: int) -> int:
        return sum(map(self._rows_in, self._blocks[block:]))

    def __iter__(self) -> Iterator[Batch]:
        for block in self.blocks():
            yield from block

    def blocks(self, skip: int = 0) -> Iterator[list[Batch]]:
        """This rank's batches, block by block, from the block after the first `skip`."""
        numbers = range(skip, len(self._blocks))
        with ThreadPoolExecutor(1) as reader:
            coming = [reader.submit(self._load, number) for number in numbers[:1]]
            for number in numbers:
                batches = coming.pop().result()
                if number + 1 in numbers:
                    coming.append(reader.submit(self._load, number + 1))
                yield batches

    def _rows_in(self, block: list[int]) -> int:
        return sum(self._selection.counts[at] for at in block)

    def _steps_in(self, block: list[int]) -> int:
        return ceil(self._rows_in(block) / self._batch_size)

    def _shares(self, block: list[int]) -> Iterator[Share]:
        rank, size, rows = self._group.rank, self._group.size, self._rows_in(block)
        start, stop = rows * rank // size, rows * (rank + 1) // size
        for at in block:
            count = self._selection.counts[at]
            if max(start, 0) < min(stop, count):
                yield Share(self._selection.groups[at], max(start, 0), min(stop, count))
            start, stop = start - count, stop - count

    def _load(self, number: int) -> list[Batch]:
        shares = list(self._shares(self._blocks[number]))
        expected = sum(share.stop - share.start for share in shares)
        places = np.random.default_rng([*self._seed, number, self._group.rank]).permutation(expected)
        ids, labels = np.empty((expected, len(self._columns)), np.int32), np.empty(expected, np.float32)
        read = read_row_groups([share.group for share in shares], [ORDER, LABEL, *self._columns])
        filled = 0
        for (orders, clicks, *fields), share in zip(read, shares, strict=False):
            kept: slice | np.ndarray = slice(share.start, share.stop)
            if not self._selection.holds_all_of(share.group):
                kept = np.flatnonzero(self._selection.holds(orders))[kept]
            clicks = clicks[kept]
            into = places[filled : filled + len(clicks)]
            ids[into], labels[into] = np.stack(fields).T[kept], clicks
            filled += len(clicks)
        if filled != expected:
            raise ClickcrossError(f"Petastorm delivered {filled:,} rows of a block that holds {expected:,}.")
        steps = self._steps_in(self._blocks[number])
        parts = (torch.from_numpy(array).tensor_split(steps) for array in (ids, labels))
        return [Batch(*part) for part in zip(*parts, strict=True)]
