"""A step as a GPU takes it, against the plain step."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from sequence_batches import SEQUENCE_FIELDS, sequence_batch
from step_support import assert_alike, batches_of, fields_with, network_of, trained, with_further_labels
from torch import nn

from clickcross.train.backends import cuda
from clickcross.train.backends.base import StepRunner
from clickcross.train.backends.comparison import run_beside
from clickcross.train.backends.cuda import graphs
from clickcross.train.backends.cuda.padding import padded
from clickcross.train.backends.fixed_point import FixedPointSum
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.layers import Crossing
from clickcross.train.models import NAMES
from clickcross.train.nn.network import Network
from clickcross.train.optim.sparse_adagrad import AdagradSettings, RowAdagrad
from clickcross.train.settings import ModelSettings, TrainSettings

pytestmark = pytest.mark.slow

# Lengths that pad to three shapes, in an order that returns to each.
LENGTHS = [1001, 1002, 333, 1000, 334, 0, 1003, 335, 0, 0]


class Normalized(Crossing):
    """Its rows affect one another, and it reads a value on the host."""

    def __init__(self, fields, embedding_dim):
        super().__init__()
        self.layer = nn.Linear(fields * embedding_dim, 1)

    def forward(self, embedded):
        return self.layer((embedded - embedded.mean(0)).flatten(1))[:, 0] * min(embedded.max().item(), 0.1)


@pytest.mark.parametrize("name", NAMES)
def test_padding_changes_nothing_that_is_learned(name):
    network = network_of(name)
    batches = batches_of([101, 0, 67, 1, 35])
    batches[2] = replace(batches[2], weights=None)
    longer = list(map(padded, batches))
    assert [len(batch) for batch in longer] == [104, 0, 68, 1, 36]
    assert_alike(trained(network, longer), trained(network, batches))


@pytest.mark.parametrize("width", [1, 3, 16, 156])
def test_the_triton_update_equals_torchs_and_owes_nothing_to_the_order(width, device):
    from clickcross.train.backends.cuda.adagrad import TritonRowAdagrad

    def updated(optimizer_class, target, shuffled=False):
        torch.manual_seed(0)
        optimizer = optimizer_class(
            torch.randn(900, width).to(target), AdagradSettings(0.3, 2), [0, 5, 6, 70, 400]
        )
        optimizer.prior_stds.copy_(torch.rand(5) + 0.1)
        for now, items in [(0.1, 700), (0.3, 0), (0.4, 1), (0.5, 50_000 if device.type == "cuda" else 130)]:
            rows = ((900 ** torch.rand(items)).int() - 1).to(target)
            # A row whose gradients are zero still pays its L2.
            mask = (rows % 7 > 0)[:, None]
            grads = (torch.randn(items, width).to(target) + optimizer.lookup(rows)) * mask
            optimizer.add(*(part.flip(0) if shuffled else part for part in (rows, grads)))
            optimizer.step(torch.tensor(now, dtype=torch.float64, device=target))
        return [optimizer.weight.cpu(), optimizer.squares.cpu(), optimizer.touched_at.cpu()]

    actual = updated(TritonRowAdagrad, device)
    torch.testing.assert_close(actual, updated(RowAdagrad, "cpu"), rtol=2e-4, atol=1e-5)
    torch.testing.assert_close(actual, updated(TritonRowAdagrad, device, shuffled=True), rtol=0, atol=0)


def test_a_fixed_point_sum_is_the_exact_sum_and_has_its_gradient(device):
    torch.manual_seed(0)
    values = torch.randn(5000, 4, device=device, requires_grad=True)
    rows = torch.randint(9, (5000,), device=device).int()
    upstream = torch.randn(10, 4, device=device)
    actual = FixedPointSum.apply(values, rows, 10)
    exact = torch.zeros(10, 4, device=device).double().index_add(0, rows, values.double()).float()
    torch.testing.assert_close(actual, exact, rtol=2e-7, atol=1e-7)
    assert torch.autograd.grad(actual, values, upstream)[0].equal(upstream[rows])


@pytest.mark.parametrize("name", NAMES)
def test_replayed_steps_learn_what_the_cpu_learns(name, gpu):
    network = network_of(name)
    batches = batches_of(LENGTHS)
    actual = trained(network, batches, gpu)
    expected = trained(network, batches)
    assert actual.step_runner.graph_count == 3
    assert_alike(actual, expected)
    assert actual.evaluate(batches) == pytest.approx(expected.evaluate(batches), abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_bf16_gives_the_same_bits_with_graphs_and_without(name, gpu, monkeypatch):
    network = network_of(name)
    batches = batches_of(LENGTHS)
    replayed = trained(network, batches, gpu, bf16=True)
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)
    launched = trained(network, batches, gpu, bf16=True)
    assert (replayed.step_runner.graph_count, launched.step_runner.graph_count) == (3, 0)
    assert_alike(replayed, launched, tolerance=0)


@pytest.mark.parametrize("heads", ["shared_bottom", "mmoe", "esmm"])
def test_further_labels_are_learned_as_on_the_cpu(heads, device):
    network, batches = with_further_labels(heads, LENGTHS)
    actual = trained(network, batches if device.type == "cuda" else list(map(padded, batches)), device)
    expected = trained(network, batches)
    assert device.type == "cpu" or actual.step_runner.graph_count == 3
    assert_alike(actual, expected)
    assert actual.evaluate(batches) == pytest.approx(expected.evaluate(batches), abs=1e-4)


@pytest.mark.parametrize("name", ["deepfm", "din"])
def test_attention_learns_what_the_cpu_learns_and_the_same_bits_without_graphs(name, gpu, monkeypatch):
    torch.manual_seed(0)
    network = Network(SEQUENCE_FIELDS, ModelSettings(name=name, embedding_dim=8, hidden=[16], ensemble=2))
    batches = list(map(sequence_batch, LENGTHS))
    actual = trained(network, batches, gpu)
    assert_alike(actual, trained(network, batches), tolerance=2e-3)
    replayed = trained(network, batches, gpu, bf16=True)
    assert replayed.step_runner.graph_count
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)
    assert_alike(replayed, trained(network, batches, gpu, bf16=True), tolerance=0)


@pytest.mark.parametrize(("name", "lists"), [("poly2", 2), (f"{__name__}:Normalized", 1)])
def test_a_step_that_a_graph_could_change_is_taken_as_it_is(name, lists, gpu):
    network = network_of(name, lists)
    batches = batches_of(filter(None, LENGTHS), lists)
    actual = trained(network, batches, gpu)
    assert type(actual.step_runner) is StepRunner
    assert_alike(actual, trained(network, batches))


def test_without_triton_a_gpu_learns_the_same(gpu, monkeypatch):
    network = network_of("wide_deep")
    batches = batches_of(LENGTHS)
    with_triton = trained(network, batches, gpu)
    monkeypatch.setattr(cuda, "_triton_works", lambda: False)
    without = trained(network, batches, gpu)
    assert (
        type(without.table_optimizers["deep"]) is RowAdagrad is not type(with_triton.table_optimizers["deep"])
    )
    assert_alike(without, with_triton)


def test_tf32_learns_nearly_the_same_and_ends_with_the_steps(gpu):
    torch.manual_seed(0)
    network = Network(fields_with(1), ModelSettings(hidden=[256, 256]))
    batches = batches_of(LENGTHS)
    precisions = set()
    network.model.register_forward_hook(lambda *_: precisions.add(torch.get_float32_matmul_precision()))
    actual = trained(network, batches, gpu)
    assert (precisions, torch.get_float32_matmul_precision()) == ({"high"}, "highest")
    assert actual.evaluate(batches) == pytest.approx(trained(network, batches).evaluate(batches), abs=1e-3)


def test_a_graph_that_froze_a_value_is_dropped_before_it_does_harm(gpu, caplog):
    network = network_of("wide_deep")
    batches = batches_of([1001] * 6)

    def with_a_rising_factor(device):
        trainer = Trainer(deepcopy(network).to(device), OptimizerSettings.of(TrainSettings()))
        factors = [1.0]
        trainer.network.model.register_forward_hook(lambda _, __, logits: logits * factors[-1])
        trainer.learn(batches, 0.01, lambda: factors.append(factors[-1] + 1))
        return trainer

    actual = with_a_rising_factor(gpu)
    assert actual.step_runner.graph_count == 0
    assert "without CUDA graphs" in caplog.text
    assert_alike(actual, with_a_rising_factor("cpu"))


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_check_of_a_replay_leaves_the_plain_steps_state(is_faulty, device):
    torch.manual_seed(0)
    network = Network(fields_with(1), ModelSettings(name="deepfm", hidden=[16], dropout=0.3))
    (batch,) = (batch.to(device) for batch in batches_of([50]))
    other = replace(batch, weights=batch.weights * 1.01) if is_faulty else batch
    checked, plain = (
        Trainer(deepcopy(network).to(device), OptimizerSettings.of(TrainSettings())) for _ in range(2)
    )
    torch.manual_seed(1)
    steps = partial(checked._step, batch), partial(checked._step, other)
    _, is_faithful = run_beside(*steps, checked._changed_by(batch), device)
    torch.manual_seed(1)
    plain._step(batch)
    assert is_faithful != is_faulty
    assert_alike(checked, plain, tolerance=0)


def test_batches_reuse_their_pinned_memory(gpu):
    batches = batches_of([1001] * 200)
    trainer = trained(network_of("wide_deep"), batches[:50], gpu)
    before = torch.cuda.host_memory_stats()["num_host_alloc"]
    trainer.learn(batches, 0.001)
    assert torch.cuda.host_memory_stats()["num_host_alloc"] - before < 40
