"""Further labels through the daily run: the tables, the views, a warm start, a bad day and the summaries."""

import json
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from oracles import assert_same_views_in_spark
from polars.testing import assert_frame_equal
from sklearn.metrics import log_loss, roc_auc_score
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.etl.spark import tasks
from clickcross.etl.stages.events import Events
from clickcross.jobs import InputError, NeedsAttention
from clickcross.jobs.cli.summaries.crosses import format_cross
from clickcross.jobs.cli.summaries.experiments import format_comparison
from clickcross.jobs.cli.summaries.operations import format_models
from clickcross.jobs.cli.summaries.pipeline import format_run
from clickcross.jobs.formatting import as_json_data
from clickcross.jobs.pipeline.tracking.mlflow_run import _metrics
from clickcross.serving.bundle import Manifest
from clickcross.serving.scorer import Scorer

pytestmark = pytest.mark.slow

ROWS = 3000
LABELS = {"long": None, "bought": {"column": "state", "positive": "paid", "after": "clicked"}, "rare": None}
SECTIONS = {
    "crosses": {"device_x_slot": CONFIG["crosses"]["device_x_slot"]},
    "model": {"name": "deepfm", "hidden": [8], "embedding_dim": 4},
    "train": {"epochs": 2},
    "retrain": {"mode": "warm"},
}


def labelled(number):
    """Returns a day's logs. `state` exists from the second day on, and has a few purchases without a click."""
    rows = logs_of(number, ROWS)
    draws = np.random.default_rng(number).random((3, ROWS))
    is_top = (rows["slot"] == rows["slot"].min()).to_numpy()
    paid = np.where(draws[1] < np.where(is_top, 0.7, 0.3), "paid", "open")
    rows = rows.with_columns(
        long=pl.Series(np.where(draws[0] < np.where(is_top, 0.7, 0.2), "yes", "no")),
        rare=(pl.int_range(ROWS) == 7).cast(int),
        state=pl.when(
            ((pl.col("clicked") == 1) & pl.Series(draws[2] > 0.05)) | (pl.int_range(ROWS) < 5)
        ).then(pl.Series(paid)),
    )
    return rows if number else rows.drop("state")


def expected(numbers):
    """Returns these days' rows, with each label as 1, 0 or null."""
    bought = pl.when(pl.col("clicked") == 0).then(0).otherwise(pl.col("state") == "paid")
    return pl.concat(
        (
            labelled(number).with_columns(
                dt=pl.lit(day(number)).str.to_date(),
                long=(pl.col("long") == "yes").cast(pl.Int8),
                bought=(bought if number else pl.lit(None)).cast(pl.Int8),
            )
            for number in numbers
        ),
        how="diagonal",
    )


def query(project, text):
    return pl.DataFrame(jobs.sql(text, project.config))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A project that ran with the click alone, then with further labels, and then warm on one more day."""
    project = Project(tmp_path_factory.mktemp("labels"), **SECTIONS)
    for number in range(4):
        project.deliver(f"{day(number)}.csv", labelled(number))
    plain = jobs.run(project.config)
    project.configure(**SECTIONS, labels=LABELS)
    full = jobs.run(project.config)
    batches = list(jobs.batches(project.config, part="all"))
    project.deliver(f"{day(4)}.csv", labelled(4))
    return project, plain, batches, full, jobs.run(project.config)


def test_new_labels_retrain_in_full_without_an_ingest_and_then_warm(runs):
    project, plain, _, full, warm = runs
    assert "labels" not in json.dumps(as_json_data(plain), default=str).replace(str(project.folder), "")
    assert (full.ingest.files, full.mode, full.why, full.promoted) == (0, "full", "the labels changed", True)
    assert (warm.mode, warm.promoted) == ("warm", True)
    # The first is held to a constant, since the champion had no labels.
    assert "a constant's" in full.labels["long"]["gate"]
    assert "the champion's" in warm.labels["long"]["gate"]
    assert [label["judged"] for label in warm.labels.values()] == [True, True, False]
    rows = expected(range(5))
    unclicked = rows.filter(clicked=0, state="paid")
    assert warm.features.labels["bought"].without_parent == len(unclicked) > 0
    files = project.files()
    assert not jobs.run(project.config).trained
    assert project.files() == files


def test_tables_views_and_batches_hold_each_rows_labels(runs):
    project = runs[0]
    rows = expected(range(5)).select("long", "bought")
    for view in ("events", "features_decoded"):
        found = query(
            project, f"SELECT _label_long AS long, _label_bought AS bought FROM {view} ORDER BY dt, _row"
        )
        assert_frame_equal(found, rows)
    assert project.table("features")["_label_bought"].equals(rows["bought"].fill_null(-1))
    streamed = pl.concat(
        pl.DataFrame({name: batch.labels[name].numpy() for name in ("clicked", "long", "bought")})
        for batch in runs[2]
    )
    logged = expected(range(4)).select(streamed.columns).fill_null(-1)
    assert sorted(streamed.rows()) == sorted(logged.rows())
    assert_same_views_in_spark(project, ["events", "features_decoded", "device_x_slot", "runs"])


def test_crosses_have_each_labels_rates(runs):
    project = runs[0]
    figures = {
        "long_rate": pl.mean("long"),
        "bought_positives": pl.sum("bought"),
        "bought_rate": pl.mean("bought"),
        "bought_rate_given_parent": pl.col("bought").filter(clicked=1).mean(),
    }
    rows = expected(range(5))
    keys = ["dt", "device", "slot"]
    found = query(project, "FROM device_x_slot").select(*keys, *figures).sort(keys)
    assert_frame_equal(found, rows.group_by(keys).agg(**figures).sort(keys), check_dtypes=False)
    # From `cross_stats`, and from `events`.
    for where, kept in ((None, rows), ("_label_long = 1", rows.filter(long=1))):
        view = jobs.show_cross("device_x_slot", project.config, where=where)
        for cell in view.cells:
            device, slot = cell["values"]
            oracle = kept.filter(device=device, slot=slot).select(**figures).row(0, named=True)
            assert {name: cell[name] for name in figures} == pytest.approx(oracle)
        assert f"bought_rate is {kept['bought'].mean():.2%}" in format_cross(view)


def test_metrics_are_those_of_the_holdout_everywhere(runs, tmp_path):
    project, *_, full, warm = runs
    # The champion that the warm start met is its baseline.
    holdout = expected([4]).tail(warm.rows["holdout"])
    scorer = Scorer(full.path)
    predicted = scorer.predictor.label_logits(scorer.raw(holdout)).sigmoid().numpy()
    (run,) = query(project, f"FROM runs WHERE model_id = '{warm.model_id}'").to_dicts()
    for index, name in enumerate(["long", "bought"]):
        known = holdout[name].is_not_null().to_numpy()
        truth = holdout[name].drop_nulls()
        label = run["labels"][index]
        assert (label["label"], label["rows"], label["positives"]) == (name, len(truth), truth.sum())
        assert label["champion_auc"] == pytest.approx(
            roc_auc_score(truth, predicted[known, index + 1]), abs=1e-4
        )
        assert label["champion_logloss"] == pytest.approx(
            log_loss(truth, predicted[known, index + 1]), rel=1e-4
        )
        logged = {metric.key: metric.value for metric in _metrics(Manifest.load(warm.path), 0, "id")}
        assert (logged[f"auc_{name}"], logged[f"champion_auc_{name}"]) == (
            label["auc"],
            label["champion_auc"],
        )
        auc = f"{Manifest.load(warm.path).gate.labels[name].metrics['auc']:.4f}"
        assert f"label     {name}: AUC {auc}" in format_run(warm)
        assert auc in format_models(jobs.models(project.config))
        assert auc in jobs.report(project.config, out=tmp_path / "report.html").out.read_text()


@pytest.fixture
def project(runs, tmp_path):
    """A copy to change."""
    project = Project(tmp_path)
    shutil.copytree(runs[0].folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return project


def test_a_redefined_label_is_compared_with_no_earlier_one(project, caplog):
    labels = {"long": {"positive": "no"}, "bought": LABELS["bought"]}
    project.configure(**SECTIONS | {"train": {"epochs": 2, "window": "3d"}}, labels=labels)
    result = jobs.run(project.config)
    assert (result.why, list(result.labels)) == ("the labels changed", ["long", "bought"])
    assert "a constant's" in result.labels["long"]["gate"]
    assert "its config, on the same rows" in result.labels["bought"]["gate"]
    rows = expected(range(2, 5))
    for text in ("sum(long_positives) FROM device_x_slot", "sum(_label_long) FROM features_decoded"):
        assert query(project, f"SELECT {text}").item() == len(rows) - rows["long"].sum()
    assert "device_x_slot lacks the label long in 2 of its days" in caplog.text

    comparison = jobs.compare(["lr", "deepfm"], project.config)
    first, second = (entry.labels["long"] for entry in comparison.entries)
    gain = second["metrics"]["auc"] - first["metrics"]["auc"]
    assert second["against_first"]["auc"].value == pytest.approx(gain)
    assert f"{second['metrics']['auc']:.4f}" in format_comparison(comparison)
    assert (
        f"{second['metrics']['logloss']:.4f}"
        in jobs.report(project.config, out=project.folder / "a.html").out.read_text()
    )


def test_bad_days_are_stopped(runs, project):
    rows = labelled(5)
    faults = {
        "the rate of long is 0.00%": rows.with_columns(long=pl.lit("no")),
        "the label bought is missing in 100%": rows.drop("state"),
        "AUC on it for long": rows.with_columns(pl.col("long").shuffle(0)),
    }
    for message, faulty in faults.items():
        project.deliver(f"{day(5)}.csv", faulty)
        with pytest.raises(NeedsAttention, match=f"{day(5)} is quarantined.*{message}"):
            jobs.run(project.config)
    project.deliver(f"{day(5)}.csv", rows.with_columns(pl.col("long").replace("yes", "maybe")))
    with pytest.raises(InputError, match=f"'long' is not binary.*'maybe'.*{day(5)}"):
        jobs.run(project.config)
    jobs.skip_day(project.config, day=day(5))
    assert jobs.run(project.config).champion == runs[-1].model_id


def test_init_writes_the_labels_and_makes_no_features_of_them(tmp_path):
    rows = labelled(1).select(pl.exclude("state"), pl.when(state="paid", clicked=1).then(1).alias("Was paid"))
    rows.write_csv(logs := tmp_path / "logs.csv")
    options = {"time": "time", "config": tmp_path / "clickcross.yaml"}
    with pytest.raises(InputError, match="'slot' is not binary"):
        jobs.init(logs, "clicked", labels=["slot"], **options)
    result = jobs.init(logs, "clicked", labels=["long", "rare", "was paid"], **options)
    paid = {"column": "Was paid", "after": "clicked", "empty": "negative"}
    assert result.labels == {"long": {}, "rare": {}, "Was_paid": paid}
    config = jobs.load_config(result.config)
    assert list(config.labels) == list(result.labels)
    jobs.ingest(config)
    with pytest.raises(InputError, match=r"set labels\.Was_paid\.empty to negative"):
        jobs.check_days(config.with_values({"labels.Was_paid.empty": "unknown"}))


def test_labels_that_may_still_arrive_fail_no_day(tmp_path, monkeypatch):
    project = Project(tmp_path, source=CONFIG["source"] | {"label_delay": "16h"}, labels=LABELS)
    for number in range(1, 4):
        project.deliver(f"{day(number)}.csv", labelled(number))
    pending = labelled(4).with_columns(pl.when(pl.col("time").dt.hour() < 8).then("long").alias("long"))
    project.deliver(f"{day(4)}.csv", pending)
    jobs.ingest(project.config)
    checked = jobs.check_days(project.config)
    rows = expected(range(1, 5))
    mature = rows.filter(pl.col("time") < rows["time"].max() - timedelta(hours=16))
    assert (checked.window[-1], checked.labels["long"].positives) == (day(4), mature["long"].sum())

    # A large holdout is gathered by tasks first.
    monkeypatch.setattr(tasks, "DRIVER_ROWS", 0)
    config = jobs.load_config(project.config)
    events = Events(config.open_warehouse(), config.source)
    parts = events.rows_in(checked.window, range(events.label_watermark), [], config.spec)
    assert (
        np.concatenate([part.further["bought"] for part in parts]).tolist()
        == mature["bought"].fill_null(-1).to_list()
    )
