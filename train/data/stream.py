"""The shuffled stream of batches over a pinned set of row groups.

An epoch is a seeded list of blocks of row groups. Each block's rows are divided evenly among the ranks, even
through the middle of a row group, so all ranks take the same steps and no row is dropped or repeated.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from clickcross.common.columns import LABEL, ORDER, WEIGHT
from clickcross.common.errors import ClickcrossError
from clickcross.common.labels import CLICK
from clickcross.common.resources import cpu_count
from clickcross.common.row_groups import RowGroup
from clickcross.common.threads import prefetched
from clickcross.features.encoding.encoded import Field
from clickcross.train.data.batch import Batch
from clickcross.train.data.collate import collate
from clickcross.train.data.fields import Fields
from clickcross.train.data.petastorm_adapter import empty_column, read_row_groups
from clickcross.train.data.selection import Selection

# The shuffle buffer of each rank. Two are in memory: one in use, and one being read.
BLOCK_ROWS = 500_000
# The same limit in stored bytes, for rows that are wide or hold long lists.
BLOCK_BYTES = 100 << 20
READER_THREADS = min(4, cpu_count())

Columns = dict[str, Field]


class StreamOptions(NamedTuple):
    """How stored rows become batches."""

    fields: Fields
    # Each field's column in the `features` table.
    columns: Mapping[str, str]
    # Counts the rows of all ranks together.
    batch_size: int
    # What the rows' weights are divided by. None leaves the weights out.
    mean_weight: float | None = None
    # The share of the rows without a click that is kept, and the share of all rows that this should leave.
    negative_rate: float = 1
    kept_share: float = 1
    # Each label's column. The first is the click.
    labels: Mapping[str, str] = {CLICK: LABEL}


class Block(NamedTuple):
    """One rank's batches from one shuffle buffer."""

    batches: list[Batch]
    # The rows of this rank and of all ranks, before down-sampling.
    rows: int
    total_rows: int
    # How many of the pass's row groups are done once this block is.
    row_groups_done: int


class _Shard(NamedTuple):
    """A rank's part of one row group: the selected rows start..stop."""

    row_group: RowGroup
    start: int
    stop: int


class Stream:
    """One rank's batches in one pass over a selection.

    Attributes:
        rows: The rows of all ranks, before down-sampling.
        steps: The number of batches, which is the same on every rank.
    """

    def __init__(
        self,
        selection: Selection,
        options: StreamOptions,
        seed: Sequence[int],
        rank: int = 0,
        ranks: int = 1,
        row_groups_done: int = 0,
    ) -> None:
        """`row_groups_done` resumes a pass. The order of the row groups depends on the seed alone."""
        self._selection = selection
        self._options = options
        self._seed = seed
        self._rank = rank
        self._ranks = ranks
        order = np.random.default_rng(seed).permutation(len(selection.row_groups))
        stored_bytes = sum(row_group.bytes for row_group in selection.row_groups)
        count = max(ceil(max(selection.rows / BLOCK_ROWS, stored_bytes / BLOCK_BYTES) / ranks), 1)
        edges = sorted({max(len(order) * number // count, row_groups_done) for number in range(count + 1)})
        # Sorted, so that a small window's stream does not depend on where its row groups happen to end.
        self._blocks = {(start, stop): sorted(order[start:stop]) for start, stop in pairwise(edges)}
        self.rows = sum(map(self._rows_in, self._blocks.values()))
        self.steps = sum(map(self._steps_in, self._blocks.values()))

    def __iter__(self) -> Iterator[Batch]:
        for block in self.blocks():
            yield from block.batches

    def blocks(self, which: slice = slice(None)) -> Iterator[Block]:
        """Yields these of the pass's blocks. A thread reads each next one while the last is in use."""
        with ThreadPoolExecutor(READER_THREADS) as threads:
            yield from prefetched(self._load(*span, threads) for span in list(self._blocks)[which])

    def _rows_in(self, block: list[int]) -> int:
        return sum(self._selection.counts[index] for index in block)

    def _steps_in(self, block: list[int]) -> int:
        return ceil(self._rows_in(block) * self._options.kept_share / self._options.batch_size)

    def _shards(self, block: list[int]) -> Iterator[_Shard]:
        rows = self._rows_in(block)
        start = rows * self._rank // self._ranks
        stop = rows * (self._rank + 1) // self._ranks
        for index in block:
            count = self._selection.counts[index]
            if max(start, 0) < min(stop, count):
                yield _Shard(self._selection.row_groups[index], max(start, 0), min(stop, count))
            start -= count
            stop -= count

    def _load(self, start: int, stop: int, threads: ThreadPoolExecutor) -> Block:
        block = self._blocks[start, stop]
        shards = list(self._shards(block))
        rng = np.random.default_rng([*self._seed, start, self._rank])
        batches = self._shuffled_batches(self._read(shards, rng), self._steps_in(block), rng, threads)
        return Block(batches, sum(shard.stop - shard.start for shard in shards), self._rows_in(block), stop)

    def _read(self, shards: list[_Shard], rng: np.random.Generator) -> list[Columns]:
        """Returns each shard's columns after down-sampling, behind an empty chunk for a rank that has no shard."""
        options = self._options
        shapes = {ORDER: "order"} | dict.fromkeys(options.labels.values(), "label")
        if options.mean_weight is not None:
            shapes[WEIGHT] = "number"
        shapes |= {options.columns[name]: shape for name, (shape, _) in options.fields.layout.items()}
        click_column = next(iter(options.labels.values()))

        dims = {options.columns[name]: dim for name, dim in options.fields.dims.items()}
        chunks = [{name: empty_column(shape, dims.get(name, 0)) for name, shape in shapes.items()}]
        delivered = 0
        row_groups = read_row_groups([shard.row_group for shard in shards], shapes, READER_THREADS, dims)
        for columns, shard in zip(row_groups, shards, strict=False):
            orders = np.asarray(columns.pop(ORDER))
            rows = np.flatnonzero(self._selection.contains(orders))[shard.start : shard.stop]
            delivered += len(rows)
            if options.negative_rate < 1:
                is_click = np.asarray(columns[click_column])[rows] == 1
                rows = rows[is_click | (rng.random(len(rows)) < options.negative_rate)]
            if len(rows) < len(orders):
                columns = {name: column.take(rows) for name, column in columns.items()}
            chunks.append(columns)
        expected = sum(shard.stop - shard.start for shard in shards)
        if delivered != expected:
            raise ClickcrossError(
                f"Petastorm delivered {delivered:,} rows of a block that holds {expected:,}."
            )
        return chunks

    def _shuffled_batches(
        self, chunks: list[Columns], steps: int, rng: np.random.Generator, threads: ThreadPoolExecutor
    ) -> list[Batch]:
        options = self._options
        rows = sum(len(chunk[next(iter(options.labels.values()))]) for chunk in chunks)
        destinations = rng.permutation(rows)
        edges = [rows * step // steps for step in range(steps + 1)]

        def shuffled(column: str) -> torch.Tensor:
            values = torch.empty(rows)
            values.numpy()[destinations] = np.concatenate([chunk[column] for chunk in chunks])
            return values

        labels = {name: shuffled(column) for name, column in options.labels.items()}
        weights = None if options.mean_weight is None else shuffled(WEIGHT) / options.mean_weight
        layout = options.fields.layout
        by_field = [[chunk[options.columns[name]] for name in layout] for chunk in chunks]
        features = collate(layout, by_field, edges, destinations, threads.map)
        return [
            Batch(
                features[step],
                {name: label[start:stop] for name, label in labels.items()},
                None if weights is None else weights[start:stop],
            )
            for step, (start, stop) in enumerate(pairwise(edges))
        ]
