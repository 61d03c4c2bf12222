"""Steps with a vector field and pretrained ids as a GPU takes them, against the plain steps."""

import pytest
import torch
from vector_rows import batch_of, fields_of, network_of

from clickcross.train.backends.cuda.padding import padded
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.settings import TrainSettings

pytestmark = pytest.mark.slow

BATCHES = [batch_of(rows, rows) for rows in (101, 102, 0, 103, 35, 104)]


def trained(batches, frozen, device="cpu"):
    network = network_of(fields_of(frozen), name="deepfm").to(device)
    trainer = Trainer(network, OptimizerSettings.of(TrainSettings()))
    trainer.learn(batches, 0.01)
    return trainer


def assert_alike(actual, expected):
    torch.testing.assert_close(actual.state(), expected.state(), rtol=2e-4, atol=2e-4, check_device=False)


@pytest.mark.parametrize("frozen", [True, False])
def test_padding_changes_nothing_that_is_learned_from_vectors(frozen):
    assert_alike(trained(list(map(padded, BATCHES)), frozen), trained(BATCHES, frozen))


@pytest.mark.parametrize("frozen", [True, False])
def test_replayed_steps_learn_from_vectors_what_the_cpu_learns(frozen, gpu):
    trainer = trained(BATCHES, frozen, gpu)
    assert trainer.step_runner.graph_count
    assert_alike(trainer, trained(BATCHES, frozen))
