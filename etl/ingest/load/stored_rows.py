"""Reads a log file's rows back from `events`, as if they were that file, which may be long gone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import FILE, ROW, find_column, stored_name
from clickcross.common.parquet import read_parquet
from clickcross.common.row_groups import RowGroup, row_groups
from clickcross.etl.ingest.deliveries import Deliveries
from clickcross.etl.readers.base import FilePart, LogFile, NumberedBatches, OnMalformed
from clickcross.etl.storage.table import Snapshot


@dataclass(frozen=True)
class StoredRows(LogFile):
    """A reader of the rows that `events` holds of the log file `name`."""

    name: str
    groups: list[RowGroup]
    typed_columns: list[str]
    # Files that list each `row` to read, and its `new_row` if it gets a new number. None reads all.
    selection: Sequence[Path] | None

    @classmethod
    def of(
        cls, events: Snapshot, record: Deliveries, name: str, selection: Sequence[Path] | None = None
    ) -> StoredRows:
        """Returns a reader of an ingested file's committed rows."""
        delivery = record.files[name]
        paths = list(chain.from_iterable(events.paths(delivery.days).values()))
        columns = record.columns_in(delivery.present) or list(record.columns)
        rows = cls.in_files(paths, events.schema, name, columns)
        return replace(rows, typed_columns=record.columns_in(delivery.typed), selection=selection)

    @classmethod
    def in_files(
        cls, paths: Sequence[Path], schema: pa.Schema, name: str, columns: Sequence[str]
    ) -> StoredRows:
        """Returns a reader of a log file's rows in these data files, which need not be committed."""
        fields = [
            schema.field(find_column(stored_name(column), schema.names)).with_name(column)
            for column in columns
        ]
        return cls(name, row_groups(paths), [], None, path=Path(name), stored=pa.schema(fields))

    @property
    def typed(self) -> list[str]:
        return self.typed_columns

    def numbered(self, on_malformed: OnMalformed, part: FilePart | None = None) -> NumberedBatches:
        selected = None if self.selection is None else pa.concat_tables(map(read_parquet, self.selection))
        columns = list(map(stored_name, self.stored.names))
        for group in self.groups:
            origins = group.read([FILE, ROW])
            wanted = pc.equal(origins[FILE], self.name)
            row_numbers = origins[ROW]
            if selected is not None and pc.any(wanted).as_py():
                indices = pc.index_in(row_numbers, selected["row"])
                wanted = pc.and_(wanted, indices.is_valid())
                if "new_row" in selected.column_names:
                    row_numbers = selected["new_row"].take(indices)
            if pc.any(wanted).as_py():
                values = group.read(columns)
                batch = pa.record_batch([values[column] for column in columns], self.stored.names)
                yield batch.filter(wanted), np.asarray(row_numbers.filter(wanted))

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        return (batch for batch, _ in self.numbered(on_malformed, part))
