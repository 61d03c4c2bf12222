"""Parquet row groups, the units of work of Spark tasks and training ranks."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from math import ceil
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.common.batching import batches_of
from clickcross.common.columns import FILE, ORDER, ROW, name_key
from clickcross.common.errors import reading_stored
from clickcross.common.parquet import map_footers, parquet_file, read_footer, single_array
from clickcross.common.paths import is_remote
from clickcross.common.row_order import ALL_ORDERS


class RowGroup(NamedTuple):
    """A row group of a table's file, with its size and the range of its `_order` column."""

    path: Path
    position: int
    rows: int
    lowest_order: int
    highest_order: int
    bytes: int
    # In `events`, the columns that its source files typed as numbers.
    typed: tuple[str, ...] = ()

    def read(
        self, columns: Sequence[str], coded: Sequence[str] = (), orders: range = ALL_ORDERS
    ) -> dict[str, pa.Array]:
        """Returns columns of the row group by name. A column that the file lacks is all null.

        Args:
            columns: Those to read as plain arrays.
            coded: Those to read as dictionary arrays, unless they are nested.
            orders: Only the rows whose `_order` is in this range are returned.
        """
        if self.lowest_order not in orders or self.highest_order not in orders:
            read = self.read([*columns, ORDER], coded)
            order = read[ORDER].to_numpy()
            is_wanted = (order >= orders.start) & (order < orders.stop)
            return {name: column.filter(is_wanted) for name, column in read.items()}
        metadata, present, leaves = _footer(self.path)
        found = {name: present.get(name_key(name)) for name in [*columns, *coded]}
        dictionaries = [found[name] for name in coded if found[name] in leaves]
        # The driver has every core, and a task one. A file on S3 is read through Python, one call at a time.
        use_threads = pa.cpu_count() > 1 and not is_remote(self.path)
        with (
            parquet_file(self.path, metadata=metadata, read_dictionary=dictionaries) as file,
            reading_stored(self.path),
        ):
            table = file.read_row_group(self.position, set(filter(None, found.values())), use_threads)
        return {
            name: single_array(table[stored]) if stored else pa.nulls(self.rows, pa.string())
            for name, stored in found.items()
        }


@lru_cache(maxsize=64)
def _footer(path: Path) -> tuple[pq.FileMetaData, dict[str, str], set[str]]:
    """Cached, since a table's files never change and a wide file's footer takes longer to parse than a column."""
    metadata = read_footer(path)
    names = {name_key(name): name for name in metadata.schema.to_arrow_schema().names}
    return metadata, names, {column.path for column in metadata.schema}


def row_groups(paths: Iterable[Path]) -> list[RowGroup]:
    """Returns the files' row groups in the order of their source rows, whatever the files are named."""
    keyed = chain(*map_footers(_groups_with_sort_keys, paths))
    return [group for _, group in sorted(keyed, key=lambda pair: pair[0])]


def even_runs(groups: Sequence[RowGroup], max_rows: int) -> list[list[RowGroup]]:
    """Splits row groups into the fewest runs of about equal size that have up to about `max_rows` each."""
    rows = sum(group.rows for group in groups)
    return list(batches_of(groups, lambda group: group.rows, rows / ceil(rows / max_rows) if rows else 1))


def _groups_with_sort_keys(
    path: Path, metadata: pq.FileMetaData
) -> list[tuple[tuple[str, str, int], RowGroup]]:
    keyed = []
    leaves = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    for position in range(metadata.num_row_groups):
        group = metadata.row_group(position)
        if group.num_rows:
            file, row, order = (group.column(leaves.index(name)).statistics for name in (FILE, ROW, ORDER))
            row_group = RowGroup(path, position, group.num_rows, order.min, order.max, group.total_byte_size)
            keyed.append(((file.min, file.max, row.min), row_group))
    return keyed
