"""What ingest has to do, and every check that can be made before Spark starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl.arrival import Arrival
from clickcross.etl.deliveries import Deliveries, Delivery
from clickcross.etl.discovery import SourceFile, SourcePath
from clickcross.etl.ingest_task import Piece
from clickcross.etl.need import FORCED, FRESH, Need
from clickcross.features.columns import find_column, require_column
from clickcross.features.errors import InputError
from clickcross.features.fingerprint import fingerprint
from clickcross.features.logfile import LogFile
from clickcross.features.source import Source
from clickcross.features.values import text_type

PARQUET_PIECE_ROWS = 1_000_000


class Logs(NamedTuple):
    """All that the config says about the logs."""

    source: Source
    path: SourcePath
    arrival: Arrival
    # The columns that the features read.
    needed: Sequence[str]


class Span(NamedTuple):
    """A range of days, both ends included."""

    first: date | None = None
    last: date | None = None

    def holds(self, day: date | str | None) -> bool:
        """A day that is not known may be in any span."""
        return day is None or str(self.first or date.min) <= str(day) <= str(self.last or date.max)


class PlannedFile(NamedTuple):
    file: SourceFile
    need: Need


def delivery_of(file: SourceFile, source: Source) -> Delivery:
    """A file's entry in the record, before its rows are counted."""
    return Delivery(
        name=file.name,
        size=file.size,
        modified_ns=file.modified_ns,
        day=file.day and str(file.day),
        meaning=source.meaning(),
        reading=fingerprint(source.model_dump(exclude={"path", "max_reject_share"}), file.day),
    )


def plan_files(
    held: Deliveries, logs: Logs, warehouse: Path, span: Span, force: bool = False
) -> list[PlannedFile]:
    """Every file that the source path covers, with its need. One outside the span is never due."""
    found = [file for file in logs.path.files(skip=warehouse) if not logs.arrival.is_marker(file)]
    if not found and not any(map(logs.path.covers, held.files)):
        raise logs.path.missing()
    _require_one_source(held, logs, {file.name for file in found})
    waiting, planned = logs.arrival.waiting(found), []
    for file in found:
        out = held.retracted.get(file.name)
        if out and (out.size, out.modified_ns) == (file.size, file.modified_ns):
            continue
        was, now = held.files.get(file.name), delivery_of(file, logs.source)
        if was is None:
            need = Need("missing", "it is new")
        elif was.reading != now.reading:
            need = Need("stale", "the source settings changed")
        elif (was.size, was.modified_ns) != (now.size, now.modified_ns):
            need = Need("stale", "it was delivered again")
        else:
            need = FORCED if force and any(map(span.holds, was.days)) else FRESH
        # Rows read under other settings must not stay beside these, whatever their day.
        if need.due and need != FORCED and not (was and was.meaning != now.meaning):
            if file.name in waiting:
                need = Need("waiting", waiting[file.name])
            elif not span.holds(file.day):
                need = Need("waiting", "it is outside the dates asked for")
        planned.append(PlannedFile(file, need))
    return planned


def _require_one_source(held: Deliveries, logs: Logs, present: set[str]) -> None:
    """Rows of a file that was archived stay. Rows of another source must not be mixed in unnoticed."""
    remedy = "drop them with `clickcross ingest --retract FILE`, or use another warehouse."
    for name, delivery in held.files.items():
        if not logs.path.covers(name):
            raise InputError(
                f"The warehouse holds rows of {name}, which source.path no longer covers. "
                f"Widen source.path to keep them, {remedy}"
            )
        if name not in present and delivery.meaning != logs.source.meaning():
            raise InputError(
                f"The label, time or time zone changed, and {name} is gone, so its rows cannot be read "
                f"again. Bring the file back, {remedy}"
            )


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


def open_due(held: Deliveries, planned: Sequence[PlannedFile], logs: Logs) -> list[DueFile]:
    """The due files, with their columns checked."""
    source = logs.source
    expected = [source.label, *logs.needed]
    due = [DueFile(file, LogFile.open(file.path, source, expected)) for file, need in planned if need.due]
    opened = [one.log for one in due if one.log.columns]
    for log in opened:
        for column in filter(None, [source.label, source.time]):
            log.require(column)
    if not source.header:
        others_stay = held.files.keys() - {one.file.name for one in due}
        _require_same_width(opened, len(held.columns) if others_stay else 0)
    columns = list(merged_columns(held.columns, opened))
    for column in logs.needed if columns else ():
        require_column(column, columns, str(opened[0].path) if len(opened) == 1 else "the logs")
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


def _require_same_width(logs: Sequence[LogFile], width: int) -> None:
    """Without names, a column more or less would shift the others unnoticed."""
    for log in (log for log in logs if log.layout):
        width = width or len(log.columns)
        if len(log.columns) != width:
            raise InputError(
                f"{log.path} has no header and {len(log.columns)} columns, but the other logs have {width}."
            )
