"""The sequence stage: builds the tables in which sequences from the logs are looked up.

A day's table is an earlier day's, less what has expired, plus the days between them.
"""

from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4
from zoneinfo import ZoneInfo

from clickcross.common.errors import InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.common.parquet import read_parquet
from clickcross.common.paths import children
from clickcross.common.row_groups import RowGroup
from clickcross.common.row_order import NEWEST, UNDATED
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import read_raw
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.log_sequences.table import TableBuilder, write_table
from clickcross.features.encoding.spec import Spec

# A table is built from nothing if there is none of this many days before it.
MAX_BASE_AGE = 7


class TablePlan(NamedTuple):
    """The table of one sequence for the rows of one day."""

    # A digest of all that decides its content.
    file: str
    # The days that count, oldest first; and the first that could.
    days: list[str]
    first_day: date
    # In milliseconds: the earliest cut-off of its rows, and with a short lag the end of its last day.
    keep_from: int
    known_until: int


class GatherTask(NamedTuple):
    """One day of `events`, in which one Spark task finds a sequence's items."""

    builder: TableBuilder
    day: str
    groups: list[RowGroup]
    # The name in `events` of each column that it reads.
    columns: dict[str, str]


class Step(NamedTuple):
    """How to make one table."""

    plan: TablePlan
    # The file of an earlier table to start from, and the days that it lacks.
    base: str | None
    new_days: list[str]


class MergeTask(NamedTuple):
    """The missing tables of one sequence, which one Spark task makes in order of time."""

    builder: TableBuilder
    steps: list[Step]
    # The file of each new day's items.
    gathered: dict[str, Path]


def plan_table(day_checks: DayChecks, spec: Spec, name: str, day: date) -> TablePlan:
    """Returns what the table of this main list holds for the rows of this day."""
    sequence = spec.log_sequences[name]
    if sequence.short_lag is None:
        first_day = day - timedelta(sequence.reach)
        length = sequence.days
        keep_from = NEWEST
        known_until = 0
    else:
        zone = ZoneInfo(spec.timezone)
        cutoff = datetime.combine(day, time(), zone).astimezone(UTC) - sequence.short_lag
        first_day = (cutoff - timedelta(sequence.days)).astimezone(zone).date()
        length = (day - first_day).days + 1
        keep_from = int(cutoff.timestamp()) * 1000
        known_until = int(datetime.combine(day + timedelta(1), time(), zone).timestamp()) * 1000
    covered = (str(first_day + timedelta(number)) for number in range(length))
    days = {past: day_checks.events.days[past].fingerprint for past in covered if day_checks.is_usable(past)}
    digest = fingerprint(TableBuilder(spec, name).definition, days, keep_from, known_until)
    return TablePlan(f"sequence-{digest}.parquet", list(days), first_day, keep_from, known_until)


class SequenceTables:
    """Builds sequences' tables on demand. They are cached beside the history tables, under a digest of their inputs."""

    def __init__(self, warehouse: Warehouse, day_checks: DayChecks, spec: Spec) -> None:
        self._warehouse = warehouse
        self._events = day_checks.events
        self._day_checks = day_checks
        self._spec = spec

    def files(self, days: Iterable[str], names: Collection[str]) -> dict[str, dict[str, Path]]:
        """Returns the tables of these main lists, by day and feature. It builds missing ones, under the write lock.

        Raises:
            InputError: The logs are undated, or a table would be too large.
        """
        files = {
            day: {name: self._warehouse.history / self._plan(name, day).file for name in names}
            for day in days
        }
        if not names:
            return files
        if str(UNDATED) in self._events.days:
            raise InputError(
                f"The sequence {min(names)!r} is built from earlier rows, so it needs source.time, or a date in the "
                "path of each log file."
            )
        built = {path.name for path in children(self._warehouse.history)}
        steps = {name: list(self._steps(name, files, built)) for name in names}
        if any(steps.values()):
            self._build(steps)
        return files

    def _plan(self, name: str, day: str, days_earlier: int = 0) -> TablePlan:
        return plan_table(
            self._day_checks, self._spec, name, date.fromisoformat(day) - timedelta(days_earlier)
        )

    def _steps(self, name: str, days: Iterable[str], built: set[str]) -> Iterator[Step]:
        """Yields a step for each table that is not `built`, and adds it there. Each starts from the nearest one."""
        for day in sorted(days):
            if (plan := self._plan(name, day)).file in built:
                continue
            earlier = (self._plan(name, day, back) for back in range(1, MAX_BASE_AGE + 1))
            base = next((table for table in earlier if table.file in built), None)
            new_days = [past for past in plan.days if not base or past not in base.days]
            built.add(plan.file)
            yield Step(plan, base.file if base else None, new_days)

    def _build(self, steps: dict[str, list[Step]]) -> None:
        builders = {name: TableBuilder(self._spec, name) for name in steps if steps[name]}
        gathers = [
            GatherTask(builder, day, groups, self._events.stored_columns(builder.columns))
            for name, builder in builders.items()
            for day, groups in self._events.row_groups(
                sorted({day for step in steps[name] for day in step.new_days})
            ).items()
        ]
        with self._warehouse.scratch() as scratch:
            merges = {name: MergeTask(builder, steps[name], {}) for name, builder in builders.items()}
            paths = run_tasks("Gathering sequences", partial(_gather_task, scratch), gathers)
            for task, path in zip(gathers, paths, strict=True):
                merges[task.builder.name].gathered[task.day] = path
            work = partial(_merge_task, self._warehouse.history)
            run_tasks("Merging sequences", work, list(merges.values()))


def _gather_task(scratch: Path, task: GatherTask) -> Path:
    parts = (read_raw(group, task.columns, with_time=True) for group in task.groups)
    path = scratch / uuid4().hex
    write_table(task.builder.of_day(date.fromisoformat(task.day), parts), path)
    return path


def _merge_task(folder: Path, task: MergeTask) -> None:
    builder = task.builder
    table = builder.empty()
    in_memory = None
    for plan, base, new_days in task.steps:
        if base != in_memory:
            table = read_parquet(folder / base) if base else builder.empty()
        newer = (read_parquet(task.gathered[day]) for day in new_days) if new_days else [builder.empty()]
        for items in newer:
            table = builder.extended(table, items, plan.first_day, plan.keep_from)
        write_table(table, folder / plan.file, plan.known_until)
        in_memory = plan.file
