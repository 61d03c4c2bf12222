import re
from itertools import combinations, product

import pytest
import torch
from support import CHECKOUT
from torch.testing import assert_close

from clickcross.common.errors import InputError
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.nn.network import Network, bytes_by_field
from clickcross.train.nn.tables.embedding import EmbeddingTable
from clickcross.train.nn.tables.memory import table_bytes
from clickcross.train.nn.tables.pair_weights import PairWeights
from clickcross.train.settings import ModelSettings

SHARING = Fields({"seen": 5, "slot": 2, "item": 5}, {"seen": "bag"}, shared={"seen": "item"})
ATTENTION = "own_model:TargetAttention"


def test_which_fields_go_to_which_table():
    def tables(**options):
        fields = Fields({"a": 2, "b": 2, "x": 4}, crosses=["x"])
        return Network(fields, ModelSettings(hidden=[2], **options)).table_fields

    assert tables(name="lr") == {"wide": ["a", "b", "x"], "deep": []}
    assert tables(name="wide_deep") == {"wide": ["a", "b", "x"], "deep": ["a", "b"]}
    assert tables(name="dcn") == {"wide": ["x"], "deep": ["a", "b"]}
    assert tables(wide=["b"], deep=["x", "a"]) == {"wide": ["b"], "deep": ["a", "x"]}


@pytest.mark.parametrize("seed", range(2))
def test_pooling_and_poly2_equal_loops_over_every_shape_of_field(seed):
    torch.manual_seed(seed)
    fields = Fields(
        {"bag": 9, "x": 2, "a": 9, "more": 9, "b": 9}, {"bag": "bag", "more": "bag", "x": "number"}
    )
    numbers = torch.tensor([[0.5], [torch.nan], [-2.0]])
    bags = [torch.arange(3).repeat_interleave(torch.randint(1, 4, (3,))).int() for _ in range(2)]
    bags = [Items(rows, torch.randint(9, rows.shape).int(), torch.randn(rows.shape)) for rows in bags]
    features = Features(fields.layout, torch.randint(9, (3, 2)).int(), numbers, tuple(bags))
    table = EmbeddingTable(fields, fields.sizes, dim=3, init_std=1)
    pairs = PairWeights(fields, fields.sizes, 50)
    pairs.weight.normal_()
    for row in range(3):
        # Each field's ids, with the factor of each.
        values = [[(i, 1)] for i in features.ids[row]] + [[(1, 1) if row == 1 else (0, numbers[row, 0])]]
        values += [
            list(zip(bag.ids[bag.rows == row], bag.weights[bag.rows == row], strict=True)) for bag in bags
        ]
        terms = [
            [(start + i, x) for i, x in field] for start, field in zip(table.starts, values, strict=True)
        ]
        assert_close(
            table(features)[row], torch.stack([sum(x * table.weight[i] for i, x in field) for field in terms])
        )
        items = [pair for two in combinations(terms, 2) for pair in product(*two)]
        naive = sum(
            x * y * pairs.weight[(pairs.hashes[i] + pairs.hashes[j]) % 50] for (i, x), (j, y) in items
        )
        assert_close(pairs(features)[row, 0], naive)


def test_an_unpooled_list_arrives_at_its_real_length_from_the_rows_that_it_shares():
    network = Network(SHARING, ModelSettings(name=ATTENTION, embedding_dim=1, hidden=[2]))
    network.deep.weight.copy_(torch.tensor([0.0, 1, 10, 11, 12, 13, 14])[:, None])
    seen = Items(torch.tensor([0, 0, 0, 2]), torch.tensor([4, 0, 3, 1]), torch.tensor([1.0, 2, 3, 4]))
    values = {"seen": seen, "slot": torch.tensor([1, 0, 0]), "item": torch.tensor([4, 2, 0])}
    arguments = []
    network.model.register_forward_pre_hook(lambda _, given: arguments.extend(given))
    assert network(Features.pack(SHARING, values, 3)).isfinite().all()
    embedded, unpooled = arguments
    jagged = unpooled["seen"]
    assert embedded[:, :, 0].tolist() == [[1, 14], [0, 12], [0, 10]]
    assert (jagged.values.tolist(), jagged.weights.tolist()) == ([[14], [10], [13], [11]], [1, 2, 3, 4])
    assert jagged.sum(jagged.values).tolist() == [[37], [0], [11]]
    scores = torch.tensor([1000.0, 999, 0, -1000])
    assert_close(jagged.softmax(scores), torch.cat([scores[:3].softmax(0), torch.ones(1)]))


def test_shared_embeddings_take_memory_once_and_linear_weights_stay_apart():
    settings = ModelSettings(embedding_dim=4, hidden=[2])
    assert Network(SHARING, settings).table_fields == {
        "wide": ["slot", "item", "seen"],
        "deep": ["slot", "item"],
    }
    needs = bytes_by_field(SHARING, settings)
    assert (needs["seen"], needs["item"]) == (table_bytes(5, 1), table_bytes(5, 1) + table_bytes(5, 4))


def test_the_documented_models_give_a_logit_for_each_row(tmp_path, monkeypatch):
    section = (CHECKOUT / "docs/training.md").read_text().partition("### Your own model")[2]
    gated, attention = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    (tmp_path / "documented.py").write_text(gated + attention)
    monkeypatch.syspath_prepend(tmp_path)
    seen = Items(torch.tensor([0, 1, 1]), torch.tensor([4, 0, 3]), torch.ones(3))
    features = Features.pack(SHARING, {"seen": seen, "slot": torch.ones(2), "item": torch.ones(2)}, 2)
    for name, options in {
        "Gated": {"inner": 32},
        "Attention": {"candidate": "item", "history": "seen"},
    }.items():
        network = Network(SHARING, ModelSettings(name=f"documented:{name}", options=options))
        assert network.model.__class__.__name__ == name and network(features).shape == (2,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": "seem"}, "'seem' to be an embedded list feature. Did you mean 'seen'"),
        ({"history": "slot"}, "'slot' to be an embedded list feature"),
        ({"attend": True}, "model.options does not suit.*Did you mean 'attends'"),
        ({"attends": "often"}, "model.options does not suit.*attends: .*boolean"),
    ],
)
def test_wrong_typed_options_say_why(options, message):
    with pytest.raises(InputError, match=message):
        Network(SHARING, ModelSettings(name=ATTENTION, options=options))
