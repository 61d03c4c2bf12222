"""The base of the stages that build a table from `events`, one day at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from clickcross.common.batching import batches_of
from clickcross.common.columns import DAY
from clickcross.etl.freshness import EVENTS_CHANGED, FORCED, FRESH, NOT_BUILT, Freshness
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.records import BuiltDay
from clickcross.etl.storage.table import DataFile, Table

# A kill loses at most this much work.
COMMIT_ROWS = 200_000_000
COMMIT_DAYS = 100


@dataclass(frozen=True)
class StagePlan:
    """The work that one stage has to do."""

    # The days to build, oldest first.
    build: list[str]
    # The built days that `events` no longer has.
    drop: list[str]
    # Whether to redo even the parts of those days that are up to date.
    force: bool


@dataclass(frozen=True)
class StageOutput[Day: BuiltDay]:
    """What a stage's Spark tasks have written, ready to commit."""

    # Without the partition column.
    schema: pa.Schema
    added: list[DataFile]
    replaced: list[str]
    # The record's entries to add or replace, by day; and its other keys.
    days: dict[str, Day]
    metadata: Mapping[str, object] = field(default_factory=dict)


class IncrementalStage[Day: BuiltDay](ABC):
    """Keeps a table that is partitioned by day in step with `events`.

    The table's record says what each day was built from. `plan` compares that with today's inputs and changes
    nothing; `apply` runs the Spark jobs and commits. A subclass says why a day is outdated, and how to build it.
    """

    def __init__(self, table: Table, events: Events) -> None:
        self._table = table
        self._events = events
        self._snapshot = table.snapshot()

    def freshness(self, day: str, force: bool = False) -> Freshness:
        """Returns whether the day must be built, and why."""
        if day not in self._built:
            return NOT_BUILT
        if why := self._why_invalid(day) or self._why_outdated(day):
            return Freshness("stale", why)
        return FORCED if force else FRESH

    def plan(self, days: Iterable[str], force: bool = False) -> StagePlan:
        """Plans to bring these days up to date. Any other day whose rows are invalid is rebuilt or dropped too."""
        present = self._events.days
        due = {day for day in days if day in present and self.freshness(day, force).due}
        invalid = {day for day in self._built if day in present and self._why_invalid(day)}
        return StagePlan(sorted(due | invalid), [day for day in self._built if day not in present], force)

    def apply(self, plan: StagePlan) -> list[str]:
        """Builds and commits what the plan names, and returns the days built. The caller holds the write lock."""
        if not (plan.build or plan.drop):
            return []
        for days in batches_of(plan.build, lambda day: self._events.days[day].rows, COMMIT_ROWS, COMMIT_DAYS):
            self._commit(self._build(days, plan), plan.drop)
        return plan.build

    def update(self, days: Iterable[str], force: bool = False) -> list[str]:
        """Plans and applies in one step, from the table's latest version."""
        self._snapshot = self._table.snapshot()
        return self.apply(self.plan(days, force))

    @property
    def _built(self) -> dict[str, Day]:
        return self._snapshot.record["days"]

    def _why_invalid(self, day: str) -> str | None:
        """Returns why a built day holds rows that are wrong, and so must not stay."""
        is_current = self._built[day]["events"] == self._events.day(day).fingerprint
        return None if is_current else EVENTS_CHANGED.why

    @abstractmethod
    def _why_outdated(self, day: str) -> str | None:
        """Returns why a valid day does not match the config. It is rebuilt only when it is asked for."""

    @abstractmethod
    def _build(self, days: list[str], plan: StagePlan) -> StageOutput[Day]:
        """Writes the data files of one batch of the plan's days."""

    def _files_of(self, days: Iterable[str]) -> list[str]:
        files = self._snapshot.files()
        return [path for day in days for path in files[day]]

    def _commit(self, output: StageOutput[Day], dropped: list[str]) -> None:
        days = {day: entry for day, entry in (self._built | output.days).items() if day not in dropped}
        self._table.commit(
            output.schema.append(pa.field(DAY, pa.date32())),
            output.added,
            sorted({*output.replaced, *self._files_of(dropped)}),
            {"days": days, **output.metadata},
        )
        self._snapshot = self._table.snapshot()
