"""The Parquet files of `events`: writing rows into their days, and rewriting files without some of their rows."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date
from functools import partial
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clickcross.common.columns import DAY, FILE, ORDER, ROW, TIME, name_key
from clickcross.common.dictionaries import ENCODED, encode_texts, has_repeats, without_unused
from clickcross.common.parquet import parquet_file, parquet_writer
from clickcross.common.paths import start_sync
from clickcross.common.row_groups import row_groups
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.storage.table import DataFile, Table

# Row groups are the unit of work downstream, so they must be many.
GROUP_ROWS = 262_144
MAX_BUFFERED_BYTES = 128 << 20
MAX_OPEN_FILES = 400
# These rise from row to row, so their differences pack into a few bits.
DELTA_ENCODED = (ROW, ORDER, TIME)


class _OpenFile(NamedTuple):
    path: str
    writer: pq.ParquetWriter
    context: ExitStack


class DayWriter:
    """Writes each row to a file of its own day, so a late row joins the day on which it happened."""

    def __init__(self, table: Table, schema: pa.Schema) -> None:
        self._table = table
        self._schema = schema.remove(schema.get_field_index(DAY))
        self._buffers = defaultdict[date, list[pa.RecordBatch]](list)
        self._buffered_bytes = defaultdict[date, int](int)
        self._open_files: dict[date, _OpenFile] = {}
        self._rows: dict[str, int] = {}

    @property
    def files(self) -> list[DataFile]:
        return [DataFile(path, rows) for path, rows in self._rows.items()]

    def write(self, batch: pa.RecordBatch) -> None:
        """Buffers the rows, and writes a row group for each day that has enough."""
        for day, rows in _split_by_day(batch):
            if sum(map(len, self._buffers[day])) + len(rows) > GROUP_ROWS * 1.2 and self._buffers[day]:
                self._flush_day(day)
            self._buffers[day].append(rows.drop_columns([DAY]))
            self._buffered_bytes[day] += batch.get_total_buffer_size() * len(rows) // len(batch)
            if sum(map(len, self._buffers[day])) >= GROUP_ROWS * 0.9:
                self._flush_day(day)
        # All days at once, since their slices of one batch share its memory.
        if sum(self._buffered_bytes.values()) > MAX_BUFFERED_BYTES:
            self.flush()

    def flush(self) -> None:
        """Writes all the buffered rows."""
        for day in list(self._buffers):
            self._flush_day(day)

    def close(self) -> None:
        """Closes the files, without flushing."""
        while self._open_files:
            _, file = self._open_files.popitem()
            file.context.close()

    def _flush_day(self, day: date) -> None:
        batches = self._buffers.pop(day)
        chunks = {name: [batch[name] for batch in batches] for name in self._schema.names}
        file = self._open_files.get(day) or self._open_file(day, chunks)
        rows = pa.table(
            [_joined(chunks[field.name], field.type) for field in file.writer.schema], self._schema.names
        )
        file.writer.write_table(rows, len(rows))
        self._rows[file.path] += len(rows)
        del self._buffered_bytes[day]

    def _open_file(self, day: date, chunks: dict[str, list[pa.Array]]) -> _OpenFile:
        """The first rows decide which texts get a dictionary."""
        if len(self._open_files) == MAX_OPEN_FILES:
            oldest = next(iter(self._open_files))
            self._open_files.pop(oldest).context.close()
        path = self._table.new_path(str(day))
        encoded = {name for name, (first, *_) in chunks.items() if first.type == ENCODED}
        unique = [
            name
            for name, (first, *_) in chunks.items()
            if first.type == pa.string() and not has_repeats(first)
        ]
        writer = parquet_writer(
            self._table.path / path,
            pa.schema(field.with_type(ENCODED) if field.name in encoded else field for field in self._schema),
            use_dictionary=[name for name in self._schema.names if name not in (*DELTA_ENCODED, *unique)],
            # A column that outgrew its dictionary would be hashed again by every stage that reads it.
            dictionary_pagesize_limit=16 << 20,
            column_encoding=dict.fromkeys(DELTA_ENCODED, "DELTA_BINARY_PACKED"),
            write_statistics=[FILE, *DELTA_ENCODED],
            store_schema=False,
            # LZ4 is quicker to read, but Spark before 3.5 cannot.
            compression="snappy",
            write_batch_size=8192,
        )
        context = ExitStack()
        # Runs once the writer has closed.
        context.callback(start_sync, self._table.path / path)
        self._open_files[day] = _OpenFile(path, context.enter_context(writer), context)
        self._rows[path] = 0
        return self._open_files[day]


@contextmanager
def day_writer(table: Table, schema: pa.Schema) -> Iterator[DayWriter]:
    """Yields a `DayWriter`, and flushes and closes it afterwards."""
    writer = DayWriter(table, schema)
    try:
        yield writer
        writer.flush()
    finally:
        writer.close()


def align_columns(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.Array]:
    """Yields the batch's columns in the schema's order, and nulls for those that it lacks."""
    columns = dict(zip(map(name_key, batch.schema.names), batch.columns, strict=True))
    for field in schema:
        column = columns.get(name_key(field.name))
        if column is None or column.null_count == len(batch):
            column = pa.nulls(len(batch), field.type)
        yield column


def rewrite_files(
    table: Table, schema: pa.Schema, bins: Sequence[list[str]], without: Collection[str] = ()
) -> tuple[list[DataFile], list[str]]:
    """Rewrites data files, to compact them or to remove rows. Commits nothing.

    Args:
        bins: Lists of data files of one day. Each list becomes one file.
        without: The log files whose rows are left out.

    Returns:
        The new files, and the paths of those that they replace.
    """
    results = run_tasks("Rewriting events", partial(_rewrite_bin, table, schema, set(without)), bins)
    added: list[DataFile] = []
    removed: list[str] = []
    for files, paths in zip(results, bins, strict=True):
        if files is not None:
            added += files
            removed += paths
    return added, removed


def _rewrite_bin(
    table: Table, schema: pa.Schema, without: set[str], paths: list[str]
) -> list[DataFile] | None:
    """Returns the new files, or None if the bin is one file that loses no row."""
    groups = row_groups(table.path / path for path in paths)
    log_names = {group: set(group.read([], [FILE])[FILE].dictionary.tolist()) for group in groups}
    if len(paths) == 1 and without.isdisjoint(chain(*log_names.values())):
        return None
    day = date.fromisoformat(table.partition_of(paths[0]))
    unwanted = pa.array(sorted(without), pa.string())
    with day_writer(table, schema) as writer:
        for group in groups:
            if log_names[group] <= without:
                continue
            with parquet_file(group.path) as file:
                for batch in file.iter_batches(row_groups=[group.position], use_threads=False):
                    kept = batch.filter(pc.invert(pc.is_in(batch[FILE], unwanted)))
                    kept = kept.append_column(DAY, pa.repeat(day, len(kept)))
                    writer.write(pa.record_batch(list(align_columns(kept, schema)), schema=schema))
    return writer.files


def _joined(chunks: list[pa.Array], data_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Returns a row group's column. Parquet stores a dictionary as it is, so that of other rows must not stay."""
    if data_type != ENCODED:
        return pa.chunked_array([chunk.cast(data_type) for chunk in chunks])
    encoded = [without_unused(chunk) if chunk.type == ENCODED else encode_texts(chunk) for chunk in chunks]
    return encoded[0] if len(encoded) == 1 else pa.concat_arrays(encoded)


def _split_by_day(batch: pa.RecordBatch) -> Iterator[tuple[date, pa.RecordBatch]]:
    steps = pc.pairwise_diff(batch[DAY].view(pa.int32())).fill_null(0).to_numpy()
    if (steps < 0).any():
        batch = batch.take(pc.sort_indices(batch[DAY]))
    start = 0
    for run in pc.value_counts(batch[DAY]).tolist():
        yield run["values"], batch.slice(start, run["counts"])
        start += run["counts"]
