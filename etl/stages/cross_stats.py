"""The `cross_stats` stage: each day's impressions and clicks for each cell of each cross, in readable values."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import Field

from clickcross.common.columns import COUNTS
from clickcross.common.fingerprint import fingerprint
from clickcross.common.parquet import read_parquet, write_parquet
from clickcross.common.row_groups import RowGroup, even_runs
from clickcross.common.settings import Settings
from clickcross.etl.freshness import FRESH, Freshness
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events, read_raw
from clickcross.etl.stages.history import HistoryTables, history_fingerprint
from clickcross.etl.stages.incremental import IncrementalStage, StageOutput, StagePlan
from clickcross.etl.stages.labels import DayLabels
from clickcross.etl.storage.records import CrossFile, CrossLabel, CrossLayout, CrossStatsDay, CrossStatsRecord
from clickcross.etl.storage.table import DataFile, Table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.aggregation import sum_in_shards
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.labels import label_definitions
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds.base import MISSING_NAME
from clickcross.features.parsing.column_types import ColumnType, column_type, value_types
from clickcross.features.parsing.values import nulled
from clickcross.features.stats.cross_cells import count_cells, limit_cells, value_columns
from clickcross.features.stats.label_counts import count_columns, label_flags

NAME, MEMBERS = "cross_name", "members"
# A larger day is counted in runs of about this many rows, whose cells a further task merges.
TASK_ROWS = 16_000_000


class CrossStatsSettings(Settings):
    """The `cross_stats` section of the config."""

    # For each cross and day.
    max_cells: int = Field(100_000, ge=2, le=50_000_000)


class CrossTask(NamedTuple):
    """One cross in some row groups of one day, which one Spark task counts."""

    day: str
    cross: str
    groups: list[RowGroup]
    history: dict[str, Path]
    labels: DayLabels
    # Files with the cells of the day's other rows, which earlier tasks have counted.
    counted: Sequence[Path] = ()


class CrossJob(NamedTuple):
    """What all tasks of one commit share."""

    table: Table
    encoding_folder: Path
    # The name in `events` of each column that the spec reads.
    columns: dict[str, str]
    max_cells: int


class CrossStatsStage(IncrementalStage[CrossStatsDay]):
    """Builds `cross_stats`, with one file for each day and cross.

    New bucket boundaries make a day stale. A run then counts its window again, and a backfill the older days.

    Args:
        max_cells: The limit for each cross and day. Rarer cells are pooled.
        encoding_id: The encoding to build with. Without one, the stage can only be inspected.
    """

    def __init__(
        self, warehouse: Warehouse, events: Events, spec: Spec, max_cells: int, encoding_id: str = ""
    ) -> None:
        super().__init__(warehouse.cross_stats, events)
        self._warehouse = warehouse
        self._spec = spec
        self._max_cells = max_cells
        self._encoding_folder = warehouse.encoding_folder(encoding_id)
        self._has_encoding = bool(encoding_id)
        self._day_checks = DayChecks(warehouse, events)
        self._histories = HistoryTables(warehouse, events, self._day_checks, spec)
        self._definitions = {
            name: fingerprint(max_cells, [(member, spec.definition_of(member)) for member in cross.of])
            for name, cross in spec.crosses.items()
        }
        self._labels = {
            name: CrossLabel(definition=definition, has_parent=bool(spec.labels[name].after))
            for name, definition in label_definitions(spec.labels, spec.null).items()
        }

    def freshness(self, day: str, force: bool = False) -> Freshness:
        has_work = self._spec.crosses or day in self._built
        return super().freshness(day, force) if has_work else FRESH

    def read_cells(self, cross: str, day: str, encoding: Encoding, uncapped: bool) -> pl.DataFrame | None:
        """Returns a cross's stored cells for one day, or None if this encoding would count them differently.

        Args:
            uncapped: Also returns None if rare cells were pooled.
        """
        members = self._spec.crosses[cross].of
        if not self._is_current(day, cross, _boundaries_fingerprint(encoding, members)):
            return None
        entry = self._built[day]["crosses"][cross]
        if uncapped and entry["capped"]:
            return None
        columns = [*value_columns(len(members)), *COUNTS, *count_columns(self._spec.labels)]
        return pl.DataFrame(read_parquet(self._table.path / entry["file"], columns))

    @property
    def _record(self) -> CrossStatsRecord:
        return self._snapshot.record

    @cached_property
    def _layouts(self) -> dict[str, CrossLayout]:
        """Each cross's layout under the stage's encoding."""
        if not (self._has_encoding and self._spec.crosses):
            return {}
        encoding = Encoding.load(self._encoding_folder)
        return {name: layout_of(encoding, cross.of) for name, cross in self._spec.crosses.items()}

    def _why_outdated(self, day: str) -> str | None:
        built = self._built[day]["crosses"]
        if not all(map(self._has_labels, built.values())):
            return "the labels changed"
        if built.keys() != self._spec.crosses.keys() or not all(
            self._is_current(day, name) for name in built
        ):
            return "its crosses changed"
        # The views show the recorded layouts, so a day must match those as well.
        for layouts in (self._record["layouts"], self._layouts):
            if any(
                built[name]["ranges"] != layouts[name]["ranges"] for name in built.keys() & layouts.keys()
            ):
                return "the bucket boundaries changed"
        return None

    def _is_current(self, day: str, cross: str, boundaries: str | None = None) -> bool:
        """Whether the day has the cross as it is defined today; if given, also under these boundaries."""
        if day not in self._built or self._why_invalid(day):
            return False
        entry = self._built[day]["crosses"].get(cross)
        if entry is None or not self._has_labels(entry):
            return False
        return entry["inputs"] == self._inputs(day, cross) and boundaries in (None, entry["ranges"])

    def _has_labels(self, entry: CrossFile) -> bool:
        """Whether every further label is counted as it is defined today. One that was removed does no harm."""
        return all(entry.get("labels", {}).get(name) == label for name, label in self._labels.items())

    def _inputs(self, day: str, cross: str) -> str:
        has_history = self._spec.tables_of([cross])
        return fingerprint(
            self._definitions[cross],
            history_fingerprint(self._day_checks, self._spec, day) if has_history else None,
        )

    def _build(self, days: list[str], plan: StagePlan) -> StageOutput[CrossStatsDay]:
        needed = self._spec.tables_of(self._spec.crosses)
        history = self._histories.files(self._encoding_folder, days, only=needed)
        labels = {day: self._events.labels(self._spec, day, self._day_checks.is_usable(day)) for day in days}
        tasks = [
            CrossTask(day, name, groups, history[day], labels[day])
            for day, groups in self._events.row_groups(days).items()
            for name, layout in self._layouts.items()
            if plan.force or not self._is_current(day, name, layout["ranges"])
        ]
        columns = self._events.stored_columns(self._spec.columns)
        job = CrossJob(self._table, self._encoding_folder, columns, self._max_cells)
        with self._warehouse.scratch() as scratch:
            tasks = _with_runs_counted(job, scratch, tasks)
            results = run_tasks("Counting crosses", partial(_cross_task, job), tasks)

        entries = self._kept_entries(days, plan.drop)
        for task, (file, is_capped, types) in zip(tasks, results, strict=True):
            entries[task.day]["crosses"][task.cross] = CrossFile(
                inputs=self._inputs(task.day, task.cross),
                ranges=self._layouts[task.cross]["ranges"],
                file=file.path,
                capped=is_capped,
                types=types,
            )
            if self._labels:
                entries[task.day]["crosses"][task.cross]["labels"] = self._labels
        kept_files = {cross["file"] for entry in entries.values() for cross in entry["crosses"].values()}
        stored = {name for entry in entries.values() for name in entry["crosses"]}
        members = {name: of for name, of in self._record["crosses"].items() if name in stored}
        members |= {name: cross.of for name, cross in self._spec.crosses.items()}
        layouts = {name: layout for name, layout in self._record["layouts"].items() if name in stored}
        return StageOutput(
            _schema(max(map(len, members.values()), default=2), count_columns(self._spec.labels)),
            [file for file, _, _ in results],
            [path for path in self._snapshot.sizes if path not in kept_files],
            entries,
            {"crosses": members, "layouts": layouts | self._layouts}
            | ({"labels": self._labels} if self._labels else {}),
        )

    def _kept_entries(self, days: list[str], dropped: list[str]) -> dict[str, CrossStatsDay]:
        """Returns the entries of all days, without the crosses that must go when `days` are built."""
        crosses = self._spec.crosses
        # One name must never stand for two crosses, so a redefined cross leaves every day.
        redefined = {
            name for name, of in self._record["crosses"].items() if name in crosses and crosses[name].of != of
        }
        entries = {day: CrossStatsDay(events=self._events.days[day].fingerprint, crosses={}) for day in days}
        for day, built in self._built.items():
            if day in dropped:
                continue
            entry = entries.setdefault(day, CrossStatsDay(events=built["events"], crosses={}))
            for name, cross in built["crosses"].items():
                if name not in redefined and (name in crosses or day not in days):
                    entry["crosses"][name] = cross | {"types": stored_types(self._table, cross)}
        return dict(sorted(entries.items()))


def layout_of(encoding: Encoding, members: Sequence[str]) -> CrossLayout:
    """Returns what the view of a cross of these members needs to know of the encoding."""
    features = {member: encoding.spec.features[member] for member in members}
    names = {
        member: feature.ordered_names(encoding.vocabularies[member]) for member, feature in features.items()
    }
    return CrossLayout(
        ranges=_boundaries_fingerprint(encoding, members),
        ordered={member: values for member, values in names.items() if values is not None},
        fitted=[member for member in members if features[member].has_boundaries],
    )


def _boundaries_fingerprint(encoding: Encoding, members: Sequence[str]) -> str:
    features = encoding.spec.features
    return fingerprint(
        [
            encoding.vocabularies[member].tolist() if features[member].has_boundaries else None
            for member in members
        ]
    )


def stored_types(table: Table, cross: CrossFile) -> list[ColumnType | None]:
    """Returns the types of a cross's members on one day. Format 1 did not record them, so its file is read."""
    return cross.get("types") or _member_types(read_parquet(table.path / cross["file"]))


def _member_types(cells: pa.Table) -> list[ColumnType | None]:
    """None stands for a member that is always missing. One that has a `(tail)` is text."""
    columns = (cells[name].unique() for name in cells.column_names if re.fullmatch(r"value_\d+", name))
    found = (value_types(nulled(values, [MISSING_NAME])) for values in columns)
    return [column_type(bits) if bits else None for bits in found]


def count_cells_in_events(
    encoding: Encoding,
    members: Sequence[str],
    groups: Iterable[RowGroup],
    stored_columns: dict[str, str],
    history: dict[str, Path],
    labels: DayLabels,
    keep: Callable[[RowGroup], np.ndarray] | None = None,
) -> Iterator[pl.DataFrame]:
    """Yields unmerged cells of the cross of these members, from row groups of `events`.

    Args:
        stored_columns: Each source column's name in `events`.
        history: The table of each history feature, and of each main list from the logs.
        labels: Reads the further labels, which are counted too.
        keep: Returns a mask of the rows of a group to count; by default all are.
    """
    columns = {
        column: stored_columns[column] for member in members for column in encoding.spec.columns_of(member)
    }
    tables = load_history_tables(encoding, {name: history[name] for name in encoding.spec.tables_of(members)})
    for group in groups:
        raw, clicks = read_raw(group, columns, encoding.spec.needs_time_or_order)
        further = label_flags(labels.labels, labels.read(group).values) if labels.labels else {}
        if keep:
            rows = np.flatnonzero(keep(group))
            raw, clicks = raw.sliced(rows), clicks[rows]
            further = {name: flags[rows] for name, flags in further.items()}
        yield from count_cells(encoding, members, raw._replace(history=tables), clicks, further)


def _schema(members: int, label_counts: Sequence[str]) -> pa.Schema:
    values = ((name, pa.string()) for name in value_columns(members))
    return pa.schema(
        [
            (NAME, pa.string()),
            (MEMBERS, pa.string()),
            *((name, pa.int64()) for name in COUNTS),
            *values,
            *((name, pa.int64()) for name in label_counts),
        ]
    )


def _with_runs_counted(job: CrossJob, scratch: Path, tasks: list[CrossTask]) -> list[CrossTask]:
    """Counts the large days in runs of rows. Their tasks are left with only the runs' cells to merge."""
    runs = [
        task._replace(groups=groups)
        for task in tasks
        if len(split := even_runs(task.groups, TASK_ROWS)) > 1
        for groups in split
    ]
    counted = defaultdict[tuple[str, str], list[Path]](list)
    for run, paths in zip(
        runs, run_tasks("Counting crosses", partial(_run_task, job, scratch), runs), strict=True
    ):
        counted[run.day, run.cross] += paths
    return [
        task._replace(groups=[], counted=paths) if (paths := counted[task.day, task.cross]) else task
        for task in tasks
    ]


def _cells_of(job: CrossJob, task: CrossTask) -> Iterator[pl.DataFrame]:
    encoding = Encoding.load_cached(job.encoding_folder)
    members = encoding.spec.crosses[task.cross].of
    yield from count_cells_in_events(encoding, members, task.groups, job.columns, task.history, task.labels)
    yield from map(pl.DataFrame, map(read_parquet, task.counted))


def _run_task(job: CrossJob, scratch: Path, task: CrossTask) -> list[Path]:
    """Returns files with all the cells of the task's rows."""
    paths = []
    for cells in sum_in_shards(_cells_of(job, task)):
        paths.append(scratch / uuid4().hex)
        write_parquet(paths[-1], cells.to_arrow())
    return paths


def _cross_task(job: CrossJob, task: CrossTask) -> tuple[DataFile, bool, list[ColumnType | None]]:
    """Returns the file that it wrote, whether rare cells were pooled, and the members' types."""
    members = Encoding.load_cached(job.encoding_folder).spec.crosses[task.cross].of
    cells, distinct = limit_cells(_cells_of(job, task), len(members), job.max_cells)
    schema = _schema(len(members), count_columns(task.labels.labels))
    named = cells.with_columns(**{NAME: pl.lit(task.cross), MEMBERS: pl.lit(", ".join(members))})
    rows = named.select(schema.names).to_arrow().cast(schema)
    path = job.table.new_path(task.day)
    write_parquet(job.table.path / path, rows)
    return DataFile(path, len(rows)), distinct > job.max_cells, _member_types(rows)
