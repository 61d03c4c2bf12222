from pathlib import Path

import pyarrow as pa
import pytest
from support import day

from clickcross.common.columns import DAY
from clickcross.common.errors import ClickcrossError, DamagedFile
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, IngestedFiles, RowStats
from clickcross.etl.maintenance.vacuum import purge
from clickcross.etl.storage.warehouse import Warehouse

SCHEMA = pa.schema([("ad", pa.string()), (DAY, pa.date32())])


def delivery(name, number, rows=10):
    settings = {"size": 1, "modified_ns": 1, "table": None, "revision": "", "meaning": "", "reading": ""}
    return Delivery(name=name, day=None, days={day(number): RowStats(rows=rows)}, **settings)


def commit(warehouse, deliveries):
    deliveries.commit(warehouse.events.snapshot(), SCHEMA, [], [])
    lists = warehouse.events.path.glob("_deliveries/*")
    return {path.name: path.stat().st_mtime_ns for path in lists if "summary" not in path.name}


@pytest.fixture
def deliveries():
    files = [delivery(f"{number}/{part}.csv", number) for number in range(5) for part in range(20)]
    return Deliveries(
        files=IngestedFiles({file.name: file for file in files}),
        retracted={"bad.csv": delivery("bad.csv", 1)},
    )


def test_a_commit_writes_only_the_days_that_it_touches(tmp_path, deliveries):
    before = commit(warehouse := Warehouse(tmp_path), deliveries)
    deliveries.files["late.csv"] = delivery("late.csv", 2)
    after = commit(warehouse, deliveries)
    assert len(before) == 6 and [name[:10] for name, _ in after.items() - before.items()] == [day(2)]
    assert Deliveries.of(warehouse.events.snapshot()) == deliveries
    assert all(b".csv" not in path.read_bytes() for path in tmp_path.glob("events/_records/*"))


def test_replaced_lists_stay_for_one_more_version(tmp_path, deliveries):
    warehouse = Warehouse(tmp_path)
    for rows in range(1, 5):
        previous = warehouse.events.snapshot()
        deliveries.files["late.csv"] = delivery("late.csv", 2, rows)
        stored = commit(warehouse, deliveries)
    assert len(stored) == 7 and stored.keys() > set(previous.record["files"])
    purge(warehouse)
    # Five days' lists, their summaries, and the retracted files.
    assert len(list(tmp_path.glob("events/_deliveries/*"))) == 11


def test_a_reader_whose_list_was_replaced_twice_is_told_to_run_again(tmp_path, deliveries):
    commit(warehouse := Warehouse(tmp_path), deliveries)
    reader = Deliveries.of(warehouse.events.snapshot())
    for rows in (1, 2):
        deliveries.files["late.csv"] = delivery("late.csv", 2, rows)
        commit(warehouse, deliveries)
    assert reader.files["1/0.csv"].rows == 10
    with pytest.raises(ClickcrossError, match="Run it again"):
        reader.files["2/0.csv"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{}")])
def test_a_lost_summary_is_made_again_from_its_list(tmp_path, deliveries, damage):
    commit(warehouse := Warehouse(tmp_path), deliveries)
    summaries = {path: path.read_bytes() for path in sorted(tmp_path.glob("events/_deliveries/*_summary_*"))}
    for path in list(summaries)[:2]:
        damage(path)
    opened = Deliveries.of(warehouse.events.snapshot())
    assert opened == deliveries and opened.days()[day(0)].rows == 200
    commit(warehouse, opened)
    assert {path: path.read_bytes() for path in summaries} == summaries


def test_a_list_that_was_edited_is_reported_as_damaged(tmp_path, deliveries):
    commit(warehouse := Warehouse(tmp_path), deliveries)
    (path,) = tmp_path.glob(f"events/_deliveries/{day(0)}_????????????????.json")
    path.write_text(path.read_text().replace("0/1.csv", "0/l.csv"))
    with pytest.raises(DamagedFile, match=f"{path.name}.*backup"):
        Deliveries.of(warehouse.events.snapshot()).files["0/0.csv"]


def test_earlier_months_have_one_list_each_and_no_commit_writes_them_again(tmp_path):
    files = [delivery(f"{number}.csv", number) for number in range(-60, 3)]
    deliveries = Deliveries(files=IngestedFiles({file.name: file for file in files}))
    before = commit(warehouse := Warehouse(tmp_path), deliveries)
    assert sorted(name.partition("_")[0] for name in before) == [
        "2026-01",
        "2026-02",
        *map(day, range(-1, 3)),
    ]
    draft = Deliveries.of(warehouse.events.snapshot()).draft()
    draft.editable("2.csv").adopted = True
    assert Deliveries.of(warehouse.events.snapshot()) == deliveries
    assert [name[:10] for name, _ in commit(warehouse, draft).items() - before.items()] == [day(2)]
    assert Deliveries.of(warehouse.events.snapshot()) == draft
