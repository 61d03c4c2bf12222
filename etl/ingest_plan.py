"""What ingest has to do, and every check that can be made before Spark starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl.deliveries import Deliveries
from clickcross.etl.discovery import SourceFile, SourcePath
from clickcross.etl.ingest_task import Piece
from clickcross.features.columns import find_column, require_column
from clickcross.features.errors import InputError
from clickcross.features.fingerprint import fingerprint
from clickcross.features.logfile import LogFile
from clickcross.features.source import Source
from clickcross.features.values import text_type

PARQUET_PIECE_ROWS = 1_000_000


@dataclass(frozen=True)
class DueFile:
    file: SourceFile
    log: LogFile

    def pieces(self) -> list[Piece]:
        """Text is read from its start, since a quoted value may hold line breaks; Parquet is shared out."""
        whole = Piece(self.file.name, self.log, self.file.day, self.file.size)
        if self.log.layout is not None:
            return [whole] if self.log.columns else []
        metadata, pieces, start, first_row, rows = pq.read_metadata(self.file.path), [], 0, 0, 0
        for end in range(1, metadata.num_row_groups + 1):
            rows += metadata.row_group(end - 1).num_rows
            if rows >= PARQUET_PIECE_ROWS or end == metadata.num_row_groups:
                size = self.file.size * rows // max(metadata.num_rows, 1)
                pieces.append(whole._replace(size=size, row_groups=range(start, end), first_row=first_row))
                start, first_row, rows = end, first_row + rows, 0
        return pieces


def reading_of(source: Source, file_day: date | None) -> str:
    return fingerprint(source.reading(), None if source.time else file_day)


def due_files(
    held: Deliveries, found: Sequence[SourceFile], source: Source, needed: Sequence[str]
) -> list[DueFile]:
    """The files that are new or changed, opened and checked. `needed` names the features' columns."""
    due = []
    for file in found:
        was = held.files.get(file.name)
        now = (file.size, file.modified_ns, reading_of(source, file.day))
        if was is None or (was.size, was.modified_ns, was.reading) != now:
            due.append(DueFile(file, LogFile.open(file.path, source, [source.label, *needed])))
    logs = [one.log for one in due if one.log.columns]
    for log in logs:
        for column in filter(None, [source.label, source.time]):
            log.require(column)
    if not source.header:
        _require_same_width(
            logs, held if len(due) < len(held.files.keys() | {file.name for file in found}) else None
        )
    columns = list(merged_columns(held.columns, logs))
    for column in needed if columns else ():
        require_column(column, columns, str(logs[0].path) if len(logs) == 1 else "the logs")
    return due


def merged_columns(known: dict[str, str], logs: Sequence[LogFile]) -> dict[str, str]:
    columns = dict(known)
    for log in logs:
        for field in log.schema:
            name, kind = find_column(field.name, columns) or field.name, str(text_type(field.type))
            if columns.setdefault(name, kind) != kind and not pa.types.is_null(field.type):
                raise InputError(
                    f"The column {name!r} is {kind} in {log.path}, but {columns[name]} in other files."
                )
    return columns


def _require_same_width(logs: Sequence[LogFile], held: Deliveries | None) -> None:
    """Without names, a column more or less would shift the others unnoticed."""
    widths = [len(held.columns)] if held and held.columns else []
    for log in (log for log in logs if log.layout):
        widths.append(len(log.columns))
        if widths[-1] != widths[0]:
            raise InputError(
                f"{log.path} has no header and {widths[-1]} columns, but the other logs have {widths[0]}."
            )


def require_covered(held: Deliveries, path: SourcePath) -> None:
    """Rows of a file that was archived stay. Rows of another source must not be mixed in unnoticed."""
    if strays := [name for name in held.files if not path.covers(name)]:
        more = f" and {len(strays) - 1} more files" if len(strays) > 1 else ""
        raise InputError(
            f"The warehouse holds rows of {strays[0]}{more}, which source.path no longer covers. Widen "
            "source.path to keep them, drop them with `clickcross ingest --retract`, or use another warehouse."
        )
