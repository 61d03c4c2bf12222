"""A Parquet row group: the unit of work that Spark tasks and training ranks are handed."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.features.columns import FILE, ORDER, ROW, name_key
from clickcross.features.values import column_of


class RowGroup(NamedTuple):
    path: str
    position: int
    rows: int
    lowest_order: int
    highest_order: int

    def read(
        self, columns: Sequence[str], coded: Sequence[str] = (), from_order: int = 0
    ) -> dict[str, pa.Array]:
        """`columns` plainly and `coded` as dictionaries. A column that the file lacks is all null."""
        if from_order > self.lowest_order:
            read = self.read([*columns, ORDER], coded)
            newer = read[ORDER].to_numpy() >= from_order
            return {name: column.filter(newer) for name, column in read.items()}
        metadata, present = _footer(self.path)
        found = {name: present.get(name_key(name)) for name in [*columns, *coded]}
        dictionaries = [found[name] for name in coded if found[name]]
        with pq.ParquetFile(self.path, metadata=metadata, read_dictionary=dictionaries) as file:
            table = file.read_row_group(self.position, set(filter(None, found.values())), use_threads=False)
        return {
            name: column_of(table[own]) if own else pa.nulls(self.rows, pa.string())
            for name, own in found.items()
        }


@lru_cache(maxsize=64)
def _footer(path: str) -> tuple[pq.FileMetaData, dict[str, str]]:
    """A table's files never change, and a wide file's footer takes longer to parse than a column to read."""
    metadata = pq.read_metadata(path)
    return metadata, {name_key(name): name for name in metadata.schema.to_arrow_schema().names}


def row_groups(paths: Iterable[str]) -> list[RowGroup]:
    """The files' row groups in the order of their source rows, whatever the files happen to be named."""
    placed = []
    for path in paths:
        metadata = pq.read_metadata(path)
        leaves = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
        for position in range(metadata.num_row_groups):
            group = metadata.row_group(position)
            if group.num_rows:
                file, row, order = (
                    group.column(leaves.index(name)).statistics for name in (FILE, ROW, ORDER)
                )
                place = (file.min, file.max, row.min)
                placed.append((place, RowGroup(path, position, group.num_rows, order.min, order.max)))
    return [group for _, group in sorted(placed)]
