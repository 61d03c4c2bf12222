"""Ingest: log files into the Delta `events` table, through Spark and delta-spark."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickcross.etl import spark
from clickcross.etl.deliveries import Deliveries, Delivery
from clickcross.etl.ingest_plan import DueFile, Logs, Span, delivery_of, merged_columns, open_due, plan_files
from clickcross.etl.ingest_task import REJECT_SCHEMA, IngestJob, Piece
from clickcross.etl.table import APP_ID
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import DAY, FILE, find_column
from clickcross.features.errors import ClickcrossError, InputError, suggestion
from clickcross.features.source import Source
from clickcross.features.values import text_type

log = logging.getLogger(__name__)

# A kill loses at most this much work.
COMMIT_BYTES = 8 << 30
COMMIT_FILES = 1000


@dataclass(frozen=True)
class Ingested:
    files: int
    rows: int
    rejected: int
    days: list[str]
    # What each file that has not arrived yet is waiting for.
    waiting: dict[str, str]


def ingest(warehouse: Warehouse, logs: Logs, span: Span, force: bool = False) -> Ingested:
    """Brings in the files that are new or changed. A changed file replaces the rows it gave before."""
    held, source = _settled(warehouse), logs.source
    planned = plan_files(held, logs, warehouse.path, span, force)
    try:
        due = open_due(held, planned, logs)
        for batch in _commit_batches(due):
            held = _write(warehouse, source, held, batch)
    except InputError as error:
        if held.files and any(str(file.path) in str(error) for file, need in planned if need.due):
            raise InputError(
                f"{error} To go on without a file: `clickcross ingest --retract FILE`."
            ) from None
        raise
    if renamed := _renamed(held, {file.name for file, _ in planned}):
        held = _write(warehouse, source, held, drop=renamed)
    # Log rotation must not bring back the rows of a retracted file.
    unwanted = {delivery.content for delivery in held.retracted.values() if delivery.rows}
    if returned := [delivery for delivery in held.files.values() if delivery.content in unwanted]:
        held = _write(warehouse, source, held, retract=returned)
    held.require_no_twins()
    read = [held.files[one.file.name] for one in due if one.file.name in held.files]
    for delivery in read:
        if not delivery.rows:
            log.warning("%s holds no rows.", delivery.name)
        if delivery.rejected:
            log.warning(
                "%s: %d bad rows went to %s.", delivery.name, delivery.rejected, warehouse.rejects.path
            )
    waiting = {
        file.name: need.why for file, need in planned if need.state == "waiting" and span.holds(file.day)
    }
    days = sorted({day for delivery in read for day in delivery.days})
    return Ingested(
        len(read), sum(one.rows for one in read), sum(one.rejected for one in read), days, waiting
    )


def retract(warehouse: Warehouse, logs: Logs, patterns: Sequence[str]) -> list[str]:
    """Removes the rows of the files named, by path or glob, and keeps those files out until they change."""
    held = _settled(warehouse)
    found = {file.name: file for file in logs.path.files(skip=warehouse.path)}
    known = held.files | {
        name: delivery_of(file, logs.source).model_copy(
            update={"days": held.files[name].days if name in held.files else {}}
        )
        for name, file in found.items()
    }
    names = set()
    for pattern in patterns:
        matches = {name for name in known if name == pattern or fnmatchcase(name, pattern)}
        matches |= {name for name, file in found.items() if file.path.resolve() == Path(pattern).resolve()}
        if not matches:
            raise InputError(f"No log file is named {pattern}. {suggestion(pattern, known)}")
        names |= matches
    _write(warehouse, logs.source, held, retract=[known[name] for name in sorted(names)])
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


def _write(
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
    pieces = [piece for one in due for piece in one.pieces()]
    after = held.model_copy(deep=True)
    after.columns, after.receipts_due = merged_columns(held.columns, [one.log for one in due]), len(pieces)
    drop = [*drop, *(delivery.name for delivery in retract)]
    after.files = {name: delivery for name, delivery in after.files.items() if name not in drop}
    after.retracted |= {delivery.name: delivery for delivery in retract}
    after.files |= {one.file.name: delivery_of(one.file, source) for one in due}
    after.retracted = {name: was for name, was in after.retracted.items() if name not in after.files}
    sequence = events.next_sequence()
    events.write_record(sequence, after.as_record())

    receipts = events.record_path(sequence).with_suffix("")
    job = IngestJob(source, pieces, _share_out(pieces), _job_columns(after, due), receipts, warehouse.rejects)
    tasks = session.range(len(job.tasks), numPartitions=max(len(job.tasks), 1))
    writer = tasks.mapInArrow(job, from_arrow_schema(job.schema)).write.format("delta").partitionBy(DAY)
    writer = writer.options(txnAppId=APP_ID, txnVersion=sequence, mergeSchema=True)
    # Statistics on every column cost a fifth of the write; these let a re-delivery skip other files' data.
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
    return _settled(warehouse)


def _job_columns(after: Deliveries, due: Sequence[DueFile]) -> pa.Schema:
    types = {}
    for field in (field for one in due for field in one.log.schema):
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


def _settled(warehouse: Warehouse) -> Deliveries:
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
