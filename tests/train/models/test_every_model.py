"""Every model through a warm start, its bundle and ONNX; and `compare`, `export` and scoring in Spark."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.etl.spark.session import session
from clickcross.jobs import InputError, Scorer
from clickcross.train.engine import job
from clickcross.train.models import NAMES
from clickcross.train.nn.tables import memory

pytestmark = pytest.mark.slow

OWN = "own_model:Gated"
SECTIONS = {
    "features": CONFIG["features"]
    | {
        "price": {"type": "number", "log": True},
        "words": {"type": "text", "column": "category", "unit": "char"},
    }
    | {
        "country": {"type": "id", "multi": True},
        "last_ad": {"type": "sequence", "column": "ad_id", "shares": "ad_id"},
    },
    "model": CONFIG["model"]
    | {"rank": 2, "pair_buckets": 5000, "gate_fields": [["age"], []], "options": {"inner": 3}},
    "train": {"epochs": 1},
    "retrain": {"mode": "warm"},
    "metrics": {"user": "user_id", "by": ["device"]},
}
NEW_ROWS = logs_of(3, 300)


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """A project of three days, and each model's result on the first two."""
    project = Project(tmp_path_factory.mktemp("models"), **SECTIONS).deliver_days(range(3))
    return project, {
        name: jobs.run(project.config, date=day(1), model=name, promote=False) for name in [*NAMES, OWN]
    }


@pytest.fixture
def copy(first_runs, tmp_path):
    shutil.copytree(first_runs[0].folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return Project(tmp_path, **SECTIONS)


def test_each_model_starts_warm_from_where_it_was(first_runs, copy, monkeypatch):
    """With nothing more learned, a value that both vocabularies keep must score as before, wherever its id moved."""
    assert len(NAMES) == 18
    monkeypatch.setattr(job.Trainer, "_step", lambda *_: None)
    monkeypatch.setattr(job.Trainer, "recalibrate", lambda *_: None)
    for name, first in first_runs[1].items():
        jobs.promote(copy.config, model=first.model_id)
        second = jobs.train(copy.config, model=name, promote=False)
        before = Scorer(first.path)
        after = Scorer(second.path)
        rows = pl.concat([logs_of(0), NEW_ROWS])
        for feature in ("ad_id", "user_id"):
            kept = [set(scorer.encoding.vocabularies[feature].tolist()) for scorer in (before, after)]
            rows = rows.filter(pl.col(feature).is_in(kept[0] & kept[1]))
        assert second.mode == "warm" and not before.encode(rows).equals(after.encode(rows))
        np.testing.assert_allclose(after.predict(rows), before.predict(rows), rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", [*NAMES, OWN])
def test_each_model_exports_to_onnx(first_runs, tmp_path, name):
    bundle = first_runs[1][name].path
    assert jobs.export(tmp_path / "out", model=bundle).difference < 1e-5
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (exported,) = session.run(None, jobs.Preparer(tmp_path / "out").inputs(NEW_ROWS))
    np.testing.assert_allclose(exported, Scorer(bundle).predict(NEW_ROWS), atol=1e-5)
    np.testing.assert_allclose(Scorer(tmp_path / "out").predict(NEW_ROWS), exported, atol=1e-6)
    assert "model.onnx" in Scorer(tmp_path / "out").manifest.checksums
    with pytest.raises(InputError, match="new or empty folder"):
        jobs.export(tmp_path / "out", model=bundle)


def test_preparing_rows_needs_no_torch(first_runs):
    script = f"""
import sys
sys.modules["torch"] = None
from clickcross.jobs import Preparer
print(len(Preparer({str(first_runs[1]["lr"].path)!r}).inputs({NEW_ROWS.drop("time").head(2).to_dicts()})["ids"]))
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "2\n"


def test_a_spark_data_frame_scores_like_any_other(first_runs):
    bundle = first_runs[1]["dcn_v2"].path
    frame = session().createDataFrame(NEW_ROWS.to_arrow())
    scored = pl.DataFrame(jobs.score_spark(frame, model=bundle).toArrow())
    assert scored.columns == [*NEW_ROWS.columns, "p_click"]
    np.testing.assert_allclose(scored["p_click"], Scorer(bundle).predict(NEW_ROWS), rtol=1e-5)
    with pytest.raises(InputError, match="no column 'slot' in the data frame"):
        jobs.score_spark(frame.drop("slot"), model=bundle)


def test_compare_reports_what_run_would_and_leaves_the_warehouse_as_it_was(first_runs, copy, cli):
    Project(copy.folder / "other", crosses={}, model={"name": "lr"})
    before = {
        path: written
        for path, written in copy.files().items()
        if path.relative_to(copy.warehouse).parts[0] != "counts"
    }
    result = json.loads(
        cli("compare", "lr", "mlp", "other/clickcross.yaml", "--date", day(1), "--json").stdout
    )
    lr, mlp, plain = result["entries"]
    assert [lr["metrics"], mlp["segments"]] == [first_runs[1]["lr"].metrics, first_runs[1]["mlp"].segments]
    assert plain["against_first"]["auc"][0] == pytest.approx(
        plain["metrics"]["auc"] - lr["metrics"]["auc"], abs=1e-3
    )
    assert plain["flops_per_row"] < lr["flops_per_row"] < 2 * (9 * 4 * 16 + 16 * 8) < mlp["flops_per_row"]
    assert (plain["unbeaten"], mlp["unbeaten"]) == (
        True,
        mlp["metrics"]["logloss"] < lr["metrics"]["logloss"],
    )
    assert before.items() <= copy.files().items() and not (copy.warehouse / "_sandbox").exists()


def test_a_backtest_scores_each_day_with_a_model_of_the_days_before(first_runs, copy, cli):
    result = jobs.compare(["lr"], copy.config, days=2)
    models = [jobs.train(copy.config, date=day(0), promote=False), first_runs[1]["lr"]]
    predicted = np.concatenate(
        [Scorer(run.path).predict(logs_of(index + 1)) for index, run in enumerate(models)]
    )
    labels = pl.concat([logs_of(1), logs_of(2)])["clicked"]
    metrics = result.entries[0].metrics
    assert (result.days, result.rows) == ([day(1), day(2)], 4000)
    assert (metrics["auc"], metrics["logloss"]) == pytest.approx(
        (roc_auc_score(labels, predicted), log_loss(labels, predicted)), abs=1e-4
    )
    assert "needs 4 usable ones, and there are 3" in cli("compare", "lr", "--days", 3).stderr


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.name=absent:Model"], "cannot be imported"),
        (["model.name=os:system"], "not a subclass"),
        ([f"model.name={OWN}", "model.options.typo=1"], "model.options does not suit.*'typo'"),
        (["model.name=dssm", "model.deep=[age]"], "a field in each tower"),
        (["model.pairs=[[age, slots]]"], "'slots' is not embedded"),
        (["model.gate_fields=[[age], [slots]]"], "'slots' is not embedded"),
        (["metrics.by=[devise]"], "Did you mean 'device'"),
        (
            ["crosses.device_x_slot.buckets=1000000000", "train.workers=200"],
            "would need .* GiB.*'device_x_slot'",
        ),
        (
            ["model.name=ffm", "model.field_dim=64", "features.words.hash_buckets=200000000"],
            "would need .*'words'",
        ),
    ],
)
def test_a_model_that_cannot_be_built_says_why(copy, overrides, cause, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 16 << 30)
    with pytest.raises(InputError, match=cause):
        jobs.train(jobs.load_config(copy.config, overrides), date=day(1))
