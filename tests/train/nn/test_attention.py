"""Target attention against the padded form of its equations, and through each way that a network is run."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from rank_work import OPTIMIZERS
from sequence_batches import SEQUENCE_FIELDS, sequence_batch
from torch.testing import assert_close

from clickcross.common.errors import InputError
from clickcross.jobs import load_config
from clickcross.serving.explanation import contributions
from clickcross.serving.onnx_export import write_onnx
from clickcross.train.backends.cuda.padding import padded
from clickcross.train.data.batch import Features, Items
from clickcross.train.engine.trainer import Trainer
from clickcross.train.models import NAMES
from clickcross.train.nn import attention
from clickcross.train.nn.network import Network
from clickcross.train.optim.priors import Priors
from clickcross.train.settings import ModelSettings

LISTS = ["seen", "seen_tags", "seen_slots"]


def network_of(name="deepfm", fields=SEQUENCE_FIELDS, **options):
    """Its attention has random weights, so that none which starts at 0 can hide a term."""
    torch.manual_seed(0)
    settings = ModelSettings(name=name, hidden=[4], embedding_dim=3, rank=2, pair_buckets=50, **options)
    network = Network(fields, settings).eval()
    for weight in network.deep.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return network


def padded_attention(table, unit, features, columns):
    """Returns the three lists' fields end to end, from one member's columns of the table."""

    def embeddings(name, ids):
        return table.weight[table.owner_rows[table.owners[name]]][ids, columns]

    def newest_first(name, values):
        rows = [values[features[name].rows == row].flip(0) for row in range(features.rows)]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    keys = torch.cat([newest_first(name, embeddings(name, features[name].ids)) for name in LISTS], 2)
    tags = features["tags"]
    pooled_tags = newest_first("tags", embeddings("tags", tags.ids) * tags.weights[:, None]).sum(1)
    query = torch.cat([embeddings("item", features["item"]), pooled_tags], 1)[:, None]
    mask = newest_first("seen", torch.ones_like(features["seen"].weights))
    ids = newest_first("seen", features["seen"].ids)
    matches = (ids == features["item"][:, None]) & (ids != SEQUENCE_FIELDS.sizes["item"] - 1)
    recency = torch.arange(keys.shape[1]).expand_as(mask)
    gain = attention.EMBEDDING_GAIN
    inputs = [
        gain * keys,
        gain**2 * query * keys[:, :, : query.shape[2]],
        gain * query.expand(-1, keys.shape[1], -1),
        torch.stack([recency.log1p(), matches], 2),
    ]
    layer = torch.cat([unit.key, unit.product, unit.query, unit.numbers])
    scores = (torch.cat(inputs, 2) @ layer + unit.bias).relu() @ unit.score + unit.score_bias
    buckets = sum(recency >= boundary for boundary in attention.RECENCY_BOUNDARIES)
    weights = 1 / mask.sum(1, keepdim=True) + scores / (1 + recency).sqrt()
    weights = weights + attention.MATCH_GAIN * unit.matches[buckets, 0] * matches
    return ((weights * mask)[:, :, None] * (keys + unit.offset)).sum(1)


@pytest.mark.parametrize(("members", "longest"), [(1, 1), (1, 200), (3, 9)])
def test_it_and_its_gradients_equal_the_padded_equations(members, longest):
    table = network_of(ensemble=members).deep
    table.weight.requires_grad_()
    features = sequence_batch(20, longest).features
    fields = table(features)[:, [table.pooled_names.index(name) for name in LISTS]]
    for member, unit in enumerate(table.attention[0].units):
        columns = slice(3 * member, 3 * member + 3)
        results = fields[:, :, columns].flatten(1), padded_attention(table, unit, features, columns)
        inputs = [table.weight, *unit.parameters()]
        actual, expected = (
            [result, *torch.autograd.grad(result.square().sum(), inputs, retain_graph=True)]
            for result in results
        )
        assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", [*NAMES, "own_model:Gated"])
def test_every_model_gives_a_row_the_same_logit_alone_frozen_and_explained(name):
    network = network_of(name, ensemble=2)
    assert len(network.deep.attention) == (name not in ("lr", "poly2", "dssm"))
    batch = sequence_batch(6)
    expected = network(batch.features).detach()
    assert_close(torch.cat([network(row.features) for row in batch.split(1)]), expected)
    assert_close(contributions(network, batch.features).sum(1).float(), expected)
    for forward in (network.frozen(), pickle.loads(pickle.dumps(network))):
        with torch.inference_mode():
            assert_close(torch.as_tensor(forward(batch.features)), expected)


@pytest.mark.parametrize("deep", [None, ["slot", "seen_slots"]])
@pytest.mark.parametrize("change", [None, "a side list's item", "the lengths"])
def test_candidates_with_one_sequence_take_a_shortcut_to_the_same_logits(deep, change, monkeypatch):
    network = network_of(ensemble=2, deep=deep)
    values = dict(sequence_batch(5).features)
    lengths = torch.tensor([4, 3, 5, 4, 4] if change == "the lengths" else [4] * 5)
    rows = torch.arange(5).repeat_interleave(lengths).int()
    values |= {name: Items(rows, values[name].ids[:4].repeat(5), 1 / lengths[rows]) for name in LISTS}
    values["seen_slots"].ids[-1] ^= change == "a side list's item"
    features = Features.pack(SEQUENCE_FIELDS, values, 5)
    expected = network(features).detach()
    monkeypatch.delattr(attention.ActivationUnit, "for_one_sequence" if change else "forward")
    with torch.inference_mode():
        assert_close(torch.from_numpy(network.frozen()(features)), expected)


@pytest.mark.parametrize("bf16", [False, True])
def test_padding_for_a_gpu_and_an_empty_batch_change_nothing_that_is_learned(bf16):
    batches = [sequence_batch(rows) for rows in (101, 0, 35)]
    longer = list(map(padded, batches))
    assert len(longer[0].features["seen"].ids) > len(batches[0].features["seen"].ids)
    trainers = [Trainer(network_of("din"), OPTIMIZERS, bf16=bf16) for _ in range(2)]
    trainers[0].learn(batches, 0.1)
    trainers[1].learn(longer, 0.1)
    tolerance = 2e-2 if bf16 else 2e-4
    assert_close(trainers[1].state(), trainers[0].state(), atol=tolerance, rtol=tolerance)
    assert trainers[0].state()["deep.attention.0.units.0.matches.mean"].any()


def test_it_exports_to_onnx(tmp_path):
    assert write_onnx(network_of("din", ensemble=2), SEQUENCE_FIELDS, tmp_path / "model.onnx") < 1e-5


def test_a_sequence_has_linear_weights_only_on_request_or_without_attention():
    assert network_of().wide.names == ["item", "slot", "tags"]
    assert network_of(wide=["seen"]).wide.names == ["seen"]
    assert set(network_of("lr").wide.names) == set(SEQUENCE_FIELDS.sizes)


def test_it_pools_those_lists_that_are_embedded_and_left_to_it():
    features = sequence_batch(4).features
    for network, lists in [
        (network_of(deep=["slot", "tags", "seen_tags"]), ["seen_tags"]),
        (network_of(deep=["slot", "seen_slots"]), ["seen_slots"]),
        (network_of("own_model:TargetAttention"), ["seen_tags", "seen_slots"]),
    ]:
        assert [pooling.lists for pooling in network.deep.attention] == [lists]
        assert network(features).isfinite().all()
    assert not network_of(deep=["slot", "item"]).deep.attention


def test_a_query_must_be_embedded():
    with pytest.raises(InputError, match=r"'seen_tags' with 'tags', which model\.deep leaves out"):
        network_of(deep=["item", "seen", "seen_tags"])


def test_a_sparse_candidate_is_hidden_from_the_mlp_and_its_sequence_is_not():
    network = network_of()
    priors = Priors(dict.fromkeys(SEQUENCE_FIELDS.sizes, 0.2), {"item": 10})
    Trainer(network, OPTIMIZERS).set_priors(priors, 1000)
    is_read = network.model.optional_inputs()[0].weight.view(4, -1, 3).any(2).any(0)
    assert np.compress(~is_read, network.deep.pooled_names).tolist() == ["item"]


def test_embeddings_that_only_a_list_uses_take_their_owners_prior():
    network = network_of(fields=replace(SEQUENCE_FIELDS, attended=()), deep=["seen"])
    trainer = Trainer(network, OPTIMIZERS)
    trainer.set_priors(Priors(dict.fromkeys(SEQUENCE_FIELDS.sizes, 0.03) | {"item": 0.4}, {}), 10)
    assert trainer.table_optimizers["deep"].prior_stds.tolist() == pytest.approx([0.4])


@pytest.mark.parametrize("options", [{}, {"shares": "item", "pooling": "mean"}])
def test_a_config_names_din_only_with_a_sequence_that_attention_pools(tmp_path, options):
    features = {"item": {"type": "id"}, "seen": {"type": "sequence", **options}}
    source = {"path": "logs", "label": "clicked"}
    path = tmp_path / "clickcross.yaml"
    path.write_text(yaml.safe_dump({"source": source, "features": features, "model": {"name": "din"}}))
    with pytest.raises(InputError, match="din needs a sequence that attention pools"):
        load_config(path)
    assert load_config(path, ["features.seen={type: sequence, shares: item}"]).model.name == "din"
