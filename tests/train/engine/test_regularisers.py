"""Dense inputs, ranks, dropout, ensembles and the cooldown, through whole jobs."""

import numpy as np
import pytest
import torch
from rank_work import job_on

from clickcross.serving.explanation import contributions
from clickcross.serving.onnx_export import write_onnx
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.engine import early_stopping
from clickcross.train.engine.checkpoint import Checkpoints
from clickcross.train.nn.dense_inputs import DenseInputs
from clickcross.train.nn.network import EmbeddingLayout
from clickcross.train.settings import ModelSettings

ROWS = 6000
FIELDS = Fields(
    {"price": 5, "ad": 40, "rate": 2, "auto": 8},
    {"rate": "number"},
    crosses=["auto"],
    dense=["rate"],
    bucketed=["price"],
    automatic=["rate", "auto"],
)
MODEL = ModelSettings(name="deepfm", hidden=[16], embedding_dim=4, dropout=0.2, ranks=True, ensemble=3)


def rows():
    """The label follows the size of a dense number, which no linear weight can show."""
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(size, size=ROWS, dtype=np.int32) for name, size in FIELDS.sizes.items()}
    rate = rng.normal(size=ROWS).astype(np.float32)
    columns["rate"] = np.where(rng.random(ROWS) < 0.05, np.float32("nan"), rate)
    return columns, rng.logistic(size=ROWS) < 4 * np.abs(rate) - 3


def features_of(columns):
    return Features.pack(
        FIELDS, {name: torch.tensor(column) for name, column in columns.items()}, len(columns["ad"])
    )


def trained(folder, **settings):
    return job_on(folder, FIELDS, *rows(), ROWS, MODEL, dense_rate=0.02, **settings)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The cooldown is always kept, so that every part of a run takes place."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(early_stopping, "HARMLESS_RISE", 1)
        yield trained(tmp_path_factory.mktemp("ensemble"))


def test_a_ranks_pieces_rise_in_turn_and_missing_is_0():
    columns = {name: column[:5] for name, column in rows()[0].items()} | {"price": np.arange(5)}
    pieces = DenseInputs(FIELDS, [], ["price"])(features_of(columns))
    assert pieces.tolist() == [[0, -1, -1, -1], [1, 0, -1, -1], [1, 1, 0, -1], [1, 1, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "wide", "dense"),
    [
        ({"name": "deepfm"}, ["price", "ad", "auto"], ["rate"]),
        ({"name": "fm"}, ["price", "ad", "auto", "rate"], []),
        ({"name": "dcn", "wide": ["ad"], "deep": ["ad"]}, ["ad", "auto"], ["rate"]),
    ],
)
def test_every_model_uses_what_a_search_added(options, wide, dense):
    layout = EmbeddingLayout.of(FIELDS, ModelSettings(**options))
    assert (layout.wide, layout.dense, "rate" in layout.deep) == (wide, dense, False)


@pytest.mark.parametrize("name", ["ipnn", "opnn", "xdeepfm"])
def test_models_with_products_learn_from_dense_inputs(tmp_path, name):
    model = ModelSettings(name=name, hidden=[16], embedding_dim=4, ranks=True)
    outcome, network = job_on(tmp_path, FIELDS, *rows(), ROWS, model, dense_rate=0.02)
    assert outcome.curve[outcome.epochs - 1]["auc"] > 0.8
    assert write_onnx(network, FIELDS, tmp_path / "model.onnx") < 1e-5


def test_each_member_learns_on_its_own_and_scoring_takes_their_mean(result):
    outcome, network = result
    assert outcome.curve[outcome.epochs - 1]["auc"] > 0.8
    features = features_of(rows()[0])
    mean = network(features)
    assert mean.equal(network(features))
    network.model.training = True
    members = network(features)
    network.eval()
    assert torch.allclose(members.mean(0), mean, atol=1e-5)
    assert all(0.01 < (member - mean).std() < 0.3 * mean.std() for member in members)


def test_it_exports_and_is_explained(result, tmp_path):
    network = result[1]
    assert write_onnx(network, FIELDS, tmp_path / "model.onnx") < 1e-5
    features = features_of({name: column[:50] for name, column in rows()[0].items()})
    parts = contributions(network, features)
    assert torch.allclose(parts.sum(1).float(), network(features), atol=1e-4)
    assert list(FIELDS.sizes)[parts[:, 1:].std(0).argmax()] == "rate"


@pytest.mark.parametrize("part", ["train", "cooldown", "validation", "holdout", "everything"])
def test_a_run_that_resumes_in_any_part_ends_with_the_same_weights(result, tmp_path, monkeypatch, part):
    save = Checkpoints.save

    def save_and_die(self, position, *states):
        if position.part == part:
            save(self, position, *states)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_die)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, checkpoint_every="0s")
    outcome, _ = trained(tmp_path)
    assert outcome.resumed
    assert (outcome.weights, outcome.evaluated_weights) == (result[0].weights, result[0].evaluated_weights)
