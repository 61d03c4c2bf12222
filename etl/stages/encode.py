"""The encode stage: turns the rows of `events` into ids, in the `features` table."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from clickcross.common.batching import batches_of
from clickcross.common.columns import (
    ENCODING,
    FILE,
    METADATA_COLUMNS,
    ORDER,
    ROW,
    WEIGHT,
    feature_columns,
    label_column,
)
from clickcross.common.dictionaries import ENCODED, repeated
from clickcross.common.parquet import parquet_writer
from clickcross.common.paths import start_sync
from clickcross.common.row_groups import RowGroup
from clickcross.etl.ingest.load.event_parser import METADATA_SCHEMA
from clickcross.etl.spark.tasks import parallelism, run_tasks
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events, read_raw
from clickcross.etl.stages.history import HistoryTables, history_fingerprint
from clickcross.etl.stages.incremental import IncrementalStage, StageOutput, StagePlan
from clickcross.etl.stages.labels import DayLabels
from clickcross.etl.storage.records import EncodedDay
from clickcross.etl.storage.table import DataFile, Table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoded import VECTOR_TYPE
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.spec import Spec
from clickcross.features.ragged import BAG_TYPE, SEQUENCE_TYPE

log = logging.getLogger(__name__)

# Small, so that a block of the training stream mixes rows from many parts of the window.
ROW_GROUP_ROWS = 32_768
# Arrow's default of 1,024 makes writing slower.
WRITE_BATCH_ITEMS = 16_384
# A task writes one file.
MIN_TASK_ROWS, MAX_TASK_ROWS = 500_000, 4_000_000
TYPES = {
    "id": pa.int32(),
    "number": pa.float32(),
    "bag": BAG_TYPE,
    "sequence": SEQUENCE_TYPE,
    "vector": VECTOR_TYPE,
}


class EncodeTask(NamedTuple):
    """Some row groups of one day, which one Spark task encodes into one file."""

    day: str
    groups: list[RowGroup]
    labels: DayLabels


class EncodeJob(NamedTuple):
    """What all tasks of one commit share."""

    table: Table
    encoding_folder: Path
    # The name in `events` of each column that the spec reads.
    columns: dict[str, str]
    schema: pa.Schema
    # The history tables, by day and feature.
    history: dict[str, dict[str, Path]]


class EncodeStage(IncrementalStage[EncodedDay]):
    """Builds `features`. A newer encoding alone makes no day stale, since each day names its own.

    Args:
        encoding_id: The encoding to build with. Without one, the stage can only be inspected.
        training_days: Days that training is about to read, and that must therefore be under this very encoding.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        events: Events,
        spec: Spec,
        encoding_id: str = "",
        training_days: Collection[str] = (),
    ) -> None:
        super().__init__(warehouse.features, events)
        self._spec = spec
        self._spec_fingerprint = spec.fingerprint
        self._encoding_id = encoding_id
        self._encoding_folder = warehouse.encoding_folder(encoding_id)
        self._training_days = training_days
        self._day_checks = DayChecks(warehouse, events)
        self._histories = HistoryTables(warehouse, events, self._day_checks, spec)

    @property
    def columns(self) -> dict[str, str]:
        """The name in `features` of each feature and cross."""
        return feature_columns(self._snapshot.schema, self._spec.stored_shapes)

    @property
    def label_columns(self) -> dict[str, str]:
        """The name in `features` of each further label."""
        return {name: label_column(name) for name in self._spec.labels}

    def truncated_values(self, days: Iterable[str]) -> dict[str, int]:
        """Returns how many values each feature lost to its `max_length` in these days."""
        return dict(sum((Counter(self._built[day]["cut"]) for day in days if day in self._built), Counter()))

    def apply(self, plan: StagePlan) -> list[str]:
        days = super().apply(plan)
        for name, values in self.truncated_values(days).items():
            log.warning("%s: %s values were past max_length, and are left out.", name, f"{values:,}")
        return days

    def _why_invalid(self, day: str) -> str | None:
        built = self._built[day]
        if why := super()._why_invalid(day):
            return why
        if built["spec"] == self._spec_fingerprint and built["history"] != history_fingerprint(
            self._day_checks, self._spec, day
        ):
            return "the days of its history changed"
        return None

    def _why_outdated(self, day: str) -> str | None:
        if self._built[day]["spec"] != self._spec_fingerprint:
            return (
                "the features, crosses or labels changed"
                if self._spec.labels
                else "the features or crosses changed"
            )
        if day in self._training_days and self._built[day]["encoding"] != self._encoding_id:
            return "it is under another encoding"
        return None

    def _build(self, days: list[str], plan: StagePlan) -> StageOutput[EncodedDay]:
        metadata = [METADATA_SCHEMA.field(name) for name in METADATA_COLUMNS]
        fields = [(column, TYPES[self._spec.stored_shapes[field]]) for field, column in self.columns.items()]
        labels = [(column, pa.int8()) for column in self.label_columns.values()]
        job = EncodeJob(
            self._table,
            self._encoding_folder,
            self._events.stored_columns(self._spec.columns),
            pa.schema([*metadata, (ENCODING, pa.string()), *fields, *labels]),
            self._histories.files(self._encoding_folder, days),
        )
        readers = {day: self._events.labels(self._spec, day, self._day_checks.is_usable(day)) for day in days}
        tasks = [EncodeTask(day, groups, readers[day]) for day, groups in _runs(self._events, days)]
        results = run_tasks("Encoding", partial(_encode_task, job), tasks)
        truncated = {day: Counter[str]() for day in days}
        for task, (_, values) in zip(tasks, results, strict=True):
            truncated[task.day] += values
        entries = {
            day: EncodedDay(
                events=self._events.days[day].fingerprint,
                history=history_fingerprint(self._day_checks, self._spec, day),
                spec=self._spec_fingerprint,
                encoding=self._encoding_id,
                cut=truncated[day],
            )
            for day in days
        }
        return StageOutput(job.schema, [file for file, _ in results], self._files_of(days), entries)


def _runs(events: Events, days: list[str]) -> Iterator[tuple[str, list[RowGroup]]]:
    """Splits each day into runs of row groups, so that every core has work."""
    total_rows = sum(events.days[day].rows for day in days)
    for day, groups in events.row_groups(days).items():
        task_rows = max(MIN_TASK_ROWS, min(MAX_TASK_ROWS, total_rows / parallelism()))
        yield from ((day, run) for run in batches_of(groups, lambda group: group.rows, task_rows))


def _as_written(field: pa.Field) -> pa.Field:
    """Arrow writes a column faster if it need not hash its texts, or record which of its ids are null."""
    if field.type == pa.string():
        return field.with_type(ENCODED)
    return field.with_nullable(field.type != pa.int32())


def _encode_task(job: EncodeJob, task: EncodeTask) -> tuple[DataFile, Counter[str]]:
    """Returns the file that it wrote, and each feature's number of truncated values."""
    encoding = Encoding.load_cached(job.encoding_folder)
    history = load_history_tables(encoding, job.history[task.day])
    path = job.table.new_path(task.day)
    truncated = Counter[str]()
    integers = [field.name for field in job.schema if field.type in (pa.int32(), pa.int64())]
    bags = [f"{field.name}.list.element" for field in job.schema if field.type == BAG_TYPE]
    sequences = [f"{field.name}.list.element" for field in job.schema if field.type == SEQUENCE_TYPE]
    schema = pa.schema(map(_as_written, job.schema))
    with parquet_writer(
        job.table.path / path,
        schema,
        use_dictionary=[
            FILE,
            ENCODING,
            WEIGHT,
            *map(label_column, task.labels.labels),
            *(f"{bag}.weight" for bag in bags),
        ],
        write_statistics=[FILE, ROW, ORDER],
        # Packs ids into the bits that they need, which beats a general compressor in speed and size.
        column_encoding=dict.fromkeys(
            [*integers, *sequences, *(f"{bag}.id" for bag in bags)], "DELTA_BINARY_PACKED"
        ),
        compression="none",
        write_batch_size=WRITE_BATCH_ITEMS,
        store_schema=False,
    ) as writer:
        for group in task.groups:
            metadata = pa.table(
                group.read([name for name in METADATA_COLUMNS if name != FILE], [FILE])
            ).select(METADATA_COLUMNS)
            raw, _ = read_raw(group, job.columns, encoding.spec.needs_time_or_order)
            raw = raw._replace(history=history)
            labels = task.labels.further(group)
            for rows in encoding.spec.slices(group.rows):
                encoded = encoding.encode(raw.sliced(rows))
                batch_metadata = metadata[rows]
                columns = [
                    *batch_metadata.columns,
                    repeated(encoding.id, len(batch_metadata)),
                    *encoded.to_arrow().values(),
                    *(values[rows] for values in labels.values()),
                ]
                writer.write_table(pa.table(columns, schema=schema), ROW_GROUP_ROWS)
                truncated.update(encoded.truncated)
            start_sync(job.table.path / path)
    return DataFile(path, sum(group.rows for group in task.groups)), truncated
