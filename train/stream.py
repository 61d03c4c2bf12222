"""The shuffled stream of batches over a pinned set of row groups.

An epoch is a seeded list of blocks of row groups. Each block's rows are divided evenly among the ranks, even
through the middle of a row group, so all ranks take the same steps and no row is dropped or repeated.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from clickcross.features.columns import LABEL, ORDER, WEIGHT
from clickcross.features.errors import ClickcrossError
from clickcross.features.rowgroups import RowGroup
from clickcross.train.batch import Batch
from clickcross.train.batching import inputs_of
from clickcross.train.collectives import Group
from clickcross.train.petastorm_adapter import no_rows, read_row_groups
from clickcross.train.selection import Selection

# The shuffle buffer of each rank. Two are in memory: one in use, and one being read.
BLOCK_ROWS = 500_000
# As stored, for rows that are wide or hold long lists.
BLOCK_BYTES = 100 << 20


class Share(NamedTuple):
    """The selected rows start..stop of one row group."""

    group: RowGroup
    start: int
    stop: int


class Reading(NamedTuple):
    """How rows become batches."""

    # Each field's column in the `features` table, and its shape.
    columns: Mapping[str, str]
    # Counts the rows of all ranks together.
    batch_size: int
    # What the rows' weights are divided by; None where they have none.
    mean_weight: float | None = None
    # The share of the rows without a click that is kept, and the share of all rows that this should leave.
    negative_rate: float = 1
    kept_share: float = 1


class Block(NamedTuple):
    batches: list[Batch]
    # Before any were sampled away.
    rows: int


class Stream:
    def __init__(self, selection: Selection, reading: Reading, group: Group, seed: Sequence[int]) -> None:
        """One pass over the selection."""
        self._selection, self._reading, self._group, self._seed = selection, reading, group, seed
        order = np.random.default_rng(seed).permutation(len(selection.groups))
        size = sum(one.bytes for one in selection.groups)
        count = ceil(max(selection.rows / BLOCK_ROWS, size / BLOCK_BYTES) / group.size)
        # Sorted, so that a small window's stream does not depend on where its row groups happen to end.
        self._blocks = [sorted(block) for block in np.array_split(order, max(count, 1)) if len(block)]
        self.steps = self.steps_from(0)

    def steps_from(self, block: int) -> int:
        return sum(map(self._steps_in, self._blocks[block:]))

    def rows_from(self, block: int) -> int:
        return sum(map(self._rows_in, self._blocks[block:]))

    def __iter__(self) -> Iterator[Batch]:
        for block in self.blocks():
            yield from block.batches

    def blocks(self, skip: int = 0) -> Iterator[Block]:
        """This rank's batches, block by block, from the block after the first `skip`."""
        numbers = range(skip, len(self._blocks))
        with ThreadPoolExecutor(1) as reader:
            coming = [reader.submit(self._load, number) for number in numbers[:1]]
            for number in numbers:
                block = coming.pop().result()
                if number + 1 in numbers:
                    coming.append(reader.submit(self._load, number + 1))
                yield block

    def _rows_in(self, block: list[int]) -> int:
        return sum(self._selection.counts[at] for at in block)

    def _steps_in(self, block: list[int]) -> int:
        return ceil(self._rows_in(block) * self._reading.kept_share / self._reading.batch_size)

    def _shares(self, block: list[int]) -> Iterator[Share]:
        rank, size, rows = self._group.rank, self._group.size, self._rows_in(block)
        start, stop = rows * rank // size, rows * (rank + 1) // size
        for at in block:
            count = self._selection.counts[at]
            if max(start, 0) < min(stop, count):
                yield Share(self._selection.groups[at], max(start, 0), min(stop, count))
            start, stop = start - count, stop - count

    def _load(self, number: int) -> Block:
        shares, reading = list(self._shares(self._blocks[number])), self._reading
        rng = np.random.default_rng([*self._seed, number, self._group.rank])
        weighted = {} if reading.mean_weight is None else {WEIGHT: "number"}
        columns = {LABEL: "label", **weighted, **reading.columns}
        parts, rows = [no_rows(columns)], 0
        read = read_row_groups([share.group for share in shares], {ORDER: "order", **columns})
        for (orders, *fields), share in zip(read, shares, strict=False):
            own = np.flatnonzero(self._selection.holds(np.asarray(orders)))[share.start : share.stop]
            rows += len(own)
            if reading.negative_rate < 1:
                own = own[(np.asarray(fields[0])[own] == 1) | (rng.random(len(own)) < reading.negative_rate)]
            parts.append(fields if len(own) == len(orders) else [field.take(own) for field in fields])
        if rows != (expected := sum(share.stop - share.start for share in shares)):
            raise ClickcrossError(f"Petastorm delivered {rows:,} rows of a block that holds {expected:,}.")

        kept, steps = sum(len(part[0]) for part in parts), self._steps_in(self._blocks[number])
        places, edges = rng.permutation(kept), [kept * step // steps for step in range(steps + 1)]
        stamps = torch.empty(1 + len(weighted), kept)
        for at, stamp in enumerate(stamps.numpy()):
            stamp[places] = np.concatenate([part[at] for part in parts])
        stamps[1:] /= reading.mean_weight or 1
        inputs = inputs_of([part[len(stamps) :] for part in parts], edges, places)
        cut = stamps.tensor_split(edges[1:-1], dim=1)
        return Block([Batch(own, *labels) for own, labels in zip(inputs, cut, strict=True)], rows)
