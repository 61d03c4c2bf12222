"""The typed formats: Parquet, ORC and Avro."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.common.columns import find_column
from clickcross.common.parquet import opened, parquet_file, read_footer
from clickcross.etl.readers.base import BATCH_ROWS, LogFile, OnMalformed, RowGroupRange

PART_ROWS = 500_000
# The most items of one column's lists in a batch, on average. They become text, whose offsets have 32 bits.
BATCH_ITEMS = 1 << 23


@dataclass(frozen=True)
class Parquet(LogFile):
    """A reader of a Parquet file. Tasks can share it by row groups."""

    @classmethod
    def open(cls, path: Path) -> Parquet:
        """Reads the schema."""
        with _parquet_file(path) as file:
            # Spark and Hive write instants as INT96, which has no place for a zone.
            instants = {column.path for column in file.schema if column.physical_type == "INT96"}
            fields = [
                field.with_type(pa.timestamp("us", "UTC")) if field.name in instants else field
                for field in file.schema_arrow
            ]
        return cls(path=path, stored=pa.schema(fields))

    def only(self, columns: Collection[str]) -> Parquet:
        """Returns a reader of these columns alone."""
        return replace(
            self, stored=pa.schema(field for field in self.stored if find_column(field.name, columns))
        )

    def parts(self) -> list[RowGroupRange | None]:
        metadata = read_footer(self.path)
        parts = list[RowGroupRange | None]()
        start = first_row = rows = 0
        for end in range(1, metadata.num_row_groups + 1):
            rows += metadata.row_group(end - 1).num_rows
            if rows >= PART_ROWS or end == metadata.num_row_groups:
                parts.append(RowGroupRange(range(start, end), first_row, rows / max(metadata.num_rows, 1)))
                start = end
                first_row += rows
                rows = 0
        return parts or [None]

    def _batches(self, on_malformed: OnMalformed, part: RowGroupRange | None) -> Iterator[pa.RecordBatch]:
        for batch in self._raw_batches(part):
            yield pa.record_batch(batch.select(self.stored.names).columns, schema=self.stored)

    def _raw_batches(self, part: RowGroupRange | None) -> Iterator[pa.RecordBatch]:
        with _parquet_file(self.path) as file:
            yield from file.iter_batches(_batch_rows(file.metadata), part and part.groups, use_threads=False)


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """Returns the rows of a batch, which are fewer where the first row group has long lists, such as vectors."""
    if not (metadata.num_row_groups and (group := metadata.row_group(0)).num_rows):
        return BATCH_ROWS
    items = max((group.column(index).num_values for index in range(group.num_columns)), default=1)
    return min(BATCH_ROWS, BATCH_ITEMS * group.num_rows // items + 1)


def _parquet_file(path: Path) -> AbstractContextManager[pq.ParquetFile]:
    return parquet_file(path, coerce_int96_timestamp_unit="us")


@dataclass(frozen=True)
class Orc(LogFile):
    """A reader of an ORC file, one stripe at a time."""

    @classmethod
    def open(cls, path: Path) -> Orc:
        """Reads the schema."""
        from pyarrow.orc import ORCFile

        return cls(path=path, stored=ORCFile(opened(path)).schema.remove_metadata())

    @staticmethod
    def has_footer(path: Path) -> bool:
        """Returns whether the file ends as an ORC file does."""
        with opened(path) as file:
            return bool(file.read_at(4, max(file.size() - 4, 0)).startswith(b"ORC"))

    def _batches(self, on_malformed: OnMalformed, part: RowGroupRange | None) -> Iterator[pa.RecordBatch]:
        from pyarrow.orc import ORCFile

        file = ORCFile(opened(self.path))
        for stripe in map(file.read_stripe, range(file.nstripes)):
            yield from pa.table(stripe).to_batches(BATCH_ROWS)


@dataclass(frozen=True)
class Avro(LogFile):
    """A reader of an Avro file, which is read whole into memory."""

    @classmethod
    def open(cls, path: Path) -> Avro:
        """Reads the schema."""
        return cls(path=path, stored=_read_avro(path, 0).schema)

    def _batches(self, on_malformed: OnMalformed, part: RowGroupRange | None) -> Iterator[pa.RecordBatch]:
        yield from _read_avro(self.path).to_batches(BATCH_ROWS)


def _read_avro(path: Path, rows: int | None = None) -> pa.Table:
    with path.open("rb") as file:
        try:
            return pl.read_avro(file, n_rows=rows).to_arrow()
        except pl.exceptions.PolarsError as error:
            raise pa.ArrowInvalid(str(error)) from None
