"""Keeping a bundle's history features and sequences up to date."""

from datetime import date, timedelta
from pathlib import Path
from statistics import median

from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.history import HistoryTables, source_days
from clickcross.etl.stages.sequences import plan_table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.retrain_policy import invalid_days
from clickcross.serving.bundle import MANIFEST_FILE, Manifest
from clickcross.serving.history_features import ServedHistory

# The newest day, and those that show at which hour a day ends.
COMPARED_DAYS = 8


def refresh_history(
    config: Config, warehouse: Warehouse, events: Events, bundle: Path, until: date | None
) -> None:
    """Gives a bundle the history values for the day after the newest complete one. They never move back in time."""
    spec = Encoding.stored_spec(bundle)
    if not spec.tables:
        return
    day_checks = DayChecks(warehouse, events)
    if until and (served := ServedHistory.installed_in(bundle)):
        until = max(until, served.day - timedelta(1))
    days = (day for day in events.days if day <= str(until or date.max))
    if usable := day_checks.last_usable(COMPARED_DAYS, days):
        # Without times there is no telling, and a day must not be served its own table by folds.
        is_complete = not config.source.time or (
            usable[-1] < config.today() and _reaches_its_end(events, usable)
        )
        day = date.fromisoformat(usable[-1]) + timedelta(is_complete)
        may_be_undated = not (config.source.time or spec.log_sequences)
        if may_be_undated and spec.automatic and _day_has_only_grown(bundle, day_checks, day):
            return
        tables = HistoryTables(warehouse, events, day_checks, spec)
        whole_days = [name for name in spec.tables if name not in spec.passed_columns]
        paths = tables.files(bundle, [str(day)], whole_days)[str(day)]
        counted = [
            date.fromisoformat(past)
            for history in spec.histories.values()
            if history.check_time
            for past in source_days(day_checks, history, str(day))
        ]
        for name in spec.tables_of(spec.log_sequences):
            sequence = spec.log_sequences[name]
            if sequence.short_lag is not None:
                # The table of the newest day that has all its items. The caller passes the later ones.
                counted.append(newest := day - timedelta(config.least_lag(sequence.events == "clicks")))
                paths |= tables.files(bundle, [str(newest)], [name])[str(newest)]
            elif sequence.check_time:
                counted += map(date.fromisoformat, plan_table(day_checks, spec, name, day).days)
        files = {name: path.name for name, path in paths.items()}
        ServedHistory(day=day, counted_until=max(counted, default=None), files=files).install(bundle, paths)


def _day_has_only_grown(bundle: Path, day_checks: DayChecks, day: date) -> bool:
    """Whether the bundle has this day's values, from rows that it learned and that are still valid.

    Undated logs are one day that grows without end. Counts of many more rows would put the model out of calibration.
    """
    served = ServedHistory.installed_in(bundle)
    if not (served and served.day == day and (bundle / MANIFEST_FILE).exists()):
        return False
    manifest = Manifest.load(bundle)
    return manifest.day == str(day - timedelta(1)) and not invalid_days(manifest, day_checks)


def _reaches_its_end(events: Events, days: list[str]) -> bool:
    """Whether the last day's rows reach about as late an hour as those of the days before it."""
    *earlier, last = (
        max(hour for hour, rows in enumerate(events.days[day].total.hours) if rows) for day in days
    )
    return last >= median(earlier or [23]) - 1
