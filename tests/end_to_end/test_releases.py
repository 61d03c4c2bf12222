"""What each release stored opens whole today. `releases/record.py` made the archives, with that release's code."""

import json
import shutil

import onnxruntime
import polars as pl
import pytest
from support import day, logs_of, released_project

from clickcross import jobs
from clickcross.etl.ingest.commit import commit_events
from clickcross.etl.ingest.deliveries import Deliveries

pytestmark = pytest.mark.slow


# Each is named by the format that it raised. The newer ones need no migration, so fewer tests open them.
RELEASES = ["0.1.0", "format-2", "format-3"]


@pytest.fixture(params=RELEASES)
def project(request, tmp_path):
    project = released_project(tmp_path, request.param)
    # The tests share one Spark session, and so its settings.
    project.loaded = jobs.load_config(project.config, ["spark={}"])
    project.expected = json.loads((tmp_path / "expected.json").read_text())
    return project


@pytest.mark.parametrize(
    "project", [*RELEASES, "format-4", "format-5", "warehouse-5", "warehouse-6"], indirect=True
)
def test_tables_bundles_and_the_export_open_and_score_alike(project):
    for name, rows in project.expected["rows"].items():
        assert jobs.sql(f"SELECT count(*) FROM {name}", project.config)[0].to_pylist() == [rows]
    status = jobs.status(project.config)
    assert [(one.check, one.events.state, one.counts.state) for one in status.days] == [
        ("skipped" if number == 1 else "ok", "fresh", "fresh") for number in range(5)
    ]
    assert status.training.state == "fresh" and jobs.report(project.config, out=project.folder / "r.html")

    probe = pl.read_csv(project.folder / "probe.csv")
    for model_id, scores in project.expected["scores"].items():
        scorer = jobs.Scorer(project.warehouse / "models" / model_id)
        assert scorer.predict(probe).tolist() == pytest.approx(scores, abs=1e-6)
    session = onnxruntime.InferenceSession(project.folder / "export/model.onnx")
    (exported,) = session.run(["p_click"], jobs.Preparer(project.folder / "export").inputs(probe))
    assert exported.tolist() == pytest.approx(project.expected["scores"][status.champion], abs=1e-5)


@pytest.mark.parametrize("project", ["format-5"], indirect=True)
def test_each_further_label_scores_alike(project):
    probe = pl.read_csv(project.folder / "probe.csv")
    for folder in ("warehouse/models/champion", "export"):
        found = jobs.Scorer(project.folder / folder).predict_labels(probe)["p_bought"]
        assert found.tolist() == pytest.approx(project.expected["p_bought"], abs=1e-5)


@pytest.mark.parametrize("project", ["warehouse-5"], indirect=True)
def test_lists_without_summaries_get_them_with_the_next_commit(project):
    events = project.loaded.open_warehouse().events
    before = Deliveries.of(events.snapshot())
    commit_events(project.loaded.open_warehouse(), before, before)
    after = Deliveries.of(snapshot := events.snapshot())
    assert dict(after.files) == dict(before.files) and after.retracted == before.retracted != {}
    assert len(snapshot.record["summaries"]) == 5 and not jobs.run(project.loaded).trained


def test_it_goes_on_with_a_warm_start_and_can_roll_back(project):
    older, champion = project.expected["scores"]
    events = project.table("events")
    assert not jobs.run(project.loaded).trained
    project.deliver("next.csv", logs_of(5, 1500))
    result = jobs.run(project.loaded)
    assert (result.mode, result.why, result.promoted) == ("warm", f"from {champion}", True)
    assert project.table("events").filter(pl.col("dt").cast(str) < day(5)).equals(events)
    assert jobs.rollback(project.loaded, model=champion).champion == older
    jobs.gc(project.loaded)
    assert len(jobs.models(project.loaded).models) == 3
    old, new = (
        json.loads((project.warehouse / "models" / name / "model.json").read_text())
        for name in (older, result.model_id)
    )
    assert old.keys() <= new.keys() and old["gate"].keys() <= new["gate"].keys()
    assert all(
        old["config"][name].keys() <= new["config"][name].keys()
        for name in ("model", "train", "gate", "source")
    )


def test_its_rows_are_known_again_in_other_files(project):
    archive, events = project.folder / "archive", project.table("events")
    project.deliver("merged.parquet", logs_of(4, 1500).reverse())
    shutil.copy(archive / "wrong.csv", project.folder / "logs/renamed.csv")
    shutil.copy(archive / f"{day(1)}.csv", project.folder / "logs/skipped.csv")
    assert jobs.ingest(project.loaded).files == 2
    assert project.table("events")["_time"].sort().equals(events["_time"].sort())
    assert jobs.status(project.loaded).days[1].check == "skipped"


@pytest.mark.parametrize("project", ["0.1.0"], indirect=True)
def test_no_bundle_or_export_keeps_sparks_settings(project):
    def secrets():
        return [
            path for path in project.folder.glob("[wn]*/**/*.json") if b"made-up-secret" in path.read_bytes()
        ]

    assert secrets()
    jobs.export(project.folder / "new export", config=project.config)
    jobs.gc(project.config)
    assert not secrets()
    assert json.loads((project.warehouse / "_warehouse.json").read_text()) == {"format": 6}
