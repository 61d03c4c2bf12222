"""What ingest has to do, and every check that can be made before it reads the rows."""

import re
from collections.abc import Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from clickcross.etl import spark
from clickcross.etl.arrival import Arrival
from clickcross.etl.deliveries import Deliveries, Delivery
from clickcross.etl.discovery import SourceFile, SourcePath
from clickcross.etl.ingest_task import Piece
from clickcross.etl.need import FORCED, FRESH, Need
from clickcross.etl.side_tables import Side, SideTables
from clickcross.features.columns import name_key, require_column
from clickcross.features.errors import InputError
from clickcross.features.fingerprint import fingerprint
from clickcross.features.formats.base import LogFile
from clickcross.features.order import span_of
from clickcross.features.settings import as_timedelta
from clickcross.features.source import Source
from clickcross.features.values import text_type

REMOVED = Need("stale", "its table has removed it")
# Opening JSON Lines reads all of it, so tasks open the files that are larger than this.
DRIVER_BYTES = 16 << 20


class Logs(NamedTuple):
    """All that the config says about the logs."""

    source: Source
    path: SourcePath
    tables: SideTables
    arrival: Arrival
    # The columns that the features read.
    needed: Sequence[str]

    @property
    def names(self) -> list[str]:
        """Those by which to recognise a header."""
        return [*self.source.roles, *self.needed, *re.findall(r"[^\W\d]\w*", self.source.sql or "")]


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
    settings = source.model_dump(exclude={"path", "max_reject_share", "label_delay"}, exclude_defaults=True)
    return Delivery(
        name=file.name,
        size=file.size,
        modified_ns=file.modified_ns,
        table=file.table,
        revision=file.revision,
        day=file.day and str(file.day),
        meaning=source.meaning(),
        reading=fingerprint(settings, file.day),
    )


def plan_files(
    held: Deliveries, logs: Logs, warehouse: Path, span: Span, force: bool = False
) -> list[PlannedFile]:
    """Every file that the source path covers, with its need. One outside the span is never due."""
    found = [file for file in logs.path.files(skip=warehouse) if not logs.arrival.is_marker(file)]
    if not found and not any(map(logs.path.covers, held.files)):
        raise logs.path.missing()
    present = {file.name for file in found}
    removed = [
        was
        for name, was in held.files.items()
        if name not in present and was.table and logs.path.is_table(was.table)
    ]
    _require_one_source(held, logs, present | {was.name for was in removed})
    waiting, planned, unripe = logs.arrival.waiting(found), [], _joined_unripe(held, logs.source)
    for file in found:
        was, now, sides = held.files.get(file.name), delivery_of(file, logs.source), logs.tables.on(file.day)
        if file.name in held.retracted and held.retracted[file.name].version == now.version:
            continue
        need = _change(was, now, sides, file.name in unripe)
        if was and need == FRESH and force and any(map(span.holds, was.days)):
            need = FORCED
        lacking = [name for name, side in sides.items() if not side.files]
        # Rows read under other settings must not stay beside these, whatever their day.
        if need.due and was and was.meaning != now.meaning:
            if lacking:
                raise InputError(
                    f"{file.name} must be read again, but {lacking[0]!r} has no file for {file.day}."
                )
        elif need.due and lacking:
            need = Need("waiting", f"the table {lacking[0]!r} has no file for {file.day}")
        elif need.due and need != FORCED:
            if file.name in waiting:
                need = Need("waiting", waiting[file.name])
            elif not span.holds(file.day):
                need = Need("waiting", "it is outside the dates asked for")
        planned.append(PlannedFile(file, need))
    # A removed file's rows may have moved to one that has to wait.
    postponed = {file.day for file, need in planned if need.state == "waiting"}
    for was in removed:
        day = date.fromisoformat(was.day) if was.day else None
        if day not in postponed or was.meaning != logs.source.meaning():
            planned.append(PlannedFile(SourceFile(was.name, Path(was.name), 0, 0, day, {}), REMOVED))
    return planned


def _change(was: Delivery | None, now: Delivery, sides: dict[str, Side], unripe: bool) -> Need:
    if was is None:
        return Need("missing", "it is new")
    if was.reading != now.reading:
        return Need("stale", "the source settings changed")
    if was.version != now.version:
        return Need("stale", "it was delivered again")
    if was.orphaned:
        return Need("stale", "rows that it repeated were replaced")
    # An undated table's newer version would bring the future into old rows. It only serves their late clicks.
    for name, side in sides.items():
        if side.files and side.version != was.tables[name] and (side.dated or unripe):
            return Need("stale", f"the table {name!r} changed")
    return FRESH


def _joined_unripe(held: Deliveries, source: Source) -> set[str]:
    """The files whose clicks could still arrive when they were read."""
    delay, newest = span_of(as_timedelta(source.label_delay)), dict[int, int]()
    so_far = 0
    for was in sorted(held.files.values(), key=lambda was: was.sequence):
        newest[was.sequence] = so_far = max(so_far, was.newest_order)
    return {name for name, was in held.files.items() if was.newest_order + delay > newest[was.sequence]}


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


class DueFile(NamedTuple):
    file: SourceFile
    delivery: Delivery
    pieces: list[Piece]


def pieces_of(file: SourceFile, log: LogFile) -> list[Piece]:
    return [
        Piece(file.name, log, file.day, round(file.size * (part.share if part else 1)), part)
        for part in log.parts()
    ]


def _opened(source: Source, names: Sequence[str], file: SourceFile) -> list[Piece]:
    return pieces_of(file, file.open(source, names))


def open_due(held: Deliveries, planned: Sequence[PlannedFile], logs: Logs) -> list[DueFile]:
    files, due = [file for file, need in planned if need.due and need != REMOVED], []
    opening = partial(_opened, logs.source, logs.names)
    large = [file for file in files if file.size > DRIVER_BYTES and not file.delta]
    pieces = dict(zip((file.name for file in large), spark.run_tasks("Opening", opening, large), strict=True))
    for file in files:
        delivery = delivery_of(file, logs.source)
        delivery.tables = {name: side.version for name, side in logs.tables.on(file.day).items()}
        due.append(DueFile(file, delivery, pieces[file.name] if file.name in pieces else opening(file)))
    if not logs.source.header:
        others_stay = not logs.source.sql and held.files.keys() - {one.file.name for one in due}
        _require_same_width(logs_of(due), len(held.columns) if others_stay else 0)
    return due


def logs_of(due: Sequence[DueFile]) -> list[LogFile]:
    return [one.pieces[0].log for one in due if one.pieces]


def require_columns(held: Deliveries, due: Sequence[DueFile], logs: Logs) -> None:
    opened = logs_of(due)
    for log in opened:
        for column in logs.source.roles:
            log.require_plain(column)
    columns = list(merged_columns(held.columns, opened))
    where = (
        "the result of source.sql" if logs.source.sql else opened[0].where if len(opened) == 1 else "the logs"
    )
    for column in logs.needed if opened else ():
        require_column(column, columns, where)


def merged_columns(known: dict[str, str], logs: Sequence[LogFile]) -> dict[str, str]:
    columns = dict(known)
    spellings = {name_key(name): name for name in known}
    # A column of nulls has whatever type the others give it.
    fields = [(log, field) for log in logs for field in log.schema]
    for log, field in sorted(fields, key=lambda pair: pa.types.is_null(pair[1].type)):
        name, kind = spellings.setdefault(name_key(field.name), field.name), str(text_type(field.type))
        if columns.setdefault(name, kind) != kind and not pa.types.is_null(field.type):
            raise InputError(
                f"The column {name!r} is {kind} in {log.where}, but {columns[name]} in other files."
            )
    return columns


def _require_same_width(logs: Sequence[LogFile], width: int) -> None:
    """Without names, a column more or less would shift the others unnoticed."""
    for log in (log for log in logs if log.is_positional):
        width = width or len(log.columns)
        if len(log.columns) != width:
            raise InputError(
                f"{log.path} has no header and {len(log.columns)} columns, but the other logs have {width}."
            )
