"""The plan of an ingest: which log files are new, re-delivered, late, held or gone. Planning writes nothing."""

from collections.abc import Collection, Iterator, Sequence
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from clickcross.common.errors import InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.etl.freshness import FORCED, FRESH, Freshness
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, FileGroup, Hold
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.rejoin_policy import RejoinPolicy, has_current_query, settings_fingerprint
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.features.source import Source

REMOVED = Freshness("stale", "its table has removed it")
UNCOVERED = Freshness("stale", "source.path no longer covers it")
ARCHIVED = Freshness("stale", "source.sql, weight or unique changed, and the file is gone")


class DateRange(NamedTuple):
    """A range of days, both ends included. An end that is None is open."""

    first: date | None = None
    last: date | None = None

    def contains(self, day: date | str | None) -> bool:
        """Returns whether the day is in the range. An unknown day may be in any."""
        return day is None or str(self.first or date.min) <= str(day) <= str(self.last or date.max)


class PlannedFile(NamedTuple):
    """A log file, and whether it must be read."""

    file: SourceFile
    freshness: Freshness
    # Its rows are stale, but reading it again is impossible or would leak the future into them.
    is_blocked: bool = False

    @property
    def should_read(self) -> bool:
        """Whether the file is due, still exists and is not blocked."""
        return self.freshness.due and self.freshness != REMOVED and not self.is_blocked


def list_files(logs: LogConfig, warehouse: Path) -> list[SourceFile]:
    """Returns the log files that the source covers, less arrival markers and anything in the warehouse."""
    return [file for file in logs.path.files(skip=warehouse) if not logs.arrival.is_marker(file)]


def plan_files(
    record: Deliveries, logs: LogConfig, listed: Sequence[SourceFile], dates: DateRange, force: bool = False
) -> list[PlannedFile]:
    """Returns the listed files that are neither fresh nor retracted, and the absent files whose rows are stale.

    Args:
        dates: Files of other days wait.
        force: Read the files of these dates again, even if they are unchanged or held.

    Raises:
        InputError: There is no log at all; or the label, time or zone changed and a file cannot be read again.
    """
    if not listed and not any(map(logs.path.covers, record.files)):
        raise logs.path.missing()
    planner = _Planner(record, logs, listed, dates, force)
    unchanged = set() if force else planner.unchanged_files()
    in_doubt = [file for file in listed if file.name not in unchanged and not is_retracted(file, record)]
    planned = [entry for entry in map(planner.plan_listed_file, in_doubt) if entry.freshness != FRESH]
    return [*planned, *sorted(planner.plan_absent_files(planned), key=lambda entry: entry.file.name)]


def delivery_of(file: SourceFile, source: Source) -> Delivery:
    """Returns a file's entry for the record, before its rows are counted."""
    return Delivery(
        name=file.name,
        size=file.size,
        modified_ns=file.modified_ns,
        table=file.table,
        revision=file.revision,
        day=file.day and str(file.day),
        meaning=source.meaning(),
        query=source.query(),
        reading=settings_fingerprint(source, file.day),
    )


def inputs_fingerprint(file: SourceFile, logs: LogConfig) -> str:
    """Returns a fingerprint of the file, the settings and the side tables: all that could release a held file."""
    settings = logs.source.model_dump(exclude={"path", "table"})
    return fingerprint(file.version, settings, logs.tables.versions_on(file.day))


def is_retracted(file: SourceFile, record: Deliveries) -> bool:
    """Returns whether this version of the file was retracted."""
    return file.name in record.retracted and record.retracted[file.name].version == file.version


class _Planner:
    def __init__(
        self, record: Deliveries, logs: LogConfig, listed: Sequence[SourceFile], dates: DateRange, force: bool
    ) -> None:
        self._record = record
        self._logs = logs
        self._dates = dates
        self._force = force
        self._listed = {file.name: file for file in listed}
        self._groups = record.files.groups()
        self._waits_for = logs.arrival.lateness(listed)
        self._reading_on = cache(partial(settings_fingerprint, logs.source))
        self._meaning = logs.source.meaning()
        self._policy = RejoinPolicy(record, logs.source, logs.tables)

    def unchanged_files(self) -> set[str]:
        """Returns listed files that are surely fresh. It goes by the summaries, and so parses no delivery list."""
        unchanged = set[str]()
        for group in self._groups:
            day = group.path_date
            names = [
                name
                for name, version in group.versions.items()
                if (file := self._listed.get(name)) and file.version == version and file.day == day
            ]
            if names and not (
                group.orphaned or group.reading != self._reading_on(day) or self._policy.may_rejoin(group)
            ):
                unchanged.update(names)
        return unchanged

    def plan_listed_file(self, file: SourceFile) -> PlannedFile:
        previous = self._record.files.get(file.name)
        missing_tables = [name for name, table in self._logs.tables.on(file.day).items() if not table.files]
        freshness = self._freshness_of(previous, file)
        hold = self._record.holds.get(file.name)
        if self._is_forced(previous, hold):
            if previous and previous.version == file.version:
                freshness = FORCED
        elif freshness.due and hold and self._is_still_held(file, hold):
            freshness = Freshness("held", hold.why)
        if not freshness.due:
            return PlannedFile(file, freshness)

        if previous and previous.meaning != self._meaning:
            # Rows of another label, time or zone must not stay beside the new ones, so it cannot wait.
            if missing_tables:
                raise InputError(
                    f"{file.name} must be read again, but {missing_tables[0]!r} has no file for {file.day}."
                )
            return PlannedFile(file, freshness)
        if missing_tables:
            return PlannedFile(
                file, Freshness("waiting", f"the table {missing_tables[0]!r} has no file for {file.day}")
            )
        if freshness == FORCED:
            return PlannedFile(file, freshness)
        if why := self._waits_for(file):
            return PlannedFile(file, Freshness("waiting", why))
        if not self._dates.contains(file.day):
            return PlannedFile(file, Freshness("waiting", "it is outside the dates asked for"))
        if previous and (
            leaking := self._policy.leaking_table(previous, delivery_of(file, self._logs.source))
        ):
            why = f"it must be joined again, but the undated table {leaking!r} is no longer as it was then"
            return PlannedFile(file, Freshness("stale", why), is_blocked=True)
        return PlannedFile(file, freshness)

    def plan_absent_files(self, planned: Sequence[PlannedFile]) -> Iterator[PlannedFile]:
        """Plans the ingested files that are no longer listed. An archived file's rows normally stay."""
        # A removed file's rows may have moved to one that is waiting or held.
        held = self._record.open_holds()
        postponed_days = {
            file.day
            for file, freshness, _ in planned
            if freshness.state == "waiting" or (file.table and file.name in held)
        }
        for group in self._groups:
            names = [name for name in group.versions if name not in self._listed]
            if names and not group.is_expired:
                for name, freshness in self._stale_absent_files(group, names, postponed_days):
                    file = SourceFile(name, self._logs.path.base / name, 0, 0, group.path_date, {})
                    yield PlannedFile(file, freshness, is_blocked=freshness != REMOVED)

    def _stale_absent_files(
        self, group: FileGroup, names: Sequence[str], postponed_days: Collection[date | None]
    ) -> Iterator[tuple[str, Freshness]]:
        path = self._logs.path
        has_same_meaning = group.meaning == self._meaning
        has_same_query = has_current_query(group, self._logs.source)
        for name in names:
            if group.table and path.covers(name) and path.is_table(group.table):
                if group.path_date not in postponed_days or not has_same_meaning:
                    yield name, REMOVED
            elif not has_same_meaning:
                raise InputError(
                    f"The label, time or time zone changed, and {name} is gone or source.path no longer covers it, "
                    "so its rows cannot be read again. Bring the file back, undo the change, or use another warehouse."
                )
            elif not (group.adopted or path.covers(name)) and (path.base / name).exists():
                yield name, UNCOVERED
            elif not has_same_query:
                yield name, ARCHIVED

    def _freshness_of(self, previous: Delivery | None, file: SourceFile) -> Freshness:
        """Returns whether a file is new, re-delivered or otherwise stale."""
        if previous is None:
            return Freshness("missing", "it has not been ingested yet")
        if previous.reading != self._reading_on(file.day):
            return Freshness("stale", "the source settings changed")
        if previous.version != file.version:
            return Freshness("stale", "it was delivered again")
        if previous.orphaned:
            return Freshness("stale", "rows that it repeated were replaced")
        if tables := self._policy.tables_to_rejoin(previous):
            return Freshness("stale", f"the table {tables[0]!r} changed")
        return FRESH

    def _is_forced(self, previous: Delivery | None, hold: Hold | None) -> bool:
        if not self._force:
            return False
        if previous:
            return any(map(self._dates.contains, [*previous.days, *previous.expired]))
        return hold is not None and (not hold.days or any(map(self._dates.contains, hold.days)))

    def _is_still_held(self, file: SourceFile, hold: Hold) -> bool:
        """A hold lasts until its inputs change, a file that it overlaps changes, or a user accepts it."""
        if hold.accepts(file.version):
            return False
        overlaps_remain = all(
            name in self._record.files
            and name in self._listed
            and fingerprint(self._listed[name].version) == version
            for name, version in hold.overlaps.items()
        )
        return overlaps_remain and hold.attempt == inputs_fingerprint(file, self._logs)
