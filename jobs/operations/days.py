"""`days`: whether a day has arrived, checking it, and accepting or skipping one that failed."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from clickcross.common.errors import InputError, NeedsAttention
from clickcross.etl.ingest.deliveries import Deliveries
from clickcross.etl.ingest.held_files import decide_holds, explain_hold
from clickcross.etl.ingest.plan import list_files
from clickcross.etl.stages.day_checks import DayChecks, DayState
from clickcross.etl.stages.events import Events
from clickcross.jobs.config.schema import ConfigLike, DateLike, as_date, load_config
from clickcross.jobs.pipeline.check_days import CheckResult, DayChecker
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse


@dataclass(frozen=True)
class ArrivalResult:
    """Whether a day's logs have arrived, and the reason for the answer.

    Attributes:
        day: The day asked about.
        arrived: Whether it is over and its logs are all there.
        why: The reason for the answer.
    """

    day: str
    arrived: bool
    why: str


@dataclass(frozen=True)
class DayDecision:
    """A day, and the state that a person gave it.

    Attributes:
        day: The day.
        state: `accepted` or `skipped`.
    """

    day: str
    state: DayState


def day_arrived(config: ConfigLike = "clickcross.yaml", *, day: DateLike) -> ArrivalResult:
    """Says whether a day is over and all its logs are there. It writes nothing.

    Args:
        config: The config, or the path of its file.
        day: The day to ask about.
    """
    config = load_config(config)
    date = as_date(day)
    warehouse = config.open_warehouse()
    logs = config.logs
    ended = datetime.combine(date + timedelta(1), time(), ZoneInfo(config.source.timezone))
    if str(date) >= config.today():
        return ArrivalResult(str(date), False, f"the day is not over in {config.source.timezone}")
    files = list_files(logs, warehouse.path)
    # Without a date in its path, a file can hold the whole day only if it was written after the day.
    day_files = [
        file
        for file in files
        if file.day == date or (not file.day and file.modified_ns / 1e9 >= ended.timestamp())
    ]
    waits_for = logs.arrival.lateness(day_files)
    for file in day_files:
        if why := waits_for(file):
            return ArrivalResult(str(date), False, f"{file.name} is not complete: {why}")
    for name, side in logs.tables.on(date).items() if day_files else ():
        if not side.files:
            return ArrivalResult(str(date), False, f"the table {name!r} has no file for it")
    if day_files:
        return ArrivalResult(str(date), True, f"its logs are there, such as {day_files[0].name}")
    if any(group.day == str(date) for group in Deliveries.of(warehouse.events.snapshot()).files.groups()):
        return ArrivalResult(str(date), True, "its logs were ingested already")
    return ArrivalResult(str(date), False, "there is no log file for it")


def check_days(config: ConfigLike = "clickcross.yaml", *, date: DateLike | None = None) -> CheckResult:
    """Counts and checks the days of the training window.

    Args:
        config: The config, or the path of its file.
        date: The last day of the window; by default the newest.

    Raises:
        InputError: `events` has no rows up to that day.
        NeedsAttention: The newest day is quarantined, or one of its files is held.
    """
    config = load_config(config)
    until = None if date is None else as_date(date)
    with locked_warehouse(config) as warehouse:
        events = Events(warehouse, config.source)
        events.require_rows(until)
        checked = DayChecker(config, warehouse, events).check(until)
    for name, hold in events.deliveries.open_holds().items():
        if str(until or max([*events.days, *hold.days])) in hold.days:
            raise NeedsAttention(f"Held {name}. {explain_hold(name, hold)}")
    return checked


def accept_day(config: ConfigLike = "clickcross.yaml", *, day: DateLike) -> DayDecision:
    """Lets a day be learned whatever its checks said, until its rows are replaced.

    Args:
        config: The config, or the path of its file.
        day: The day to decide about.

    Raises:
        InputError: The warehouse knows no such day.
    """
    return _decide(config, str(as_date(day)), "accepted")


def skip_day(config: ConfigLike = "clickcross.yaml", *, day: DateLike) -> DayDecision:
    """Leaves a day out without further alarms, until its rows are replaced.

    Args:
        config: The config, or the path of its file.
        day: The day to decide about.

    Raises:
        InputError: The warehouse knows no such day.
    """
    return _decide(config, str(as_date(day)), "skipped")


def _decide(config: ConfigLike, day: str, state: Literal["accepted", "skipped"]) -> DayDecision:
    config = load_config(config)
    with locked_warehouse(config) as warehouse:
        events = Events(warehouse, config.source)
        day_checks = DayChecks(warehouse, events)
        has_held_rows = any(
            hold.is_readable and day in hold.days for hold in events.deliveries.holds.values()
        )
        if not (day in events.days or has_held_rows) and (
            state == "accepted" or day not in day_checks.days()
        ):
            raise InputError(f"There are no events for {day}. `clickcross status` lists the days.")
        day_checks.set(
            day,
            day_checks.of_rows(day).model_copy(
                update={"state": state, "parts": events.day(day).content_ids()}
            ),
        )
        day_checks.save()
        # Second, so that a kill between the two leaves the day held.
        decide_holds(warehouse, day, state)
        DayChecks(warehouse, Events(warehouse, config.source)).save()
    return DayDecision(day, state)
