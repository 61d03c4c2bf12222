"""A cross's cells: impressions and clicks for each combination of its members' readable values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from math import prod
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.common.columns import COUNTS
from clickcross.common.dictionaries import gather
from clickcross.features import ragged
from clickcross.features.aggregation import (
    sort_by_impressions,
    split_top_k,
    sum_by_key,
    sum_in_shards,
)
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.kinds.base import TAIL_NAME
from clickcross.features.kinds.time_part import NAMES

# The size of the bitmap with which a member's distinct values are counted.
SEEN_BITS = 1 << 22
# Up to this many possible cells, or as many as there are rows, are counted in an array.
MIN_DENSE_CELLS = 1 << 16
WEEKDAYS = NAMES["weekday"].tolist()


def value_columns(members: int) -> list[str]:
    """Returns the names of the columns that hold a cell's values, one for each member."""
    return [f"value_{number}" for number in range(1, members + 1)]


def in_order(values: Iterable[str]) -> list[str]:
    """Sorts readable values: numbers and ranges by value, weekdays from Monday, and then the rest by name."""
    values = list(values)
    has_week = set(values) <= set(WEEKDAYS)
    return sorted(values, key=WEEKDAYS.index if has_week else _by_value)


def _by_value(text: str) -> tuple[bool, list[Decimal], str]:
    try:
        numbers = list(map(Decimal, text.strip("[()").split(", ")))
    except InvalidOperation:
        return True, [], text
    return (True, [], text) if any(number.is_nan() for number in numbers) else (False, numbers, text)


def count_cells(
    encoding: Encoding,
    members: Sequence[str],
    raw: RawRows,
    labels: np.ndarray,
    further: Mapping[str, np.ndarray] = {},
) -> Iterator[pl.DataFrame]:
    """Yields the counts of the cells in these rows, in parts for `capped`.

    Ids keep their raw values, and numbers take the encoding's buckets. A row with lists counts in each of its
    combinations. `further` has, for each count column of the further labels, whether each row counts in it.
    """
    columns = value_columns(len(members))
    for part in encoding.spec.slices(len(labels)):
        rows = RowReader(encoding.spec, raw.sliced(part))
        values = [rows.values(member) for member in members]
        offsets, picks = ragged.combinations([member.offsets for member in values])
        names = []
        codes = []
        for member, member_values, pick in zip(members, values, picks, strict=True):
            named = encoding.readable(member, member_values.distinct).dictionary_encode()
            names.append(named.dictionary)
            codes.append(gather(named.indices.to_numpy(), member_values.codes[pick]))
        flags = {
            name: counts[part] if offsets is None else np.repeat(counts[part], np.diff(offsets))
            for name, counts in {"clicks": labels, **further}.items()
        }
        cells, sums = _sum_by_cell(codes, list(map(len, names)), flags)
        texts = {column: of.take(cell) for column, of, cell in zip(columns, names, cells, strict=True)}
        yield pl.DataFrame(pa.table(texts | sums))


def _sum_by_cell(
    codes: Sequence[np.ndarray], sizes: Sequence[int], flags: Mapping[str, np.ndarray]
) -> tuple[Sequence[np.ndarray], dict[str, np.ndarray]]:
    """Returns each member's code in the cells that occur, and those cells' impressions and sums of flags.

    Args:
        codes: Each member's code in each row, below its entry in `sizes`.
    """
    if prod(sizes) > max(len(codes[0]), MIN_DENSE_CELLS):
        columns = value_columns(len(codes))
        rows = pl.DataFrame({**dict(zip(columns, codes, strict=True)), **flags})
        counted = rows.group_by(columns).agg(
            pl.len().cast(pl.Int64).alias("impressions"), pl.col(list(flags)).cast(pl.Int64).sum()
        )
        sums = {name: counted[name].to_numpy() for name in ("impressions", *flags)}
        return [counted[column].to_numpy() for column in columns], sums
    # An array with a place for every possible cell needs no hashing.
    places = np.ravel_multi_index(codes, sizes)
    impressions = np.bincount(places)
    found = np.flatnonzero(impressions)
    sums = {name: np.bincount(places, counts)[found].astype(np.int64) for name, counts in flags.items()}
    return np.unravel_index(found, sizes), {"impressions": impressions[found]} | sums


class LimitedCells(NamedTuple):
    """A cross's cells, limited in number."""

    cells: pl.DataFrame
    # The number of cells before the limit.
    distinct: int


def limit_cells(
    parts: Iterable[pl.DataFrame], members: int, max_cells: int, watch: Callable[[pl.DataFrame], object] = len
) -> LimitedCells:
    """Returns the parts' sums in at most `max_cells` cells, with the same totals.

    The most shown cells are kept. In the rest, the member with the most values is replaced by the tail, and
    then the next if need be, so that members with few values keep their exact totals. `watch` is called with
    each shard of cells, before the limit applies.
    """
    seen = {column: np.zeros(SEEN_BITS, bool) for column in value_columns(members)}

    def note_values(part: pl.DataFrame) -> pl.DataFrame:
        for column, bits in seen.items():
            bits[part[column].hash().to_numpy() % SEEN_BITS] = True
        return part

    kept = rest = pl.DataFrame(schema=dict.fromkeys(seen, pl.String) | dict.fromkeys(COUNTS, pl.Int64))
    distinct = 0
    tails = list[str]()
    for shard in sum_in_shards(map(note_values, parts)):
        watch(shard)
        if not distinct:
            # It may count further labels too.
            kept = rest = shard.clear()
        kept = pl.concat([kept, shard])
        distinct += len(shard)
        if distinct > max_cells:
            kept, others = split_top_k(kept, max_cells * 4 // 5)
            rest = pl.concat([rest, others])
            rest = _merge_into_tail(rest, tails) if tails else rest
            while len(kept) + len(rest) > max_cells:
                remaining = (column for column in seen if column not in tails)
                tails.append(max(remaining, key=lambda column: np.count_nonzero(seen[column])))
                rest = _merge_into_tail(rest, tails)
    return LimitedCells(sort_by_impressions(sum_by_key(kept, rest) if len(rest) else kept), distinct)


def _merge_into_tail(cells: pl.DataFrame, tails: Sequence[str]) -> pl.DataFrame:
    return sum_by_key(cells.with_columns(**dict.fromkeys(tails, pl.lit(TAIL_NAME))))
