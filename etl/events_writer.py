"""Committing to the `events` table: the Spark jobs that write its files, and what follows the commit."""

from collections.abc import Sequence

import pyarrow as pa

from clickcross.etl import spark
from clickcross.etl.deliveries import Deliveries, Delivery
from clickcross.etl.event_files import rewritten
from clickcross.etl.ingest_plan import DueFile, logs_of, merged_columns
from clickcross.etl.ingest_task import REJECT_SCHEMA, IngestJob, Piece, events_schema
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import find_column, name_key
from clickcross.features.errors import ClickcrossError
from clickcross.features.source import Source
from clickcross.features.values import text_type

# Small files share a task, so that they make few Delta files. These are sizes as stored.
TASKS, LEAST_TASK_BYTES, MOST_TASK_BYTES = 16, 2 << 20, 256 << 20


def write_events(
    warehouse: Warehouse,
    source: Source,
    held: Deliveries,
    due: Sequence[DueFile] = (),
    drop: Sequence[str] = (),
    retract: Sequence[Delivery] = (),
) -> Deliveries:
    """One commit: adds the due files' rows, in place of their old ones and the dropped files'."""
    after = held.model_copy(deep=True)
    after.columns, after.sequence = merged_columns(held.columns, logs_of(due)), held.sequence + 1
    after.timezone = source.timezone if due else held.timezone
    drop = [*drop, *(delivery.name for delivery in retract)]
    after.files = {name: delivery for name, delivery in after.files.items() if name not in drop}
    after.retracted |= {delivery.name: delivery for delivery in retract}
    # Rows that were skipped as duplicates of these files' rows may be the only copies now.
    changed = [
        now.name
        for now in (one.delivery for one in due)
        if (was := held.files.get(now.name))
        and (was.version, was.tables, was.reading) != (now.version, now.tables, now.reading)
    ]
    emptied = {day for name in [*drop, *changed] if name in held.files for day in held.files[name].days}
    for delivery in after.files.values():
        delivery.orphaned |= not emptied.isdisjoint(delivery.duplicates)
    bits = {name_key(name): 1 << at for at, name in enumerate(after.columns)}
    for one in due:
        typed = sum(bits[name_key(name)] for log in logs_of([one]) for name in log.typed)
        after.files[one.file.name] = one.delivery.model_copy(
            update={"sequence": after.sequence, "typed": typed}, deep=True
        )
    after.retracted = {name: was for name, was in after.retracted.items() if name not in after.files}

    events = warehouse.events
    job = IngestJob(source, _job_columns(after, due), events, warehouse.rejects)
    going, snapshot = held.files.keys() & {*drop, *(one.file.name for one in due)}, events.snapshot()
    if Deliveries.of(snapshot) != held:
        raise ClickcrossError("`events` changed while this command ran. Run it again.")
    stored, days = snapshot.files(), sorted({day for name in going for day in held.files[name].days})
    results = spark.run_tasks("Ingesting", job, _share_out([piece for one in due for piece in one.pieces]))
    touched = [[path] for day in days for path in stored[day]]
    added, removed = rewritten(events, snapshot.schema, touched, without=going)
    for receipts, files in results:
        added += files
        for receipt in receipts:
            after.files[receipt.name].add(receipt)
    events.commit(events_schema(job.columns), added, removed, after.as_record())
    return settled(warehouse)


def _job_columns(after: Deliveries, due: Sequence[DueFile]) -> pa.Schema:
    types = {}
    for field in (field for log in logs_of(due) for field in log.schema):
        name, kind = find_column(field.name, after.columns) or field.name, text_type(field.type)
        if str(kind) == after.columns[name]:
            types[name] = kind
    return pa.schema(types)


def _share_out(pieces: list[Piece]) -> list[list[Piece]]:
    """Runs of neighbouring pieces. They owe nothing to the cluster's size, so neither do the row groups."""
    share = min(max(sum(piece.size for piece in pieces) / TASKS, LEAST_TASK_BYTES), MOST_TASK_BYTES)
    tasks, size = list[list[Piece]](), 0
    for piece in pieces:
        if not tasks or size + piece.size > share:
            tasks.append([])
            size = 0
        tasks[-1].append(piece)
        size += piece.size
    return tasks


def settled(warehouse: Warehouse) -> Deliveries:
    """Finishes what follows a commit to `events`, also for a command that was killed before it could."""
    events = warehouse.events.snapshot()
    held = Deliveries.of(events)
    rejects = warehouse.rejects.snapshot()
    wanted = {file.path: file for delivery in held.files.values() for file in delivery.rejects}
    listed = set(rejects.files()[""])
    if events.record and (wanted.keys() != listed or rejects.version < 0):
        added = [file for path, file in wanted.items() if path not in listed]
        warehouse.rejects.commit(REJECT_SCHEMA, added, listed - wanted.keys())
    return held
