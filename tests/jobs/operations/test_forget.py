"""`forget`, judged by searching every decoded file of the warehouse."""

import shutil
from unittest.mock import patch

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.common.hashing import absorb, hash_texts
from clickcross.etl.ingest.deliveries import Deliveries
from clickcross.etl.maintenance import vacuum
from clickcross.etl.spark.tasks import without_spark
from clickcross.etl.storage.forgotten import Forgotten
from clickcross.features.encoding.encoding import Encoding
from clickcross.jobs.operations import forget
from clickcross.serving import erasure

pytestmark = pytest.mark.slow

USER, PHONE, NEIGHBOUR = "ada.lovelace@example", "phone-of-ada", "grace.hopper@example"
SECTIONS = {
    "features": {name: CONFIG["features"][name] for name in ("user_id", "age", "category", "slot", "price")}
    | {"phone": {"type": "id"}, "record": {"type": "history", "of": "user_id", "days": 2}},
    "crosses": {
        "age_x_category": CONFIG["crosses"]["age_x_category"],
        "user_x_slot": {"of": ["user_id", "slot"], "buckets": 64},
    },
    "model": CONFIG["model"] | {"name": "wide_deep"},
    "metrics": {"by": ["user_id", "phone"]},
    "train": {"epochs": 1},
}


def rows_of(number):
    """The user has every 25th row, on a phone that nobody else has and one that the neighbour shares."""
    place = pl.int_range(pl.len())
    user = pl.when(place % 25 == 0).then(pl.lit(USER)).when(place % 25 == 1).then(pl.lit(NEIGHBOUR))
    phone = pl.when(place % 50 == 0).then(pl.lit(PHONE)).when(place % 25 < 2).then(pl.lit("family phone"))
    return logs_of(number).with_columns(
        user_id=user.otherwise(pl.col("user_id").cast(str)), phone=phone.otherwise("device")
    )


def deliver(project, number):
    """With a cut line and a bad label of the user's, and a bad label of the neighbour's."""
    rows = rows_of(number)
    bad = rows.head(2).with_columns(clicked=pl.lit("maybe")).write_csv(include_header=False)
    project.deliver(f"{day(number)}.csv", f"{rows.write_csv()}{bad}{USER},{PHONE}\n")


def files_that_hold(folder, text):
    def decoded(path):
        if path.suffix != ".parquet":
            return path.read_bytes()
        file = pq.ParquetFile(path)
        return repr([file.read().to_pydict(), file.metadata.metadata]).encode()

    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if text.encode() in decoded(path)}


def history_keys(folder):
    paths = [*folder.glob("_history/*.parquet"), *folder.glob("models/2*/history/*.parquet")]
    return {key for path in paths for key in pq.read_table(path)["key"].to_pylist()}


def history_key(user):
    absorb(key := np.zeros(1, np.uint64), hash_texts(pa.array([user])))
    return int(key[0])


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    """Two models, a day that was replaced, one that a person skipped, and a held file."""
    project = Project(tmp_path_factory.mktemp("before"), **SECTIONS)
    for number in range(3):
        deliver(project, number)
    jobs.run(project.config)
    project.deliver(f"{day(0)}.csv", rows_of(0).head(1900))
    deliver(project, 3)
    jobs.skip_day(project.config, day=day(1))
    jobs.run(project.config)
    project.deliver(
        f"{day(9)}.csv",
        rows_of(9).with_columns(
            clicked=pl.when(pl.col("user_id") == USER)
            .then(pl.lit("maybe"))
            .otherwise(pl.col("clicked").cast(str))
        ),
    )
    with pytest.raises(jobs.NeedsAttention):
        jobs.ingest(project.config)
    return project


def copy_of(project, folder):
    shutil.copytree(project.folder, folder, symlinks=True, dirs_exist_ok=True)
    return Project(folder, **SECTIONS)


@pytest.fixture(scope="module")
def after(before, tmp_path_factory):
    project = copy_of(before, tmp_path_factory.mktemp("after"))
    return project, jobs.forget(project.config, column="User_ID", values=[f" {USER}", "nobody"])


def test_no_file_holds_the_user_or_what_only_the_user_had(before, after):
    places = {path.parts[0] for path in files_that_hold(before.warehouse, USER)}
    assert places == {"events", "rejects", "counts", "vocabulary", "cross_stats", "models"}
    assert history_key(USER) in history_keys(before.warehouse)
    warehouse = after[0].warehouse
    assert files_that_hold(warehouse, USER) == files_that_hold(warehouse, PHONE) == set()
    assert history_key(USER) not in history_keys(warehouse) and history_key(NEIGHBOUR) in history_keys(
        warehouse
    )
    assert {path.parts[0] for path in files_that_hold(warehouse, NEIGHBOUR)} >= places


def test_everyone_elses_rows_stay_and_every_row_is_accounted_for(before, after):
    (project, result), events = after, before.table("events")
    kept = events.filter(pl.col("user_id") != USER)
    assert project.table("events").equals(kept)
    assert (
        project.table("features")
        .select("_file", "_row")
        .equals(
            kept.filter(pl.col("dt").is_in(before.table("features")["dt"].implode())).select("_file", "_row")
        )
    )
    assert (result.rows, result.days, result.rejects) == (
        len(events) - len(kept),
        list(map(day, range(4))),
        6,
    )
    assert result.without_rows == ["nobody"]
    rejects = project.table("rejects")
    assert (len(rejects), rejects["text"].str.contains(NEIGHBOUR).sum()) == (9, 3)
    record = Deliveries.of(jobs.load_config(project.config).open_warehouse().events.snapshot())
    assert sum(delivery.filtered for delivery in record.files.values()) == result.rows
    assert {entry.day: entry.check for entry in jobs.status(project.config).days} == {
        entry.day: entry.check for entry in jobs.status(before.config).days
    }


def test_the_champion_scores_others_as_before_and_the_user_as_a_stranger(before, after):
    project, result = after
    old, new = (jobs.Scorer(entry.warehouse / "models/champion") for entry in (before, project))
    rows = rows_of(4)
    theirs = rows.filter(user_id=USER, phone=PHONE)
    strangers = theirs.with_columns(user_id=pl.lit("new"), phone=pl.lit("new"))
    assert not np.allclose(old.predict(theirs), old.predict(strangers))
    assert new.predict(theirs).tolist() == new.predict(strangers).tolist()
    others = rows.filter(pl.col("user_id") != USER)
    # The history's overall click rate has lost the user's rows.
    np.testing.assert_allclose(new.predict(others), old.predict(others), atol=0.01)
    assert "family phone" in new.encoding.vocabularies["phone"].tolist()
    row = new.predictor.network.deep.starts[0] + old.encoding.vocabularies["user_id"].tolist().index(USER)
    assert old.predictor.network.deep.weight[row].any() and not new.predictor.network.deep.weight[row].any()
    assert result.models == [model["model_id"] for model in jobs.models(project.config).models]
    assert new.manifest.checksums and new.encoding.id == old.encoding.id


def test_the_driver_alone_leaves_the_tables_that_spark_does(before, after, tmp_path):
    project = copy_of(before, tmp_path)
    with without_spark():
        assert jobs.forget(project.config, column="User_ID", values=[f" {USER}", "nobody"]) == after[1]
    for name in ("events", "counts", "features", "cross_stats"):
        assert project.table(name).equals(after[0].table(name))
    assert history_keys(project.warehouse) == history_keys(after[0].warehouse)


def test_spark_reads_the_vocabulary_that_changed_in_place(after, delta_spark):
    values = delta_spark.read.format("delta").load(str(after[0].warehouse / "vocabulary")).toPandas()["value"]
    assert NEIGHBOUR in set(values) and values.str.contains("forgotten").any()


def test_later_deliveries_leave_the_user_out_and_the_next_run_retrains(after, tmp_path):
    project = copy_of(after[0], tmp_path)
    project.configure(**SECTIONS, retrain={"mode": "warm"})
    warehouse = jobs.load_config(project.config).open_warehouse()
    days = Deliveries.of(warehouse.events.snapshot()).days()
    (project.folder / f"logs/{day(9)}.csv").unlink()
    (project.folder / f"logs/{day(1)}.csv").touch()
    deliver(project, 4)
    result = jobs.run(project.config)
    assert (after[1].retrain_due, result.mode, result.promoted) == (True, "full", True)
    assert files_that_hold(project.warehouse, USER) == set()
    # Erasing a file's rows and reading it without them come to the same, so the decision on its day holds.
    assert Deliveries.of(warehouse.events.snapshot()).days()[day(1)].fingerprint == days[day(1)].fingerprint
    assert list(jobs.features(project.config).left_out) == [day(1)]


def test_a_rerun_finishes_whatever_a_kill_left(before, after, tmp_path):
    project = copy_of(before, tmp_path)
    for owner, name in [
        (Encoding, "save_vocabulary"),
        (erasure, "checksums_of"),
        (forget, "_rebuild"),
        (vacuum, "purge"),
    ]:
        with patch.object(owner, name, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            jobs.forget(project.config, column="user_id", values=USER)
        jobs.Scorer(project.warehouse / "models/champion")
    assert jobs.forget(project.config, column="user_id", values=USER).retrain_due
    assert files_that_hold(project.warehouse, USER) == files_that_hold(project.warehouse, PHONE) == set()
    assert project.table("counts").equals(after[0].table("counts"))


@pytest.mark.parametrize(
    "text",
    ["7\n\n12\n", '\ufeff7.0\r\n"12"\r\n', "user_id\n7\n12", "asked on,User Id\nmonday,7\nfriday,12\n"],
)
def test_a_file_of_values_is_read_as_people_save_it(text, tmp_path):
    (path := tmp_path / "values.csv").write_bytes(text.encode())
    forgotten = Forgotten.of("user_id", pa.array(forget._read_values(path, "user_id")), fold=False)
    assert forgotten.holds("USER_ID", pa.array(["7", " 12", "127", "007", None])).tolist() == [1, 1, 0, 0, 0]


def test_a_bad_json_line_mentions_a_value_however_it_is_escaped():
    line = r'{"u": "\u00e9\/x\u003d", "cut": "\ud83d'
    forgotten = Forgotten.of("u", pa.array(["é/x="]), fold=False)
    assert forgotten.are_mentioned([line, repr(line), line.replace("x", "y")]).tolist() == [1, 1, 0]


def test_rows_stay_out_once_the_side_table_no_longer_names_the_user(project):
    sql = "SELECT * FROM logs LEFT JOIN owners USING (phone)"
    project.configure(source=CONFIG["source"] | {"tables": {"owners": "owners.csv"}, "sql": sql})
    (project.folder / "owners.csv").write_text(f"phone,owner\n{PHONE},{USER}\nfamily phone,{NEIGHBOUR}\n")
    path = project.deliver("a.csv", rows_of(0))
    jobs.ingest(project.config)
    assert jobs.forget(project.config, column="owner", values=USER).rows == 40
    (project.folder / "owners.csv").write_text(f"phone,owner\nfamily phone,{NEIGHBOUR}\n")
    path.rename(path.with_name("b.csv"))
    result = jobs.ingest(project.config)
    assert (result.rows, result.filtered, len(project.table("events"))) == (1960, 40, 1960)
    assert files_that_hold(project.warehouse, PHONE) == set()


def test_rows_stay_out_once_a_query_disguises_the_column(project):
    project.deliver("a.csv", rows_of(0))
    jobs.ingest(project.config)
    jobs.forget(project.config, column="user_id", values=USER)
    sql = "SELECT * EXCEPT (user_id), sha2(user_id, 256) AS user_id FROM logs"
    project.configure(source=CONFIG["source"] | {"sql": sql})
    assert (jobs.ingest(project.config).rows, files_that_hold(project.warehouse, PHONE)) == (1920, set())


def test_a_message_loses_a_quoted_row_but_not_its_own_numbers():
    forgotten = Forgotten.of("u", pa.array(["42"]), fold=False)
    assert (
        forgotten.without_quote("42 of a day's rows are bad, in: '7,x'")
        == "42 of a day's rows are bad, in: '7,x'"
    )
    assert (
        forgotten.without_quote("A quote is open near '1,42,x': mend it")
        == "A quote is open near (forgotten)"
    )


def test_letter_case_counts_unless_the_feature_folds_it():
    cells = pa.array(["aB3", "Ab3"])
    assert [Forgotten.of("id", cells[:1], fold).holds("id", cells).tolist() for fold in (False, True)] == [
        [1, 0],
        [1, 1],
    ]


def test_a_bad_row_mentions_a_value_only_as_a_whole_word():
    texts = ["1,42,x", '{"u": 42.0}', "42", "1,421,x", "x42", ""]
    assert Forgotten.of("u", pa.array(["42"]), fold=False).are_mentioned(texts).tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["user_id"], "nothing to forget"),
        (["Clicked", "1"], "each row's label"),
        (["time", "1"], "each row's time"),
        (["user_id", " "], "stands for no one"),
        (["user", "7"], "user_id"),
        (["user_id", "--file", "absent.txt"], "absent.txt cannot be read: No such file"),
        (["user_id", "--file", "wide.csv"], "one value on each line"),
    ],
)
def test_a_mistake_erases_nothing(arguments, message, before, cli, tmp_path):
    (tmp_path / "wide.csv").write_text("7;monday\n")
    files = before.files()
    result = cli("forget", *arguments, "-c", before.config)
    assert (result.exit_code, before.files()) == (2, files)
    assert message in result.stderr
