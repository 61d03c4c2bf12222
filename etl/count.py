"""The count stage: each day's impressions and clicks by value, into the `counts` table."""

from collections.abc import Iterable, Iterator
from functools import partial
from math import ceil
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl import spark
from clickcross.etl.events import Events
from clickcross.etl.table import DataFile, Table
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import DAY, LABEL, ORDER
from clickcross.features.counting import COUNT_SCHEMA, count_values, merge_counts
from clickcross.features.kinds import Feature
from clickcross.features.rowgroups import RowGroup
from clickcross.features.spec import Spec

FILE_SCHEMA = pa.schema([("column", pa.string()), ("counted_as", pa.string()), *COUNT_SCHEMA])
# A task takes as many of a day's columns as hold this many values, so that it can finish them alone.
TASK_CELLS = 20_000_000


class Counted(NamedTuple):
    """A column of `events`, and a feature that says how to count it."""

    column: str
    feature: Feature

    @property
    def key(self) -> str:
        return f"{self.feature.counted_as}:{self.column}"

    def from_events(self, groups: Iterable[RowGroup], from_order: int = 0) -> Iterator[pa.Table]:
        for group in groups:
            partly = group.lowest_order < from_order
            read = group.read([LABEL, ORDER] if partly else [LABEL], coded=[self.column])
            if partly:
                newer = read[ORDER].to_numpy() >= from_order
                read = {name: column.filter(newer) for name, column in read.items()}
            yield count_values(self.feature, read[self.column], read[LABEL].to_numpy())

    def stored(self, paths: Iterable[str]) -> Iterator[pa.Table]:
        """Its rows in these files of the `counts` table, where no row group mixes two columns."""
        for path in paths:
            with pq.ParquetFile(path) as file:
                for position in range(file.num_row_groups):
                    group = file.metadata.row_group(position)
                    if [group.column(at).statistics.min for at in (0, 1)] == [
                        self.column,
                        self.feature.counted_as,
                    ]:
                        yield file.read_row_group(position, COUNT_SCHEMA.names, use_threads=False)


class CountTask(NamedTuple):
    day: str
    groups: list[RowGroup]
    columns: list[Counted]


def counted_features(events: Events, spec: Spec) -> dict[str, Counted]:
    stored = events.stored_columns(spec)
    return {name: Counted(stored[spec.column_of(name)], feature) for name, feature in spec.features.items()}


def count(warehouse: Warehouse, events: Events, spec: Spec, days: Iterable[str]) -> list[str]:
    """Counts what these days lack, and returns the days that needed it."""
    counts = warehouse.counts.snapshot()
    built = counts.record.get("days", {})
    stale = [
        day
        for day, was in built.items()
        if day not in events.days or was["events"] != events.days[day].fingerprint
    ]
    built = {day: was for day, was in built.items() if day not in stale}
    wanted = {counted.key: counted for counted in counted_features(events, spec).values()}
    lacking = {}
    for day in days:
        done = built.get(day, {}).get("counted", [])
        if keys := [key for key in wanted if key not in done]:
            lacking[day] = [wanted[key] for key in keys]
            built[day] = {"events": events.days[day].fingerprint, "counted": [*done, *keys]}
    if not lacking and not stale:
        return []

    tasks = []
    for day, groups in events.row_groups(lacking).items():
        columns = lacking[day]
        shares = min(len(columns), ceil(events.days[day].rows * len(columns) / TASK_CELLS))
        tasks += [CountTask(day, groups, columns[share::shares]) for share in range(shares)]
    written = spark.run_tasks("Counting", partial(_count_task, warehouse.counts), tasks)
    files = counts.files()
    schema = FILE_SCHEMA.append(pa.field(DAY, pa.date32()))
    warehouse.counts.commit(schema, written, [path for day in stale for path in files[day]], {"days": built})
    return list(lacking)


def _count_task(table: Table, task: CountTask) -> DataFile:
    path, rows, names = table.new_path(task.day), 0, ["column", "counted_as"]
    with pq.ParquetWriter(
        table.path / path, FILE_SCHEMA, use_dictionary=names, write_statistics=names
    ) as writer:
        for counted in task.columns:
            merged = merge_counts(counted.from_events(task.groups))
            labels = [
                pa.repeat(text, merged.num_rows) for text in (counted.column, counted.feature.counted_as)
            ]
            writer.write_table(pa.table([*labels, *merged.columns], schema=FILE_SCHEMA))
            rows += merged.num_rows
    return DataFile(path, rows)
