"""The summaries of the delivery lists give the answers that the lists would, and spare a run the old ones."""

import random
from datetime import date
from functools import partial

import pyarrow as pa
import pytest
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.common.columns import DAY
from clickcross.common.fingerprint import fingerprint
from clickcross.etl.ingest import plan
from clickcross.etl.ingest.dedup.redelivered_files import same_day_files
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, RowStats
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.storage import delivery_lists
from clickcross.etl.storage.table import DataFile
from clickcross.jobs.pipeline import check_days

SCHEMA = pa.schema([("ad", pa.string()), (DAY, pa.date32())])
DATED_SOURCE = CONFIG["source"] | {"path": "logs/{date}"}


def random_stats(rng):
    hours = [rng.randint(1, 3) for _ in range(24)]
    contents = [rng.getrandbits(64) for _ in hours]
    digest, newest = rng.getrandbits(64), rng.getrandbits(60)
    return RowStats(rows=sum(hours), hours=hours, contents=contents, digest=digest, newest_order=newest)


def random_delivery(rng, source, last_day):
    """Its rows may lie in other months, and its name may be one that was drawn before."""
    number = rng.randrange(last_day - 70, last_day, 5)
    path_date = rng.choice([None, *[date.fromisoformat(day(number))] * 3])
    file = SourceFile(f"logs/{rng.randrange(60)}.csv", None, 1, rng.randrange(2), path_date, {})
    days = partial(rng.sample, [day(number), day(number - 5), day(number - 35)])
    fields = {
        "days": {name: random_stats(rng) for name in days(rng.randrange(3))},
        "duplicates": dict.fromkeys(days(rng.random() < 0.2), 1),
        "expired": dict.fromkeys(days(rng.random() < 0.2), 1),
        "rejects": [DataFile(f"{rng.random()}", 2)] * rng.randrange(2),
        "keys": [DataFile(f"{rng.random()}", 9)] * rng.randrange(2),
        "orphaned": rng.random() < 0.1,
        **({"reading": "earlier"} if rng.random() < 0.1 else {}),
    }
    return Delivery(**plan.delivery_of(file, source).model_dump() | fields)


def assert_days_agree(record, files):
    days = record.days()
    assert list(days) == sorted({name for delivery in files.values() for name in delivery.days})
    for name, found in days.items():
        parts = {file: files[file].days[name] for file in sorted(files) if name in files[file].days}
        rows = sum(stats.rows for stats in parts.values())
        assert (found.rows, found.newest_order, found.fingerprint) == (
            rows,
            max(stats.newest_order for stats in parts.values()),
            fingerprint([(file, stats.digest) for file, stats in parts.items()]),
        )
        content_ids = [stats.content_id(24) for stats in parts.values()]
        assert found.rows_of(content_ids) == rows and found.rows_of([*content_ids, f"{1:016x}@24"]) is None
        assert list(found.files.items()) == list(parts.items())
    assert record.expired_days() == {name for delivery in files.values() for name in delivery.expired}


def assert_same_day_files_agree(record, files, new):
    assert same_day_files({"new": new}, record.files).keys() == {
        name
        for name, old in files.items()
        if old.days_read & new.days_read or (old.keys and not old.days_read)
    }


def assert_plans_agree(record, files, logs, rng, monkeypatch):
    """Some files are gone, some have changed, and some have another date than they had."""
    listed = [
        SourceFile(name, None, 1, old.modified_ns + (rng.random() < 0.1), old.path_date, {})
        for name, old in sorted(files.items())
        if rng.random() < 0.8
    ]
    listed[0] = listed[0]._replace(day=date(2020, 1, 1))
    planned = plan.plan_files(record, logs, listed, plan.DateRange())
    with monkeypatch.context() as patch:
        patch.setattr(plan._Planner, "unchanged_files", lambda _: set())
        assert planned == plan.plan_files(record, logs, listed, plan.DateRange())


@pytest.mark.parametrize("seed", range(3))
def test_summaries_agree_with_a_plain_dictionary_through_any_changes(project, seed, monkeypatch):
    rng = random.Random(seed)
    config = jobs.load_config(project.config)
    events = config.open_warehouse().events
    files, retracted = {}, {}
    for step in range(8):
        draft = Deliveries.of(events.snapshot()).draft()
        for _ in range(rng.randrange(4) if step else 30):
            new = random_delivery(rng, config.source, last_day=10 * step)
            draft.files[new.name] = files[new.name] = new
        for name in rng.sample(sorted(files), rng.randrange(3)):
            draft.retracted[name] = retracted[name] = files.pop(name)
            del draft.files[name]
        assert_days_agree(draft, files)
        draft.commit(events.snapshot(), SCHEMA, [], [])

        record = Deliveries.of(snapshot := events.snapshot())
        assert_days_agree(record, files)
        assert_same_day_files_agree(record, files, random_delivery(rng, config.source, 10 * step))
        assert_plans_agree(record, files, config.logs, rng, monkeypatch)
        rejects = [file for summary in record.files.summaries() for file in summary.rejects]
        assert sorted(rejects) == sorted(file for delivery in files.values() for file in delivery.rejects)
        assert list(record.files.items()) == sorted(files.items()) and record.retracted == retracted
        assert record == draft and list(delivery_lists.read_deliveries(snapshot)["files"]) == sorted(files)


def test_a_month_that_is_the_newest_again_has_a_list_for_each_day(project):
    config = jobs.load_config(project.config)
    events = config.open_warehouse().events
    periods = []
    for numbers in ([-3, -2], [-3, -2, 0], [-3, -2]):
        draft = Deliveries.of(events.snapshot()).draft()
        draft.files.pop("0", None)
        for number in set(numbers) - set(map(int, draft.files)):
            file = SourceFile(str(number), None, 1, 1, date.fromisoformat(day(number)), {})
            draft.files[file.name] = plan.delivery_of(file, config.source)
        draft.commit(events.snapshot(), SCHEMA, [], [])
        periods.append(list(map(delivery_lists.period_of, events.snapshot().record["files"])))
    assert periods == [[day(-3), day(-2)], ["2026-02", day(0)], [day(-3), day(-2)]]


@pytest.fixture
def lists_read(monkeypatch):
    """The periods of the lists of ingested files that are read."""
    periods = set()
    read_list = delivery_lists._read_list

    def record_period(remedy, path):
        periods.add(delivery_lists.period_of(path.name))
        return read_list(remedy, path)

    monkeypatch.setattr(delivery_lists, "_read_list", record_period)
    return periods


def test_an_idle_run_and_a_new_day_parse_no_old_list(tmp_path, without_jvm, lists_read, monkeypatch):
    monkeypatch.setattr(check_days, "REFERENCE_DAYS", 3)
    features = CONFIG["features"] | {"ad_ctr": {"type": "history", "of": "ad_id"}}
    train = CONFIG["train"] | {"window": "3d"}
    project = Project(tmp_path, source=DATED_SOURCE, features=features, train=train)
    for number in (-90, -60, -59, *range(12)):
        project.deliver(f"{day(number)}/a.csv", logs_of(number, 600))
    jobs.backfill(project.config, first=day(-90), last=day(11))
    jobs.ingest(project.config, retract=[f"logs/{day(-59)}/a.csv"])
    assert jobs.run(project.config).trained
    # Archived, as old logs are.
    (project.folder / f"logs/{day(-90)}/a.csv").unlink()
    old = {day(-90)[:7], day(-60)[:7], day(0)}
    assert old < lists_read

    lists_read.clear()
    assert not jobs.run(project.config).trained
    project.deliver(f"{day(12)}/a.csv", logs_of(12, 600))
    assert jobs.run(project.config).trained
    assert day(12) in lists_read and not old & lists_read


def test_old_rows_are_known_again_from_the_one_list_that_has_them(tmp_path, without_jvm, lists_read):
    project = Project(tmp_path, source=DATED_SOURCE)
    for number in (-90, -60, 0):
        project.deliver(f"{day(number)}/a.csv", logs_of(number, 100))
    jobs.ingest(project.config)
    lists_read.clear()
    (project.folder / f"logs/{day(-60)}/a.csv").rename(project.folder / f"logs/{day(0)}/moved.csv")
    assert jobs.ingest(project.config).files == 1 and len(project.table("events")) == 300
    project.deliver(f"{day(0)}/copy.csv", logs_of(-60, 100))
    with pytest.raises(jobs.NeedsAttention, match=r"same rows as .*moved.csv"):
        jobs.ingest(project.config)
    assert day(-60)[:7] in lists_read and day(-90)[:7] not in lists_read
