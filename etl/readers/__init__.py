"""Readers of log files. `init`, the ingest tasks and `score` all read through here, so they cannot disagree."""

from collections.abc import Sequence
from pathlib import Path

from clickcross.common.columns import first_repeat
from clickcross.common.errors import InputError
from clickcross.etl.readers.base import LogFile, explain_read_errors, not_text_error
from clickcross.etl.readers.columnar import Avro, Orc, Parquet
from clickcross.etl.readers.delimited import Delimited
from clickcross.etl.readers.json_records import JsonRecords
from clickcross.etl.readers.sparse import Sparse
from clickcross.etl.readers.text import TextFile, read_head
from clickcross.features.source import Source


def open_log(path: Path, source: Source, expected: Sequence[str]) -> LogFile:
    """Detects a file's format from its content, reads its column names, and returns a reader of its rows.

    Args:
        expected: Column names by which to recognise the header of a text file.

    Raises:
        InputError: The file is missing, corrupt, of no known format, or repeats a column name.
    """
    log = open_unscanned(path, source, expected)
    if isinstance(log, TextFile) and log.is_sparse:
        with explain_read_errors(path):
            log = log.with_scans([log.scan(None)])
    if repeated := first_repeat(log.columns):
        raise InputError(f"{path} has more than one column named {repeated!r}.")
    return log


def open_unscanned(path: Path, source: Source, expected: Sequence[str]) -> LogFile:
    """Like `open_log`, but reads no sparse text to its end. Such a reader lacks its columns until it is scanned."""
    with explain_read_errors(path):
        with path.open("rb") as file:
            magic = file.read(4)
        # A header could begin with these letters too.
        if magic.startswith(b"ORC") and (path.suffix.lower() == ".orc" or Orc.has_footer(path)):
            return Orc.open(path)
        if magic == b"PAR1":
            return Parquet.open(path)
        if magic == b"Obj\x01":
            return Avro.open(path)
        return _open_text(path, source, expected)


def _open_text(path: Path, source: Source, expected: Sequence[str]) -> LogFile:
    head = read_head(path, source.encoding)
    # Binary files and UTF-16 have a NUL in their first line. Further on, it is a value's padding.
    if b"\0" in head[:4096].lstrip(b"\xff\xfe\r\n").partition(b"\n")[0]:
        raise not_text_error(path)
    if JsonRecords.matches(path, head):
        return JsonRecords.open(path, head, source.encoding)
    if not source.separator and (sparse_format := Sparse.detect_format(path, head)):
        return Sparse.open(path, source, sparse_format)
    return Delimited.open(path, head, source, expected)
