"""The heads and the further labels' logits, against their equations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from clickcross.serving.explanation import contributions
from clickcross.serving.onnx_export import write_onnx
from clickcross.serving.onnx_network import import_runtime
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.models import NAMES
from clickcross.train.nn.costs import parameters_by_field
from clickcross.train.nn.network import Network, bytes_by_field
from clickcross.train.settings import ModelSettings

ROWS = 6
FIELDS = Fields(
    {"item": 7, "user": 6, "price": 2, "seen": 7, "count": 2},
    {"price": "number", "seen": "bag", "count": "number"},
    shared={"seen": "item"},
    dense=["count"],
    sequences={"seen": []},
    attended=["seen"],
    labels={"cart": "click", "like": None, "purchase": "cart"},
)


def random_network(fields=FIELDS, **options):
    torch.manual_seed(0)
    sizes = {"hidden": [8, 4], "embedding_dim": 3, "rank": 2, "pair_buckets": 101, "head_hidden": [5]}
    network = Network(fields, ModelSettings(**sizes | options)).eval()
    for tensor in [*network.parameters(), *(table.weight for table in network.all_tables.values())]:
        nn.init.normal_(tensor, std=0.3)
    return network


@pytest.fixture
def features():
    torch.manual_seed(1)
    values = {name: torch.randint(size, (ROWS,)) for name, size in FIELDS.sizes.items()}
    rows = torch.arange(ROWS).repeat_interleave(2).int()
    values["seen"] = Items(rows, torch.randint(7, rows.shape).int(), torch.full(rows.shape, 0.5))
    return Features.pack(FIELDS, values, ROWS)


def naive_tower(tower, x):
    (layer, _), logit = tower
    return (layer.weight @ x + layer.bias).relu() @ logit.weight[0]


def naive_head(heads, label, hidden):
    if not hasattr(heads, "gates"):
        return naive_tower(heads.towers[label - 1], hidden) if label else 0
    layer = heads.experts[0]
    experts = [
        (w @ hidden + b).relu() for w, b in zip(layer.weight.chunk(4), layer.bias.chunk(4), strict=True)
    ]
    shares = (heads.gates[label].weight @ hidden).softmax(0)
    return naive_tower(heads.towers[label], shares @ torch.stack(experts))


@pytest.mark.parametrize("heads", ["shared_bottom", "mmoe", "esmm"])
@torch.no_grad()
def test_each_probability_follows_its_equation(heads):
    fields = Fields({"item": 7, "user": 6}, labels=FIELDS.labels)
    network = random_network(fields, name="deepfm", heads=heads)
    network.labels.head_scales[1:] = torch.tensor([0.9, 0.5, 0.2])
    features = Features(fields.layout, torch.tensor([[3, 5]], dtype=torch.int32))
    item, user = network.deep(features)[0]
    mlp, logit = network.model.model.deep
    hidden = mlp(torch.cat([item, user])[None])[0]
    model = item @ user + hidden @ logit.weight[0]
    conditional = []
    for label, wide in enumerate([network.wide, *(tables["wide"] for tables in network.labels.linear)]):
        head = [1, *network.model.scales][label] * model + naive_head(
            network.model.heads, label, torch.cat([item, user, hidden])
        )
        linear = [network.bias, *network.labels.biases][label] + wide.weight[3, 0] + wide.weight[7 + 5, 0]
        conditional.append((linear + network.labels.head_scales[label] * head).sigmoid())
    click, cart, like, purchase = conditional
    expected = torch.stack([click, click * cart, like, click * cart * purchase])
    torch.testing.assert_close(network.label_logits(features)[0].sigmoid(), expected)
    torch.testing.assert_close(network.label_probabilities(features)[0], expected)


@pytest.mark.parametrize(("heads", "ensemble"), [("esmm", 1), ("mmoe", 2)])
@pytest.mark.parametrize("name", [*NAMES, "own_model:Gated"])
def test_every_model_gives_the_same_logits_by_every_path(name, heads, ensemble, features):
    network = random_network(name=name, heads=heads, ensemble=ensemble)
    with torch.inference_mode():
        logits = network.label_logits(features)
        assert logits.shape == (ROWS, 4) and logits.std(0).all()
        np.testing.assert_allclose(network(features), logits[:, 0], atol=1e-5)
        np.testing.assert_allclose(network.frozen()(features), logits[:, 0], atol=1e-5)
        np.testing.assert_allclose(network.frozen_labels()(features), logits, atol=1e-5)


def test_with_one_label_there_is_one_column_and_the_heads_change_nothing(features):
    plain, with_heads = (
        random_network(replace(FIELDS, labels={}), heads=heads) for heads in ("auto", "mmoe")
    )
    assert plain.digest() == with_heads.digest()
    with torch.inference_mode():
        assert plain.label_logits(features).equal(plain(features)[:, None])
        np.testing.assert_equal(plain.frozen_labels()(features), plain.frozen()(features)[:, None])


@pytest.mark.parametrize("scale", [1e-3, 1, 10, 100, 1e4])
def test_no_label_is_likelier_than_its_parent(scale):
    labels = random_network(heads="esmm").labels
    conditional = scale * torch.randn(50_000, 4)
    logits = labels.unconditional(conditional)
    assert logits.isfinite().all()
    for values in (logits, labels.probabilities(logits)):
        assert (values[:, 1] <= values[:, 0]).all() and (values[:, 3] <= values[:, 1]).all()
    exact = nn.functional.logsigmoid(conditional.double())[:, [0, 1, 3]].sum(1)
    actual = nn.functional.logsigmoid(logits[:, 3].double())
    torch.testing.assert_close(actual, exact, rtol=1e-5, atol=1e-6 * max(scale, 1))


def test_an_export_keeps_each_label_below_its_parent(tmp_path):
    fields = Fields({"item": 50_000}, labels=FIELDS.labels)
    network = random_network(fields, name="deepfm", heads="mmoe", ensemble=2)
    network.wide.weight.normal_(std=8)
    # A label that nearly always follows its parent is where rounding could lift it above.
    network.labels.biases.data.fill_(14)
    write_onnx(network, fields, tmp_path / "model.onnx")
    session = import_runtime().InferenceSession(tmp_path / "model.onnx")
    click, cart, _, purchase = session.run(None, {"ids": np.arange(50_000, dtype=np.int32)[:, None]})
    assert (purchase <= cart).all() and (cart <= click).all() and (purchase < click).any()


@pytest.mark.parametrize("heads", ["shared_bottom", "mmoe"])
def test_the_click_runs_no_other_labels_tower_and_is_what_is_explained(heads, features):
    network = random_network(heads=heads)
    for tower in network.model.heads.towers[-3:]:
        tower.register_forward_pre_hook(lambda *_: pytest.fail("A further label's tower ran."))
    parts = contributions(network, features)
    with torch.inference_mode():
        np.testing.assert_allclose(parts.sum(1), network.frozen()(features), atol=1e-5)


def test_a_label_has_linear_weights_where_the_click_has_none_unless_the_config_lists_them():
    # Not for the list that attention pools.
    assert random_network(name="mlp").labels.wide_fields == ["item", "user", "price"]
    assert random_network(name="mlp", wide=["user"]).labels.wide_fields == ["user"]
    assert list(random_network(name="mlp", wide=[]).all_tables) == ["deep"]


def test_memory_and_parameters_count_each_labels_linear_part():
    settings = ModelSettings(name="poly2", pair_buckets=101)
    alone = bytes_by_field(replace(FIELDS, labels={}), settings)
    assert bytes_by_field(FIELDS, settings) == {name: 4 * size for name, size in alone.items()}
    assert parameters_by_field(Network(FIELDS, settings))["user"] == 4 * 6
