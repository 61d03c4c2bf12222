"""Each fast layer against the naive form of its paper's equation."""

from itertools import combinations, product

import pytest
import torch
from torch.testing import assert_close

from clickcross.train.models.hofm import anova
from clickcross.train.nn.model_loader import build_model
from clickcross.train.settings import ModelSettings

NAMES = list("abcde")
DIM = 3
FIELDS = len(NAMES)
PAIRS = list(combinations(range(len(NAMES)), 2))


@pytest.fixture(autouse=True, params=range(2))
def seed(request):
    torch.manual_seed(request.param)


def build(name, **options):
    settings = ModelSettings(name=name, **{"embedding_dim": DIM, "hidden": [4, 4]} | options)
    return build_model(settings, NAMES).double().requires_grad_(False)


def randomized(model):
    """So that no weight which starts at 0 or 1 can hide a term."""
    for weight in model.parameters():
        weight.normal_(std=0.5)
    return model


def embeddings(width=DIM):
    return torch.randn(7, FIELDS, width, dtype=torch.float64)


def subset_products(e, order):
    return sum(e[:, list(subset)].prod(1) for subset in combinations(range(FIELDS), order))


def test_fm_and_deepfm_sum_the_pairs():
    e = embeddings()
    deepfm = build("deepfm")
    assert_close(build("fm")(e), subset_products(e, 2).sum(1))
    assert_close(deepfm(e), subset_products(e, 2).sum(1) + deepfm.deep(e.flatten(1)))


def test_din_is_an_mlp_with_prelu():
    e = embeddings()
    din = randomized(build("din"))
    x = e.flatten(1)
    for linear, prelu in zip(din.layers[::3], din.layers[1::3], strict=True):
        s = x @ linear.weight.T + linear.bias
        x = torch.where(s > 0, s, prelu.weight * s)
    assert_close(din(e), x @ din.logit.weight[0])


def test_ffm_sums_the_pairs_and_with_tied_vectors_is_fm():
    ffm = build("ffm", field_dim=DIM)
    e = embeddings(FIELDS * DIM).view(7, FIELDS, FIELDS, DIM)
    assert_close(ffm(e.flatten(2)), sum((e[:, i, j] * e[:, j, i]).sum(1) for i, j in PAIRS))
    assert_close(ffm(e[:, :, 0].repeat(1, 1, FIELDS)), build("fm")(e[:, :, 0]))
    assert torch.autograd.gradcheck(ffm, e.flatten(2).requires_grad_(), fast_mode=True)


def test_hofm_sums_the_subsets():
    e = embeddings(4 * DIM)
    naive = sum(subset_products(part, order).sum(1) for order, part in enumerate(e.split(DIM, 2), 2))
    assert_close(build("hofm", order=5)(e), naive)


@pytest.mark.parametrize("listed", [None, [["e", "a"], ["b", "c"]]])
def test_the_product_layers_equal_loops_over_pairs(listed):
    e = embeddings()
    pairs = PAIRS if listed is None else [(4, 0), (1, 2)]
    assert_close(
        build("ipnn", pairs=listed).products(e),
        torch.stack([(e[:, i] * e[:, j]).sum(1) for i, j in pairs], 1),
    )
    kernel = build("opnn", outer="kernel", pairs=listed)
    naive = [
        (e[:, i, :, None] * e[:, j, None] * w).sum((1, 2))
        for (i, j), w in zip(pairs, kernel.kernels, strict=True)
    ]
    assert_close(kernel.products(e), torch.stack(naive, 1))
    every = sum(e[:, i, :, None] * e[:, j, None] for i, j in product(range(FIELDS), repeat=2))
    assert_close(build("opnn").products(e), every.flatten(1))


@pytest.mark.parametrize("layers", [1, 2, 4])
def test_dcn_equals_its_recurrence_which_without_biases_gives_a_multiple_of_x0(layers):
    model = build("dcn", cross_layers=layers)
    x0 = embeddings().flatten(1)

    def crossed():
        x = x0
        for weight, bias in zip(model.weights, model.biases, strict=False):
            x = x0 * (x @ weight)[:, None] + bias + x
        assert_close(model.crossed(x0), x @ model.weights[-1])
        return x

    ratios = crossed() / x0
    assert_close(ratios, ratios[:, :1].expand_as(x0))
    model.biases.normal_()
    assert (crossed() / x0).std(1).min() > 0.01


@pytest.mark.parametrize("options", [{"rank": "full"}, {"rank": 2}, {"rank": 2, "experts": 3}])
def test_dcn_v2_equals_its_recurrence(options):
    model = build("dcn_v2", **options)
    e = embeddings()
    x = x0 = e.flatten(1)
    for layer in model.layers:
        if "experts" in options:
            parts = zip(layer.down.weight.split(2), layer.inner, layer.up.weight.split(2, 1), strict=True)
            experts = [((x @ v.T).tanh() @ c.T).tanh() @ u.T + layer.up.bias for v, c, u in parts]
            mixed = sum(
                gate[:, None] * part for gate, part in zip(layer.gate(x).softmax(1).T, experts, strict=True)
            )
        elif options["rank"] == 2:
            mixed = x @ (layer[1].weight @ layer[0].weight).T + layer[1].bias
        else:
            mixed = x @ layer.weight.T + layer.bias
        x = x0 * mixed + x
    assert_close(model(e), x @ model.logit.weight[0] + model.deep(x0))
    stacked = build("dcn_v2", structure="stacked", **options)
    assert_close(stacked(e), stacked.deep(stacked.crossed(x0)))


def test_dcn_v2_with_chosen_weights_gives_hofms_terms():
    """With W summing the earlier fields, two layers give the subsets of 1, 2 and 3 fields once, twice and once."""
    model = build("dcn_v2", rank="full", cross_layers=2)
    e = embeddings()
    for layer in model.layers:
        layer.weight.copy_(torch.kron(torch.ones(FIELDS, FIELDS).tril(-1), torch.eye(DIM)))
        layer.bias.zero_()
    assert_close(model.crossed(e.flatten(1)).view_as(e).sum(1), e.sum(1) + 2 * anova(e, 2) + anova(e, 3))


@pytest.mark.parametrize("dim", [1, 3, 4])
def test_dcn_v3_equals_its_two_recurrences(dim):
    model = randomized(build("dcn_v3", embedding_dim=dim, lcn_layers=3, ecn_layers=2))
    e = embeddings(dim)
    half = (dim + 1) // 2
    x0 = torch.cat([e[:, :, :half].flatten(1), e[:, :, half:].flatten(1)], 1)

    def self_mask(layer, x):
        c = x @ layer.project.weight.T + layer.project.bias
        centred = c - c.mean(1, keepdim=True)
        standardized = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
        mask = (standardized * layer.norm.weight + layer.norm.bias).clamp(min=0)
        return torch.cat([c, c * mask], 1)[:, : FIELDS * dim]

    linear = exponential = x0
    for index in range(3):
        linear = x0 * self_mask(model.lcn[index], linear) + linear
    for index in range(2):
        exponential = exponential * self_mask(model.ecn[index], exponential) + exponential
    assert_close(model(e), (linear @ model.lcn_logit.weight[0] + exponential @ model.ecn_logit.weight[0]) / 2)


@pytest.mark.parametrize(("heads", "head_width"), [(1, 4), (2, 2), (3, 2)])
def test_final_mlp_gates_two_streams_and_fuses_them_head_by_head(heads, head_width):
    model = randomized(build("final_mlp", gate_fields=[["d", "b"], []], fusion_heads=heads))
    e = embeddings()
    x0 = e.flatten(1)
    first, second = model.streams
    (inner, _), outer = first.gate
    from_context = (e[:, [1, 3]].flatten(1) @ inner.weight.T + inner.bias).relu() @ outer.weight.T
    a = first.mlp(x0 * 2 * (from_context + first.gate_bias).sigmoid())
    b = second.mlp(x0 * 2 * second.gate_bias.sigmoid())
    bilinear = sum(
        a[:, k * head_width + i] * model.bilinear[k, i, j] * b[:, k * head_width + j]
        for k, i, j in product(range(heads), range(head_width), range(head_width))
    )
    assert bilinear.any()
    assert_close(model(e), a @ model.logits[0].weight[0] + b @ model.logits[1].weight[0] + bilinear)


def test_cin_equals_its_loops_and_with_chosen_weights_gives_hofms_terms():
    model = build("xdeepfm", cin_layers=[4, 2, 3])
    e = embeddings()
    x = e
    pooled = []
    for weight in model.weights:
        x = sum(
            weight[:, i, j, None] * (x[:, i] * e[:, j])[:, None]
            for i, j in product(*map(range, weight.shape[1:]))
        )
        pooled.append(x.sum(2))
    assert_close(model.pooled_maps(e), torch.cat(pooled, 1))

    model = build("xdeepfm", cin_layers=[FIELDS] * 2)
    for weight in model.weights:
        weight.copy_(
            torch.tensor(
                [[[j == h > i for j in range(FIELDS)] for i in range(FIELDS)] for h in range(FIELDS)]
            )
        )
    assert_close(
        model.pooled_maps(e).view(7, 2, FIELDS).sum(2), torch.stack([anova(e, m).sum(1) for m in (2, 3)], 1)
    )


def test_deep_crossing_stacks_residual_units():
    model = build("deep_crossing")
    e = embeddings()
    x = e.flatten(1)
    for (first, _), second in model.units:
        x = (second(first(x).relu()) + x).relu()
    assert_close(model(e), x @ model.logit.weight[0])


def test_dssms_towers_meet_only_in_a_cosine():
    model = build("dssm", tower=["d", "b"])
    e = embeddings()
    a = model.towers[0](e[:, [1, 3]].flatten(1))
    b = model.towers[1](e[:, [0, 2, 4]].flatten(1))
    assert_close(model(e), model.gain * (a * b).sum(1) / a.norm(dim=1) / b.norm(dim=1))
