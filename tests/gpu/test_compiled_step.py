"""The dense step as one compiled graph. Without a GPU it is traced on the CPU, with the operations of a GPU."""

from dataclasses import replace

import pytest
import torch
from sequence_batches import SEQUENCE_FIELDS, sequence_batch
from step_support import assert_alike, batches_of, fields_with, network_of, with_further_labels
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from vector_rows import batch_of, fields_of
from vector_rows import network_of as network_with_vectors

from clickcross.train import backends
from clickcross.train.backends.cuda.padding import padded
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.models import NAMES
from clickcross.train.nn.network import Network
from clickcross.train.settings import ModelSettings, TrainSettings

pytestmark = pytest.mark.slow

LENGTHS = [101, 333, 0, 1, 70]
UNORDERED_SUMS = ("index_add", "scatter_add", "index_put", "scatter_reduce")


def plain_case(name):
    return network_of(name), batches_of(LENGTHS)


def regularised_case():
    fields = replace(fields_with(1), dense=["n"], bucketed=["a"])
    settings = ModelSettings(name="deepfm", hidden=[16], dropout=0.2, ranks=True, ensemble=2)
    return Network(fields, settings), batches_of(LENGTHS)


def labels_case(heads):
    return with_further_labels(heads, LENGTHS)


def attention_case():
    return Network(SEQUENCE_FIELDS, ModelSettings(name="din", hidden=[16])), list(
        map(sequence_batch, LENGTHS)
    )


def vectors_case():
    return network_with_vectors(fields_of(True), name="deepfm"), [batch_of(rows, rows) for rows in LENGTHS]


CASES = {name: (plain_case, name) for name in NAMES} | {
    "regularised": (regularised_case,),
    "mmoe": (labels_case, "mmoe"),
    "esmm": (labels_case, "esmm"),
    "attention": (attention_case,),
    "vectors": (vectors_case,),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def trainer_of(case, device, **options):
    torch.manual_seed(0)
    build, *arguments = CASES[case]
    network, batches = build(*arguments)
    return Trainer(network.to(device), OptimizerSettings.of(TrainSettings()), **options), batches


@pytest.mark.parametrize("case", CASES)
def test_one_graph_serves_every_length_and_sums_no_floats_in_a_loose_order(case, device, monkeypatch):
    graphs = []

    def record(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    compile_with = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda loss, fullgraph, options: compile_with(
            loss, fullgraph=fullgraph, backend=aot_autograd(fw_compiler=record)
        ),
    )
    monkeypatch.setitem(backends._BACKENDS, "cpu", backends.DeviceBackend())
    trainer, batches = trainer_of(case, device, compiles=True)
    trainer.learn(list(map(padded, batches)), 0.01)
    assert trainer.dense_step.is_compiled
    forward, backward = graphs
    nodes = [*forward.nodes, *backward.nodes]
    sums = [node for node in nodes if any(name in str(node.target) for name in UNORDERED_SUMS)]
    # Along axis 1, a model picks distinct fields or pairs, so each sum has one term.
    assert [node.target for node in sums if node.meta["val"].is_floating_point() and node.args[1] != 1] == []


@pytest.mark.parametrize("case", ["wide_deep", "dcn_v2", "regularised", "esmm", "attention", "vectors"])
def test_compiled_and_replayed_steps_learn_what_plain_ones_do(case, gpu):
    trainers = []
    for compiles in (True, False):
        trainer, batches = trainer_of(case, gpu, compiles=compiles)
        trainer.learn(batches * 4, 0.01)
        trainers.append(trainer)
    compiled, plain = trainers
    assert compiled.dense_step.is_compiled
    assert compiled.step_runner.graph_count == plain.step_runner.graph_count > 0
    assert_alike(compiled, plain, tolerance=2e-3)


def fails(loss, **_):
    def compiled(batch, vectors):
        raise RuntimeError("No compiler.")

    return compiled


def errs(loss, **_):
    return lambda batch, vectors: loss(batch, vectors) * 1.5


@pytest.mark.parametrize(("compiler", "warning"), [(fails, "No compiler."), (errs, "other gradients")])
def test_a_faulty_compiler_is_done_without(compiler, warning, device, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", compiler)
    trainers = []
    for compiles in (True, False):
        trainer, batches = trainer_of("regularised", device, compiles=compiles)
        trainer.learn(batches, 0.01)
        trainers.append(trainer)
    assert warning in caplog.text
    assert_alike(*trainers, tolerance=0)
