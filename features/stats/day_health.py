"""Day checks: whether a day's logs look like those of the days before it."""

from collections.abc import Iterator, Mapping, Sequence
from math import log, sqrt
from statistics import median, median_low
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from clickcross.common.settings import StoredSettings
from clickcross.features.stats.label_counts import LabelTotals

REFERENCE_DAYS = 14
MIN_REFERENCE_ROWS = 50
# An hour with fewer rows than this on a usual day may be empty by chance.
BUSY_HOUR_ROWS = 5
# A difference must also be this many standard errors, so that small days are not failed by chance.
Z_THRESHOLD = 4


class CheckSettings(StoredSettings):
    """The `checks` section of a config."""

    min_history: int = Field(3, ge=1, le=REFERENCE_DAYS)
    min_hours_share: float = Field(0.75, ge=0, le=1)
    max_volume_ratio: float = Field(2.5, gt=1)
    max_click_rate_ratio: float = Field(1.5, gt=1)
    max_label_rate_ratio: float = Field(2.0, gt=1)
    max_rejected_rise: float = Field(0.05, ge=0)
    max_missing_rise: float = Field(0.3, ge=0)
    min_champion_lift_share: float = Field(0.5, le=1)
    drift_warning: float = Field(0.25, ge=0)

    always_stored = (
        "min_history min_hours_share max_volume_ratio max_click_rate_ratio max_rejected_rise "
        "max_missing_rise min_champion_lift_share drift_warning"
    )


class ColumnSummary(NamedTuple):
    """The distribution of one column on one day."""

    # Shares of the day's rows.
    missing: float
    histogram: list[float]
    # A sign that it was filled in after the click.
    leak: str | None = None


class DayStats(NamedTuple):
    """What the checks know of one day."""

    rows: int
    clicks: int
    # Rows in each local hour.
    hours: Sequence[int]
    rejected_share: float
    columns: dict[str, ColumnSummary]
    # The labels beside the click.
    labels: Mapping[str, LabelTotals] = {}


class Finding(BaseModel):
    """One problem that a day check found."""

    check: Literal[
        "held",
        "empty",
        "hours",
        "volume",
        "click rate",
        "label rate",
        "rejected",
        "missing",
        "leak",
        "champion",
        "drift",
    ]
    message: str
    column: str | None = None
    fails: bool = True
    # Whether rows that arrive later could fix it.
    incomplete: bool = False


def reference_days(day: DayStats, history: Sequence[DayStats], settings: CheckSettings) -> list[DayStats]:
    """Returns the recent complete days to compare a day with, or none if there are too few."""
    recent = [past for past in history[-REFERENCE_DAYS:] if past.rows >= MIN_REFERENCE_ROWS]
    most_hours = max(np.count_nonzero(stats.hours) for stats in [day, *recent])
    complete = [
        past for past in recent if np.count_nonzero(past.hours) >= settings.min_hours_share * most_hours
    ]
    return complete if len(complete) >= settings.min_history else []


def check_day(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> list[Finding]:
    """Returns what is wrong with a day, compared with the days from `reference_days`."""
    if not day.rows:
        return [Finding(check="empty", message="it has no rows", incomplete=True)]
    if not reference:
        return []
    checks = (_hours, _volume, _click_rate, _labels, _rejected, _columns, _leaks)
    return [finding for check in checks for finding in check(day, reference, settings)]


def _hours(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    busy = np.median([past.hours for past in reference], axis=0) >= BUSY_HOUR_ROWS
    covered = np.count_nonzero(np.array(day.hours)[busy])
    usual = median_low(np.count_nonzero(np.array(past.hours)[busy]) for past in reference)
    if covered < settings.min_hours_share * usual:
        message = f"it has rows in only {covered} of the usual {usual} hours"
        yield Finding(check="hours", message=message, incomplete=True)


def _volume(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    usual = median(past.rows for past in reference)
    noise = max(1 / sqrt(usual), _robust_std([log(past.rows) for past in reference]))
    if abs(log(day.rows / usual)) > max(log(settings.max_volume_ratio), Z_THRESHOLD * noise):
        message = f"it has {day.rows:,} rows, against a usual {usual:,.0f}"
        yield Finding(check="volume", message=message, incomplete=day.rows < usual)


def _click_rate(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    rates = [past.clicks / past.rows for past in reference]
    rate = day.clicks / day.rows
    usual = median(rates)
    far = not usual / settings.max_click_rate_ratio <= rate <= usual * settings.max_click_rate_ratio
    noise = max(sqrt(max(usual * (1 - usual), 1 / day.rows) / day.rows), _robust_std(rates))
    if far and abs(rate - usual) > Z_THRESHOLD * noise:
        yield Finding(
            check="click rate", message=f"its click rate is {rate:.2%}, against a usual {usual:.2%}"
        )


def _labels(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    """Judges each further label among the rows whose parent is positive, so that a parent's change is found once."""
    for name, totals in day.labels.items():
        # Days from before its column existed say nothing of what is usual.
        before = [
            past.labels[name] for past in reference if name in past.labels and past.labels[name].eligible
        ]
        if not (before and (rows := totals.eligible + totals.unknown)):
            continue
        missing = totals.unknown / rows
        usual = median(past.unknown / (past.eligible + past.unknown) for past in before)
        if _is_missing_more(missing, usual, rows, settings):
            message = f"the label {name} is missing in {missing:.0%} of its rows, against a usual {usual:.0%}"
            yield Finding(check="missing", column=name, message=message)
        elif totals.eligible:
            yield from _label_rate(name, totals, before, settings)


def _label_rate(
    name: str, totals: LabelTotals, before: Sequence[LabelTotals], settings: CheckSettings
) -> Iterator[Finding]:
    rates = [past.positives / past.eligible for past in before]
    rate = totals.positives / totals.eligible
    usual = median(rates)
    far = not usual / settings.max_label_rate_ratio <= rate <= usual * settings.max_label_rate_ratio
    # By the higher of the two rates, so that a handful of a rare label's positives is never a finding.
    variance = max(rate, usual) * (1 / totals.eligible + 1 / sum(past.eligible for past in before))
    if far and abs(rate - usual) > Z_THRESHOLD * max(sqrt(variance), _robust_std(rates)):
        message = f"the rate of {name} is {rate:.2%}, against a usual {usual:.2%}"
        yield Finding(check="label rate", column=name, message=message)


def _is_missing_more(missing: float, usual: float, rows: int, settings: CheckSettings) -> bool:
    # A sparse column cannot rise by much, even when it stops altogether.
    stopped = missing == 1 and (1 - usual) * rows > Z_THRESHOLD**2 and settings.max_missing_rise < 1
    return stopped or missing - usual > max(settings.max_missing_rise, Z_THRESHOLD / 2 / sqrt(rows))


def _robust_std(values: Sequence[float]) -> float:
    """Returns the scaled median absolute deviation. Sparse logs vary far more than their counts explain."""
    middle = median(values)
    return 1.4826 * median(abs(value - middle) for value in values)


def _rejected(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    usual = median(past.rejected_share for past in reference)
    if day.rejected_share - usual > settings.max_rejected_rise:
        message = f"{day.rejected_share:.1%} of its rows were rejected, against a usual {usual:.1%}"
        yield Finding(check="rejected", message=message)


def _columns(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    for name, summary in day.columns.items():
        before = [past.columns[name] for past in reference if name in past.columns]
        if not before:
            continue
        usual = median(past.missing for past in before)
        if _is_missing_more(summary.missing, usual, day.rows, settings):
            message = f"{name} is missing in {summary.missing:.0%} of its rows, against a usual {usual:.0%}"
            yield Finding(check="missing", column=name, message=message)
            continue
        moved = np.abs(summary.histogram - np.mean([past.histogram for past in before], axis=0)).sum() / 2
        if moved > settings.drift_warning + sqrt(len(summary.histogram) / day.rows):
            yield Finding(
                check="drift",
                column=name,
                message=f"{moved:.0%} of {name} has moved to other values",
                fails=False,
            )


def shows_leaks(rows: int, clicks: int) -> bool:
    """Returns whether a day's sign of a leak can be trusted. If most rows are clicks, it can arise by chance."""
    return clicks < rows / 2


def _leaks(day: DayStats, reference: Sequence[DayStats], settings: CheckSettings) -> Iterator[Finding]:
    """Yields new signs of a leak only. The gate judges a column that always had one, when it becomes a feature."""
    for name, summary in day.columns.items():
        before = [past.columns[name].leak for past in reference if name in past.columns]
        if summary.leak and shows_leaks(day.rows, day.clicks) and before and not any(before):
            yield Finding(check="leak", column=name, message=f"{name} gives the label away: {summary.leak}")


def check_champion(
    auc: float, error: float, expected: float, settings: CheckSettings, label: str | None = None
) -> list[Finding]:
    """Returns a finding if the champion's AUC on a day is so low that the day's labels are suspect.

    Args:
        auc: The champion's AUC on the day.
        error: Its standard error.
        expected: A lower bound on the champion's AUC on its holdout.
        settings: The thresholds.
        label: The further label that these are of; by default they are the click's.
    """
    floor = 0.5 + settings.min_champion_lift_share * max(expected - 0.5, 0)
    # The margin below the floor is halved, since a full one would pass small days of random labels.
    if auc + Z_THRESHOLD * error >= expected or auc + Z_THRESHOLD / 2 * error >= floor:
        return []
    message = f"the champion's AUC on it{f' for {label}' if label else ''} is {auc:.3f}, below {floor:.3f}"
    return [Finding(check="champion", column=label, message=message)]


def auc_error(rows: int, clicks: float) -> float:
    """Returns the standard error of an AUC near 0.5, which bounds that of a higher one."""
    return sqrt((rows + 1) / 12 / max(clicks * (rows - clicks), 1))
