"""`evaluate`, `embeddings` and `Scorer.explain` on a stored bundle, with no JVM."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from support import logs_of, released_project

from clickcross import jobs
from clickcross.jobs import InputError, Scorer
from clickcross.serving import predictor
from clickcross.serving.bundle import Manifest
from clickcross.serving.erasure import erase_values
from clickcross.train.nn.device_network import DeviceNetwork

ROWS = logs_of(9, 600).with_columns(weight=pl.int_range(600) % 3 + 0.5)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return released_project(tmp_path_factory.mktemp("stored"), "format-2")


@pytest.fixture
def bundle(stored, tmp_path):
    return shutil.copytree(stored.warehouse / "models/champion", tmp_path / "bundle")


def reconfigure(bundle, **sections):
    manifest = Manifest.load(bundle)
    for section, values in sections.items():
        manifest.config[section] |= values
    manifest.save(bundle)


def oracle(bundle, rows, weights=None):
    predicted = Scorer(bundle).predict(rows).astype(float)
    return pytest.approx(
        [metric(rows["clicked"], predicted, sample_weight=weights) for metric in (roc_auc_score, log_loss)],
        abs=1e-4,
    )


def test_the_champion_is_evaluated_overall_and_by_a_column(stored, bundle, cli):
    ROWS.write_csv("in.csv")
    command = ["evaluate", "in.csv", "-c", stored.config, "--by", "Device", "--set", "metrics.user=user_id"]
    result = json.loads(cli(*command, "--json").stdout)
    assert (result["rows"], result["clicks"], result["user"]) == (600, ROWS["clicked"].sum(), "user_id")
    phones = result["segments"]["Device"]["phone"]
    for found, rows in ((result, ROWS), (phones, ROWS.filter(device="phone"))):
        assert [found["metrics"]["auc"], found["metrics"]["logloss"]] == oracle(bundle, rows)
    assert 0 < result["margins"]["auc"] < phones["margins"]["auc"] < 0.2
    assert f"{phones['metrics']['auc']:.4f} ± {phones['margins']['auc']:.4f}" in cli(*command).stdout


def test_any_format_and_spelling_of_the_label_gives_the_same_weighted_metrics(bundle, tmp_path):
    reconfigure(bundle, source={"weight": "weight"}, metrics={"user": "absent", "by": ["slot", "absent"]})
    (folder := tmp_path / "rows").mkdir()
    clicked = pl.col("clicked") == 1
    words = pl.when(clicked).then(pl.lit("Yes")).otherwise(pl.lit("no"))
    ROWS[:200].with_columns(clicked=words).rename({"clicked": "CLICKED"}).write_csv(
        folder / "a.csv", separator=";", include_bom=True
    )
    ROWS[200:400].with_columns(clicked=clicked).write_parquet(folder / "b.parquet")
    ROWS[400:].with_columns(clicked=2 * pl.col("clicked") - 1).write_ndjson(folder / "c.jsonl")
    result = jobs.evaluate(folder, model=bundle)
    assert [result.metrics["auc"], result.metrics["logloss"]] == oracle(bundle, ROWS, ROWS["weight"])
    assert (result.user, list(result.segments)) == (None, ["slot"])


def test_a_few_rows_without_a_label_are_left_out_and_counted(bundle, tmp_path, caplog):
    reconfigure(bundle, source={"positive": ["click"], "null": ["?"]})
    label = pl.col("clicked").replace_strict({0: "view", 1: "click"})
    ROWS.with_columns(clicked=pl.when(pl.int_range(600) < 3).then(pl.lit("?")).otherwise(label)).write_csv(
        tmp_path / "in.csv"
    )
    result = jobs.evaluate(tmp_path / "in.csv", model=bundle)
    assert (result.rows, result.rejected) == (597, 3) and "3 of the 600 rows" in caplog.text
    assert [result.metrics["auc"], result.metrics["logloss"]] == oracle(bundle, ROWS[3:])


@pytest.mark.parametrize(
    ("rows", "by", "cause"),
    [
        (ROWS.drop("clicked"), None, "needs each row's label. There is no column 'clicked'"),
        (ROWS.with_columns(clicked=0), None, "'clicked' is 0 in all 600 rows"),
        (ROWS.with_columns(clicked=None), None, "600 of the 600 rows.*'clicked' is ''"),
        (ROWS.with_columns(clicked=pl.int_range(600) % 3), None, "200 of the 600 rows.*'clicked' is '2'"),
        (ROWS.drop("slot"), None, "no column 'slot'"),
        (ROWS.clear(), None, "no rows"),
        (ROWS, "devise", "Did you mean 'device'"),
        (logs_of(0, 50), None, "scored with its own outcome"),
    ],
)
def test_rows_that_cannot_be_evaluated_say_why(bundle, tmp_path, rows, by, cause):
    rows.write_csv(tmp_path / "in.csv")
    with pytest.raises(InputError, match=cause):
        jobs.evaluate(tmp_path / "in.csv", by=by, model=bundle)


def test_scores_are_written_as_json_lines_too(bundle, tmp_path):
    ROWS.write_parquet(tmp_path / "in.parquet")
    written = pl.read_ndjson(jobs.score(tmp_path / "in.parquet", tmp_path / "out.jsonl.gz", model=bundle).out)
    assert written.drop("p_click", "time").equals(ROWS.drop("time"))
    np.testing.assert_allclose(written["p_click"], Scorer(bundle).predict(ROWS), rtol=1e-6)


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_files_are_scored_on_the_device_that_the_bundle_allows(device, bundle, tmp_path, monkeypatch):
    """The CPU stands in for a GPU."""
    reconfigure(bundle, train={"device": device})
    monkeypatch.setattr(
        predictor, "scoring_device", lambda requested, _: torch.device("cpu") if requested == "auto" else None
    )
    batches = []
    label_logits = DeviceNetwork.label_logits
    monkeypatch.setattr(
        DeviceNetwork,
        "label_logits",
        lambda self, rows: batches.append(rows.rows) or label_logits(self, rows),
    )
    (rows := pl.concat([ROWS] * 4)).write_parquet(tmp_path / "in.parquet")
    written = pl.read_parquet(jobs.score(tmp_path / "in.parquet", tmp_path / "out.parquet", model=bundle).out)
    np.testing.assert_allclose(written["p_click"], Scorer(bundle).predict(rows), atol=1e-6)
    assert batches == ([2400] if device == "auto" else [])


def test_the_contributions_sum_to_the_logit_whatever_rows_come_with_it(bundle):
    scorer = Scorer(bundle)
    explained = pl.DataFrame(scorer.explain(ROWS))
    assert explained.columns == ["(base)", *scorer.encoding.spec.fields]
    np.testing.assert_allclose(1 / (1 + np.exp(-explained.sum_horizontal())), scorer.predict(ROWS), rtol=1e-5)
    with torch.inference_mode():
        alone = pl.DataFrame(scorer.explain(ROWS.to_dicts()[7:8]))
    np.testing.assert_allclose(alone.to_numpy(), explained[7].to_numpy(), atol=1e-5)
    assert scorer.explain([]).shape == (0, explained.width)


def test_each_value_is_written_with_the_vector_that_the_model_looks_up(bundle, cli):
    scorer = Scorer(bundle)
    looked_up = scorer.predictor.network.deep(next(scorer.predictor.batches(scorer.raw(ROWS))))
    expected = looked_up[:, scorer.predictor.network.deep.pooled_names.index("device")]
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        assert cli("embeddings", "device", "--out", name, "--model", bundle).exit_code == 0
    from_csv = pl.read_csv("out.csv").select("value", vector=pl.concat_list(pl.exclude("value")))
    for table in (pl.read_parquet("out.parquet"), pl.read_ndjson("out.jsonl"), from_csv):
        vectors = dict(table.iter_rows())
        assert list(vectors)[-2:] == ["(tail)", "(missing)"]
        found = [vectors[device or "(missing)"] for device in ROWS["device"]]
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_ranges_and_hours_are_written_by_name(bundle, tmp_path):
    price, hour = (
        pl.read_parquet(jobs.embeddings(name, tmp_path / "out.parquet", model=bundle).out)["value"]
        for name in ("price", "hour")
    )
    assert price[0].startswith("(-inf, ") and price[-1] == "(missing)"
    assert hour.to_list() == list(map(str, range(24)))


def test_forgotten_values_have_no_row(bundle, tmp_path):
    def written():
        return pl.read_parquet(jobs.embeddings("user_id", tmp_path / "out.parquet", model=bundle).out)

    before = written()
    erase_values(bundle, Scorer(bundle).encoding, {"user_id": np.array([0, 1])})
    assert written().equals(before[2:])


@pytest.mark.parametrize(
    ("feature", "out", "cause"),
    [
        ("devise", "out.csv", "no feature 'devise'. Did you mean 'device'"),
        ("device_x_slot", "out.csv", "is hashed"),
        ("amount", "out.csv", "is a number"),
        ("device", "table", "must be a file that ends in"),
    ],
)
def test_a_feature_without_vectors_says_why(bundle, tmp_path, feature, out, cause):
    with pytest.raises(InputError, match=cause):
        jobs.embeddings(feature, tmp_path / out, model=bundle)
    assert not (tmp_path / out).exists()
