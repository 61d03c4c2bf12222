"""Writes rows, atomically, as CSV, TSV, JSON lines, Parquet or a Delta table."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake

from clickcross.common.columns import find_column
from clickcross.common.errors import InputError
from clickcross.common.paths import atomically, children
from clickcross.etl.ingest.load.event_files import align_columns
from clickcross.etl.ingest.sql_step.schemas import spark_type
from clickcross.etl.storage.s3 import require_plain_url, storage_options
from clickcross.etl.storage.table import open_delta
from clickcross.features.parsing.values import as_text, is_list, text_type
from clickcross.serving.outputs import CLICK_OUTPUT

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}
FILE_SUFFIXES = ".parquet, .csv, .tsv or .jsonl (the last three also with .gz)"
Write = Callable[[pa.RecordBatch], None]
# Opens the output for a schema.
Writer = Callable[[pa.Schema], AbstractContextManager[Write]]


def writer_for(out: Path) -> Writer:
    """Returns the writer of scored rows to `out`, in the format that its suffix names.

    Raises:
        InputError: If the suffix is unknown, or `out` is a folder or table that must not be replaced.
    """
    suffix, compression = _suffixes(out)
    if (out / "_delta_log").is_dir():
        if CLICK_OUTPUT not in [field.name for field in open_delta(out).schema().fields]:
            raise InputError(f"--out would replace the table {out}, which holds no scores. Name a new one.")
    elif children(out) or (out.is_dir() and suffix not in ("", ".delta")):
        raise InputError(f"--out must name a new file or table, and {out} is a folder.")
    elif writer := file_writer_for(out):
        return writer
    elif compression or suffix not in ("", ".delta") or out.is_file():
        raise InputError(
            f"--out must end in {FILE_SUFFIXES}, or be a folder for a Delta table; not {out.name!r}."
        )
    require_plain_url(out)
    return lambda schema: _delta_writer(out, schema)


def file_writer_for(out: Path) -> Writer | None:
    """Returns the writer of the file format that the suffix names, or None if it names none."""
    suffix, compression = _suffixes(out)
    if suffix in SEPARATORS:
        return lambda schema: _text_writer(out, schema, SEPARATORS[suffix], compression)
    if suffix == ".jsonl":
        return lambda schema: _json_writer(out, compression)
    if suffix == ".parquet" and not compression:
        return lambda schema: _parquet_writer(out, schema)
    return None


def is_delimited(out: Path) -> bool:
    """Returns whether the suffix names CSV or TSV, which hold no lists."""
    return _suffixes(out)[0] in SEPARATORS


def _suffixes(out: Path) -> tuple[str, str | None]:
    """Returns the suffix of the format, and the compression if there is one."""
    compression = COMPRESSIONS.get(out.suffix.lower())
    return (out.with_suffix("") if compression else out).suffix.lower(), compression


@contextmanager
def _json_writer(out: Path, compression: str | None) -> Iterator[Write]:
    with atomically(out) as draft, pa.output_stream(str(draft), compression=compression) as stream:

        def write(batch: pa.RecordBatch) -> None:
            columns = [column if _is_json_type(column.type) else as_text(column) for column in batch.columns]
            stream.write(pl.DataFrame(pa.table(columns, batch.schema.names)).write_ndjson().encode())

        yield write


def _is_json_type(arrow_type: pa.DataType) -> bool:
    """Returns whether JSON has these values as they are: numbers, booleans, and lists of them."""
    if is_list(arrow_type):
        return _is_json_type(arrow_type.value_type)
    return pa.types.is_integer(arrow_type) or arrow_type in (pa.float32(), pa.float64(), pa.bool_())


@contextmanager
def _parquet_writer(out: Path, schema: pa.Schema) -> Iterator[Write]:
    with atomically(out) as draft, pq.ParquetWriter(draft, schema) as file:
        yield file.write_batch


@contextmanager
def _text_writer(out: Path, schema: pa.Schema, separator: str, compression: str | None) -> Iterator[Write]:
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        raise InputError(
            f"The column {nested[0]!r} holds lists or maps, so --out must be Parquet or a Delta table."
        )
    with atomically(out) as draft, pa.output_stream(str(draft), compression=compression) as stream:

        def write(batch: pa.RecordBatch, header: bool = False) -> None:
            texts = pl.DataFrame(pa.table([as_text(column) for column in batch.columns], schema.names))
            stream.write(texts.write_csv(separator=separator, include_header=header).encode())

        write(pa.RecordBatch.from_pylist([], schema), header=True)
        yield write


@contextmanager
def _delta_writer(out: Path, schema: pa.Schema) -> Iterator[Write]:
    """Collects the rows in a temporary file, and replaces any earlier scores in one commit."""
    types = [
        arrow_type if pa.types.is_nested(arrow_type) else spark_type(arrow_type)
        for arrow_type in schema.types
    ]
    stored = pa.schema(zip(schema.names, types, strict=True))
    with tempfile.TemporaryDirectory(prefix="clickcross-") as scratch:
        with _parquet_writer(draft := Path(scratch, "rows"), stored) as write:
            yield lambda batch: write(cast_to_schema(batch, stored))
        with pq.ParquetFile(draft) as file:
            rows = pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches())
            options = storage_options(out)
            write_deltalake(
                str(out), rows, mode="overwrite", schema_mode="overwrite", storage_options=options
            )


def cast_to_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns the batch with the schema's columns and types."""
    columns = zip(align_columns(batch, schema), schema.types, strict=True)
    return pa.record_batch(
        [
            as_text(column) if arrow_type == text_type(arrow_type) else column.cast(arrow_type, safe=False)
            for column, arrow_type in columns
        ],
        schema=schema,
    )


def require_no_outputs(outputs: Iterable[str], columns: Sequence[str], where: str) -> None:
    """Raises `InputError` if the rows to score already have a column that scoring would add."""
    for name in outputs:
        if find_column(name, columns):
            raise InputError(f"{where} has a column {name!r} already.")
