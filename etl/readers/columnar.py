"""The typed formats: Parquet, ORC and Avro."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any, Self

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.common.columns import find_column
from clickcross.common.parquet import opened, parquet_file, read_footer
from clickcross.etl.readers.base import BATCH_ROWS, FilePart, LogFile, OnMalformed

PART_ROWS = 500_000
# A batch that is to be dictionary-encoded may be as large as a row group of `events`, which then needs no merging.
LARGE_BATCH_ROWS = 4 * BATCH_ROWS
LARGE_BATCH_BYTES = 128 << 20
# The most items of one column's lists in a batch, on average. They become text, whose offsets have 32 bits.
BATCH_ITEMS = 1 << 23
TEXT_TYPES = (pa.string(), pa.large_string())


@dataclass(frozen=True)
class Parquet(LogFile):
    """A reader of a Parquet file. Tasks can share it by row groups."""

    _: KW_ONLY
    keeps_dictionaries: bool = False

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

    def with_dictionaries(self) -> Self:
        return replace(self, keeps_dictionaries=True)

    def parts(self) -> list[FilePart | None]:
        metadata = read_footer(self.path)
        parts = list[FilePart | None]()
        start = first_row = rows = 0
        for end in range(1, metadata.num_row_groups + 1):
            rows += metadata.row_group(end - 1).num_rows
            if rows >= PART_ROWS or end == metadata.num_row_groups:
                share = rows / max(metadata.num_rows, 1)
                parts.append(FilePart(range(start, end), first_row, share, metadata.num_rows))
                start = end
                first_row += rows
                rows = 0
        return parts or [None]

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        for batch in self._raw_batches(part):
            selected = batch.select(self.stored.names)
            types = [
                column.type if pa.types.is_dictionary(column.type) and self.keeps_dictionaries else stored
                for column, stored in zip(selected.columns, self.stored.types, strict=True)
            ]
            yield pa.record_batch(
                selected.columns, schema=pa.schema(zip(self.stored.names, types, strict=True))
            )

    def _raw_batches(self, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        metadata = read_footer(self.path)
        groups = part.span if part else range(metadata.num_row_groups)
        first = metadata.row_group(groups[0]) if groups else None
        if not (first and self.keeps_dictionaries and first.num_rows >= BATCH_ROWS):
            with _parquet_file(self.path, metadata=metadata) as file:
                yield from file.iter_batches(_batch_rows(first, BATCH_ROWS), groups, use_threads=False)
            return
        for index in groups:
            group = metadata.row_group(index)
            # Ingest holds a hash of 8 bytes for each value.
            row_bytes = group.total_byte_size // max(group.num_rows, 1) + 8 * group.num_columns
            fitting_rows = LARGE_BATCH_BYTES // row_bytes
            rows = _batch_rows(group, min(max(fitting_rows, BATCH_ROWS), LARGE_BATCH_ROWS))
            even_rows = ceil(group.num_rows / ceil(group.num_rows / rows)) if group.num_rows else rows
            encoded = _encoded_texts(group, self.stored)
            with _parquet_file(self.path, metadata=metadata, read_dictionary=encoded) as file:
                yield from file.iter_batches(even_rows, [index], use_threads=False)


def _batch_rows(group: pq.RowGroupMetaData | None, max_rows: int) -> int:
    """Returns the rows of a batch, which are fewer where the row group has long lists, such as vectors."""
    if not (group and group.num_rows):
        return max_rows
    items = max((group.column(index).num_values for index in range(group.num_columns)), default=1)
    return min(max_rows, BATCH_ITEMS * group.num_rows // items + 1)


def _encoded_texts(group: pq.RowGroupMetaData, schema: pa.Schema) -> list[str]:
    """Returns the text columns that are stored with a dictionary: a plain value takes over 4 bytes."""
    texts = {name for name, kind in zip(schema.names, schema.types, strict=True) if kind in TEXT_TYPES}
    return [
        column.path_in_schema
        for column in map(group.column, range(group.num_columns))
        if column.path_in_schema in texts and column.total_uncompressed_size <= 4 * column.num_values
    ]


def _parquet_file(path: Path, **options: Any) -> AbstractContextManager[pq.ParquetFile]:
    return parquet_file(path, coerce_int96_timestamp_unit="us", **options)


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

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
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

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        yield from _read_avro(self.path).to_batches(BATCH_ROWS)


def _read_avro(path: Path, rows: int | None = None) -> pa.Table:
    with path.open("rb") as file:
        try:
            return pl.read_avro(file, n_rows=rows).to_arrow()
        except pl.exceptions.PolarsError as error:
            raise pa.ArrowInvalid(str(error)) from None
