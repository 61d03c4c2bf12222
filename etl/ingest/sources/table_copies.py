"""Has Spark copy a source table's files to plain Parquet, where Arrow cannot read them as they are."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import ClickcrossError
from clickcross.common.parquet import parquet_writer
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.sources.tables import SourceTable, TableFile, location_of
from clickcross.etl.readers.base import FilePart, LogFile, OnMalformed
from clickcross.etl.readers.columnar import Parquet
from clickcross.etl.spark.session import session, started_by_clickcross
from clickcross.etl.spark.tasks import map_in_arrow, spark_job_group

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

WRITTEN_SCHEMA = "location string, start long, name string, rows long"


class BlockCopy(NamedTuple):
    """A Parquet copy of one block of a table's file, which one Spark task read."""

    path: Path
    rows: int


@dataclass(frozen=True)
class TableCopy(LogFile):
    """A reader of a table's file, from the copies of its blocks in order."""

    blocks: list[BlockCopy]

    def parts(self) -> list[FilePart | None]:
        total = sum(block.rows for block in self.blocks)
        parts = list[FilePart | None]()
        first_row = 0
        for index, block in enumerate(self.blocks):
            parts.append(FilePart(range(index, index + 1), first_row, block.rows / total, total))
            first_row += block.rows
        return parts

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        for index in part.span if part else range(len(self.blocks)):
            yield from Parquet.open(self.blocks[index].path).batches(on_malformed)


def copy_table_files(files: Sequence[SourceFile], scratch: Path, timezone: str) -> list[SourceFile]:
    """Returns the same files, all ready to open. One Spark job for each table copies those that need it."""
    due = defaultdict[SourceTable, list[TableFile]](list)
    for file in files:
        if file.source_table and file.entry and not (file.entry.path or file.copy):
            due[file.source_table].append(file.entry)
    copies: dict[str, list[BlockCopy]] = {}
    for table, entries in due.items():
        copies |= _copy_files(table, entries, scratch, timezone)

    def with_copy(file: SourceFile) -> SourceFile:
        if not file.entry or file.entry.location not in copies:
            return file
        blocks = copies[file.entry.location]
        schema = Parquet.open(blocks[0].path).stored if blocks else pa.schema([])
        return file._replace(copy=TableCopy(blocks, path=file.path, stored=schema))

    return list(map(with_copy, files))


def _copy_files(
    table: SourceTable, entries: list[TableFile], scratch: Path, timezone: str
) -> dict[str, list[BlockCopy]]:
    """Returns the copied blocks of each of these files, by its location."""
    from pyspark.sql import functions

    wanted = {entry.location for entry in entries}
    rows = table.rows(entries)
    if started_by_clickcross(session()):
        rows.sparkSession.conf.set("spark.sql.session.timeZone", timezone)
    with spark_job_group("Reading a table"):
        rows = _storable(rows).select("*", functions.input_file_name(), functions.input_file_block_start())
        written = map_in_arrow(rows, partial(_write_blocks, scratch, wanted), WRITTEN_SCHEMA).collect()
    listed = {entry.location for entry in table.files}
    blocks: dict[str, list[BlockCopy]] = {location: [] for location in wanted}
    for location, _, name, row_count in sorted(written):
        if location not in listed:
            raise ClickcrossError(
                f"The table gained {location or 'a file'} while it was read. Run this again."
            )
        if name:
            blocks[location].append(BlockCopy(scratch / name, row_count))
    return blocks


def _storable(rows: DataFrame) -> DataFrame:
    """Turns variants and intervals into text, since Parquet has no good form for them."""
    from pyspark.sql import functions

    texts = {}
    for name, dtype in rows.dtypes:
        column = rows["`" + name.replace("`", "``") + "`"]
        if dtype == "variant":
            texts[name] = functions.to_json(column)
        elif dtype.startswith("interval"):
            texts[name] = column.cast("string")
    return rows.withColumns(texts) if texts else rows


def _write_blocks(
    scratch: Path, wanted: Collection[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Writes a file for each block of the wanted files. The last two columns name each row's file and block."""
    for (uri, start), parts in groupby(chain.from_iterable(map(_split_by_block, batches)), itemgetter(0)):
        location = location_of(uri)
        name = ""
        rows = 0
        if location in wanted:
            name = uuid4().hex
            rows = write_spark_rows(scratch / name, (batch for _, batch in parts))
        yield pa.record_batch({"location": [location], "start": [start], "name": [name], "rows": [rows]})


def _split_by_block(batch: pa.RecordBatch) -> Iterator[tuple[tuple[str, int], pa.RecordBatch]]:
    *_, uris, starts = batch.columns
    ends = {end for column in (uris, starts) for end in pc.run_end_encode(column).run_ends.tolist()}
    rows = batch.select(range(batch.num_columns - 2))
    first = 0
    for end in sorted(ends):
        yield (uris[first].as_py(), starts[first].as_py()), rows[first:end]
        first = end


def write_spark_rows(path: Path, batches: Iterator[pa.RecordBatch]) -> int:
    """Writes one or more batches from Spark as a Parquet file, and returns the number of rows."""
    first = next(batches)
    rows = 0
    # Spark gives times in the session's zone, but an instant must become the same text under any zone.
    schema = pa.schema(
        field.with_type(pa.timestamp("us", field.type.tz and "UTC"))
        if pa.types.is_timestamp(field.type)
        else field
        for field in first.schema
    )
    with parquet_writer(path, schema, use_dictionary=False, write_statistics=False) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch.cast(schema))
            rows += batch.num_rows
    return rows
