"""Vectors, a cosine and a pretrained id through the pipeline: a full retrain, a warm start, serving and `forget`."""

import shutil

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from servers import server_thread
from support import Project, day, logs_of

from clickcross import jobs
from clickcross.jobs import InputError, NeedsAttention, Scorer

pytestmark = pytest.mark.slow

DIM, ROWS = 6, 1500
# The last 20 are in no log, and the logs have 10 that the file lacks.
ITEMS = [f"item{number}" for number in range(220)]
VECTORS = np.random.default_rng(0).normal(size=(len(ITEMS), 5)).astype(np.float32)
FILE = pl.DataFrame({"item": ITEMS, "vector": VECTORS})[10:]
SECTIONS = {
    "features": {
        "item": {"type": "id", "pretrained": "items.parquet"},
        "seen": {"type": "sequence", "separator": "|", "shares": "item"},
        "device": {"type": "id"},
        "taste": {"type": "vector", "dim": DIM},
        "look": {"type": "vector", "dim": DIM},
        "match": {"type": "number", "cosine": ["taste", "look"]},
    },
    "crosses": {"item_x_device": {"of": ["item", "device"], "buckets": 64}},
    "auto": {"crosses": 1, "counts": 1},
    "model": {"name": "deepfm", "hidden": [8], "embedding_dim": 4},
    "retrain": {"mode": "warm"},
}


def logs(number):
    """`taste` is a native list, and `look` is text. Each has missing rows, and `look` a few that are too short."""
    rng = np.random.default_rng(number)
    items = rng.integers(200, size=ROWS)
    taste, look = rng.normal(size=(2, ROWS, DIM)).astype(np.float32)
    logits = 1.5 * VECTORS[items, 0] + (taste * look).sum(1) / 2 - 1
    return logs_of(number, ROWS).select(
        "time",
        "device",
        clicked=pl.Series(rng.logistic(size=ROWS) < logits),
        item=pl.Series(ITEMS).gather(items),
        seen=pl.Series(["|".join(rng.choice(ITEMS[:200], rng.integers(4))) for _ in range(ROWS)]),
        taste=pl.Series([None if row % 9 == 4 else (1e3 * taste[row]).tolist() for row in range(ROWS)]),
        look=pl.Series(
            [str(look[row, : DIM - (row % 500 == 7)].tolist()) if row % 11 else "" for row in range(ROWS)]
        ),
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A project, its full retrain on two days, and its warm start on a third."""
    project = Project(tmp_path_factory.mktemp("vectors"), **SECTIONS)
    FILE.write_parquet(project.folder / "items.parquet")
    for number in range(3):
        project.deliver(f"{day(number)}.parquet", logs(number))
    return project, jobs.run(project.config, date=day(1)), jobs.run(project.config)


@pytest.fixture
def copy(runs, tmp_path):
    shutil.copytree(runs[0].folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return Project(tmp_path, **SECTIONS)


def stored_vectors(bundle):
    """The pretrained vector of each value that has one."""
    weights = load_file(bundle / "weights.safetensors")
    values = Scorer(bundle).encoding.vocabularies["item"].tolist()
    present = np.flatnonzero(weights["vectors.of_ids.0.has_vector"])
    return {values[index]: weights["vectors.of_ids.0.vectors"][index].tolist() for index in present}


def test_both_models_learn_and_keep_the_files_vectors_bit_for_bit(runs):
    project, first, second = runs
    assert (first.mode, second.mode, second.promoted) == ("full", "warm", True)
    assert second.metrics["auc"] > 0.75
    assert stored_vectors(first.path) == stored_vectors(second.path) == dict(FILE.iter_rows())
    assert not jobs.run(project.config).trained


def test_the_scorer_gives_what_the_features_table_has(runs):
    project, _, second = runs
    scorer, rows = Scorer(second.path), logs(2)
    stored = project.table("features").filter(pl.col("_file").str.contains(day(2)))
    fields = list(SECTIONS["features"])
    assert stored["look"].null_count() == len(range(0, ROWS, 11)) + 3
    for form in (rows, rows.to_pandas(), rows.to_dicts()):
        assert pl.DataFrame(scorer.encode(form)).select(fields).equals(stored.select(fields))
    query = "SELECT max(len(taste)) AS dim FROM features_decoded"
    assert jobs.sql(query, config=project.config).to_pylist() == [{"dim": DIM}]


def test_a_bundle_its_export_and_the_server_score_new_items_without_the_file(copy):
    (copy.folder / "items.parquet").unlink()
    bundle = copy.warehouse / "models/champion"
    jobs.export(copy.folder / "export", model=bundle)
    scorer, rows = Scorer(bundle), logs(3)[:60].with_columns(pl.col("time").cast(str))
    np.testing.assert_allclose(Scorer(copy.folder / "export").predict(rows), scorer.predict(rows), atol=1e-5)
    logits = pl.DataFrame(scorer.explain(rows)).sum_horizontal().to_numpy()
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), scorer.predict(rows), atol=1e-5)

    context = rows.drop("item", "look").to_dicts()[0]
    look = [1.0] * DIM
    candidates = [{"item": item, "look": look} for item in [*ITEMS[200:], "unknown", ITEMS[0]]]
    ranked = scorer.rank(context, candidates)
    np.testing.assert_allclose(ranked, scorer.predict([context | row for row in candidates]), atol=1e-6)
    assert np.corrcoef(ranked[:20], VECTORS[200:, 0])[0, 1] > 0.9

    tensors = {name: ("BYTES", [1], [context[name]]) for name in ("seen", "device")} | {
        "taste": ("FP32", [1, DIM], context["taste"]),
        "item": ("BYTES", [22], [row["item"] for row in candidates]),
        "look": ("FP32", [22, DIM], look * 22),
    }
    inputs = [
        dict(zip(("name", "datatype", "shape", "data"), (name, *tensor), strict=True))
        for name, tensor in tensors.items()
    ]
    with server_thread(bundle) as client:
        assert client.predict(context=context, candidates=candidates)["p_click"] == pytest.approx(
            ranked, abs=1e-6
        )
        (output,) = client.request("/v2/models/clickcross/infer", {"inputs": inputs}).json["outputs"]
        assert output["data"] == pytest.approx(ranked, abs=1e-6)
        schemas = client.request("/openapi.json").json["components"]["schemas"]
        assert schemas["Row"]["properties"]["taste"]["minItems"] == DIM


def test_drift_shows_vectors_of_another_length_or_scale(runs):
    rows = logs(3)
    changes = {
        None: rows,
        "are not vectors": rows.with_columns(pl.col("taste").list.head(3)),
        "has shifted": rows.with_columns(pl.col("taste") * 100),
    }
    for problem, changed in changes.items():
        (scorer := Scorer(runs[2].path)).predict(changed)
        found = scorer.monitor.report().features["taste"].problem
        assert problem in found if problem else not found


def test_a_day_of_shorter_vectors_is_quarantined_with_the_cause(copy, caplog):
    copy.deliver(f"{day(3)}.parquet", logs(3).with_columns(pl.col("taste").list.head(3)))
    with pytest.raises(NeedsAttention, match="taste is missing in 100%"):
        jobs.run(copy.config)
    assert "taste: 1,333 values are not vectors of 6 numbers, such as '[3 numbers]'" in caplog.text
    assert "look: 3 values are not vectors of 6 numbers, such as '[5 numbers]'" in caplog.text


def test_a_changed_file_forces_a_full_retrain_which_keeps_a_forgotten_item_out(copy):
    # One is only in the file. The other is in the logs, and stays in other rows' sequences.
    forgotten = [ITEMS[219], ITEMS[50]]
    jobs.forget(copy.config, column="item", values=forgotten)
    champion = copy.warehouse / "models/champion"
    assert stored_vectors(champion) == dict(FILE.filter(~pl.col("item").is_in(forgotten)).iter_rows())
    assert VECTORS[219].tobytes() not in (champion / "weights.safetensors").read_bytes()

    FILE.with_columns(pl.col("item").str.to_uppercase()).write_parquet(copy.folder / "items.parquet")
    with pytest.raises(InputError, match="such as 'ITEM10', and none of them is in the logs"):
        jobs.run(copy.config)

    # What `embeddings` writes is a file of pretrained vectors, of another width.
    jobs.embeddings("item", copy.folder / "items.parquet", model=champion)
    learned = pl.read_parquet(copy.folder / "items.parquet")[:-2]
    pl.concat([learned, learned[:1].with_columns(value=pl.lit(ITEMS[219]))]).write_parquet(
        copy.folder / "items.parquet"
    )
    result = jobs.run(copy.config)
    assert result.mode == "full" and stored_vectors(result.path) == dict(learned.iter_rows())
    assert not set(forgotten) & set(pl.read_parquet(result.path / "vocabulary.parquet")["value"])


def test_what_neither_fits_nor_trains_works_without_the_file(copy, runs):
    (copy.folder / "items.parquet").unlink()
    copy.configure(**SECTIONS | {"retention": {"events": "400d"}})
    assert jobs.rollback(copy.config).champion == runs[1].model_id
    assert jobs.ingest(copy.config).files == 0
    jobs.gc(copy.config)
    with pytest.raises(InputError, match="There is no file"):
        jobs.run(copy.config)
