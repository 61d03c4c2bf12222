"""Impressions and clicks by value. Counts are exact, and merge in any order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.hashing import hash_texts, slices_of
from clickcross.common.kernels import kernel
from clickcross.common.parquet import single_array
from clickcross.common.prefetch import AHEAD, prefetch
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
    counts = _counts_table(values.distinct, _tally(values.codes, labels, len(values.distinct)))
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
        is_marked = pc.starts_with(counts["value"], UNREADABLE).fill_null(False)
        if pc.any(is_marked).as_py():
            marked = counts.filter(is_marked).sort_by([("impressions", "descending")])
            counts = counts.filter(pc.invert(is_marked))
            commonest = marked["impressions"][0].as_py(), marked["value"][0].as_py()[1:]
            self.add(UnreadableTexts(pc.sum(marked["impressions"]).as_py(), 0, commonest))
        self.total += pc.sum(counts["impressions"], min_count=0).as_py()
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
        chain([NO_COUNTS], parts), _sum_by_value, lambda batch: pa.table(batch).cast(COUNT_SCHEMA)
    )


def without_clicks(counts: pa.Table) -> pa.Table:
    """Returns a part that, when merged, removes the clicks of these counts and leaves their impressions."""
    clicks = counts["clicks"].to_numpy()
    return pa.table([counts["value"], np.zeros_like(clicks), -clicks], schema=COUNT_SCHEMA)


def value_hashes(values: pa.Array) -> np.ndarray:
    """Returns the hash of each value of some counts, and 0 for missing."""
    hashes = hash_texts(values)
    if values.null_count:
        hashes[flags_of(values.is_null())] = 0
    return hashes


def _counts_table(values: pa.Array, sums: np.ndarray) -> pa.Table:
    """Returns the values that were counted at all. `sums` has the impressions and the clicks on its first axis."""
    counts = pa.table([values, *sums], schema=COUNT_SCHEMA)
    return counts if (is_counted := sums.any(axis=0)).all() else counts.filter(is_counted)


def _sum_by_value(*parts: pa.Table) -> pa.Table:
    counts = pa.concat_tables(parts)
    if not counts.num_rows:
        return counts
    values = single_array(counts["value"])
    sums = np.stack([counts[name].to_numpy() for name in ("impressions", "clicks")])
    _move_to_first(sums, value_hashes(values), flags_of(values.is_null()), *slices_of(values))
    return _counts_table(values, sums)


@kernel
def _tally(codes: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """Returns the impressions and the clicks of each code."""
    by_label = np.zeros((size, 2), np.int64)
    for row in range(len(codes)):
        by_label[np.uint64(codes[row]), np.uint64(labels[row])] += 1
    return np.stack((by_label[:, 0] + by_label[:, 1], by_label[:, 1]))


@kernel
def _move_to_first(
    sums: np.ndarray, hashes: np.ndarray, is_null: np.ndarray, offsets: np.ndarray, data: np.ndarray
) -> None:
    """Moves each column of `sums` onto the first one with the same text, which it finds by open addressing."""
    size = 2
    while size < 2 * len(hashes):
        size *= 2
    slots = np.full(size, -1, np.int32)
    mask = size - 1
    for row in range(len(hashes)):
        prefetch(slots, np.int64(hashes[min(row + AHEAD, len(hashes) - 1)]) & mask)
        slot = np.int64(hashes[row]) & mask
        first = slots[slot]
        while first >= 0:
            is_alike = hashes[first] == hashes[row] and is_null[first] == is_null[row]
            if is_alike and (is_null[row] or _are_equal(offsets, data, first, row)):
                break
            slot = (slot + 1) & mask
            first = slots[slot]
        if first < 0:
            slots[slot] = row
        else:
            for kind in range(2):
                sums[kind, first] += sums[kind, row]
                sums[kind, row] = 0


@kernel
def _are_equal(offsets: np.ndarray, data: np.ndarray, left: int, right: int) -> bool:
    length = offsets[left + 1] - offsets[left]
    if length != offsets[right + 1] - offsets[right]:
        return False
    difference = 0
    for position in range(length):
        difference |= data[offsets[left] + position] ^ data[offsets[right] + position]
    return difference == 0
