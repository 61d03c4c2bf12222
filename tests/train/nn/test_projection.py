"""Vector fields and pretrained ids in a network."""

import numpy as np
import pytest
import torch
from vector_rows import PRETRAINED, batch_of, fields_of, network_of

from clickcross.serving.explanation import contributions
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.data.standardize import moments_of, standardized
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.models import NAMES
from clickcross.train.nn.network import Network
from clickcross.train.settings import ModelSettings, TrainSettings


def z_scores(matrix, sample):
    return np.nan_to_num((matrix - np.nanmean(sample, 0)) / np.nanstd(sample, 0) / sample.shape[1] ** 0.5)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("side", ["wide", "deep"])
def test_embeddings_equal_the_equation(side, frozen):
    table = getattr(network_of(fields_of(frozen), name="deepfm"), side)
    features = batch_of(50, seed=1).features
    weight = table.weight.numpy()

    def of_ids(owner):
        own = weight[table.owner_rows[owner]]
        uses_own = np.isnan(PRETRAINED[:, :1]) | (side == "wide") | (not frozen)
        return z_scores(PRETRAINED, PRETRAINED) @ weight[table.matrix_rows[owner]] + own * uses_own

    query = features["query"].numpy()
    matrix = weight[table.matrix_rows["query"]]
    projected = z_scores(query, batch_of(200).features["query"].numpy()) @ matrix[:-1]
    expected = {
        "query": np.where(np.isnan(query[:, :1]), matrix[-1], projected),
        "item": of_ids("item")[features["item"]],
        "seen": of_ids(table.owners["seen"])[features["seen"].ids].reshape(50, 2, -1).mean(1),
    }
    for embedded in (table(features), table.frozen()(features)[0]):
        for name, values in expected.items():
            np.testing.assert_allclose(embedded[:, table.pooled_names.index(name)], values, atol=1e-5)
    np.testing.assert_allclose(table.embeddings_of("item"), of_ids("item"), atol=1e-5)


@pytest.mark.parametrize("model", [*({"name": name} for name in NAMES), {"name": "deepfm", "ensemble": 2}])
def test_every_model_trains_scores_and_explains_and_leaves_the_vectors_alone(model):
    network = network_of(fields_of(sequences={"seen": []}, attended=["seen"]), **model)
    features = batch_of(20).features
    table = network.deep if network.deep.names else network.wide
    before = table.weight.clone()
    Trainer(network, OptimizerSettings.of(TrainSettings())).learn(
        [batch_of(64), batch_of(0), batch_of(64, 1)], 0
    )
    assert all((table.weight[rows] != before[rows]).any() for rows in table.matrix_rows.values())
    np.testing.assert_equal(network.vectors.pretrained["item"].vectors.numpy(), np.nan_to_num(PRETRAINED))

    with torch.no_grad():
        logits = network.eval()(features)
    parts = contributions(network, features)
    np.testing.assert_allclose(parts.sum(1), logits, atol=1e-5)
    assert parts[:, 1 + list(features).index("query")].all()
    with torch.inference_mode():
        np.testing.assert_allclose(network.frozen()(features), logits, atol=1e-5)


@pytest.mark.parametrize("name", ["lr", "poly2", "wide_deep"])
def test_a_vector_may_be_the_only_field(name):
    fields = Fields({"query": 6}, {"query": "vector"})
    network = Network(fields, ModelSettings(name=name))
    assert network(Features.pack(fields, {"query": torch.randn(9, 5)}, 9)).isfinite().all()


def test_further_labels_read_the_one_copy_of_the_vectors():
    network = network_of(fields_of(labels={"like": None}), name="deepfm")
    (table,) = network.labels.tables.values()
    table.weight.copy_(network.wide.weight)
    features = batch_of(20).features
    assert table(features).equal(network.wide(features))
    assert sum(name.endswith(".has_vector") for name in network.state_dict()) == 1


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-12, 0), (1e20, 0), (0.01, 3)])
def test_any_scale_gives_the_same_inputs_despite_an_outlier(scale, shift):
    plain = np.random.default_rng(0).normal(size=(500, 4)) * [1, 10, 1, 0]
    vectors = torch.tensor(np.vstack([plain, [1e7] * 4, [np.nan] * 4]) * scale + shift).float()
    *usual, outlier, missing = standardized(vectors, moments_of(vectors))
    np.testing.assert_allclose(
        np.stack(usual)[:, :3], z_scores(plain[:, :3], plain[:, :3]) * 0.75**0.5, atol=1e-3
    )
    assert outlier.tolist() == [5, 5, 5, 0] and not missing.any()
