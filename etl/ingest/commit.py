"""Committing staged rows and their record to `events`, and bringing `rejects` in step afterwards."""

from collections.abc import Collection

import pyarrow as pa

from clickcross.common.errors import ClickcrossError
from clickcross.common.paths import sync
from clickcross.etl.ingest.deliveries import Deliveries, Delivery
from clickcross.etl.ingest.load.event_files import rewrite_files
from clickcross.etl.ingest.load.rejected_rows import REJECT_SCHEMA
from clickcross.etl.ingest.load.staging import StagedEvents
from clickcross.etl.ingest.load.task import events_schema
from clickcross.etl.storage.warehouse import Warehouse


def commit_events(
    warehouse: Warehouse, before: Deliveries, after: Deliveries, staged: StagedEvents | None = None
) -> Deliveries:
    """Replaces the staged files' old rows, and removes those of the files that `after` lacks, in one commit.

    Returns:
        The committed record.

    Raises:
        ClickcrossError: The table's record is no longer `before`.
    """
    snapshot = warehouse.events.snapshot()
    if Deliveries.of(snapshot) != before:
        raise ClickcrossError("`events` changed while this command ran. Run it again.")
    staged = staged or StagedEvents({}, [], before.columns, events_schema(pa.schema([])))
    gone = {name for name in after.files.differing_from(before.files) if name not in after.files}
    replaced = gone | {name for name in staged.deliveries if name in before.files}
    after = _next_record(before, after, staged, replaced)

    stored = snapshot.files()
    days = sorted({day for name in replaced for day in before.files[name].days})
    single_files = [[path] for day in days for path in stored[day]]
    kept, removed = rewrite_files(warehouse.events, snapshot.schema, single_files, replaced)
    changed = after.files.differing_from(before.files)
    if key_files := after.key_files(changed) - before.key_files(changed):
        sync([*(warehouse.row_keys / name for name in key_files), warehouse.row_keys])
    after.commit(snapshot, staged.schema, [*kept, *staged.files], removed)
    return finish_commit(warehouse)


def finish_commit(warehouse: Warehouse) -> Deliveries:
    """Commits to `rejects` what the last commit to `events` lists, and returns the record of that commit.

    Commands that write call it first, in case the previous one was killed between the two commits.
    """
    events = warehouse.events.snapshot()
    record = Deliveries.of(events)
    rejects = warehouse.rejects.snapshot()
    wanted = {file.path: file for summary in record.files.summaries() for file in summary.rejects}
    listed = set(rejects.files()[""])
    if events.sequence and (wanted.keys() != listed or rejects.version < 0):
        added = [file for path, file in wanted.items() if path not in listed]
        warehouse.rejects.commit(REJECT_SCHEMA, added, listed - wanted.keys())
    return record


def _next_record(
    before: Deliveries, after: Deliveries, staged: StagedEvents, replaced: Collection[str]
) -> Deliveries:
    """Returns a copy of `after` with the staged files in it."""
    after = after.draft()
    after.columns = staged.columns
    after.sequence = before.sequence + 1
    # Rows that were skipped as duplicates of the replaced rows may be the only copies from here on.
    changed = [
        name for name in replaced if not _gives_same_rows(before.files[name], staged.deliveries.get(name))
    ]
    changed_days = {day for name in changed for day in before.files[name].days}
    same_days = after.files.candidates(lambda summary: not changed_days.isdisjoint(summary.days_read))
    for name, delivery in same_days.items():
        if not changed_days.isdisjoint(delivery.duplicates):
            after.editable(name).orphaned = True
    for name, delivery in staged.deliveries.items():
        after.files[name] = delivery.model_copy(update={"sequence": after.sequence})
        after.files[name].release_if_expired()
    after.retracted = {
        name: delivery for name, delivery in after.retracted.items() if name not in after.files
    }
    return after


def _gives_same_rows(previous: Delivery, current: Delivery | None) -> bool:
    return (
        current is not None
        and current.version == previous.version
        and current.tables == previous.tables
        and current.reading == previous.reading
        and current.signature == previous.signature
    )
