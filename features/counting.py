"""Impressions and clicks by value. Counts are exact, and merge in any order."""

from collections.abc import Iterable

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.features.health import ColumnSummary
from clickcross.features.kinds.base import COARSE_BINS, Feature
from clickcross.features.values import Distinct, column_of

COUNT_SCHEMA = pa.schema([("value", pa.string()), ("impressions", pa.int64()), ("clicks", pa.int64())])
# Parts wait until they hold this many rows, or as many as are merged already, so that work stays linear.
MERGE_AFTER_ROWS = 4_000_000


def count_values(feature: Feature, column: pa.Array, labels: np.ndarray) -> pa.Table:
    """One batch's counts. A value may repeat until `merge_counts`; missing is the null value."""
    texts, codes = Distinct.of(column)
    tally = np.bincount(codes * 2 + labels, minlength=2 * len(texts)).reshape(-1, 2)
    return pa.table(
        [feature.counted_values(texts), tally[:, 0] + tally[:, 1], tally[:, 1]], schema=COUNT_SCHEMA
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
