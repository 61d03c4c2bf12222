"""Ingest: keeps the `events` table in step with the log files."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from clickcross.etl.deliveries import Deliveries
from clickcross.etl.duplicates import deduplicated
from clickcross.etl.events_writer import settled, write_events
from clickcross.etl.ingest_plan import (
    REMOVED,
    DueFile,
    Logs,
    PlannedFile,
    Span,
    delivery_of,
    open_due,
    plan_files,
    require_columns,
)
from clickcross.etl.query import queried
from clickcross.etl.warehouse import Warehouse
from clickcross.features.errors import InputError, suggestion
from clickcross.features.files import located

log = logging.getLogger(__name__)

# A kill loses at most this much work.
COMMIT_BYTES = 64 << 30
COMMIT_FILES = 1000


@dataclass(frozen=True)
class Ingested:
    # The rows read are `rows`, `rejected`, `filtered` and `duplicates` together.
    files: int = 0
    rows: int = 0
    rejected: int = 0
    filtered: int = 0
    duplicates: int = 0
    days: list[str] = field(default_factory=list)
    # The version of each side table that the last file was joined with.
    tables: dict[str, str] = field(default_factory=dict)
    # What each file that has not arrived yet is waiting for.
    waiting: dict[str, str] = field(default_factory=dict)


def ingest(warehouse: Warehouse, logs: Logs, span: Span, force: bool = False) -> Ingested:
    """Brings in the files that are new or changed. A changed file replaces the rows it gave before."""
    held, source = settled(warehouse), logs.source
    planned = plan_files(held, logs, warehouse.path, span, force)
    held = _write_due(warehouse, logs, held, planned)
    if renamed := _renamed(held, {file.name for file, _ in planned}):
        held = write_events(warehouse, source, held, drop=renamed)
    # Log rotation must not bring back the rows of a retracted file.
    unwanted = {delivery.content for delivery in held.retracted.values() if delivery.content}
    if returned := [delivery for delivery in held.files.values() if delivery.content in unwanted]:
        held = write_events(warehouse, source, held, retract=returned)
    if orphans := {name for name, delivery in held.files.items() if delivery.orphaned}:
        again = [one for one in plan_files(held, logs, warehouse.path, Span()) if one.file.name in orphans]
        held, planned = _write_due(warehouse, logs, held, again), planned + again
    held.require_no_twins()
    names = dict.fromkeys(file.name for file, need in planned if need.due)
    read = [held.files[name] for name in names if name in held.files]
    for delivery in read:
        if not (delivery.rows or delivery.filtered or delivery.duplicates):
            log.warning("%s holds no rows.", delivery.name)
        if delivery.rejected:
            log.warning(
                "%s: %d bad rows went to %s.", delivery.name, delivery.rejected, warehouse.rejects.path
            )
    waiting = {
        file.name: need.why for file, need in planned if need.state == "waiting" and span.holds(file.day)
    }
    if waiting and not held.files:
        log.info("No log has arrived yet. %s is waiting: %s.", *next(iter(waiting.items())))
    return Ingested(
        files=len(read),
        rows=sum(one.rows for one in read),
        rejected=sum(one.rejected for one in read),
        filtered=sum(one.filtered for one in read),
        duplicates=sum(one.duplicates.total() for one in read),
        days=sorted({day for delivery in read for day in delivery.days}),
        tables=read[-1].tables if read else {},
        waiting=waiting,
    )


def _write_due(warehouse: Warehouse, logs: Logs, held: Deliveries, planned: list[PlannedFile]) -> Deliveries:
    source, removed = logs.source, [file.name for file, need in planned if need == REMOVED]
    try:
        due = open_due(held, planned, logs)
        if not source.sql:
            require_columns(held, due, logs)
        for batch in _commit_batches(due) if due or not removed else [[]]:
            with warehouse.scratch() as scratch:
                if source.sql:
                    batch = queried(batch, logs, warehouse.rejects, scratch)
                    require_columns(held, batch, logs)
                if source.unique:
                    going = [*removed, *(one.file.name for one in batch)]
                    batch = deduplicated(batch, source, warehouse.events, going, scratch)
                held, removed = write_events(warehouse, source, held, batch, drop=removed), []
    except InputError as error:
        if held.files and any(str(file.path) in str(error) for file, need in planned if need.due):
            raise InputError(
                f"{error} To go on without a file: `clickcross ingest --retract FILE`."
            ) from None
        raise
    return held


def retract(warehouse: Warehouse, logs: Logs, patterns: Sequence[str]) -> list[str]:
    """Removes the rows of the files named, by path or glob, and keeps those files out until they change."""
    held = settled(warehouse)
    found = {file.name: file for file in logs.path.files(skip=warehouse.path)}
    known = dict(held.files)
    for name, file in found.items():
        # The file as it is now is what stays out, and so do the rows that it gave.
        known[name] = delivery_of(file, logs.source)
        known[name].content = held.files[name].content if name in held.files else 0
    names = set()
    for pattern in patterns:
        matches = {name for name in known if name == pattern or fnmatchcase(name, pattern)}
        matches |= {name for name, file in found.items() if file.path.resolve() == located(pattern).resolve()}
        if not matches:
            raise InputError(f"No log file is named {pattern}. {suggestion(pattern, known)}")
        names |= matches
    write_events(warehouse, logs.source, held, retract=[known[name] for name in sorted(names)])
    return sorted(names)


def _commit_batches(due: list[DueFile]) -> Iterator[list[DueFile]]:
    start = size = 0
    for end, one in enumerate(due, 1):
        size += one.file.size
        if size >= COMMIT_BYTES or end - start == COMMIT_FILES or end == len(due):
            yield due[start:end]
            start, size = end, 0


def _renamed(held: Deliveries, present: set[str]) -> list[str]:
    """Files that are gone, whose very rows came in again under another name: moved, or compressed."""
    gone = []
    for twins in held.twins():
        kept = [name for name in twins if name in present] or twins[:1]
        gone += [name for name in twins if name not in kept]
    return gone
