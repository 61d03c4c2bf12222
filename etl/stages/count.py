"""The count stage: each day's impressions and clicks by value, into the `counts` table."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import chain, islice
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import TIME
from clickcross.common.errors import InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.common.parquet import parquet_file, parquet_writer, read_footer
from clickcross.common.row_groups import RowGroup
from clickcross.common.row_order import NEWEST
from clickcross.etl.spark.tasks import map_row_groups, run_tasks
from clickcross.etl.stages.events import Events, read_raw
from clickcross.etl.stages.incremental import IncrementalStage, StageOutput, StagePlan
from clickcross.etl.stages.labels import DayLabels
from clickcross.etl.storage.records import CountedDay, CountedLabels
from clickcross.etl.storage.table import DataFile, Table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.labels import label_definitions
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature
from clickcross.features.parsing.python_values import column_of
from clickcross.features.stats.counts import (
    COUNT_SCHEMA,
    UNREADABLE,
    coarse_counts,
    count_feature,
    drop_unreadable,
    merged_shards,
    summarize,
)
from clickcross.features.stats.day_health import ColumnSummary, shows_leaks
from clickcross.features.stats.label_counts import LabelTotals, label_totals
from clickcross.features.stats.list_faults import misreading_in
from clickcross.features.stats.profiling.leaks import condensed, leak_in

log = logging.getLogger(__name__)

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
        only: The features to count; by default all, and the further labels too.
    """

    def __init__(self, warehouse: Warehouse, events: Events, spec: Spec, only: Iterable[str] = ()) -> None:
        super().__init__(warehouse.counts, events)
        self._spec = spec
        self._labels = {} if only else label_definitions(spec.labels, spec.null)
        # The values of these change with earlier days, and with those days' checks, which read `counts`.
        uncounted = spec.from_log_sequences
        self._names = [
            name for name in only or spec.features if spec.features[name].counted_as and name not in uncounted
        ]

    def apply(self, plan: StagePlan) -> list[str]:
        days = super().apply(plan)
        for name in self._names if days else ():
            if self._spec.features[name].expected.is_whole_cell:
                self._warn_of_unreadable(name, days)
            elif name in self._spec.sequences and (advice := misreading_in(self._counts_of(name, days[-1:]))):
                log.warning("%s: %s.", name, advice)
        return days

    def _counts_of(self, name: str, days: list[str]) -> Iterator[pa.Table]:
        return self._features[name].read_counts(chain(*self._snapshot.paths(days).values()))

    def _warn_of_unreadable(self, name: str, days: list[str]) -> None:
        """A day check could only say that these vectors or lists are missing, not why."""
        faults = Counter[str]()
        for counts in self._counts_of(name, days):
            for row in counts.filter(pc.starts_with(counts["value"], UNREADABLE)).to_pylist():
                faults[row["value"].removeprefix(UNREADABLE)] += row["impressions"]
        for example, _ in faults.most_common(1):
            message = "%s: %s values are not %s, such as %r. They count as missing."
            log.warning(
                message, name, f"{faults.total():,}", self._spec.features[name].expected.values, example
            )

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

    def label_totals(self, day: str) -> dict[str, LabelTotals]:
        """Returns each further label's totals in the day's mature rows; none unless they are counted."""
        counted = self._counted_labels(day)
        return {name: LabelTotals(**totals) for name, totals in counted["totals"].items()} if counted else {}

    def label_error(self, day: str) -> str | None:
        """Returns why the day's further labels could not be counted, if one of them is not binary."""
        counted = self._counted_labels(day)
        return counted["error"] if counted else None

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
        if not self._counted_labels(day):
            missing += self._labels
        return f"{', '.join(missing)} not counted yet" if missing else None

    def _counted_labels(self, day: str) -> CountedLabels | None:
        """Returns the day's stored totals, if they are up to date."""
        if not self._labels or day not in self._built or self._why_invalid(day):
            return None
        counted = self._built[day].get("labels")
        return counted if counted and counted["inputs"] == self._label_inputs(day) else None

    def _label_inputs(self, day: str) -> str:
        watermark = self._events.label_watermark
        return fingerprint(self._labels, min(watermark, self._events.day(day).total.newest_order + 1))

    def _count_labels(self, groups: Mapping[str, list[RowGroup]]) -> dict[str, CountedLabels]:
        """Counts only mature rows, since a label that is still to arrive would look like a fall in its rate."""
        readers = {day: self._events.labels(self._spec, day) for day in groups}
        by_file = {group.path: readers[day] for day in groups for group in groups[day]}
        count = partial(_label_task, by_file, range(self._events.label_watermark))
        results = iter(map_row_groups("Counting labels", count, list(chain(*groups.values()))))
        counted = {}
        for day in groups:
            parts = list(islice(results, len(groups[day])))
            error = next((part for part in parts if isinstance(part, str)), None)
            totals = {
                name: asdict(LabelTotals.sum(part[name] for part in parts if isinstance(part, dict)))
                for name in ([] if error else self._labels)
            }
            counted[day] = CountedLabels(inputs=self._label_inputs(day), totals=totals, error=error)
        return counted

    def _build(self, days: list[str], plan: StagePlan) -> StageOutput[CountedDay]:
        redone = [day for day in days if plan.force or day not in self._built or self._why_invalid(day)]
        entries: dict[str, CountedDay] = {}
        tasks = []
        by_day = self._events.row_groups(days)
        for day, groups in by_day.items():
            self._events.require_one_decimal_mark(day, self._spec.comma_columns)
            done = [] if day in redone else self._built[day]["counted"]
            missing = {key: self._features[name] for name, key in self._keys.items() if key not in done}
            entries[day] = {"events": self._events.days[day].fingerprint, "counted": [*done, *missing]}
            if day not in redone and "labels" in self._built[day]:
                entries[day]["labels"] = self._built[day]["labels"]
            features = list(missing.values())
            parts = min(len(features), ceil(self._events.days[day].rows * len(features) / TASK_VALUES))
            tasks += [CountTask(day, groups, features[part::parts]) for part in range(parts)]
        written = run_tasks("Counting", partial(_count_task, self._table), tasks)
        due = {
            day: by_day[day]
            for day in days
            if self._labels and (day in redone or not self._counted_labels(day))
        }
        for day, counted in self._count_labels(due).items():
            entries[day]["labels"] = counted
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


def _label_task(
    readers: Mapping[Path, DayLabels], orders: range, group: RowGroup
) -> dict[str, LabelTotals] | str:
    """Returns each label's totals, or the error. That is stored, so that a person can skip the day."""
    reader = readers[group.path]
    try:
        return label_totals(reader.labels, reader.read(group, orders))
    except InputError as error:
        return str(error)


def _leak(feature: Feature, counts: pa.Table) -> str | None:
    return leak_in(counts, feature.key_numbers(column_of(counts["value"])))
