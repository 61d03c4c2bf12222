"""Reading and writing Parquet files, on a local disk or on S3."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.common.errors import reading_stored
from clickcross.common.paths import is_remote, writing

FOOTERS_AT_ONCE = 16


def opened(path: Path) -> pa.NativeFile:
    """Returns the file opened for reading by Arrow."""
    return pa.PythonFile(path.open("rb"), "r") if is_remote(path) else pa.OSFile(str(path))


@contextmanager
def parquet_file(path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file that clickcross wrote. Raises `DamagedFile` if its footer is unreadable."""
    # Buffering ahead joins a row group's columns into a few requests.
    with opened(path) as file:
        with reading_stored(path):
            parquet = pq.ParquetFile(file, pre_buffer=is_remote(path), **options)
        yield parquet


def schema_as_text(schema: pa.Schema) -> str:
    """Returns the schema as Base64 text, to store in JSON."""
    return b64encode(schema.serialize()).decode()


def schema_of_text(text: str) -> pa.Schema:
    """Returns the schema that `schema_as_text` encoded."""
    return pa.ipc.read_schema(pa.py_buffer(b64decode(text)))


def read_footer(path: Path) -> pq.FileMetaData:
    """Returns a Parquet file's metadata."""
    with parquet_file(path) as file:
        return file.metadata


def map_footers[T](function: Callable[[Path, pq.FileMetaData], T], paths: Iterable[Path]) -> list[T]:
    """Returns `function` of each file and its metadata. Raises `DamagedFile` if one is missing or unreadable."""

    def read(path: Path) -> T:
        with reading_stored(path):
            footer = read_footer(path)
        return function(path, footer)

    # On S3, reading a footer is mostly waiting.
    with ThreadPoolExecutor(FOOTERS_AT_ONCE) as threads:
        return list(threads.map(read, paths))


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Returns the rows of a file that clickcross wrote. Raises `DamagedFile` if it is missing or unreadable."""
    with reading_stored(path), parquet_file(path) as file:
        return file.read(columns)


@contextmanager
def parquet_writer(path: Path, schema: pa.Schema, **options: Any) -> Iterator[pq.ParquetWriter]:
    """Opens a writer of a new Parquet file. A file on S3 is uploaded when the block ends."""
    with writing(path) as local, pq.ParquetWriter(local, schema, **options) as writer:
        yield writer


def write_parquet(path: Path, rows: pa.Table, **options: Any) -> None:
    """Writes a table as a new Parquet file, with the options of `pyarrow.parquet.ParquetWriter`."""
    with parquet_writer(path, rows.schema, **options) as writer:
        writer.write_table(rows)


def single_array(column: pa.ChunkedArray) -> pa.Array:
    """Returns a column as one array. Unlike `combine_chunks`, it does not copy a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
