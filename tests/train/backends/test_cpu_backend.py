"""The CPU's kernels against plain torch."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from rank_work import OPTIMIZERS, id_batch

from clickcross.train import backends, layers
from clickcross.train.backends import CPU
from clickcross.train.backends.base import DeviceBackend
from clickcross.train.backends.cpu import adagrad, frozen, linear, onednn, sparse_relu
from clickcross.train.backends.cpu.adagrad import NumbaRowAdagrad
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.engine.trainer import Trainer
from clickcross.train.models import NAMES
from clickcross.train.nn.network import Network
from clickcross.train.optim.sparse_adagrad import AdagradSettings, RowAdagrad
from clickcross.train.settings import ModelSettings


@pytest.mark.parametrize("width", [1, 3])
def test_the_numba_update_is_the_same_on_any_number_of_threads_and_equals_torchs(width, monkeypatch):
    def weights(optimizer_class, threads):
        monkeypatch.setattr(adagrad, "_threads_for", lambda numbers: threads)
        torch.manual_seed(0)
        optimizer = optimizer_class(torch.randn(9000, width), AdagradSettings(0.3, 2), [0, 5, 70, 70, 4000])
        optimizer.prior_stds.uniform_(0.1, 1)
        for now, parts in [(0.1, (5, 7000, 0, 9000)), (0.3, (9000, 5, 0)), (0.4, (7000,)), (0.5, (50,))]:
            for items in parts:
                rows = (9000 ** torch.rand(items)).int() - 1
                grads = torch.randn(items, width) + optimizer.lookup(rows)
                # A row whose gradients are zero, of either sign, still pays its L2.
                optimizer.add(rows, grads * (rows % 7 > 0)[:, None])
            optimizer.step(torch.tensor(now, dtype=torch.float64))
        return optimizer.weight

    serial, threaded = (weights(NumbaRowAdagrad, threads) for threads in (1, 3))
    assert serial.equal(threaded)
    torch.testing.assert_close(serial, weights(RowAdagrad, 1), atol=1e-4, rtol=1e-4)


def test_the_numba_lookup_takes_any_integers_and_refuses_those_outside():
    optimizer = NumbaRowAdagrad(torch.randn(5, 2), AdagradSettings(0.1, 1))
    assert optimizer.lookup(torch.tensor([4, 0])).equal(optimizer.weight[[4, 0]])
    for row in (5, -1):
        with pytest.raises(IndexError):
            optimizer.lookup(torch.tensor([row]))


@pytest.mark.parametrize("buckets", [2, 1000, 1 << 30])
def test_a_pairs_bucket_is_the_remainder_of_its_hashes_sum(buckets):
    torch.manual_seed(0)
    hashes = torch.randint(buckets, (5, 77), dtype=torch.int32)
    pairs = torch.triu_indices(5, 5, 1)
    for backend in (CPU, DeviceBackend()):
        assert backend.pair_buckets(hashes, pairs, buckets).equal(
            hashes[pairs].sum(0).remainder(buckets).int()
        )


def test_a_onednn_layer_and_its_gradients_equal_torchs(monkeypatch):
    monkeypatch.setattr(onednn, "HAS_FASTER_GRADIENTS", True)
    torch.manual_seed(0)
    layer = layers.Linear(300, 200)
    x = torch.randn(301, 300, requires_grad=True)
    results = [layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)]
    assert not onednn.IS_AVAILABLE or type(results[0].grad_fn) is not type(results[1].grad_fn)
    actual, expected = (
        [result, *torch.autograd.grad(result.square().sum(), [x, *layer.parameters()])] for result in results
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(not sparse_relu.HAS_AVX2, reason="Only CPUs with AVX2 skip zeros.")
@pytest.mark.parametrize("seed", range(12))
def test_a_layer_that_skips_zeros_equals_torchs_on_any_number_of_threads(seed, monkeypatch):
    torch.manual_seed(seed)
    inputs, outputs = torch.randint(128, 450, (2,)).tolist()
    rows = [1, 64, 65, 700][seed % 4]
    layer = layers.Linear(inputs, outputs, bias=seed % 5 > 0)
    x = torch.randn(inputs, rows).T * (torch.rand(rows, inputs) < [0.02, 0.4, 1][seed % 3])
    upstream = torch.randn(outputs, rows).T
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)

    def with_gradients(result):
        return [result, *torch.autograd.grad(result, [x, *layer.parameters()], upstream)]

    def on_threads(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return with_gradients(layer(x.requires_grad_(), relu=True))

    serial, threaded = on_threads(1), on_threads(3)
    assert "SparseRelu" in serial[0].grad_fn.name()
    assert all(a.equal(b) for a, b in zip(serial, threaded, strict=True))
    plain = DeviceBackend().linear(layer, x, relu=False)
    torch.testing.assert_close(serial[0], plain.relu())
    # With the same units active, since a sum near zero may round to either side.
    torch.testing.assert_close(serial, with_gradients(plain * (serial[0] > 0)), atol=1e-4, rtol=1e-4)


def test_a_layer_that_skips_zeros_passes_nan_on(monkeypatch):
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    x = torch.zeros(3, 128)
    x[1, 5] = torch.nan
    assert layers.Linear(128, 128)(x, relu=True).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["wide_deep", "dcn_v2", "poly2"])
def test_a_model_learns_what_it_does_on_the_plain_back_end(name, monkeypatch):
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    fields = Fields(dict.fromkeys("abcdefgh", 30))

    def logits():
        torch.manual_seed(0)
        ids = torch.randint(30, (1000, 8), dtype=torch.int32)
        batch = id_batch(fields, ids, (ids[:, 0] > ids[:, 1]).float())
        network = Network(fields, ModelSettings(name=name, hidden=[150, 130], pair_buckets=5000))
        Trainer(network, OPTIMIZERS).learn(batch.split(200), 0.2)
        return network(batch.features)

    fast = logits()
    monkeypatch.setitem(backends._BACKENDS, "cpu", DeviceBackend())
    torch.testing.assert_close(fast, logits(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_frozen_network_gives_the_same_and_can_be_pickled(name):
    torch.manual_seed(0)
    fields = Fields({"a": 9, "n": 2, "b": 9, "c": 9}, {"n": "number"})
    network = Network(fields, ModelSettings(name=name, hidden=[96, 50], pair_buckets=50)).eval()
    network.wide.weight.normal_()
    numbers = torch.randn(500, 1).where(torch.rand(500, 1) < 0.8, torch.nan)
    features = Features(fields.layout, torch.randint(9, (500, 3), dtype=torch.int32), numbers)
    expected = network(features)
    for forward in (network.frozen(), pickle.loads(pickle.dumps(network))):
        with torch.inference_mode():
            torch.testing.assert_close(torch.as_tensor(forward(features)), expected)
    assert network(features).requires_grad


def test_a_frozen_table_refuses_an_id_outside_it():
    fields = Fields({"a": 9})
    forward = Network(fields, ModelSettings(name="fm")).frozen()
    for outside in (9, -1):
        with pytest.raises(IndexError):
            forward(Features(fields.layout, torch.tensor([[outside]], dtype=torch.int32)))


@pytest.mark.parametrize("seed", range(25))
def test_frozen_layers_equal_torchs_with_any_shared_and_zero_inputs(seed, monkeypatch):
    torch.manual_seed(seed)
    inputs, *hidden = torch.randint(1, 70, (2 + seed % 3,)).tolist()
    rows = [1, 2, 6, 13, 150][seed % 5]
    monkeypatch.setattr(frozen, "PRODUCTS_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 2)
    x = torch.randn(rows, inputs) * (torch.rand(rows, inputs) < 0.3)
    x = x.where(torch.rand(inputs) < 0.5, x[0])
    if seed % 4 == 0:
        x[-1, 0] = torch.nan
    for module in (
        layers.Deep(inputs, hidden),
        layers.Mlp(inputs, hidden),
        layers.Linear(inputs, hidden[0], False),
    ):
        expected = module(x)
        layers.freeze_layers(module)
        with torch.inference_mode():
            assert module.frozen(x) is not None
            torch.testing.assert_close(module(x), expected, equal_nan=True)


def test_layers_that_a_user_has_added_to_are_not_skipped():
    deep = layers.Deep(4, [8]).append(torch.nn.Tanh())
    expected = deep(x := torch.randn(3, 4))
    layers.freeze_layers(deep)
    with torch.inference_mode():
        torch.testing.assert_close(deep(x), expected)


def test_bf16_also_runs_where_the_cpu_lacks_it():
    script = """
import torch
from clickcross.train.layers import Linear
with torch.autocast("cpu", torch.bfloat16):
    print(Linear(300, 200)(torch.ones(300, 300)).dtype)
"""
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", script], env=env, text=True)
        == "torch.bfloat16\n"
    )
