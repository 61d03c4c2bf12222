"""The encode stage: events to ids, into the `features` table."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl import spark
from clickcross.etl.events import Events
from clickcross.etl.need import EVENTS_CHANGED, FORCED, FRESH, NOT_BUILT, Need
from clickcross.etl.table import DataFile, Table
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import DAY, ENCODING, FILE, ORDER, ROW, STAMPS, find_column, stored_name
from clickcross.features.encoding import Encoding
from clickcross.features.rowgroups import RowGroup
from clickcross.features.spec import Spec
from clickcross.features.stamping import STAMP_SCHEMA

# Small, so that a block of the training stream mixes rows from many parts of the window.
ROW_GROUP_ROWS = 32_768
# A task writes one file.
MIN_TASK_ROWS, MAX_TASK_ROWS = 250_000, 4_000_000


class EncodeTask(NamedTuple):
    day: str
    groups: list[RowGroup]


class EncodeJob(NamedTuple):
    table: Table
    encoding_folder: Path
    # The name in `events` of each column that the spec reads.
    columns: dict[str, str]
    schema: pa.Schema


class Features:
    def __init__(self, warehouse: Warehouse, events: Events, spec: Spec) -> None:
        self._warehouse, self._events, self._spec = warehouse, events, spec
        self._spec_fingerprint = spec.fingerprint
        self._snapshot = warehouse.features.snapshot()

    def need(self, day: str, force: bool = False) -> Need:
        """A newer encoding alone makes no day stale."""
        if day not in self._built:
            return NOT_BUILT
        if self._outdated(day):
            return EVENTS_CHANGED
        if self._built[day]["spec"] != self._spec_fingerprint:
            return Need("stale", "the features or crosses changed")
        return FORCED if force else FRESH

    def update(
        self, encoding: str, days: Iterable[str], exactly: Iterable[str] = (), force: bool = False
    ) -> list[str]:
        """Encodes those of `days` that are due, and those of `exactly` that are under another encoding."""
        due = {day for day in days if self.need(day, force).due}
        due |= {day for day in exactly if self.need(day).due or self._built[day]["encoding"] != encoding}
        # Rows whose events were replaced or retracted never stay.
        due |= {day for day in self._built if day in self._events.days and self._outdated(day)}
        gone = [day for day in self._built if day not in self._events.days]
        for batch in self._events.in_commits(sorted(due)) if due or gone else ():
            self._commit(encoding, batch, gone)
            gone = []
        return sorted(due)

    @property
    def _built(self) -> dict[str, dict[str, str]]:
        return self._snapshot.record.get("days", {})

    def _outdated(self, day: str) -> bool:
        return self._built[day]["events"] != self._events.day(day).fingerprint

    def _commit(self, encoding: str, days: list[str], gone: list[str]) -> None:
        table, events = self._warehouse.features, self._events
        # A feature whose name changed only in letter case keeps its column.
        names = [
            find_column(name, self._snapshot.columns) or name for name in map(stored_name, self._spec.fields)
        ]
        stamps = [STAMP_SCHEMA.field(name) for name in STAMPS]
        schema = pa.schema([*stamps, (ENCODING, pa.string()), *((name, pa.int32()) for name in names)])
        job = EncodeJob(
            table, self._warehouse.encoding_folder(encoding), events.stored_columns(self._spec), schema
        )
        written = spark.run_tasks("Encoding", partial(_encode_task, job), list(_tasks(events, days)))
        built = {day: was for day, was in self._built.items() if day not in gone}
        for day in days:
            built[day] = {
                "events": events.days[day].fingerprint,
                "spec": self._spec_fingerprint,
                "encoding": encoding,
            }
        files = self._snapshot.files()
        replaced = [path for day in [*days, *gone] for path in files[day]]
        table.commit(schema.append(STAMP_SCHEMA.field(DAY)), written, replaced, {"days": built})
        self._snapshot = table.snapshot()


def _tasks(events: Events, days: list[str]) -> Iterator[EncodeTask]:
    for day, groups in events.row_groups(days).items():
        share = min(MAX_TASK_ROWS, sum(events.days[day].rows for day in days) / (4 * spark.parallelism()))
        start = rows = 0
        for end, group in enumerate(groups, 1):
            rows += group.rows
            if rows >= max(share, MIN_TASK_ROWS) or end == len(groups):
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
