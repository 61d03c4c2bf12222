"""Sequences from the logs against a naive oracle. Their tasks run in this process, on a stand-in for `events`."""

import random
from datetime import UTC, date, datetime, time, timedelta
from types import SimpleNamespace
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickcross.common.columns import FILE, LABEL, ORDER, ROW, TIME
from clickcross.common.errors import InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.common.parquet import read_parquet
from clickcross.common.row_groups import row_groups
from clickcross.common.row_order import row_order
from clickcross.common.settings import as_timedelta
from clickcross.etl.stages import sequences
from clickcross.etl.stages.sequences import SequenceTables
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.log_sequences import table
from clickcross.features.encoding.log_sequences.lookup import SequenceLookup
from clickcross.features.encoding.rows import RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.source import Source
from clickcross.jobs.config.schema import validated
from clickcross.serving.row_selector import RowSelector
from clickcross.serving.row_times import RowTimes

# Its clocks go forward on the fourth day.
ZONE = ZoneInfo("Europe/Paris")
DAYS = [date(2026, 3, 26) + timedelta(number) for number in range(7)]
SOURCE = Source(path="logs", label="click", time="time", timezone=ZONE.key)
VALUES = {"user": ["a", "a", "a", "b", "c", None], "item": [*"0123456789", None], "brand": ["x", "y", None]}
LAGS = [1, 2, "0s", "10m", "23h", "30h"]


def features_of(**options):
    return {name: {"type": "id"} for name in VALUES} | {
        "seen": {"type": "sequence", "of": "item", "by": "user", **options},
        "brands": {"type": "sequence", "of": "brand", "beside": "seen"},
        "knows": {"type": "number", "inner": ["brand", "brands"]},
    }


def random_rows(rng, day, step=1):
    """Rows in no order. Their times differ, unless they are rounded to a `step` of several minutes."""
    return [
        {name: rng.choice(values) for name, values in VALUES.items()}
        | {"click": rng.randrange(2), "day": day}
        | {
            "time": datetime.combine(day, time(), ZONE).astimezone(UTC)
            + timedelta(minutes=minute // step * step)
        }
        for minute in rng.sample(range(0, 23 * 60, 10), rng.randrange(8, 30))
    ]


class Logs:
    """Some days of rows, with a warehouse for the tables of one spec."""

    def __init__(self, folder, rows, **options):
        self.folder, self.rows, self.skipped = folder, rows, set()
        self.spec = Spec(features=features_of(**options), timezone=ZONE.key)
        vocabularies = {name: pa.array([*"0123456789xy"]) for name in self.spec.features}
        self.encoding = Encoding(self.spec, vocabularies | {"knows": pa.array(["0", "1"])})
        self.days_read = []
        folder.mkdir()

    def _row_groups(self, days):
        self.days_read += days
        return {day: row_groups([self._write(self.rows[date.fromisoformat(day)])]) for day in days}

    def _write(self, rows):
        path, numbers = self.folder / uuid4().hex, np.arange(len(rows))
        millis = np.array([int(row["time"].timestamp()) * 1000 for row in rows])
        columns = {name: pa.array([row[name] for row in rows], pa.string()) for name in VALUES}
        columns |= {FILE: [path.name] * len(rows), ROW: numbers, ORDER: row_order(millis, path.name, numbers)}
        columns |= {LABEL: [row["click"] for row in rows], TIME: [row["time"] for row in rows]}
        pq.write_table(pa.table(columns), path, row_group_size=8)
        return path

    def files(self, days):
        events = SimpleNamespace(
            days={
                str(day): SimpleNamespace(fingerprint=fingerprint(rows)) for day, rows in self.rows.items()
            },
            row_groups=self._row_groups,
            stored_columns=lambda columns: {column: column for column in columns},
        )
        usable = set(map(str, self.rows.keys() - self.skipped))
        checks = SimpleNamespace(events=events, is_usable=usable.__contains__)
        return SequenceTables(Warehouse(self.folder), checks, self.spec).files(map(str, days), ["seen"])

    def selector(self, day, is_serving=False):
        """What reads rows with the table of this day, as training does or as a bundle does."""
        times = RowTimes(SOURCE, None)
        tables = load_history_tables(
            self.encoding, self.files([day])[str(day)], (is_serving and times.read_passed) or None
        )
        return RowSelector(self.spec, SOURCE, times, tables)

    def trained_on(self, day):
        nothing = {"seen": [], "brands": [], "seen_time": []}
        return self.sequences(self.selector(day).raw([row | nothing for row in self.rows[day]]))

    def sequences(self, raw):
        """Each row's pairs of item and brand."""
        reader = RowReader(self.spec, raw)
        main, side = reader.values("seen"), reader.values("brands")
        pairs = list(
            zip(*(values.distinct.take(values.codes).tolist() for values in (main, side)), strict=True)
        )
        return [pairs[start:stop] for start, stop in zip(main.offsets, main.offsets[1:], strict=False)]

    def events_of(self, user):
        sequence = self.spec.features["seen"]
        rows = (row for day, rows in self.rows.items() if day not in self.skipped for row in rows)
        return [
            row
            for row in sorted(rows, key=lambda row: row["time"])
            if user
            and row["user"] == user
            and row["item"]
            and (row["click"] or sequence.events == "impressions")
        ]

    def oracle(self, row):
        sequence = self.spec.features["seen"]

        def counts(past):
            if isinstance(sequence.lag, int):
                return 0 <= (row["day"] - past["day"]).days - sequence.lag < sequence.days
            cutoff = row["time"] - as_timedelta(sequence.lag)
            return cutoff - timedelta(sequence.days) <= past["time"] < cutoff

        pairs = [(past["item"], past["brand"]) for past in self.events_of(row["user"]) if counts(past)]
        return pairs[-sequence.last :] or [(None, None)]


@pytest.fixture(autouse=True)
def no_spark(monkeypatch):
    monkeypatch.setattr(sequences, "run_tasks", lambda title, work, tasks: list(map(work, tasks)))
    monkeypatch.setattr(table, "UNSORTED_ITEMS", 10)


def random_logs(folder, seed, lag, step=1):
    rng = random.Random(seed)
    options = {
        "last": rng.choice([1, 3, 40]),
        "days": rng.choice([1, 3]),
        "events": rng.choice(["clicks", "impressions"]),
    }
    return Logs(folder, {day: random_rows(rng, day, step) for day in DAYS}, lag=lag, **options), rng


@pytest.mark.parametrize("seed", range(18))
def test_sequences_equal_the_oracle(tmp_path, seed):
    logs, rng = random_logs(tmp_path / "logs", seed, LAGS[seed % len(LAGS)])
    logs.skipped.add(rng.choice(DAYS))
    del logs.rows[rng.choice(DAYS)]
    # In any order, so that tables start from earlier ones at any distance, or from nothing.
    for day in rng.sample(list(logs.rows), len(logs.rows)):
        assert logs.trained_on(day) == list(map(logs.oracle, logs.rows[day]))


@pytest.mark.parametrize(("seed", "lag"), list(enumerate(LAGS)))
def test_no_row_at_or_after_the_cut_off_changes_a_sequence(tmp_path, seed, lag):
    logs, rng = random_logs(tmp_path / "logs", seed, lag, step=120)
    day = DAYS[4]
    before = logs.trained_on(day)
    position = max(range(len(before)), key=lambda position: sum(bool(item) for item, _ in before[position]))
    row = logs.rows[day][position]
    assert before[position] != [(None, None)]
    if isinstance(lag, int):
        cutoff = datetime.combine(day - timedelta(lag - 1), time(), ZONE)
    else:
        cutoff = row["time"] - as_timedelta(lag)
    for changed in DAYS:
        later = [new for new in random_rows(rng, changed, 120) if new["time"] >= cutoff]
        logs.rows[changed] = [old for old in logs.rows[changed] if old["time"] < cutoff] + later or logs.rows[
            changed
        ]
    logs.rows[cutoff.astimezone(ZONE).date()].append(
        row | {"time": cutoff.astimezone(UTC), "item": "1", "click": 1}
    )
    logs.rows[day].append(row | {"item": "2", "click": 1})
    assert logs.trained_on(day)[-1] == before[position]


@pytest.mark.parametrize(("seed", "lag"), list(enumerate(LAGS)))
def test_day_by_day_equals_a_backfill_and_reads_each_day_once(tmp_path, seed, lag):
    backfill, rng = random_logs(tmp_path / "backfill", seed, lag, step=240)
    daily, _ = random_logs(tmp_path / "daily", seed, lag, step=240)
    expected = backfill.files(DAYS)
    daily.rows = {}
    for day in DAYS:
        daily.rows[day] = rng.sample(backfill.rows[day], len(backfill.rows[day]))
        built = daily.files([day])[str(day)]["seen"]
        assert read_parquet(built).to_pylist() == read_parquet(expected[str(day)]["seen"]).to_pylist()
    assert daily.days_read == backfill.days_read == sorted(set(daily.days_read))


def test_a_replaced_day_rebuilds_only_the_tables_that_had_it(tmp_path):
    rng = random.Random(0)
    logs = Logs(tmp_path / "logs", {day: random_rows(rng, day) for day in DAYS}, days=2, last=3)
    before = logs.files(DAYS)
    logs.rows[DAYS[2]] = random_rows(rng, DAYS[2])
    logs.days_read.clear()
    after = logs.files(DAYS)
    assert [day for day in DAYS if before[str(day)] != after[str(day)]] == DAYS[3:5]
    assert logs.days_read == list(map(str, DAYS[2:4]))
    assert logs.trained_on(DAYS[4]) == list(map(logs.oracle, logs.rows[DAYS[4]]))


def with_newest_items(logs, row, since, rng):
    """The row as a caller passes it: with its key's items of these days, later ones too, in any order."""
    items = [past for past in logs.events_of(row["user"]) if past["day"] >= since]
    rng.shuffle(items)
    lists = {"seen": "item", "brands": "brand", "seen_time": "time"}
    return row | {name: [past[column] for past in items] for name, column in lists.items()}


@pytest.mark.parametrize("seed", range(8))
def test_scoring_equals_training_with_a_bundle_of_any_age(tmp_path, seed):
    logs, rng = random_logs(tmp_path / "logs", seed, LAGS[2 + seed % 4], step=240)
    rows = [with_newest_items(logs, row, DAYS[3], rng) for row in logs.rows[DAYS[5]]]
    expected = logs.trained_on(DAYS[5])
    for newest in DAYS[2:5]:
        selector = logs.selector(newest, is_serving=True)
        assert logs.sequences(selector.raw(rows)) == expected
    as_text = [
        row
        | {name: ",".join(str(item or "") for item in row[name]) for name in ("seen", "brands", "seen_time")}
        for row in rows
    ]
    assert logs.sequences(selector.raw(as_text)) == expected
    assert [logs.sequences(selector.raw([row]))[0] for row in rows] == expected
    assert logs.sequences(selector.raw(pa.Table.from_pylist(as_text))) == expected
    assert logs.sequences(selector.raw([])) == []


@pytest.mark.parametrize("lag", [1, "0s"])
@pytest.mark.parametrize("own", [[], ["time"], ["user"], ["seen_time"]])
def test_rank_equals_predict_and_looks_a_context_up_once(tmp_path, monkeypatch, lag, own):
    logs, rng = random_logs(tmp_path / "logs", 5, lag)
    row = with_newest_items(logs, logs.rows[DAYS[5]][-1] | {"user": "a"}, DAYS[4], rng)
    candidates = [{name: row[name] for name in own} | {"item": "1", "brand": brand} for brand in "xyz"]
    selector = logs.selector(DAYS[4], is_serving=True)
    expected = logs.encoding.encode(selector.raw([row | candidate for candidate in candidates])).to_arrow()
    looked_up = []
    values = SequenceLookup.values
    monkeypatch.setattr(
        SequenceLookup,
        "values",
        lambda self, reader: looked_up.append(reader.raw.rows) or values(self, reader),
    )
    context, raw = selector.raw_candidates(row, candidates)
    assert logs.encoding.encode(raw, context=context).to_arrow() == expected
    assert max(expected["knows"].tolist()) > 0
    assert looked_up == ([3] if own == ["user"] or (own and lag == "0s") else [1])


@pytest.mark.parametrize(
    ("passed", "problem"),
    [
        ({"seen": [], "brands": []}, "no 'seen_time'.*short lag.*seen, brands, seen_time"),
        (
            {"seen": [1, 2], "brands": ["x"], "seen_time": [1774900000] * 2},
            "'brands' needs one item for each",
        ),
        (
            {"seen": [1], "brands": ["x"], "seen_time": [1774900000] * 2},
            "'seen_time' needs one item for each",
        ),
        ({"seen": [1], "brands": ["x"], "seen_time": []}, "an item has no time"),
        (
            {"seen": [1], "brands": ["x"], "seen_time": ["soon"]},
            "'seen_time'.*'soon' does not read as a time",
        ),
    ],
)
def test_wrong_newest_items_are_refused(tmp_path, passed, problem):
    logs, _ = random_logs(tmp_path / "logs", 0, "0s")
    row = logs.rows[DAYS[1]][0]
    selector = logs.selector(DAYS[0], is_serving=True)
    with pytest.raises(InputError, match=problem):
        logs.sequences(selector.raw([row | {"seen": [], "brands": [], "seen_time": []}, row | passed]))


def test_undated_logs_and_too_many_items_are_refused(tmp_path, monkeypatch):
    logs, rng = random_logs(tmp_path / "logs", 0, "0s")
    monkeypatch.setattr(table, "MAX_ITEMS", 2)
    with pytest.raises(InputError, match="'seen' would hold over 2 items"):
        logs.files(DAYS)
    logs.rows[date(1970, 1, 1)] = random_rows(rng, DAYS[0])
    with pytest.raises(InputError, match=r"needs source\.time, or a date in the path"):
        logs.files(DAYS)


def config_of(features, **source):
    return validated({"source": SOURCE.model_dump() | source, "features": features}, None, "The config")


def test_a_lag_of_whole_days_is_raised_until_its_clicks_have_arrived():
    config = config_of(features_of(days=5), label_delay="2h")
    assert [sequence.lag for sequence in config.spec.log_sequences.values()] == [2, 2]
    assert config.history_reach == 6
    assert Spec.of_dump(config.spec.model_dump(mode="json")) == config.spec
    assert config_of(features_of(events="impressions"), label_delay="2h").spec.features["seen"].lag == 1
    assert not config_of(features_of(), time=None).spec.needs_time


@pytest.mark.parametrize(
    ("features", "source", "problem"),
    [
        (features_of(lag="10m"), {"label_delay": "2h"}, "a lag of at least 2h"),
        (features_of(lag="10m"), {"time": None}, "needs source.time"),
        (features_of(lag="10m"), {"time": "seen_time"}, "which is source.time"),
        (features_of(lag=0), {}, "a duration such as 0s"),
        (features_of(by=None), {}, "as in by: user_id"),
        (features_of(by="usr"), {}, "'usr', which is not a feature"),
        (features_of(of="knows"), {}, "not an id with a single value"),
        (features_of(top_k=5), {}, "set it on 'item'"),
        (features_of(lag="0s") | {"seen_time": {"type": "id"}}, {}, "which a feature reads too"),
        (
            features_of() | {"side": {"type": "sequence", "beside": "seen"}},
            {},
            "both are built from the logs",
        ),
        (features_of() | {"rate": {"type": "history", "of": "knows"}}, {}, "cannot count 'knows'"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(features, source, problem):
    with pytest.raises(InputError, match=problem):
        config_of(features, **source)
