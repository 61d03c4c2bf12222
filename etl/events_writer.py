"""Committing to the `events` table: one Spark job, written by delta-spark, and what follows it."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from clickcross.etl import spark
from clickcross.etl.deliveries import Deliveries, Delivery
from clickcross.etl.ingest_plan import DueFile, logs_of, merged_columns
from clickcross.etl.ingest_task import REJECT_SCHEMA, IngestJob, Piece
from clickcross.etl.table import APP_ID
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import DAY, FILE, find_column
from clickcross.features.errors import ClickcrossError
from clickcross.features.source import Source
from clickcross.features.values import text_type


def write_events(
    warehouse: Warehouse,
    source: Source,
    held: Deliveries,
    due: Sequence[DueFile] = (),
    drop: Sequence[str] = (),
    retract: Sequence[Delivery] = (),
) -> Deliveries:
    """One Spark job and one commit: adds the due files' rows, in place of their old ones and the dropped files'."""
    from pyspark.sql.pandas.types import from_arrow_schema

    session, events = spark.session(), warehouse.events
    if Deliveries.of(events.snapshot()) != held:
        raise ClickcrossError("A command that was killed has just committed to `events`. Run this one again.")
    pieces = [piece for one in due for piece in one.pieces]
    after = held.model_copy(deep=True)
    after.columns, after.receipts_due = merged_columns(held.columns, logs_of(due)), len(pieces)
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
    sequence = events.next_sequence()
    after.files |= {one.file.name: one.delivery.model_copy(update={"sequence": sequence}) for one in due}
    after.retracted = {name: was for name, was in after.retracted.items() if name not in after.files}
    events.write_record(sequence, after.as_record())

    receipts = events.record_path(sequence).with_suffix("")
    job = IngestJob(source, pieces, _share_out(pieces), _job_columns(after, due), receipts, warehouse.rejects)
    tasks = session.range(len(job.tasks), numPartitions=max(len(job.tasks), 1))
    writer = tasks.mapInArrow(job, from_arrow_schema(job.schema)).write.format("delta").partitionBy(DAY)
    writer = writer.options(txnAppId=APP_ID, txnVersion=sequence, mergeSchema=True)
    # Statistics slow the write. These are the ones that let a re-delivery skip other files' data.
    writer = writer.option("delta.dataSkippingStatsColumns", FILE)
    names = [*drop, *(one.file.name for one in due)]
    if held.files.keys() & names:
        # In hex, no file name can be mistaken for SQL.
        listed = ", ".join(f"string(X'{name.encode().hex()}')" for name in names)
        writer = writer.mode("overwrite").option("replaceWhere", f"{FILE} IN ({listed})")
    else:
        writer = writer.mode("append")
    try:
        with spark.reporting("Ingesting"):
            writer.save(str(events.path))
    except ClickcrossError:
        job.raise_input_error()
        raise
    if events.snapshot().sequence != sequence:
        raise ClickcrossError(f"delta-spark skipped the write to {events.path}.")
    return settled(warehouse)


def _job_columns(after: Deliveries, due: Sequence[DueFile]) -> pa.Schema:
    types = {}
    for field in (field for log in logs_of(due) for field in log.schema):
        name, kind = find_column(field.name, after.columns) or field.name, text_type(field.type)
        if str(kind) == after.columns[name]:
            types[name] = kind
    return pa.schema(types)


def _share_out(pieces: list[Piece]) -> list[range]:
    """Runs of neighbouring pieces of about equal size, so that many small files make few Delta files."""
    sizes = np.array([piece.size + 1 for piece in pieces])
    shares = np.linspace(0, sizes.sum(), 2 * spark.parallelism() + 1)
    edges = sorted(set(np.searchsorted(sizes.cumsum() - sizes / 2, shares).tolist()))
    return [range(start, end) for start, end in pairwise(edges)]


def settled(warehouse: Warehouse) -> Deliveries:
    """Finishes what follows a commit to `events`, also for a command that was killed before it could."""
    events = warehouse.events.snapshot()
    held = Deliveries.of(events)
    rejects = warehouse.rejects.snapshot()
    wanted = {file.path: file for delivery in held.files.values() for file in delivery.rejects}
    listed = set(rejects.files()[""])
    if events.sequence and (wanted.keys() != listed or rejects.version < 0):
        added = [file for path, file in wanted.items() if path not in listed]
        warehouse.rejects.commit(REJECT_SCHEMA, added, listed - wanted.keys())
    if events.record.get("receipts_due"):
        warehouse.events.write_record(events.sequence, held.as_record())
        warehouse.events.forget_records_before(events.sequence)
    return held
