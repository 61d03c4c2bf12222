"""The encode stage: events to ids, into the `features` table."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl import spark
from clickcross.etl.events import Events
from clickcross.etl.table import DataFile, Table
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import DAY, ENCODING, FILE, ORDER, ROW, STAMPS, find_column, stored_name
from clickcross.features.encoding import Encoding
from clickcross.features.rowgroups import RowGroup
from clickcross.features.spec import Spec
from clickcross.features.stamping import STAMP_SCHEMA

# Small, so that a block of the training stream mixes rows from many parts of the window.
ROW_GROUP_ROWS = 32_768
MAX_TASK_ROWS = 4_000_000


class EncodeTask(NamedTuple):
    day: str
    groups: list[RowGroup]


class EncodeJob(NamedTuple):
    table: Table
    encoding_folder: Path
    # The name in `events` of each column that the spec reads.
    columns: dict[str, str]
    schema: pa.Schema


def encode(
    warehouse: Warehouse, events: Events, spec: Spec, encoding_id: str, days: Iterable[str]
) -> list[str]:
    """Brings these days under the encoding, and returns those that needed it."""
    features = warehouse.features.snapshot()
    built = features.record.get("days", {})
    wanted = {day: {"events": events.days[day].fingerprint, "encoding": encoding_id} for day in days}
    due = [day for day in wanted if built.get(day) != wanted[day]]
    gone = [day for day in built if day not in events.days]
    if not due and not gone:
        return []

    # A feature whose name changed only in letter case keeps its column.
    names = [find_column(name, features.columns) or name for name in map(stored_name, spec.fields)]
    stamps = [STAMP_SCHEMA.field(name) for name in STAMPS]
    schema = pa.schema([*stamps, (ENCODING, pa.string()), *((name, pa.int32()) for name in names)])
    job = EncodeJob(
        warehouse.features, warehouse.encoding_folder(encoding_id), events.stored_columns(spec), schema
    )
    written = spark.run_tasks("Encoding", partial(_encode_task, job), list(_tasks(events, due)))
    files = features.files()
    record = {"days": {day: was for day, was in built.items() if day not in gone} | wanted}
    replaced = [path for day in [*due, *gone] for path in files[day]]
    warehouse.features.commit(schema.append(STAMP_SCHEMA.field(DAY)), written, replaced, record)
    return due


def _tasks(events: Events, days: list[str]) -> Iterator[EncodeTask]:
    for day, groups in events.row_groups(days).items():
        share = min(MAX_TASK_ROWS, sum(events.days[day].rows for day in days) / (4 * spark.parallelism()))
        start = rows = 0
        for end, group in enumerate(groups, 1):
            rows += group.rows
            if rows >= share or end == len(groups):
                yield EncodeTask(day, groups[start:end])
                start, rows = end, 0


# Spark reuses its Python workers, so each loads an encoding once.
_load_encoding = lru_cache(maxsize=1)(Encoding.load)


def _encode_task(job: EncodeJob, task: EncodeTask) -> DataFile:
    encoding, path = _load_encoding(job.encoding_folder), job.table.new_path(task.day)
    integers = [field.name for field in job.schema if field.type in (pa.int32(), pa.int64())]
    with pq.ParquetWriter(
        job.table.path / path,
        job.schema,
        use_dictionary=[FILE, ENCODING],
        write_statistics=[FILE, ROW, ORDER],
        # Packs ids into the bits that they need, which beats a general compressor in speed and size.
        column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        compression="none",
    ) as writer:
        for group in task.groups:
            read = group.read(STAMPS, coded=list(job.columns.values()))
            ids = encoding.encode({column: read[stored] for column, stored in job.columns.items()})
            columns = [*(read[name] for name in STAMPS), pa.repeat(encoding.id, group.rows), *ids.values()]
            writer.write_table(pa.table(columns, schema=job.schema), ROW_GROUP_ROWS)
    return DataFile(path, sum(group.rows for group in task.groups))
