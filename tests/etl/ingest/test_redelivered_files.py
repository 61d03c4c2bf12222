"""Rows are recognised by their content, so they count once when files are renamed, merged or split."""

import shutil

import numpy as np
import polars as pl
import pytest
from ingest_support import deliver_gzipped, rows_per_file, shuffled
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.etl.ingest import run
from clickcross.etl.ingest.row_keys import files
from clickcross.jobs import NeedsAttention

pytestmark = pytest.mark.slow


def coarse_logs(rows, seed):
    """Returns logs of few columns, and a time that is only the date."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {"ad": rng.integers(60, size=rows), "clicked": rng.integers(2, size=rows), "time": day(0)}
    )


@pytest.mark.parametrize("unique", [None, "time"])
def test_rows_move_when_their_parts_are_merged_into_another_format(tmp_path, monkeypatch, unique):
    monkeypatch.setattr(files, "SHARD_ROWS", 700)
    project = Project(tmp_path, source=CONFIG["source"] | {"unique": unique})
    rows = logs_of(0, 900)
    parts = [
        project.deliver(f"hour={index}/part.csv", part) for index, part in enumerate(rows.iter_slices(299))
    ]
    jobs.ingest(project.config)
    for path in parts:
        path.unlink()
    project.deliver("merged.parquet", shuffled(rows.tail(-100)))
    assert jobs.ingest(project.config).rows == 800
    assert rows_per_file(project) == {"hour=0/part.csv": 100, "merged.parquet": 800}
    assert project.table("events")["_time"].sort().dt.epoch("ms").equals(rows["time"].dt.epoch("ms"))


def test_a_file_that_was_read_in_the_middle_of_a_row_leaves_nothing_behind(project):
    rows = logs_of(0, 300).select(pl.exclude("slot"), "slot")
    growing = project.deliver("a.csv", rows.head(270).write_csv()[:-3])
    jobs.ingest(project.config)
    growing.unlink()
    deliver_gzipped(project, "a.csv.gz", rows)
    jobs.ingest(project.config)
    assert rows_per_file(project) == {"a.csv.gz": 300}


def test_corrected_labels_under_a_new_name_replace_the_old(project):
    rows = logs_of(0, 300)
    project.deliver("a.csv", rows.with_columns(clicked=0))
    jobs.ingest(project.config)
    (project.folder / "logs/a.csv").unlink()
    project.deliver("a-corrected.csv", rows)
    jobs.ingest(project.config)
    assert project.table("events")["_label"].to_list() == rows["clicked"].to_list()


def test_rows_of_few_columns_raise_no_alarm_and_still_move(tmp_path):
    project = Project(tmp_path, features={"ad": {"type": "id"}}, crosses={})
    parts = [coarse_logs(rows, seed) for seed, rows in enumerate([1500, 1500, 3, 40])]
    for index, part in enumerate(parts):
        path = project.deliver(f"{index}.csv", part)
        jobs.ingest(project.config)
        path.unlink()
    assert len(project.table("events")) == 3043
    project.deliver("all.csv", shuffled(pl.concat(parts)))
    jobs.ingest(project.config)
    assert rows_per_file(project) == {"all.csv": 3043}


def test_kuairands_repeats_raise_no_alarm_however_they_are_divided(real_logs, tmp_path):
    rows = pl.read_csv(real_logs / "kuairand/log.csv.gz", infer_schema=False).sort("time_ms").head(30_000)
    source = {"path": "logs", "label": "is_click", "time": "time_ms"}
    project = Project(tmp_path, source=source, features={"tab": {"type": "id"}}, crosses={})
    for index in range(3):
        path = project.deliver(f"{index}.csv", rows.gather_every(3, index))
        jobs.ingest(project.config)
        if not index:
            path.unlink()
    assert rows.n_unique() < len(rows) == len(project.table("events"))


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_logs_move_with_source_path(project, monkeypatch, relocate):
    monkeypatch.setattr(run, "COMMIT_FILES", 2)
    project.deliver_days(range(4), 100)
    jobs.ingest(project.config)
    (project.folder / f"logs/{day(0)}.csv").unlink()
    relocate(project.folder / "logs", project.folder / "new")
    logs_of(4, 100).write_csv(project.folder / "new/late.csv")
    project.configure(source=CONFIG["source"] | {"path": "new"})
    assert (jobs.ingest(project.config).files, jobs.ingest(project.config).files) == (4, 0)
    assert rows_per_file(project) == {f"{day(0)}.csv": 100, "new/late.csv": 100} | {
        f"new/{day(number)}.csv": 100 for number in (1, 2, 3)
    }


def test_a_narrowed_path_stops_with_advice_that_loses_nothing(project, cli):
    project.deliver_days(range(2), 100)
    jobs.ingest(project.config)
    project.configure(source=CONFIG["source"] | {"path": f"logs/{day(1)}.csv"})
    assert (result := cli("ingest")).exit_code == 2 and "--keep-old-rows" in result.stderr
    assert cli("ingest", "--keep-old-rows").exit_code == cli("ingest").exit_code == 0
    assert len(project.table("events")) == 200


def test_a_part_of_a_file_is_held_in_the_name_of_that_file_alone(project):
    rows = logs_of(0, 300)
    project.deliver("a.csv", rows.head(150))
    project.deliver("b.csv", rows.tail(150))
    jobs.ingest(project.config)
    project.deliver("part.csv", rows.head(70))
    with pytest.raises(NeedsAttention, match=r"part\.csv shares rows with logs/a\.csv, which"):
        jobs.ingest(project.config)


@pytest.mark.parametrize("sql", [None, "SELECT * FROM logs"])
def test_rows_are_recognised_beside_a_new_column_and_in_other_spellings_of_numbers(tmp_path, sql):
    project = Project(tmp_path, source=CONFIG["source"] | {"sql": sql})
    rows = logs_of(0, 300).with_columns(pl.col("price") * 1e-7)
    original = project.deliver("a.csv", rows)
    jobs.ingest(project.config)
    project.deliver("b.parquet", shuffled(rows.head(250).with_columns(more=pl.lit("x"))))
    with pytest.raises(NeedsAttention, match=r"shares rows with logs/a\.csv"):
        jobs.ingest(project.config)
    original.unlink()
    jobs.ingest(project.config)
    assert rows_per_file(project) == {"a.csv": 50, "b.parquet": 250}


def test_rows_without_a_time_are_recognised_under_another_date(tmp_path):
    project = Project(tmp_path, source={"path": "logs/{date}.csv", "label": "clicked"})
    misdated = project.deliver(f"{day(0)}.csv", logs_of(0, 100))
    jobs.ingest(project.config)
    project.deliver(f"{day(1)}.csv", shuffled(logs_of(0, 100)))
    with pytest.raises(NeedsAttention, match="same rows"):
        jobs.ingest(project.config)
    misdated.unlink()
    jobs.ingest(project.config)
    assert rows_per_file(project) == {f"{day(1)}.csv": 100}


def test_a_rotated_log_and_a_tiny_compressed_one_count_once(project):
    project.deliver("current.csv", pl.concat([logs_of(0, 300), logs_of(0, 300).head(30)]))
    tiny = project.deliver("tiny.csv", logs_of(0, 2))
    jobs.ingest(project.config)
    (project.folder / "logs/current.csv").rename(project.folder / "logs/yesterday.csv")
    project.deliver("current.csv", logs_of(1, 300))
    tiny.unlink()
    deliver_gzipped(project, "tiny.csv.gz", logs_of(0, 2))
    jobs.ingest(project.config)
    assert rows_per_file(project) == {"current.csv": 300, "yesterday.csv": 330, "tiny.csv.gz": 2}


def test_damaged_row_keys_are_rebuilt(project):
    original = project.deliver("a.csv", logs_of(0, 300))
    jobs.ingest(project.config)
    next(project.warehouse.glob("events/_keys/*")).write_bytes(b"PAR1")
    original.rename(original.with_name("b.csv"))
    jobs.ingest(project.config)
    assert rows_per_file(project) == {"b.csv": 300}
