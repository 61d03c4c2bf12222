"""The count stage: each day's impressions and clicks by value, into the `counts` table."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.columns import TIME
from clickcross.common.parquet import parquet_file, parquet_writer, read_footer
from clickcross.common.row_groups import RowGroup
from clickcross.common.row_order import NEWEST
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.stages.events import Events, read_raw
from clickcross.etl.stages.incremental import IncrementalStage, StageOutput, StagePlan
from clickcross.etl.storage.records import CountedDay
from clickcross.etl.storage.table import DataFile, Table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature
from clickcross.features.parsing.python_values import column_of
from clickcross.features.stats.counts import (
    COUNT_SCHEMA,
    coarse_counts,
    count_feature,
    drop_unreadable,
    merged_shards,
    summarize,
)
from clickcross.features.stats.day_health import ColumnSummary, shows_leaks
from clickcross.features.stats.profiling.leaks import condensed, leak_in

FILE_SCHEMA = pa.schema([("column", pa.string()), ("counted_as", pa.string()), *COUNT_SCHEMA])
# In each file's footer, so that the day checks need not read the counts.
SUMMARIES = b"clickcross.summaries"
# A task counts whole features of one day, which needs no shuffle. It takes as many as hold this many values.
TASK_VALUES = 20_000_000


class CountedFeature(NamedTuple):
    """A feature, with what is needed to count it in `events` or to find its rows in `counts`."""

    spec: Spec
    name: str
    # The name in `events` of each column that it reads.
    columns: dict[str, str]

    @property
    def feature(self) -> Feature:
        return self.spec.features[self.name]

    @property
    def key_columns(self) -> list[str]:
        """The `column` and `counted_as` of its rows in `counts`."""
        return [",".join(self.columns.values()) or TIME, self.spec.counted_as(self.name)]

    @property
    def key(self) -> str:
        """Identifies its counts. Features with the same key share them."""
        return ":".join(self.key_columns)

    def count_in(self, groups: Iterable[RowGroup], from_order: int = 0) -> Iterator[pa.Table]:
        """Yields unmerged counts of these row groups of `events`, from this row order on."""
        for group in groups:
            raw, labels = read_raw(group, self.columns, self.feature.needs_time, range(from_order, NEWEST))
            yield from count_feature(self.spec, self.name, raw, labels)

    def read_counts(self, paths: Iterable[Path]) -> Iterator[pa.Table]:
        """Yields its rows in these files of `counts`, where each row group holds a single key."""
        key_columns = self.key_columns
        for path in paths:
            with parquet_file(path) as file:
                for position in range(file.num_row_groups):
                    group = file.metadata.row_group(position)
                    if [group.column(index).statistics.min for index in (0, 1)] == key_columns:
                        yield file.read_row_group(position, COUNT_SCHEMA.names, use_threads=False)


class CountTask(NamedTuple):
    """Some features of one day, which one Spark task counts."""

    day: str
    groups: list[RowGroup]
    features: list[CountedFeature]


def counted_features(events: Events, spec: Spec, names: Iterable[str]) -> dict[str, CountedFeature]:
    """Matches these features with their columns in `events`.

    Raises:
        InputError: The logs lack a column that the spec reads.
    """
    stored = events.stored_columns(spec.columns)
    return {
        name: CountedFeature(spec, name, {column: stored[column] for column in spec.columns_of(name)})
        for name in names
    }


class CountStage(IncrementalStage[CountedDay]):
    """Builds `counts`. A new feature is counted on its own, beside the counts that a day has already.

    Args:
        only: The features to count; by default all.
    """

    def __init__(self, warehouse: Warehouse, events: Events, spec: Spec, only: Iterable[str] = ()) -> None:
        super().__init__(warehouse.counts, events)
        self._spec = spec
        # The values of these change with earlier days, and with those days' checks, which read `counts`.
        uncounted = spec.from_log_sequences
        self._names = [
            name for name in only or spec.features if spec.features[name].counted_as and name not in uncounted
        ]

    def summaries(self, days: Iterable[str]) -> dict[str, dict[str, ColumnSummary]]:
        """Returns the summary of each feature that is counted, by day and feature."""
        summaries = {}
        for day, paths in self._snapshot.paths(days).items():
            stored: dict[str, Any] = {}
            if paths and not self._why_invalid(day):
                for path in paths:
                    stored |= json.loads(read_footer(path).metadata[SUMMARIES])
            summaries[day] = {
                name: ColumnSummary(*stored[key]) for name, key in self._keys.items() if key in stored
            }
        return summaries

    def leaks(self, days: Sequence[str]) -> dict[str, str]:
        """Returns the features that leak the label in these days, each with its newest evidence."""
        evidence = defaultdict[str, dict[str, str]](dict)
        for day, summaries in self.summaries(days).items():
            for name, summary in summaries.items():
                if summary.leak:
                    evidence[name][day] = summary.leak
        events = {day: self._events.day(day) for day in days}
        total_rows = sum(day.rows for day in events.values())
        # One day suffices if it is large. Small days must add up to half of the rows.
        return {
            name: f"on {max(by_day)}, {by_day[max(by_day)]}"
            for name, by_day in evidence.items()
            if any(shows_leaks(events[day].rows, events[day].clicks) for day in by_day)
            or 2 * sum(events[day].rows for day in by_day) >= total_rows
        }

    @cached_property
    def _features(self) -> dict[str, CountedFeature]:
        return counted_features(self._events, self._spec, self._names)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {name: counted.key for name, counted in self._features.items()}

    def _why_outdated(self, day: str) -> str | None:
        missing = [name for name, key in self._keys.items() if key not in self._built[day]["counted"]]
        return f"{', '.join(missing)} not counted yet" if missing else None

    def _build(self, days: list[str], plan: StagePlan) -> StageOutput[CountedDay]:
        redone = [day for day in days if plan.force or day not in self._built or self._why_invalid(day)]
        entries: dict[str, CountedDay] = {}
        tasks = []
        for day, groups in self._events.row_groups(days).items():
            self._events.require_one_decimal_mark(day, self._spec.comma_columns)
            done = [] if day in redone else self._built[day]["counted"]
            missing = {key: self._features[name] for name, key in self._keys.items() if key not in done}
            entries[day] = {"events": self._events.days[day].fingerprint, "counted": [*done, *missing]}
            features = list(missing.values())
            parts = min(len(features), ceil(self._events.days[day].rows * len(features) / TASK_VALUES))
            tasks += [CountTask(day, groups, features[part::parts]) for part in range(parts)]
        written = run_tasks("Counting", partial(_count_task, self._table), tasks)
        return StageOutput(FILE_SCHEMA, written, self._files_of(redone), entries)


def _count_task(table: Table, task: CountTask) -> DataFile:
    path = table.new_path(task.day)
    keys = ["column", "counted_as"]
    rows = 0
    summaries = {}
    with parquet_writer(table.path / path, FILE_SCHEMA, use_dictionary=keys, write_statistics=keys) as writer:
        for counted in task.features:
            histograms = []
            leak_counts: list[pa.Table] = []
            for shard in merged_shards(counted.count_in(task.groups)):
                key_columns = [pa.repeat(text, shard.num_rows) for text in counted.key_columns]
                if shard.num_rows:
                    writer.write_table(pa.table([*key_columns, *shard.columns], schema=FILE_SCHEMA))
                if counted.name not in counted.spec.histories:
                    histograms.append(coarse_counts(counted.feature, shard))
                    leak_counts += map(condensed, drop_unreadable([shard]))
                rows += shard.num_rows
            if histograms:
                leak = _leak(counted.feature, pa.concat_tables(leak_counts))
                summaries[counted.key] = summarize(np.sum(histograms, axis=0))._replace(leak=leak)
        writer.add_key_value_metadata({SUMMARIES: json.dumps(summaries)})
    return DataFile(path, rows)


def _leak(feature: Feature, counts: pa.Table) -> str | None:
    return leak_in(counts, feature.key_numbers(column_of(counts["value"])))
