"""The drift monitors on made-up traffic, with no JVM and no network."""

import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from support import fitted, released_project

from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.python_values import ListColumns, column_of
from clickcross.features.stats.distributions import distribution_of, first_items, scales_of
from clickcross.serving.bundle import Manifest
from clickcross.serving.drift.monitor import DriftMonitor, FileMonitor
from clickcross.serving.drift.reference import DISTRIBUTIONS_FILE, load_distributions, save_distributions
from clickcross.serving.history_features import ServedHistory

FEATURES = {
    "user": {"type": "id", "min_count": 1},
    "age": {"type": "number"},
    "device": {"type": "id"},
    "date": {"type": "id"},
    "ad": {"type": "id", "hash_buckets": 4096},
    "price": {"type": "bucket"},
    "tags": {"type": "id", "separator": ","},
    "title": {"type": "text"},
}
CONTEXT = ("user", "age", "device", "date")
TRAINING_ROWS = 6000


def traffic(rows, seed=1, request_rows=1):
    """Columns as lists. A request has one user, who is new in 2% of them, and then has no age."""
    rng = np.random.default_rng(seed)
    requests = -(-rows // request_rows)
    is_new = rng.random(requests) < 0.02
    users = np.where(is_new, rng.integers(10**6, 10**7, requests), rng.integers(1500, size=requests))
    users = users.repeat(request_rows)[:rows].tolist()
    ads = (rng.zipf(1.3, rows) % 500).tolist()
    return {
        "user": [f"u{user}" for user in users],
        "age": [18 + user % 50 if user < 1500 else None for user in users],
        "device": ["tablet" if user % 10 == 0 else "phone" for user in users],
        "date": ["2026-03-09"] * rows,
        "ad": [f"a{ad}" for ad in ads],
        "price": rng.lognormal(3, 1, rows).round(2).tolist(),
        "tags": [f"t{ad % 7},t{7 + ad % 11}" for ad in ads],
        "title": [f"word{ad % 40} on sale" for ad in ads],
    }


def part(columns, start, stop=None):
    return {name: values[start:stop] for name, values in columns.items()}


def changed(columns, name, change):
    return columns | {name: list(map(change, columns[name]))}


def misspelled(columns, name="user"):
    return changed(columns, name, "x{}".format)


class Model:
    def __init__(self, folder):
        rows = traffic(TRAINING_ROWS, seed=0)
        rows["date"] = [f"2026-03-0{1 + 3 * row // TRAINING_ROWS}" for row in range(TRAINING_ROWS)]
        crosses = {"device_x_ad": {"of": ["device", "ad"]}}
        self.encoding = fitted({"features": FEATURES, "crosses": crosses}, rows)
        self.folder = folder
        stored = Manifest.load(released_project(folder, "0.1.0").warehouse / "models/champion")
        self.manifest = stored.model_copy(update={"created": datetime.now(UTC)})
        encoded = self.encoding.encode(RawRows(ListColumns(rows)))
        distributions = {
            name: distribution_of(self.encoding, name, first_items(encoded[name]), lambda: (0.98, 1.0))
            for name in scales_of(self.encoding)
        }
        save_distributions(folder, distributions)

    def monitor(self, kind=DriftMonitor, served=None, folder=None, **manifest):
        return kind(folder or self.folder, self.manifest.model_copy(update=manifest), self.encoding, served)

    def call(self, columns, as_context=False, as_arrow=False, times=None):
        context = None
        if as_context:
            context = RawRows(ListColumns({name: columns[name][:1] for name in CONTEXT}))
            columns = {name: values for name, values in columns.items() if name not in CONTEXT}
        arrays = {name: column_of(values) for name, values in columns.items()} if as_arrow else None
        raw = RawRows(arrays or ListColumns(columns), times)
        return self.encoding.encode(raw, context=context), raw, context

    def send(self, monitor, columns, call_rows=None, **options):
        rows = len(columns["user"])
        for start in range(0, rows, call_rows or rows):
            monitor.observe(*self.call(part(columns, start, start + (call_rows or rows)), **options))
        return monitor.report()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def warnings(caplog):
    caplog.set_level(logging.WARNING, "clickcross")
    return caplog


@pytest.mark.parametrize("kind", [DriftMonitor, FileMonitor])
def test_the_shares_are_those_of_the_rows(model, kind):
    rows = traffic(900)
    rows["price"][:90] = ["n/a?"] * 30 + [None] * 60
    report = model.send(model.monitor(kind), rows, 300)
    vocabulary = set(model.encoding.vocabularies["user"].tolist())
    unseen = np.mean([user not in vocabulary for user in rows["user"]])
    assert (report.rows, report.flagged, list(report.features)) == (900, [], list(FEATURES))
    assert report.features["user"].live == pytest.approx({"unseen": unseen, "missing": 0})
    assert report.features["user"].expected == pytest.approx({"unseen": 0.02, "missing": 0})
    assert report.features["price"].live == pytest.approx({"missing": 0.1, "unreadable": 1 / 30})
    assert report.features["age"].live["missing"] == pytest.approx(rows["age"].count(None) / 900)
    assert report.features["date"].live["unseen"] == 1


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (
            "user",
            "x{}".format,
            "user is unseen in 100% of 1,000 rows, against 2% expected. Its values, such as 'xu",
        ),
        ("device", str.title, "such as 'Phone', may be spelled unlike training's 'phone'"),
        ("ad", "x{}".format, "lacks training's common values"),
        ("tags", lambda tags: tags.replace(",", "|"), "|t"),
        ("title", lambda title: f"<b>{title}", "lacks training's common values"),
        ("price", lambda price: None, "price is missing in 100% of 1,000 rows, against 0% expected"),
        ("price", "{} apples".format, "apples', are not numbers"),
        ("price", lambda price: price * 100, "another unit"),
        ("age", lambda age: age and age / 100, "another unit"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "call_rows"), [(DriftMonitor, 20), (DriftMonitor, 1000), (FileMonitor, 1000)]
)
def test_a_broken_column_alone_is_flagged_within_1000_rows(model, name, change, words, kind, call_rows):
    rows = changed(traffic(1000), name, change)
    report = model.send(model.monitor(kind), rows, call_rows, as_arrow=call_rows == 1000)
    assert report.flagged == [name] and words in report.features[name].problem
    assert report.features[name].distance > 0.8


def test_single_rows_warn_once_within_1000_rows(model, warnings):
    monitor = model.monitor()
    rows = changed(misspelled(traffic(100)), "price", lambda price: None)
    for call in [model.call(part(rows, row, row + 1)) for row in range(100)] * 10:
        monitor.observe(*call)
    assert [message.split()[:3] for message in warnings.messages] == [
        ["user", "is", "unseen"],
        ["price", "is", "missing"],
    ]


@pytest.mark.parametrize(
    ("kind", "call_rows", "as_context"),
    [(DriftMonitor, 20, False), (DriftMonitor, 200, True), (FileMonitor, None, False)],
)
def test_a_placeholder_is_flagged_even_in_an_id_that_turns_over_fast(
    model, tmp_path, kind, call_rows, as_context
):
    distributions = load_distributions(model.folder, model.encoding)
    distributions["user"] = distributions["user"].model_copy(update={"known": 0.7, "retention": 0.5})
    save_distributions(tmp_path, distributions)
    rows = changed(traffic(6000, request_rows=200), "user", lambda _: "undefined")
    report = model.send(model.monitor(kind, folder=tmp_path), rows, call_rows, as_context=as_context)
    assert report.flagged == ["user"] and "'undefined'" in report.features["user"].problem
    one_request = part(rows, 0, 2000) if kind is FileMonitor else rows
    assert not model.send(model.monitor(kind, folder=tmp_path), one_request, as_context=as_context).flagged


def test_a_column_stuck_at_one_value_is_flagged(model):
    assert model.send(model.monitor(), changed(traffic(4000), "device", lambda _: "tablet"), 250).flagged == [
        "device"
    ]


@pytest.mark.parametrize("as_context", [False, True])
@pytest.mark.parametrize("request_rows", [10, 200, 1000])
def test_requests_of_one_user_each_raise_no_alarm(model, warnings, as_context, request_rows):
    monitor = model.monitor()
    new_user = traffic(request_rows) | {"user": ["new"] * request_rows, "age": [None] * request_rows}
    assert not model.send(
        monitor, new_user | {"device": ["tablet"] * request_rows}, as_context=as_context
    ).flagged
    rows = traffic(40 * request_rows, request_rows=request_rows)
    for start in range(0, 40 * request_rows, request_rows):
        assert not model.send(monitor, part(rows, start, start + request_rows), as_context=as_context).flagged
    assert not warnings.messages


def test_a_few_new_users_in_interleaved_single_rows_raise_no_alarm(model, warnings):
    monitor = model.monitor()
    model.send(monitor, traffic(1000))
    rows = traffic(100) | {"user": ["new1", "new2"] * 50, "age": [None] * 100}
    for call in [model.call(part(rows, row, row + 1)) for row in range(100)] * 4:
        monitor.observe(*call)
    assert not monitor.report().flagged and not warnings.messages


def test_a_first_request_of_unusual_candidates_raises_no_alarm(model, warnings):
    rows = changed(traffic(1000, request_rows=1000), "price", lambda price: price / 100)
    assert not model.send(model.monitor(), rows, as_context=True).flagged
    assert not model.send(model.monitor(), part(rows, 0, 200)).flagged and not warnings.messages


def test_misspelled_contexts_are_flagged_after_a_few_requests(model):
    rows = misspelled(traffic(2400, request_rows=200))
    assert model.send(model.monitor(), rows, 200, as_context=True).flagged == ["user"]


def test_a_break_shows_after_long_health_and_clears_with_one_warning_an_episode(model, warnings):
    monitor = model.monitor()
    healthy, broken = model.call(traffic(1000)), model.call(misspelled(traffic(1000)))

    def flagged_after(call, times):
        for _ in range(times):
            monitor.observe(*call)
        return monitor.report().flagged

    assert not flagged_after(healthy, 100)
    assert flagged_after(broken, 1) == ["user"] and "the last 1,000 rows" in warnings.messages[0]
    assert flagged_after(broken, 70) == ["user"] and len(warnings.messages) == 1
    assert not flagged_after(healthy, 40)
    assert flagged_after(broken, 1) == ["user"] and len(warnings.messages) == 2


def test_a_file_that_breaks_near_its_end_is_flagged_and_one_sorted_by_user_is_not(model):
    healthy, broken = model.call(traffic(5000)), model.call(misspelled(traffic(5000)))
    monitor = model.monitor(FileMonitor)
    for call in [healthy] * 32 + [broken] * 8:
        monitor.observe(*call)
    user = monitor.report().features["user"]
    assert (
        user.flagged
        and "of the last" in user.problem
        and user.live["unseen"] == pytest.approx(0.23, abs=0.01)
    )

    rows = traffic(20_000)
    order = sorted(range(20_000), key=lambda row: (rows["age"][row] or 99, rows["user"][row]))
    by_user = {name: [values[row] for row in order] for name, values in rows.items()}
    assert not model.send(model.monitor(FileMonitor), by_user).flagged


def test_threads_lose_no_row_and_memory_stays_flat(model):
    monitor = model.monitor()
    calls = [model.call(traffic(rows, seed)) for seed in range(50) for rows in (1, 7)]

    def send(_):
        for call in calls:
            monitor.observe(*call)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(100)))
    assert monitor.report().rows == 40_000
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        list(map(send, range(70)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] + 30_000


@pytest.mark.parametrize("stored", [None, "{"])
def test_without_distributions_misspelled_ids_are_still_flagged(model, tmp_path, warnings, stored):
    if stored:
        (tmp_path / DISTRIBUTIONS_FILE).write_text(stored)
    lineage = model.manifest.lineage.model_copy(update={"mode": "full"})
    options = {"folder": tmp_path, "rows": {"train": TRAINING_ROWS}, "lineage": lineage}
    report = model.send(model.monitor(**options), traffic(1000))
    assert (
        not report.flagged
        and report.features["user"].expected == {}
        and report.features["age"].distance is None
    )
    assert ("damaged" in warnings.text) == bool(stored)
    assert model.send(model.monitor(**options), misspelled(traffic(1000))).flagged == ["user"]


@pytest.mark.parametrize(
    ("values_age", "model_age", "row_age", "behind"),
    [
        (1, 1, None, 1),
        (3, 5, None, 3),
        (1700, 0, None, 0),
        (1700, 0, 1699, 1),
        (1700, 0, 1696, 4),
        (9, 9, 12, 0),
    ],
)
def test_history_is_stale_past_a_day_by_the_rows_times_or_else_the_clock(
    model, warnings, values_age, model_age, row_age, behind
):
    now = datetime.now(UTC)
    served = ServedHistory(day=(now - timedelta(values_age)).date(), counted_until=None, files={})
    monitor = model.monitor(served=served, created=now - timedelta(model_age))
    times = row_age and pa.array([now - timedelta(row_age)] * 300)
    report = model.send(monitor, traffic(900), 300, times=times)
    assert (report.history_days_behind, report.history_is_stale) == (behind, behind > 1)
    assert len(warnings.messages) == (behind > 1)


def test_undated_history_is_never_stale(model):
    served = ServedHistory(day="1970-01-02", counted_until=None, files={})
    report = model.monitor(
        served=served, days={"1970-01-01": []}, created=datetime(2020, 1, 1, tzinfo=UTC)
    ).report()
    assert (report.rows, report.features, report.history_days_behind) == (0, {}, None)
