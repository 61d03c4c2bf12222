"""Opening the files that are due, and the checks of their columns that come before any row is read."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from clickcross.common.columns import name_key, require_column
from clickcross.common.errors import InputError
from clickcross.common.parquet import opened
from clickcross.common.paths import is_remote
from clickcross.etl.ingest.deliveries import Deliveries, Delivery
from clickcross.etl.ingest.load.corrupt_files import (
    CorruptFile,
    CorruptFilesError,
    catch_corrupt_file,
    require_no_corrupt_files,
)
from clickcross.etl.ingest.load.fragments import Fragment
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.plan import delivery_of
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.readers.base import FilePart, LogFile
from clickcross.etl.readers.compression import is_compressed
from clickcross.etl.readers.splitting import TextSplit
from clickcross.etl.spark.tasks import run_tasks
from clickcross.features.parsing.values import text_type
from clickcross.features.source import Source

# Opening JSON Lines reads all of it, so tasks open the files that are larger than this.
DRIVER_BYTES = 16 << 20


class DueFile(NamedTuple):
    """An opened log file that is about to be read."""

    file: SourceFile
    delivery: Delivery
    fragments: list[Fragment]
    # Files that list, as `new_row`, the rows that keep their stored values and so skip the SQL step.
    withheld: Sequence[Path] = ()

    @property
    def name(self) -> str:
        return self.file.name


def open_due_files(
    files: Sequence[SourceFile], logs: LogConfig, known_columns: Iterable[str] = ()
) -> list[DueFile]:
    """Opens the files, and gives their columns the spellings of `known_columns` or of an earlier file.

    Raises:
        CorruptFilesError: Some cannot be opened.
    """
    source = logs.source
    spellings = dict.fromkeys([*known_columns, *(logs.expected_columns if source.sql else ())])
    due = []
    for file, fragments in zip(files, _open_all(files, logs), strict=True):
        if fragments:
            log = fragments[0].log.with_spellings(list(spellings), source.sql or "")
            fragments = [fragment._replace(log=log) for fragment in fragments]
            spellings |= dict.fromkeys(log.columns)
        due_file = DueFile(file, delivery_of(file, source), fragments)
        due_file.delivery.ends_whole = _ends_with_whole_row(due_file)
        due_file.delivery.tables = logs.tables.versions_on(file.day)
        due.append(due_file)
    return due


def fragments_of(file: SourceFile, log: LogFile, parts: Sequence[FilePart] = ()) -> list[Fragment]:
    """Divides an opened file into the fragments that tasks can read independently: these parts, or its own."""
    return [
        Fragment(file.name, log, file.day, round(file.size * (part.share if part else 1)), part)
        for part in parts or log.parts()
    ]


def fragments_in(due: Sequence[DueFile]) -> list[Fragment]:
    """Returns the fragments of all these files, in order."""
    return [fragment for due_file in due for fragment in due_file.fragments]


def opened_logs(due: Sequence[DueFile]) -> list[LogFile]:
    """Returns the distinct readers of these files' fragments."""
    return list({id(fragment.log): fragment.log for fragment in fragments_in(due)}.values())


def require_columns(record: Deliveries, due: Sequence[DueFile], logs: LogConfig) -> None:
    """Checks that the files have the columns that the config names.

    Raises:
        CorruptFilesError: Some lack the label or the time, or have a column of another type than the stored one.
        InputError: No file, old or new, has a column that a feature reads.
    """

    def check(log: LogFile) -> None:
        for column in logs.source.roles:
            log.require_scalar(column)
        merged_columns(record.columns, [log])

    require_no_corrupt_files(
        catch_corrupt_file(due_file.name, partial(check, log))
        for due_file in due
        for log in opened_logs([due_file])
    )
    readers = opened_logs(due)
    if not readers:
        return
    columns = list(merged_columns(record.columns, readers))
    where = readers[0].where if len(readers) == 1 else "the logs"
    if logs.source.sql:
        where = "the result of source.sql"
    for column in logs.feature_columns:
        require_column(column, columns, where)


def require_same_width(record: Deliveries, due: Sequence[DueFile], source: Source) -> None:
    """Checks that files without a header are equally wide: one column more would shift the others unnoticed."""
    headerless = [
        (due_file.name, log) for due_file in due for log in opened_logs([due_file]) if log.is_positional
    ]
    if not headerless:
        return
    has_stored_width = not source.sql and bool(record.files.keys() - {due_file.name for due_file in due})
    _, first_log = headerless[0]
    width = len(record.columns if has_stored_width else first_log.columns)
    mismatched = [
        CorruptFile(
            name, f"{log.path} has no header and {len(log.columns)} columns, but the other logs have {width}."
        )
        for name, log in headerless
        if len(log.columns) != width
    ]
    if mismatched:
        # Among new files alone, nothing says which width is right.
        raise CorruptFilesError(mismatched) if has_stored_width else InputError(mismatched[0].why)


def merged_columns(known: dict[str, str], logs: Sequence[LogFile]) -> dict[str, str]:
    """Returns the known columns and those of the files, each as first spelled, with its stored type.

    Raises:
        InputError: A column has two types, such as lists in one file and single values in another.
    """
    columns = dict(known)
    spellings = {name_key(name): name for name in known}
    # Columns of nulls come last, since they take whatever type the other files give them.
    fields = [(log, field) for log in logs for field in log.schema]
    for log, field in sorted(fields, key=lambda pair: pa.types.is_null(pair[1].type)):
        name = spellings.setdefault(name_key(field.name), field.name)
        stored_type = str(text_type(field.type))
        if columns.setdefault(name, stored_type) != stored_type and not pa.types.is_null(field.type):
            raise InputError(
                f"The column {name!r} holds {_describe_type(stored_type)} in {log.where}, but "
                f"{_describe_type(columns[name])} in other files. Deliver it in one form, or make it one with "
                "source.sql."
            )
    return columns


def _describe_type(stored_type: str) -> str:
    if stored_type.startswith("struct"):
        return f"records of {', '.join(re.findall(r'([^<, ]+): ', stored_type))}"
    return {"list": "lists", "map": "maps"}.get(stored_type.partition("<")[0], "single values")


def _open_all(files: Sequence[SourceFile], logs: LogConfig) -> list[list[Fragment]]:
    open_file = partial(_open_file, logs.source, logs.expected_columns)
    large = [file for file in files if _is_slow_to_open(file)]
    results = run_tasks("Opening", partial(_open_or_cut, logs.source, logs.expected_columns), large)
    TextSplit.scan_all(
        [result for result in results if isinstance(result, TextSplit)], partial(run_tasks, "Scanning")
    )
    by_tasks: dict[str, list[Fragment] | CorruptFile] = {}
    unsplit = []
    for file, result in zip(large, results, strict=True):
        if not isinstance(result, TextSplit):
            by_tasks[file.name] = result
        elif scanned := result.result():
            log, parts = scanned
            by_tasks[file.name] = fragments_of(file, log.with_constants(file.constants), parts)
        else:
            unsplit.append(file)
    by_tasks |= zip((file.name for file in unsplit), run_tasks("Opening", open_file, unsplit), strict=True)
    return require_no_corrupt_files(
        by_tasks[file.name] if file.name in by_tasks else open_file(file) for file in files
    )


def _is_slow_to_open(file: SourceFile) -> bool:
    is_local_parquet = file.path.suffix == ".parquet" and not is_remote(file.path)
    return file.size > DRIVER_BYTES and not (file.table or is_local_parquet)


def _open_or_cut(
    source: Source, expected: Sequence[str], file: SourceFile
) -> list[Fragment] | TextSplit | CorruptFile:
    split = catch_corrupt_file(file.name, partial(TextSplit.of, file.path, file.size, source, expected))
    return split or _open_file(source, expected, file)


def _open_file(source: Source, expected: Sequence[str], file: SourceFile) -> list[Fragment] | CorruptFile:
    return catch_corrupt_file(file.name, lambda: fragments_of(file, file.open(source, expected)))


def _ends_with_whole_row(due_file: DueFile) -> bool:
    """Only plain text needs a look at its end: a truncated compressed or columnar file cannot be read at all."""
    path = due_file.file.path
    size = due_file.file.size
    if not any(log.is_text for log in opened_logs([due_file])) or is_compressed(path):
        return bool(size)
    with opened(path) as file:
        return b"\n" in file.read_at(2, max(size - 2, 0))
