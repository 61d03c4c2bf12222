"""Impressions and clicks by value. Counts are exact, and merge in any order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.dictionaries import codes_of, encode_texts
from clickcross.common.hashing import slices_of
from clickcross.common.kernels import kernel
from clickcross.common.parquet import single_array
from clickcross.features.aggregation import sum_in_shards
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.unreadable import Expected
from clickcross.features.parsing.values import Values, flags_of

COUNT_SCHEMA = pa.schema([("value", pa.string()), ("impressions", pa.int64()), ("clicks", pa.int64())])
NO_COUNTS = COUNT_SCHEMA.empty_table()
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
    by_label = np.zeros((len(values.distinct), 2), np.int64)
    _tally(by_label, values.codes, labels)
    counts = pa.table([values.distinct, by_label[:, 0] + by_label[:, 1], by_label[:, 1]], schema=COUNT_SCHEMA)
    if not len(values.unreadable):
        return counts
    texts, times = pc.value_counts(values.unreadable).flatten()
    marked = pc.binary_join_element_wise(UNREADABLE, texts, "")
    return pa.concat_tables(
        [counts, pa.table([marked, times, np.zeros(len(times), int)], schema=COUNT_SCHEMA)]
    )


@dataclass
class UnreadableTexts:
    """How many of a feature's values it could not read, in the merged counts that `drop_from` has seen."""

    impressions: int = 0
    # The impressions of all values. An unreadable one is among them as missing.
    total: int = 0
    # The most shown of the texts, after its impressions.
    commonest: tuple[int, str] = (0, "")

    def drop_from(self, counts: pa.Table) -> pa.Table:
        """Returns the counts without their unreadable texts, which it takes note of."""
        if (is_marked := _are_marked(single_array(counts["value"]))).any():
            marked = counts.filter(is_marked).sort_by([("impressions", "descending")])
            counts = counts.filter(~is_marked)
            commonest = marked["impressions"][0].as_py(), marked["value"][0].as_py()[1:]
            self.add(UnreadableTexts(pc.sum(marked["impressions"]).as_py(), 0, commonest))
        self.total += int(counts["impressions"].to_numpy().sum())
        return counts

    def add(self, other: "UnreadableTexts") -> None:
        """Adds what was noted of other values."""
        self.impressions += other.impressions
        self.total += other.total
        self.commonest = max(self.commonest, other.commonest)

    def require_few(self, expected: Expected, rows: int, where: str) -> None:
        """Raises `InputError` if too many values were unreadable. `rows` is the number of rows that were counted."""
        total = rows if expected.is_whole_cell else self.total
        expected.require_few_unreadable(self.impressions, total, self.commonest[1], where)


def merge_counts(parts: Iterable[pa.Table]) -> pa.Table:
    """Returns the merged counts as one table, in no fixed order."""
    return pa.concat_tables(merged_shards(parts))


def merged_shards(parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yields the merged counts as one or more tables that share no value."""
    return sum_in_shards(
        chain([NO_COUNTS], parts),
        _sum_by_value,
        lambda batch: _without_zeros(pa.table(batch).cast(COUNT_SCHEMA)),
    )


def without_clicks(counts: pa.Table) -> pa.Table:
    """Returns a part that, when merged, removes the clicks of these counts and leaves their impressions."""
    clicks = counts["clicks"].to_numpy()
    return pa.table([counts["value"], np.zeros_like(clicks), -clicks], schema=COUNT_SCHEMA)


def _are_marked(values: pa.Array) -> np.ndarray:
    """Returns whether each value begins with `UNREADABLE`. That byte is seldom there at all, which is quick to see."""
    if not len(values) or slices_of(values)[1].all():
        return np.zeros(len(values), bool)
    return flags_of(pc.starts_with(values, UNREADABLE))


def _without_zeros(counts: pa.Table) -> pa.Table:
    is_counted = (counts["impressions"].to_numpy() | counts["clicks"].to_numpy()) != 0
    return counts if is_counted.all() else counts.filter(is_counted)


def _sum_by_value(*parts: pa.Table) -> pa.Table:
    if not (parts := tuple(filter(len, parts))):
        return NO_COUNTS
    counts = pa.concat_tables(parts)
    encoded = encode_texts(single_array(counts["value"]))
    codes = codes_of(encoded)
    values = pa.concat_arrays([encoded.dictionary, pa.nulls(int(encoded.null_count > 0), pa.string())])
    sums = np.zeros((2, len(values)), np.int64)
    for name, out in zip(("impressions", "clicks"), sums, strict=True):
        start = 0
        for chunk in counts[name].chunks:
            _add(out, codes[start : start + len(chunk)], chunk.to_numpy())
            start += len(chunk)
    return _without_zeros(pa.table([values, *sums], schema=COUNT_SCHEMA))


@kernel
def _tally(by_label: np.ndarray, codes: np.ndarray, labels: np.ndarray) -> None:
    for row in range(len(codes)):
        by_label[np.uint64(codes[row]), np.uint64(labels[row])] += 1


@kernel
def _add(sums: np.ndarray, codes: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(codes)):
        sums[np.uint64(codes[row])] += counts[row]
