"""Impressions and clicks by value. Counts are exact, and merge in any order."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.errors import InputError
from clickcross.features.health import ColumnSummary
from clickcross.features.kinds.base import COARSE_BINS, Feature
from clickcross.features.rows import Raw, Rows
from clickcross.features.spec import Spec
from clickcross.features.values import Values, column_of

COUNT_SCHEMA = pa.schema([("value", pa.string()), ("impressions", pa.int64()), ("clicks", pa.int64())])
# Parts wait until they hold this many rows, or as many as are merged already, so that work stays linear.
MERGE_AFTER_ROWS = 4_000_000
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


def readable(counts: pa.Table, where: str | None = None) -> pa.Table:
    """The counts without their unreadable texts. Given a place to name, it refuses too many of those."""
    marked = pc.starts_with(counts["value"], UNREADABLE).fill_null(False)
    if not pc.any(marked).as_py():
        return counts
    bad, good = (
        counts.filter(marked).sort_by([("impressions", "descending")]),
        counts.filter(pc.invert(marked)),
    )
    if where:
        unreadable, values = (pc.sum(part["impressions"]).as_py() for part in (bad, good))
        require_few_unreadable(unreadable, values, bad["value"][0].as_py()[1:], where)
    return good


def require_few_unreadable(unreadable: int, values: int, example: str, where: str) -> None:
    if unreadable > MAX_UNREADABLE_SHARE * values:
        raise InputError(
            f"In {where}, {unreadable:,} of {values:,} values are not numbers, such as {example!r}. "
            "Buckets, numbers and weights need numbers like 1234.5; for categories, use type id."
        )


def merge_counts(parts: Iterable[pa.Table]) -> pa.Table:
    merged, waiting, waiting_rows = COUNT_SCHEMA.empty_table(), [], 0
    for part in parts:
        waiting.append(part)
        waiting_rows += part.num_rows
        if waiting_rows > max(MERGE_AFTER_ROWS, merged.num_rows):
            merged, waiting, waiting_rows = _summed([merged, *waiting]), [], 0
    return _summed([merged, *waiting])


def summarize(feature: Feature, counts: pa.Table) -> ColumnSummary:
    counts = readable(counts)
    bins, impressions = feature.coarse_bins(column_of(counts["value"])), counts["impressions"].to_numpy()
    missing, *histogram = (np.bincount(bins + 1, impressions, COARSE_BINS + 1) / impressions.sum()).tolist()
    return ColumnSummary(missing, [round(share, 4) for share in histogram])


def without_clicks(counts: pa.Table) -> pa.Table:
    """The part that, merged with others, takes back these rows' clicks and leaves their impressions."""
    clicks = counts["clicks"].to_numpy()
    return pa.table([counts["value"], np.zeros_like(clicks), -clicks], schema=COUNT_SCHEMA)


def _summed(parts: list[pa.Table]) -> pa.Table:
    summed = pl.DataFrame(pa.concat_tables(parts)).group_by("value").sum()
    return summed.filter((pl.col("impressions") != 0) | (pl.col("clicks") != 0)).to_arrow().cast(COUNT_SCHEMA)
