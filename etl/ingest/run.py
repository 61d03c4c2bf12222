"""One run of ingest: plans, commits the due files, and sums up what happened."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from clickcross.common.batching import batches_of
from clickcross.etl.ingest.commit import finish_commit
from clickcross.etl.ingest.deliveries import Deliveries, Delivery
from clickcross.etl.ingest.held_files import explain_hold
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.migration import format_1_files_to_index, index_format_1_files
from clickcross.etl.ingest.plan import (
    REMOVED,
    UNCOVERED,
    DateRange,
    PlannedFile,
    is_retracted,
    list_files,
    plan_files,
)
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.stale_rows import require_none_blocked
from clickcross.etl.ingest.transaction import IngestTransaction
from clickcross.etl.storage.warehouse import Warehouse

log = logging.getLogger(__name__)

# A kill loses at most this much work.
COMMIT_BYTES = 64 << 30
COMMIT_FILES = 1000


@dataclass(frozen=True)
class IngestSummary:
    """What one ingest did. The rows read are `rows`, `rejected`, `filtered` and `duplicates` together.

    Attributes:
        files: The number of files read.
        rows: The rows that went into `events`.
        rejected: The rows that went into `rejects`.
        filtered: The rows that the SQL step, `forget` or the retention left out.
        duplicates: The rows whose `source.unique` id their day had already.
        days: The days that got rows.
        tables: The version of each side table that the last file was joined with.
        waiting: What each file that has not arrived yet is waiting for.
        held: Why each held file is kept out, and what to do about it.
        alarming: The held files that are recent enough to raise an alarm.
    """

    files: int = 0
    rows: int = 0
    rejected: int = 0
    filtered: int = 0
    duplicates: int = 0
    days: list[str] = field(default_factory=list)
    tables: dict[str, str] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    alarming: list[str] = field(default_factory=list)


def ingest(warehouse: Warehouse, logs: LogConfig, dates: DateRange, force: bool = False) -> IngestSummary:
    """Ingests the files of these dates that are new or changed. A changed file replaces its earlier rows.

    Args:
        force: Also read the files that are unchanged or held.

    Raises:
        InputError: The config does not fit the logs, or some stale rows cannot be rebuilt.
    """
    before = finish_commit(warehouse)
    listed = list_files(logs, warehouse.path)
    planned = plan_files(before, logs, listed, dates, force)
    after = _commit_due_files(
        warehouse, logs, before, planned, listed, _lapsed_holds(before, planned, listed)
    )
    after = _reread_orphaned_files(warehouse, logs, after, listed)
    require_none_blocked(
        entry for entry in planned if entry.file.name in after.files and entry.freshness != UNCOVERED
    )

    listed_names = {file.name for file in listed}
    newest = after.files.candidates(lambda summary: summary.sequence > before.sequence)
    ingested = [
        delivery
        for name, delivery in newest.items()
        if delivery.sequence > before.sequence and name in listed_names
    ]
    _warn_of_rows_left_out(warehouse, ingested)
    _warn_of_missing_forgotten_columns(warehouse, after, ingested)
    waiting = {
        file.name: freshness.why
        for file, freshness, _ in planned
        if freshness.state == "waiting" and dates.contains(file.day)
    }
    if waiting and not after.files:
        log.info("No log has arrived yet. %s is waiting: %s.", *next(iter(waiting.items())))
    return _summarize(before, after, ingested, waiting, dates)


def _lapsed_holds(record: Deliveries, planned: list[PlannedFile], listed: list[SourceFile]) -> list[str]:
    """Returns the held files that are gone, or that are again as they were ingested."""
    not_fresh = {entry.file.name for entry in planned}
    still_held = {
        file.name
        for file in listed
        if file.name in record.holds and (file.name in not_fresh or is_retracted(file, record))
    }
    return [name for name in record.holds if name not in still_held]


def _commit_due_files(
    warehouse: Warehouse,
    logs: LogConfig,
    record: Deliveries,
    planned: list[PlannedFile],
    listed: list[SourceFile],
    lapsed_holds: Sequence[str] = (),
) -> Deliveries:
    """Applies the plan, in as many commits as its size calls for, and returns the new record."""
    due = [entry.file for entry in planned if entry.should_read]
    needs_keys = logs.source.sql and format_1_files_to_index(record, logs, listed)
    has_absent_files = any(entry.freshness in (REMOVED, UNCOVERED) for entry in planned)
    if not (due or lapsed_holds or needs_keys or has_absent_files):
        return record
    for files in batches_of(due, lambda file: file.size, COMMIT_BYTES, COMMIT_FILES):
        transaction = IngestTransaction(warehouse, logs, record, planned, listed)
        for name in lapsed_holds:
            transaction.after.holds.pop(name, None)
        index_format_1_files(warehouse, transaction.after, logs, listed)
        record = transaction.commit(files)
    return record


def _reread_orphaned_files(
    warehouse: Warehouse, logs: LogConfig, record: Deliveries, listed: list[SourceFile]
) -> Deliveries:
    """Reads the files again that lost rows as duplicates of rows that have since been replaced."""
    orphaned = {name for group in record.files.groups() if group.orphaned for name in group.versions}
    if not orphaned:
        return record
    planned = plan_files(record, logs, listed, DateRange())
    due = [entry for entry in planned if entry.file.name in orphaned and entry.should_read]
    return _commit_due_files(warehouse, logs, record, due, listed) if due else record


def _warn_of_rows_left_out(warehouse: Warehouse, ingested: list[Delivery]) -> None:
    for delivery in ingested:
        name = delivery.name
        if not (delivery.rows or delivery.filtered or delivery.duplicates or delivery.expired):
            log.warning("%s holds no rows.", name)
        if expired := delivery.expired.total():
            log.warning("%s: %d rows are past retention.events, and are left out.", name, expired)
        if delivery.rejected:
            log.warning("%s: %d bad rows went to %s.", name, delivery.rejected, warehouse.rejects.path)


def _warn_of_missing_forgotten_columns(
    warehouse: Warehouse, record: Deliveries, ingested: list[Delivery]
) -> None:
    """A column that was renamed would let the values in that `forget` keeps out."""
    if not ingested:
        return
    for column in warehouse.forgotten().columns:
        mask = record.column_mask([column])
        if lacking := [
            delivery.name for delivery in ingested if delivery.rows and not delivery.present & mask
        ]:
            log.warning(
                "%s has no column %r. If it was renamed, run `forget` again with the new name.",
                lacking[0],
                column,
            )


def _summarize(
    before: Deliveries, after: Deliveries, ingested: list[Delivery], waiting: dict[str, str], dates: DateRange
) -> IngestSummary:
    holds = {
        name: hold
        for name, hold in after.open_holds().items()
        if not hold.days or any(map(dates.contains, hold.days))
    }
    # An alarm lasts until later logs come in, as that of a quarantined day does.
    last_delivery = max(summary.sequence for summary in after.files.summaries())
    alarm_from = min(before.sequence + 1, last_delivery)
    return IngestSummary(
        files=len(ingested),
        rows=sum(delivery.rows for delivery in ingested),
        rejected=sum(delivery.rejected for delivery in ingested),
        filtered=sum(delivery.filtered + delivery.expired.total() for delivery in ingested),
        duplicates=sum(delivery.duplicates.total() for delivery in ingested),
        days=sorted({day for delivery in ingested for day in delivery.days}),
        tables=max(ingested, key=lambda delivery: delivery.name).tables if ingested else {},
        waiting=waiting,
        held={name: explain_hold(name, hold) for name, hold in holds.items()},
        alarming=[name for name, hold in holds.items() if hold.sequence >= alarm_from],
    )
