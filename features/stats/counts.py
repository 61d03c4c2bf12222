"""Impressions and clicks by value. Counts are exact, and merge in any order."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.aggregation import sum_in_shards
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds.base import COARSE_BINS, Feature
from clickcross.features.parsing.python_values import column_of
from clickcross.features.parsing.unreadable import NUMBERS, Expected
from clickcross.features.parsing.values import Values
from clickcross.features.stats.day_health import ColumnSummary

COUNT_SCHEMA = pa.schema([("value", pa.string()), ("impressions", pa.int64()), ("clicks", pa.int64())])
# Text that a feature cannot read is also counted under this prefix.
UNREADABLE = "\0"


def count_feature(spec: Spec, name: str, raw: RawRows, labels: np.ndarray) -> Iterator[pa.Table]:
    """Yields the counts of one feature in these rows, in parts for `merged_shards`."""
    for rows in spec.slices(len(labels)):
        yield count_values(
            spec.features[name].count_keys(name, RowReader(spec, raw.sliced(rows))), labels[rows]
        )


def count_values(values: Values, labels: np.ndarray) -> pa.Table:
    """Returns one batch's counts. A value may repeat until they are merged. Missing is the null value."""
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


def drop_unreadable(
    shards: Iterable[pa.Table], where: str | None = None, expected: Expected = NUMBERS, rows: int = 0
) -> Iterator[pa.Table]:
    """Yields the counts without their unreadable texts. `rows` is the number of rows that were counted.

    Raises:
        InputError: At the end, if `where` names the counts and too many of the values were unreadable.
    """
    unreadable = values = 0
    commonest = (0, "")
    for counts in shards:
        marked = pc.starts_with(counts["value"], UNREADABLE).fill_null(False)
        if pc.any(marked).as_py():
            bad = counts.filter(marked).sort_by([("impressions", "descending")])
            counts = counts.filter(pc.invert(marked))
            unreadable += pc.sum(bad["impressions"]).as_py()
            commonest = max(commonest, (bad["impressions"][0].as_py(), bad["value"][0].as_py()[1:]))
        values += pc.sum(counts["impressions"], min_count=0).as_py()
        yield counts
    if where:
        expected.require_few_unreadable(
            unreadable, rows if expected.is_whole_cell else values, commonest[1], where
        )


def merge_counts(parts: Iterable[pa.Table]) -> pa.Table:
    """Returns the merged counts as one table, in no fixed order."""
    return pa.concat_tables(merged_shards(parts))


def merged_shards(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yields the merged counts as one or more tables that share no value."""
    for shard in sum_in_shards(map(pl.DataFrame, chain([COUNT_SCHEMA.empty_table()], parts))):
        yield (
            shard.filter((pl.col("impressions") != 0) | (pl.col("clicks") != 0)).to_arrow().cast(COUNT_SCHEMA)
        )


def coarse_counts(feature: Feature, counts: pa.Table) -> np.ndarray:
    """Returns the impressions of missing values, followed by those in each of the feature's coarse bins."""
    (counts,) = drop_unreadable([counts])
    bins = feature.coarse_bins(column_of(counts["value"]))
    return np.bincount(bins + 1, counts["impressions"].to_numpy(), COARSE_BINS + 1)


def summarize(coarse: np.ndarray) -> ColumnSummary:
    """Returns the summary that day checks use, from the sum of a day's `coarse_counts`."""
    missing, *histogram = (coarse / coarse.sum()).tolist()
    return ColumnSummary(missing, [round(share, 4) for share in histogram])


def without_clicks(counts: pa.Table) -> pa.Table:
    """Returns a part that, when merged, removes the clicks of these counts and leaves their impressions."""
    clicks = counts["clicks"].to_numpy()
    return pa.table([counts["value"], np.zeros_like(clicks), -clicks], schema=COUNT_SCHEMA)
