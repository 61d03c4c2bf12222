"""A cross's cells: impressions and clicks for each combination of its members' readable values."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.features import ragged
from clickcross.features.encoding import Encoding
from clickcross.features.kinds.base import TAIL_NAME
from clickcross.features.rows import Raw, Rows

COUNTS = ["impressions", "clicks"]
MERGE_AFTER_CELLS = 2_000_000


def value_columns(members: int) -> list[str]:
    return [f"value_{number}" for number in range(1, members + 1)]


def values_in(cells: pl.DataFrame) -> list[str]:
    return [name for name in cells.columns if name not in COUNTS]


def cells_of(
    encoding: Encoding, members: Sequence[str], raw: Raw, labels: np.ndarray
) -> Iterator[pl.DataFrame]:
    """Ids keep their raw values, and numbers take the encoding's buckets. A row counts in each of its combinations."""
    columns = value_columns(len(members))
    for part in encoding.spec.slices(len(labels)):
        rows = Rows(encoding.spec, raw.sliced(part))
        values = [rows.values(member) for member in members]
        offsets, picks = ragged.combinations([own.offsets for own in values])
        names, codes = [], {}
        for column, member, own, pick in zip(columns, members, values, picks, strict=True):
            named = encoding.readable(member, own.distinct).dictionary_encode()
            names.append(pl.Series(named.dictionary))
            codes[column] = named.indices.to_numpy()[own.codes[pick]]
        clicks = labels[part] if offsets is None else np.repeat(labels[part], np.diff(offsets))
        cells = pl.DataFrame(codes | {"clicks": clicks.astype(np.int64)}).group_by(columns)
        counted = cells.agg(impressions=pl.len().cast(pl.Int64), clicks=pl.sum("clicks"))
        yield counted.with_columns(
            own.gather(counted[column]).alias(column) for column, own in zip(columns, names, strict=True)
        )


def merge_cells(parts: Iterable[pl.DataFrame], members: int) -> pl.DataFrame:
    schema = pa.schema(
        [*((name, pa.string()) for name in value_columns(members)), *((name, pa.int64()) for name in COUNTS)]
    )
    waiting, cells = [pl.DataFrame(schema.empty_table())], 0
    for part in parts:
        waiting.append(part)
        if (cells := cells + len(part)) > max(MERGE_AFTER_CELLS, len(waiting[0])):
            waiting, cells = [summed(pl.concat(waiting))], 0
    return summed(pl.concat(waiting))


def summed(cells: pl.DataFrame) -> pl.DataFrame:
    return cells.group_by(values_in(cells)).sum()


def ranked(cells: pl.DataFrame) -> pl.DataFrame:
    columns = values_in(cells)
    return cells.sort("impressions", *columns, descending=[True] + [False] * len(columns))


def capped(cells: pl.DataFrame, most: int) -> pl.DataFrame:
    """At most `most` cells, with the same totals.

    The most shown stay whole. In the rest, the member with the most values becomes the tail, and then the next
    if need be, so that the members with few values keep their exact totals.
    """
    if len(cells) <= most:
        return ranked(cells)
    cells = ranked(cells)
    whole, rest = cells.head(most * 4 // 5), cells.slice(most * 4 // 5)
    for column in sorted(values_in(cells), key=lambda column: -cells[column].n_unique()):
        if len(whole) + len(rest) > most:
            rest = summed(rest.with_columns(pl.lit(TAIL_NAME).alias(column)))
    return ranked(summed(pl.concat([whole, rest])))
