"""The daily run: checks, the gate, warm starts, promotion and gc."""

import gzip
import json
import os
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch
from deltalake import DeltaTable
from safetensors.numpy import load_file
from support import CONFIG, Project, clickcross, day, logs_of

from clickcross import jobs
from clickcross.features.encoding.encoding import Encoding
from clickcross.jobs import InputError, NeedsAttention, Scorer
from clickcross.serving.bundle import Manifest
from clickcross.train.distributed.sharded_state import StateSharding
from clickcross.train.engine.warm_start import WarmStart

pytestmark = pytest.mark.slow

ROWS = 4000
SECTIONS = {"source": CONFIG["source"] | {"path": "logs/{date}.csv"}, "train": {"epochs": 3}}
WARM = {"retrain": {"mode": "warm"}}


@pytest.fixture(scope="module")
def established(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("daily"), **SECTIONS).deliver_days(range(4), ROWS)
    return project, jobs.run(project.config)


@pytest.fixture
def project(established, tmp_path):
    """A champion that has learned days 0 to 3."""
    shutil.copytree(established[0].folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return Project(tmp_path, **SECTIONS)


@pytest.fixture
def first(established):
    return established[1].model_id


def champion(project):
    return Manifest.load(project.warehouse / "models/champion")


def next_day(project, number, rows=None, **options):
    project.deliver(f"{day(number)}.csv", logs_of(number, ROWS) if rows is None else rows)
    return jobs.run(project.config, **options)


def test_bad_days_leave_the_champion_and_the_next_good_day_never_learns_them(project, first, cli):
    bad = {
        4: (logs_of(4, ROWS).with_columns(clicked=1 - pl.col("clicked")), "its click rate is 8"),
        5: (logs_of(5).clear(), "it has no rows"),
        6: (logs_of(6, ROWS).filter(pl.col("time").dt.hour() < 12), "only 12 of the usual 24 hours"),
        7: (logs_of(7, ROWS).with_columns(slot=None), "slot is missing in 100% of its rows"),
        8: (
            logs_of(8, ROWS).with_columns(pl.col("clicked").shuffle(seed=0)),
            "the champion's AUC on it is 0.",
        ),
    }
    for number, (rows, cause) in bad.items():
        project.deliver(f"{day(number)}.csv", rows)
        result = cli("run")
        assert (
            result.exit_code == 3
            and f"{day(number)} is quarantined" in result.stderr
            and cause in result.stderr
        )
        assert champion(project).id == first
    assert "slot is missing" in cli("status").stdout

    result = next_day(project, 9)
    assert result.promoted and list(champion(project).days) == [*map(day, [0, 1, 2, 3, 9])]
    assert list(result.features.left_out) == [*map(day, bad)]
    assert project.table("checks")["state"].to_list() == [*["ok"] * 4, *["quarantined"] * 5, "ok"]
    clean = Project(project.folder / "clean", **SECTIONS).deliver_days(range(4), ROWS)
    jobs.run(clean.config)
    assert Manifest.load(next_day(clean, 9).path).outcome.weights == champion(project).outcome.weights


def test_skip_accept_and_redelivery_settle_a_quarantined_day(project, first, cli):
    with pytest.raises(NeedsAttention, match="16,000 rows, against a usual 4,000"):
        next_day(project, 4, logs_of(4, 4 * ROWS))
    assert cli("days", "skip", day(4)).exit_code == 0
    assert jobs.run(project.config).model_id == first

    assert cli("days", "accept", day(4)).exit_code == 0
    assert jobs.run(project.config).promoted and day(4) in champion(project).days
    assert next_day(project, 5, logs_of(5, 4 * ROWS)).promoted, "a lasting change is accepted once"

    with pytest.raises(NeedsAttention, match="no rows"):
        jobs.run(project.config, date=day(6))
    assert next_day(project, 6).promoted
    assert cli("days", "accept", day(20)).exit_code == 2


def test_drift_only_warns_and_rows_that_spill_into_tomorrow_wait(project, caplog):
    rows = pl.concat([logs_of(4, ROWS).with_columns(pl.col("price") * 100), logs_of(5, ROWS).head(30)])
    result = next_day(project, 4, rows)
    assert "of price has moved" in caplog.text
    assert result.features.days[-1] == day(4) and result.features.left_out[day(5)].startswith("open")


def test_a_first_load_that_ends_in_the_middle_of_a_day_trains_on_the_rest(tmp_path):
    project = Project(tmp_path)
    project.deliver("export.csv", pl.concat(logs_of(number) for number in range(5)).head(8500))
    result = jobs.run(project.config)
    assert result.promoted and list(result.features.left_out) == [day(4)]
    assert jobs.run(project.config, model="dcn", promote=False).trained


def test_warm_starts_read_only_new_days_until_a_full_retrain_is_due(project):
    project.configure(**SECTIONS, retrain={"mode": "warm", "full_every": "2d"})
    before = champion(project)
    result = next_day(project, 4)
    assert (result.mode, result.features.encoded, sum(result.rows.values())) == ("warm", [day(4)], ROWS)
    after = champion(project)
    assert (after.lineage.champion, list(after.days)) == (before.id, [*map(day, range(5))])
    assert after.split["holdout"] >= before.split["end"] and after.gate.baseline_metrics["auc"] > 0.65
    assert (result := next_day(project, 5)).mode == "full" and day(3) in result.why


def test_rows_are_carried_over_by_value_and_new_values_start_from_the_tail(project):
    old_path = project.warehouse / "models" / champion(project).id
    project.deliver(
        f"{day(4)}.csv",
        logs_of(4, ROWS).with_columns(pl.col("ad_id").replace("ad7", "launch").replace("ad0", "ad7")),
    )
    jobs.ingest(project.config)
    old = Encoding.load(old_path)
    new = Encoding.load(project.warehouse / f"vocabulary/encoding={jobs.features(project.config).encoding}")
    size = sum(new.sizes.values())
    state = {"wide.weight": torch.empty(size, 1), "wide.squares": torch.empty(size)}
    WarmStart.between(old_path, new).copy_into(state, {"wide": new.spec.fields}, StateSharding())
    stored = load_file(old_path / "weights.safetensors") | load_file(old_path / "optimizer.safetensors")

    def rows(encoding, ad):
        ids = encoding.encode(Scorer(old_path).raw(logs_of(0, 1).with_columns(ad_id=pl.lit(ad)))).fields
        offsets = np.cumsum([0, *encoding.sizes.values()])
        return {name: offsets[index] + ids[name][0] for index, name in enumerate(ids)}

    assert old.vocabularies["ad_id"].index("ad7") != new.vocabularies["ad_id"].index("ad7")
    for part in ("wide.weight", "wide.squares"):
        np.testing.assert_array_equal(
            state[part][list(rows(new, "ad7").values())], stored[part][list(rows(old, "ad7").values())]
        )
    launch, tail = rows(new, "launch")["ad_id"], rows(old, "never seen")["ad_id"]
    assert launch != rows(new, "never seen")["ad_id"]
    assert state["wide.weight"][launch].item() == stored["wide.weight"][tail] != 0
    assert state["wide.squares"][launch] == 1 < stored["wide.squares"][tail]


@pytest.mark.parametrize(
    ("change", "options", "why"),
    [
        ({"crosses": {}}, {}, "features or crosses changed"),
        ({}, {"model": "dcn"}, "model changed"),
        ({}, {"refit": True}, "boundaries"),
        ({}, {"full": True}, "asked for"),
        ({"retrain": {"mode": "auto"}}, {}, "cheap"),
    ],
)
def test_what_cannot_be_carried_over_gives_a_full_retrain_and_says_why(project, change, options, why):
    project.configure(**SECTIONS | WARM | change)
    result = next_day(project, 4, **options)
    assert result.mode == "full" and why in result.why


def test_late_rows_wait_but_a_replaced_or_skipped_day_forces_a_retrain(project, first):
    project.configure(**SECTIONS | WARM | {"source": CONFIG["source"]})
    jobs.run(project.config)
    project.deliver("late.csv", logs_of(1, 50))
    late = jobs.run(project.config)
    assert (late.model_id, late.features.counted, late.features.encoded) == (first, [day(1)], [day(1)])
    assert "late rows wait" in late.why and len(project.table("features")) == 4 * ROWS + 50

    replaced = next_day(project, 2, logs_of(2, ROWS - 1))
    assert (replaced.mode, replaced.features.counted) == ("full", [day(2)]) and day(2) in replaced.why
    assert replaced.promoted and "the champion's" in replaced.gate

    boundaries = champion(project).lineage.boundaries
    jobs.skip_day(project.config, day=day(3))
    assert jobs.run(project.config).promoted and day(3) not in champion(project).days
    assert champion(project).lineage.boundaries != boundaries


def test_a_run_for_an_earlier_day_builds_tables_only(project, first):
    result = jobs.run(project.config, date=day(1), model="dcn")
    assert (result.trained, result.mode, result.champion) == (False, "none", first)


def test_a_worse_model_of_the_same_days_is_kept_but_refused(project, first, cli):
    result = jobs.run(jobs.load_config(project.config, ["model.wide=[price]"]))
    assert (result.passed, result.champion) == (False, first) and "worse than the champion's" in result.gate
    assert [run["standing"] for run in json.loads(cli("models", "--json").stdout)["models"]] == [
        "champion",
        "refused",
    ]
    assert cli("promote", result.model_id).exit_code == 0 and champion(project).id == result.model_id


def test_three_refusals_bring_a_full_retrain_and_then_a_stop(project, first):
    project.configure(**SECTIONS | WARM | {"train": {"epochs": 3, "linear_rate": 30}})
    assert [next_day(project, number).promoted for number in (4, 5)] == [False, False]
    for _ in range(2):
        with pytest.raises(NeedsAttention, match="3 days in a row"):
            next_day(project, 6)
    runs = project.table("runs").sort("created")
    assert runs.select("mode", "passed").rows() == [("full", True), *[("warm", False)] * 3, ("full", False)]
    assert champion(project).id == first


def test_a_rollback_holds_until_it_is_released(project, first, cli):
    assert cli("rollback").exit_code == 2
    second = next_day(project, 4).model_id
    assert jobs.rollback(project.config).champion == champion(project).id == first
    assert not jobs.run(project.config).promoted
    third = next_day(project, 5)
    assert third.passed and champion(project).id == first and jobs.status(project.config).held
    assert jobs.promote(project.config).champion == champion(project).id == third.model_id
    assert next_day(project, 6).promoted
    assert {run["model_id"]: run["standing"] for run in jobs.models(project.config).models}[
        second
    ] == "rolled back"


def test_a_move_of_the_champion_that_was_killed_halfway_is_finished(project, first):
    second = next_day(project, 4).model_id
    link = project.warehouse / "models/champion"
    link.unlink()
    link.symlink_to(first)
    jobs.run(project.config)
    assert link.readlink().name == second

    jobs.rollback(project.config)
    link.unlink()
    link.symlink_to(second)
    assert jobs.rollback(project.config).champion == link.readlink().name == first


def test_status_check_fails_for_old_data_or_an_old_champion(project, cli):
    assert "data is over 2d old" in cli("status", "--check").stderr
    result = cli("status", "--check", "--set", "freshness.data=99999d")
    assert result.exit_code == 3 and "champion is over 3d old" in result.stderr
    assert cli("status", "--check", "--set", "freshness={data: 99999d, champion: 99999d}").exit_code == 0


def test_gc_keeps_what_the_champion_and_its_predecessor_need(project, first):
    project.configure(**SECTIONS | {"source": CONFIG["source"]})
    for part, rows in enumerate(logs_of(4, ROWS).iter_slices(ROWS // 4)):
        project.deliver(f"hour-{part}.csv", rows)
        jobs.ingest(project.config)
    kept = [jobs.run(project.config), next_day(project, 5)]
    orphan = project.warehouse / f"features/dt={day(0)}/part-killed.parquet"
    orphan.write_bytes(b"half a file")
    tables = {name: project.table(name) for name in ("events", "counts", "features", "runs")}

    young = jobs.gc(project.config)
    assert (young.compacted_days, young.models, young.files) == ([day(4)], [], 0)
    old = jobs.gc(jobs.load_config(project.config, ["retention=0s"]))
    assert (old.models, len(old.encodings), orphan.exists()) == ([first], 1, False)
    assert all(project.table(name).equals(rows) for name, rows in tables.items())
    for result in kept:
        scorer = Scorer(result.path)
        for name, version in scorer.manifest.delta_versions.items():
            pinned = DeltaTable(project.warehouse / name, version=version).to_pyarrow_table(
                engine="datafusion"
            )
            assert len(pinned) == sum(result.rows.values())

    for name in ("events", "counts", "vocabulary", "features", "checks", "runs"):
        table = DeltaTable(project.warehouse / name)
        table.create_checkpoint()
        for commit in (project.warehouse / name).glob("_delta_log/*.json"):
            os.utime(commit, (0, (datetime.now(UTC) - timedelta(90)).timestamp()))
        table.cleanup_metadata()
    assert not (project.warehouse / f"features/_delta_log/{0:020}.json").exists()
    before = project.files()
    assert clickcross("run", cwd=project.folder, env={"JAVA_HOME": "/nowhere"}).returncode == 0
    assert project.files() == before
    assert jobs.gc(jobs.load_config(project.config, ["retention=0s"])).models == []
    assert jobs.rollback(project.config).champion == kept[0].model_id
    with pytest.raises(InputError, match="no earlier champion"):
        jobs.rollback(project.config)


def test_a_trickle_of_late_rows_neither_trains_nor_shrinks_the_holdout(project, first):
    project.configure(**SECTIONS | {"source": CONFIG["source"]})
    project.deliver("late.csv", logs_of(3, 1).with_columns(time=pl.lit(f"{day(3)}T23:59:59.999")))
    assert not jobs.run(project.config).trained
    for change in ("model.wide=[price]", "model={name: lr, wide: [slot]}"):
        worse = jobs.run(jobs.load_config(project.config, [change, "train.window=2d"]))
        assert worse.rows["holdout"] == champion(project).rows["holdout"] + 1
        assert worse.champion == first and "worse than the champion's" in worse.gate


def test_log_rotation_undoes_neither_a_skip_nor_a_retraction(project):
    project.configure(**SECTIONS | {"source": CONFIG["source"]})
    jobs.skip_day(project.config, day=day(1))
    jobs.ingest(project.config, retract=[str(project.folder / f"logs/{day(2)}.csv")])
    before = jobs.run(project.config)
    jobs.promote(project.config, model=before.model_id)
    for path in list(project.folder.glob("logs/*.csv")):
        path.with_suffix(".csv.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    after = jobs.run(project.config)
    assert (after.model_id, after.features.days) == (before.model_id, [day(0), day(3)])
    assert len(project.table("events")) == 3 * ROWS


def test_a_merge_undoes_no_skip_and_makes_no_model_due(project):
    project.configure(**SECTIONS | {"source": CONFIG["source"]})
    jobs.skip_day(project.config, day=day(1))
    before = jobs.run(project.config)
    for number in (1, 2):
        (project.folder / f"logs/{day(number)}.csv").unlink()
        project.deliver(f"merged-{number}.parquet", pl.concat([logs_of(number, 50), logs_of(number, ROWS)]))
    for _ in range(2):
        after = jobs.run(project.config)
        assert (after.model_id, after.features.days) == (before.model_id, [*map(day, (0, 2, 3))])
        for path in project.folder.glob("logs/merged-*"):
            path.rename(path.with_name(f"moved-{path.name}"))


def test_a_file_that_cannot_be_read_is_retracted_to_go_on(project):
    with pytest.raises(NeedsAttention, match=r"not binary.*--retract"):
        next_day(project, 4, logs_of(4, ROWS).with_columns(clicked=None))
    jobs.ingest(project.config, retract=[f"logs/{day(4)}.csv"])
    assert next_day(project, 5).promoted


def test_accepting_a_partial_day_vouches_for_no_later_one(project):
    for number in (4, 5):
        with pytest.raises(NeedsAttention, match="12 of the usual 24 hours"):
            next_day(project, number, logs_of(number, ROWS).filter(pl.col("time").dt.hour() < 12))
        jobs.accept_day(project.config, day=day(number))


def test_a_warm_start_goes_on_from_the_hour_where_the_champion_ended(project):
    project.configure(**SECTIONS | WARM)
    rows, late = logs_of(4, ROWS), pl.col("time").dt.hour() >= 20
    next_day(project, 4, rows.filter(~late))
    result = next_day(project, 5, pl.concat([rows.filter(late), logs_of(5, ROWS)]))
    assert (result.mode, sum(result.rows.values())) == ("warm", ROWS + len(rows.filter(late)))


def test_releasing_a_hold_promotes_nothing_from_before_the_rollback(project, first):
    assert next_day(project, 4, promote=False).passed
    assert next_day(project, 5).promoted
    assert next_day(project, 6, promote=False).passed
    jobs.rollback(project.config)
    released = jobs.promote(project.config)
    assert (released.champion, released.held) == (first, False)


def test_promote_passes_over_a_model_that_learned_a_day_since_skipped(project, first):
    assert next_day(project, 4, promote=False).passed
    jobs.skip_day(project.config, day=day(4))
    assert jobs.promote(project.config).champion == first
