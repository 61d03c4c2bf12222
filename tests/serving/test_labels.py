"""A model with several labels and a sequence, through each way of scoring."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
import tritonclient.http as triton
from bundles import untrained_bundle
from servers import server_thread
from sklearn.metrics import roc_auc_score
from support import fitted

from clickcross import jobs
from clickcross.common.errors import InputError
from clickcross.jobs import Scorer
from clickcross.serving.bundle import Manifest
from clickcross.serving.mlflow_model import save_model

pytestmark = pytest.mark.slow

OUTPUTS = ["p_click", "p_liked", "p_bought"]
SPEC = {
    "features": {
        "user_id": {"type": "id"},
        "item": {"type": "id"},
        "seen": {"type": "sequence", "separator": "|", "last": 5, "shares": "item"},
    },
    "labels": {"liked": {}, "bought": {"after": "click"}},
}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    clicked, liked, bought = rng.random((3, 1500)) < 0.4
    return pl.DataFrame(
        {
            "user_id": rng.integers(30, size=1500),
            "item": rng.integers(40, size=1500),
            "seen": ["|".join(map(str, rng.integers(40, size=rng.integers(8)))) for _ in clicked],
            "clicked": clicked,
            "liked": [None if row % 5 == 0 else int(value) for row, value in enumerate(liked)],
            "bought": bought,
        }
    )


@pytest.fixture(scope="module")
def scorer(tmp_path_factory, frame):
    encoding = fitted(SPEC, frame.to_dict(as_series=False))
    model = {"name": "deepfm", "hidden": [8], "embedding_dim": 4, "heads": "esmm"}
    return Scorer(untrained_bundle(tmp_path_factory.mktemp("labels"), encoding, **model))


@pytest.fixture(scope="module")
def expected(scorer, frame):
    """Each output, from the plain network."""
    predictor = scorer.predictor
    with torch.no_grad():
        logits = torch.cat(list(map(predictor.network.label_logits, predictor.batches(scorer.raw(frame)))))
    return dict(zip(OUTPUTS, logits.sigmoid().numpy().T, strict=True))


def assert_close(found, expected, rows=slice(None)):
    assert list(found) == OUTPUTS
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name][rows], atol=1e-5)


@pytest.mark.parametrize("is_exported", [False, True])
def test_the_scorer_gives_a_column_for_each_label(scorer, frame, expected, tmp_path, is_exported):
    if is_exported:
        scorer = Scorer(jobs.export(tmp_path / "export", model=scorer.folder).out)
    rows = frame.select("user_id", "item", "seen")
    found = scorer.predict_labels(rows)
    assert_close(found, expected)
    assert (found["p_bought"] <= found["p_click"]).all()
    np.testing.assert_allclose(scorer.predict(rows), expected["p_click"], atol=1e-5)
    assert_close(scorer.predict_labels([]), expected, slice(0))

    context = {"user_id": 3, "seen": [7, 8, 9, 10, 11, 12]}
    candidates = [{"item": item} for item in range(20)]
    merged = scorer.predict_labels([context | candidate for candidate in candidates])
    assert_close(scorer.rank_labels(context, candidates), merged)

    frame.write_parquet(tmp_path / "rows.parquet")
    result = jobs.evaluate(tmp_path / "rows.parquet", model=scorer.folder)
    is_known = frame["liked"].is_not_null().to_numpy()
    auc = roc_auc_score(frame["liked"].drop_nulls(), expected["p_liked"][is_known])
    assert result.labels["liked"].rows == is_known.sum()
    assert result.labels["liked"].metrics["auc"] == pytest.approx(auc, abs=1e-4)
    auc = roc_auc_score(frame["bought"] & frame["clicked"], expected["p_bought"])
    assert result.labels["bought"].metrics["auc"] == pytest.approx(auc, abs=1e-4)


def test_score_adds_each_column_and_overwrites_none(scorer, frame, expected, tmp_path):
    frame.write_csv(tmp_path / "rows.csv")
    jobs.score(tmp_path / "rows.csv", tmp_path / "out.parquet", model=scorer.folder)
    scored = pl.read_parquet(tmp_path / "out.parquet")
    assert_close(scored.drop(frame.columns).to_dict(), expected)
    frame.with_columns(P_liked=0).write_csv(tmp_path / "rows.csv")
    with pytest.raises(InputError, match="has a column 'p_liked' already"):
        jobs.score(tmp_path / "rows.csv", tmp_path / "again.parquet", model=scorer.folder)


def test_rows_without_a_header_may_lack_all_the_labels(frame, tmp_path):
    rows = frame.select(c0="clicked", c1="bought", c2="item", c3="user_id")
    spec = {"features": {"c2": {"type": "id"}, "c3": {"type": "id"}}, "labels": {"bought": {"column": "c1"}}}
    bundle = untrained_bundle(tmp_path, fitted(spec, rows.to_dict(as_series=False)), name="lr")
    manifest = Manifest.load(bundle)
    manifest.columns = rows.columns
    manifest.config["source"] = {"path": "logs", "label": "c0", "header": False}
    manifest.save(bundle)
    for given in (rows, rows.drop("c0", "c1")):
        given.write_csv(tmp_path / "rows.csv", include_header=False)
        scored = pl.read_csv(jobs.score(tmp_path / "rows.csv", tmp_path / "out.csv", model=bundle).out)
        np.testing.assert_allclose(
            scored["p_bought"], Scorer(bundle).predict_labels(rows)["p_bought"], rtol=1e-5
        )


def test_evaluate_names_a_label_that_the_rows_lack(scorer, frame, tmp_path, cli):
    frame.drop("liked").write_csv(tmp_path / "rows.csv")
    result = cli("evaluate", "rows.csv", "--model", scorer.folder, "--json")
    assert list(json.loads(result.stdout)["labels"]) == ["bought"]
    assert "has the label 'liked'" in result.stderr


def test_the_server_answers_with_each_label_in_every_format(scorer, frame, expected):
    rows = frame.head(3).select("user_id", "item", "seen")
    with server_thread(scorer.folder) as server:
        answer = server.predict(rows=[*rows.to_dicts(), "no record"])
        assert [error["index"] for error in answer["errors"]] == [3]
        assert [answer[name].pop() for name in OUTPUTS] == [None] * 3
        assert_close({name: answer[name] for name in OUTPUTS}, expected, slice(3))

        body = json.dumps({"rows": rows.to_dicts()}).encode()
        stream = server.request("/predict", body, accept="application/vnd.apache.arrow.stream")
        table = pa.ipc.open_stream(stream.body).read_all()
        assert_close(table.drop_columns("error").to_pydict(), expected, slice(3))

        inputs = [
            triton.InferInput(name, [3], "BYTES").set_data_from_numpy(np.array(rows[name].cast(str), object))
            for name in rows.columns
        ]
        inferred = triton.InferenceServerClient(f"127.0.0.1:{server.port}").infer("clickcross", inputs)
        assert_close({name: inferred.as_numpy(name) for name in OUTPUTS}, expected, slice(3))
        described = server.request("/openapi.json").json
        assert set(OUTPUTS) < set(described["components"]["schemas"]["Predictions"]["properties"])


def test_mlflow_predicts_each_label(scorer, frame, expected, tmp_path):
    from mlflow import models, pyfunc

    save_model(scorer.folder, tmp_path / "model", models.Model())
    assert_close(pyfunc.load_model(str(tmp_path / "model")).predict(frame.to_pandas()), expected)
