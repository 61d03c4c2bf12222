"""A corrupt, truncated or duplicate file is held, and quarantines only its own days."""

import re

import polars as pl
import pytest
from ingest_support import deliver_gzipped, rows_per_file, shuffled
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.jobs import NeedsAttention

pytestmark = pytest.mark.slow


def test_a_duplicate_file_is_held_until_a_user_accepts_its_day(project, cli):
    project.deliver_days(range(2), 300)
    jobs.ingest(project.config)
    project.deliver("copy.csv", shuffled(logs_of(0, 300)))
    assert (result := cli("ingest")).exit_code == 3 and f"days accept {day(0)}" in result.stderr
    assert [(status.check, status.events.state) for status in jobs.status(project.config).days] == [
        ("quarantined", "held"),
        ("unchecked", "fresh"),
    ]
    jobs.accept_day(project.config, day=day(0))
    assert jobs.ingest(project.config).rows == 300
    assert jobs.backfill(project.config, first=day(0), last=day(0), force=True).ingest.rows == 600


@pytest.mark.parametrize("path", ["logs", "logs/{date}*"])
def test_a_truncated_file_quarantines_only_its_own_day(tmp_path, cli, path):
    project = Project(tmp_path, source=CONFIG["source"] | {"path": path}).deliver_days([0, 1, 2, 4])
    first = logs_of(3).gather_every(2)
    second = logs_of(3).gather_every(2, 1)
    project.deliver(f"{day(3)}-a.csv", first)
    deliver_gzipped(project, f"{day(3)}-b.csv.gz", second, missing_bytes=300)
    for _ in range(2):
        assert (result := cli("run")).exit_code == 3 and f"{day(3)}-b.csv.gz" in result.stderr
    assert list(jobs.Scorer(project.warehouse / "models/champion").manifest.days) == [*map(day, [0, 1, 2, 4])]
    assert "is held" in cli("status").stdout and "is held" in cli("status", "--check").stderr
    assert [cli("days", "check", "--date", day(number)).exit_code for number in (3, 4)] == [3, 0]
    assert project.table("checks")["state"][3] == "quarantined"

    assert jobs.run(project.deliver_days([5]).config).promoted
    deliver_gzipped(project, f"{day(3)}-b.csv.gz", second)
    redelivered = jobs.run(project.config)
    assert redelivered.promoted and day(3) in redelivered.features.days and not redelivered.ingest.held


def test_accepting_a_day_says_that_a_file_with_too_many_bad_rows_stays_out(project, cli):
    jobs.ingest(project.deliver_days([0]).config)
    project.deliver("bad.csv", logs_of(0, 150).with_columns(user_id=pl.lit(-5)).write_csv() + "junk\n" * 10)
    assert cli("ingest").exit_code == 3
    assert "logs/bad.csv stays out" in cli("days", "accept", day(0)).stderr
    assert jobs.ingest(project.config).rows == 0


def test_a_bad_side_table_or_value_holds_only_the_files_joined_with_it(tmp_path):
    sql = "SELECT *, int(bid) AS whole FROM logs JOIN users USING (user)"
    source = {
        "path": "logs/{date}.csv",
        "label": "clicked",
        "sql": sql,
        "tables": {"users": "logs/u/{date}.csv"},
    }
    project = Project(tmp_path, source=source, features={"tier": {"type": "id"}}, crosses={})
    for number, (bid, users) in enumerate([(1, "7,a"), ("much", "7,a"), (3, "7,a,b,c"), (4, "7,a")]):
        project.deliver(f"{day(number)}.csv", f"clicked,user,bid\n1,7,{bid}\n")
        project.deliver(f"u/{day(number)}.csv", f"user,tier\n8,z\n{users}\n")
    with pytest.raises(NeedsAttention, match="and 1 more"):
        jobs.ingest(project.config)
    project.deliver(f"u/{day(2)}.csv", "user,tier\n7,a\n")
    assert list(jobs.ingest(project.config).held) == [f"logs/{day(1)}.csv"]
    assert project.table("events")["whole"].to_list() == ["1", "3", "4"]


@pytest.mark.parametrize("name", ["a.csv", "compacted.csv"])
def test_a_file_that_has_known_rows_twice_is_held(project, name):
    project.deliver("a.csv", logs_of(0, 300))
    jobs.ingest(project.config)
    (project.folder / "logs/a.csv").unlink()
    project.deliver(name, shuffled(pl.concat([logs_of(0, 300)] * 2)))
    with pytest.raises(NeedsAttention, match="holds rows twice"):
        jobs.ingest(project.config)
    assert rows_per_file(project) == {"a.csv": 300}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cut short"),
        (logs_of(0, 300).write_csv()[:9000], "cut short"),
        (logs_of(1, 300).write_csv(), "would delete"),
    ],
    ids=["emptied", "truncated", "another day"],
)
def test_a_file_that_would_lose_its_rows_is_held_until_accepted(project, text, cause):
    project.deliver("export.csv", logs_of(0, 300))
    jobs.ingest(project.config)
    project.deliver("export.csv", text)
    with pytest.raises(NeedsAttention, match=cause) as raised:
        jobs.ingest(project.config)
    assert rows_per_file(project) == {"export.csv": 300}
    jobs.accept_day(project.config, day=re.search(r"days accept ([\d-]+)", str(raised.value))[1])
    assert jobs.ingest(project.config).files == 1


def test_equal_rows_in_other_partitions_are_no_duplicates_unless_only_the_date_differs(project):
    for folder in ("arm=A/dt=2026-03-02", "arm=B/dt=2026-03-02", "arm=B/dt=2026-03-03"):
        project.deliver(f"{folder}/part.csv", logs_of(0, 100))
    with pytest.raises(NeedsAttention, match="Held logs/arm=B/dt=2026-03-03"):
        jobs.ingest(project.config)
    assert len(project.table("events")) == 200
