"""Impressions and clicks by value. Counts are exact, and merge in any order."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.cells import column_of
from clickcross.features.errors import InputError
from clickcross.features.hashing import hash_texts
from clickcross.features.health import ColumnSummary
from clickcross.features.kinds.base import COARSE_BINS, Feature
from clickcross.features.ragged import offsets_of
from clickcross.features.rows import Raw, Rows
from clickcross.features.spec import Spec
from clickcross.features.values import Values

COUNT_SCHEMA = pa.schema([("value", pa.string()), ("impressions", pa.int64()), ("clicks", pa.int64())])
# Parts wait until they hold this many rows. Past half as many different values, they are sorted out on disk.
MERGE_AFTER_ROWS = 2_000_000
SHARD_BITS = 6
# Text that should have been a number is counted once more, after this mark.
UNREADABLE = "\0"
MAX_UNREADABLE_SHARE = 0.01


def count_feature(spec: Spec, name: str, raw: Raw, labels: np.ndarray) -> Iterator[pa.Table]:
    for rows in spec.slices(len(labels)):
        yield count_values(spec.features[name].counted(name, Rows(spec, raw.sliced(rows))), labels[rows])


def count_values(values: Values, labels: np.ndarray) -> pa.Table:
    """One batch's counts. A value may repeat until `merge_counts`; missing is the null value."""
    if values.offsets is not None:
        labels = np.repeat(labels, np.diff(values.offsets))
    tally = np.bincount(
        values.codes.astype(np.int64) * 2 + labels, minlength=2 * len(values.distinct)
    ).reshape(-1, 2)
    counts = pa.table([values.distinct, tally[:, 0] + tally[:, 1], tally[:, 1]], schema=COUNT_SCHEMA)
    if not len(values.unreadable):
        return counts
    texts, times = pc.value_counts(values.unreadable).flatten()
    marked = pc.binary_join_element_wise(UNREADABLE, texts, "")
    return pa.concat_tables(
        [counts, pa.table([marked, times, np.zeros(len(times), int)], schema=COUNT_SCHEMA)]
    )


def readable(shards: Iterable[pa.Table], where: str | None = None) -> Iterator[pa.Table]:
    """The counts without their unreadable texts. Given a place to name, it ends by refusing too many of those."""
    unreadable, values, commonest = 0, 0, (0, "")
    for counts in shards:
        marked = pc.starts_with(counts["value"], UNREADABLE).fill_null(False)
        if pc.any(marked).as_py():
            bad, counts = (
                counts.filter(marked).sort_by([("impressions", "descending")]),
                counts.filter(pc.invert(marked)),
            )
            unreadable += pc.sum(bad["impressions"]).as_py()
            commonest = max(commonest, (bad["impressions"][0].as_py(), bad["value"][0].as_py()[1:]))
        values += pc.sum(counts["impressions"], min_count=0).as_py()
        yield counts
    if where:
        require_few_unreadable(unreadable, values, commonest[1], where)


def require_few_unreadable(unreadable: int, values: int, example: str, where: str) -> None:
    if unreadable > MAX_UNREADABLE_SHARE * values:
        raise InputError(
            f"In {where}, {unreadable:,} of {values:,} values are not numbers, such as {example!r}. "
            "Buckets, numbers and weights need numbers like 1234.5; for categories, use type id."
        )


def merge_counts(parts: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(merged_shards(parts))


def merged_shards(parts: Iterable[pa.Table], used_bits: int = 0) -> Iterator[pa.Table]:
    """The merged counts as tables that share no value. Memory holds one at a time, however many values there are."""
    with ExitStack() as stack:
        waiting, rows, spill = [COUNT_SCHEMA.empty_table()], 0, None
        for part in parts:
            waiting.append(part)
            if (rows := rows + part.num_rows) > MERGE_AFTER_ROWS:
                waiting = [_summed(waiting)]
                if (rows := waiting[0].num_rows) > MERGE_AFTER_ROWS // 2 and used_bits + SHARD_BITS <= 64:
                    spill = spill or _Spill(stack, used_bits)
                    spill.write(waiting[0])
                    waiting, rows = [COUNT_SCHEMA.empty_table()], 0
        if spill is None:
            yield _summed(waiting)
            return
        spill.write(_summed(waiting))
        waiting.clear()
        for shard in spill.shards():
            yield from merged_shards(shard, used_bits + SHARD_BITS)


class _Spill:
    """Temporary files, one for each value of some bits of the values' hashes."""

    def __init__(self, stack: ExitStack, used_bits: int) -> None:
        folder, self._used_bits = (
            stack.enter_context(tempfile.TemporaryDirectory(prefix="clickcross-counts-")),
            used_bits,
        )
        self._paths = [f"{folder}/{number}" for number in range(1 << SHARD_BITS)]
        self._writers = [stack.enter_context(pa.ipc.new_stream(path, COUNT_SCHEMA)) for path in self._paths]

    def write(self, counts: pa.Table) -> None:
        hashes = hash_texts(column_of(counts["value"]).fill_null("")) >> np.uint64(self._used_bits)
        shards = (hashes % np.uint64(len(self._paths))).astype(np.uint8)
        ordered, edges = counts.take(np.argsort(shards, kind="stable")), offsets_of(np.bincount(shards))
        for writer, (start, stop) in zip(self._writers, pairwise(edges), strict=False):
            writer.write_table(ordered[start:stop])

    def shards(self) -> Iterator[Iterator[pa.Table]]:
        for path, writer in zip(self._paths, self._writers, strict=True):
            writer.close()
            with pa.OSFile(path) as file:
                yield map(pa.table, pa.ipc.open_stream(file))


def coarse_counts(feature: Feature, counts: pa.Table) -> np.ndarray:
    """The impressions that are missing, and those in each coarse bin."""
    (counts,) = readable([counts])
    bins = feature.coarse_bins(column_of(counts["value"]))
    return np.bincount(bins + 1, counts["impressions"].to_numpy(), COARSE_BINS + 1)


def summarize(coarse: np.ndarray) -> ColumnSummary:
    missing, *histogram = (coarse / coarse.sum()).tolist()
    return ColumnSummary(missing, [round(share, 4) for share in histogram])


def without_clicks(counts: pa.Table) -> pa.Table:
    """The part that, merged with others, takes back these rows' clicks and leaves their impressions."""
    clicks = counts["clicks"].to_numpy()
    return pa.table([counts["value"], np.zeros_like(clicks), -clicks], schema=COUNT_SCHEMA)


def _summed(parts: list[pa.Table]) -> pa.Table:
    summed = pl.DataFrame(pa.concat_tables(parts)).group_by("value").sum()
    return summed.filter((pl.col("impressions") != 0) | (pl.col("clicks") != 0)).to_arrow().cast(COUNT_SCHEMA)
