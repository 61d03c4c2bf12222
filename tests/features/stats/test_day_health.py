"""The rules of the day checks."""

import numpy as np
import pytest

from clickcross.features.stats.day_health import (
    CheckSettings,
    ColumnSummary,
    DayStats,
    auc_error,
    check_champion,
    check_day,
    reference_days,
)
from clickcross.features.stats.label_counts import LabelTotals

SETTINGS = CheckSettings()


def a_day(rows=24_000, rate=0.2, hours=24, rejected=0.0, missing=0.1, shift=0):
    histogram = np.roll([1 - missing, *[0] * 31], shift).tolist()
    hourly = [rows // hours] * hours + [0] * (24 - hours)
    return DayStats(rows, round(rows * rate), hourly, rejected, {"ad": ColumnSummary(missing, histogram)})


def findings(day, history=None):
    baseline = reference_days(day, [a_day()] * 5 if history is None else history, SETTINGS)
    return [(finding.check, finding.fails) for finding in check_day(day, baseline, SETTINGS)]


@pytest.mark.parametrize("volume", [0.7, 1.5])
@pytest.mark.parametrize("rate", [0.88, 1.16])
def test_ordinary_variation_passes(volume, rate):
    assert findings(a_day(rows=int(24_000 * volume), rate=0.2 * rate)) == []


@pytest.mark.parametrize(
    ("day", "found"),
    [
        (a_day(hours=12), ("hours", True)),
        (a_day(rows=6000), ("volume", True)),
        (a_day(rows=96_000), ("volume", True)),
        (a_day(rate=0.1), ("click rate", True)),
        (a_day(rate=0), ("click rate", True)),
        (a_day(rejected=0.1), ("rejected", True)),
        (a_day(missing=0.6), ("missing", True)),
        (a_day(shift=1), ("drift", False)),
    ],
)
def test_each_check_finds_its_fault(day, found):
    assert findings(day) == [found]


def test_a_sparse_column_that_stops_fails():
    assert findings(a_day(missing=1.0), [a_day(missing=0.9)] * 3) == [("missing", True)]


def test_checks_wait_for_enough_whole_days():
    partial = a_day(rows=100, hours=2)
    assert findings(a_day(rate=0.9), [partial, a_day(), a_day()]) == []
    assert findings(a_day(), [partial] * 6 + [a_day()] * 3) == []
    assert findings(a_day(rate=0.9), [partial] * 6 + [a_day()] * 3) == [("click rate", True)]


def test_stray_rows_on_earlier_dates_make_no_baseline():
    assert (
        findings(a_day(), [a_day(rows=1, hours=1)] * 3)
        == findings(a_day(), [a_day(rows=100, hours=2)] * 3)
        == []
    )


@pytest.mark.parametrize("seed", range(3))
def test_small_healthy_days_are_not_failed_by_chance(seed):
    rng = np.random.default_rng(seed)

    def random_day():
        hours = rng.poisson(8, 24)
        return DayStats(hours.sum(), rng.binomial(hours.sum(), 0.05), hours.tolist(), 0, {})

    assert not any(findings(random_day(), [random_day() for _ in range(7)]) for _ in range(100))


@pytest.mark.parametrize(("rate", "found"), [(0.2, [("leak", True)]), (0.75, [])])
def test_one_days_sign_of_a_leak_counts_where_clicks_are_the_rarer_class(rate, found):
    usual = a_day(rate=rate)
    day = usual._replace(columns={"ad": usual.columns["ad"]._replace(leak="a sign")})
    assert findings(day, [usual] * 3) == found
    assert findings(day, [usual, day, day]) == []


@pytest.mark.parametrize(("auc", "lowest", "highest"), [(0.5, 0.995, 1), (0.65, 0, 0), (0.72, 0, 0)])
def test_the_champion_tells_a_small_day_of_random_labels_from_a_weak_one(auc, lowest, highest):
    """Days of 2,000 rows and 350 clicks, against a champion that is sure of an AUC of 0.67."""
    error = auc_error(2000, 350)
    days = np.random.default_rng(0).normal(auc, error, 2000)
    assert (
        lowest
        <= np.mean([bool(check_champion(day, error, 0.67, CheckSettings())) for day in days])
        <= highest
    )


def labelled_day(positives, eligible=5000, unknown=0):
    return a_day()._replace(labels={"bought": LabelTotals(24_000, positives, eligible, unknown)})


@pytest.mark.parametrize(
    ("day", "found"),
    [
        (labelled_day(70), []),
        (labelled_day(20, eligible=1000), []),
        (labelled_day(0, eligible=0), []),
        (labelled_day(10), [("label rate", True)]),
        (labelled_day(400), [("label rate", True)]),
        (labelled_day(0, eligible=0, unknown=5000), [("missing", True)]),
        (labelled_day(50, eligible=2500, unknown=2500), [("missing", True)]),
    ],
)
def test_a_label_is_compared_with_the_days_that_know_it(day, found):
    history = [labelled_day(0, eligible=0, unknown=5000)] * 5 + [labelled_day(100)] * 2
    assert findings(day, history) == found
    assert findings(day, history[:5]) == []


@pytest.mark.parametrize("positives", [0.3, 3, 30, 300])
def test_a_rare_labels_noise_fails_no_day(positives):
    days = list(map(labelled_day, np.random.default_rng(0).poisson(positives, 200).tolist()))
    assert not any(findings(days[index], days[index - 3 : index]) for index in range(3, len(days)))
