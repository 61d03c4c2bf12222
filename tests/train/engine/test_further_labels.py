"""Training on several labels: the losses, planted signals, calibration, rare labels and early stopping."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from funnel import FIELDS, Funnel
from safetensors.torch import load_file
from sklearn.metrics import log_loss, roc_auc_score

from clickcross.train.data.batch import Batch
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.engine.early_stopping import has_improved
from clickcross.train.engine.job import JobRunner
from clickcross.train.engine.label_losses import further_loss
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.engine.warm_start import WarmStart
from clickcross.train.nn.network import Network
from clickcross.train.optim.priors import Priors
from clickcross.train.settings import ModelSettings, TrainSettings

NAMES = ["click", *FIELDS.labels]
TOMORROW = Funnel.generate(20_000, seed=1)


def train(job):
    """Returns the outcome, and every label's probabilities on tomorrow's rows."""
    outcome = job(ProcessGroup(), torch.device("cpu"))
    network = Network(FIELDS, job.model).eval()
    network.load_state_dict(load_file(job.out / WEIGHTS_FILE))
    with torch.no_grad():
        return outcome, network.label_probabilities(TOMORROW.features).numpy()


def batch_of(funnel, weights=None):
    return Batch(
        funnel.features, dict(zip(NAMES, torch.tensor(funnel.labels.T).float(), strict=True)), weights
    )


@pytest.mark.parametrize("heads", ["shared_bottom", "esmm"])
def test_the_loss_equals_a_loop_over_the_rows(heads):
    torch.manual_seed(0)
    funnel = Funnel.generate(200)
    funnel.labels[::3, 3] = -1
    weights = torch.rand(200)
    logits = torch.randn(200, 4)
    expected = 0
    for values, probabilities, weight in zip(funnel.labels, logits.sigmoid(), weights, strict=True):
        for label, parent in [(1, 0), (2, 1), (3, None)]:
            probability = probabilities[label]
            if parent is not None and heads == "esmm":
                probability = probabilities[: label + 1].prod()
            elif values[label] < 0 or (parent is not None and not values[parent]):
                continue
            expected -= (
                weight * (1 if values[0] else 4) * (probability if values[label] else 1 - probability).log()
            )
    labels = Network(FIELDS, ModelSettings(name="lr", heads=heads)).labels
    torch.testing.assert_close(further_loss(labels, logits, batch_of(funnel, weights), 0.25), expected)


def test_each_labels_metrics_are_scikit_learns_on_the_rows_that_say_it():
    funnel = Funnel.generate(2000)
    funnel.labels[::3, 3] = -1
    weights = torch.rand(2000)
    network = Network(FIELDS, ModelSettings(name="lr"))
    trainer = Trainer(network, OptimizerSettings.of(TrainSettings()))
    trainer.learn([batch_of(funnel)], 1)
    metrics = trainer.evaluate([batch_of(funnel, weights)])
    predicted = network.label_probabilities(funnel.features).detach()
    for label, suffix in enumerate(["", "_cart", "_purchase", "_hide"]):
        known = funnel.labels[:, label] >= 0
        for metric, oracle in (("auc", roc_auc_score), ("logloss", log_loss)):
            expected = oracle(
                funnel.labels[known, label], predicted[known, label], sample_weight=weights[known]
            )
            assert metrics[metric + suffix] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ({"heads": "shared_bottom", "name": "deepfm", "ensemble": 2}, "fp32"),
        ({"heads": "mmoe"}, "bf16"),
        ({"heads": "esmm", "name": "dcn_v2"}, "fp32"),
    ],
)
def test_every_label_comes_near_the_best_possible(model, precision, tmp_path):
    _, predicted = train(Funnel.generate(20_000).job(tmp_path, model, precision=precision))
    for labels, truth, ours in zip(TOMORROW.labels.T, TOMORROW.truth.T, predicted.T, strict=True):
        assert roc_auc_score(labels, ours) > roc_auc_score(labels, truth) - 0.015


@pytest.mark.parametrize("heads", ["shared_bottom", "esmm"])
def test_every_label_is_calibrated_after_down_sampling_and_with_unknown_rows(heads, tmp_path, monkeypatch):
    # The loss alone must do it.
    monkeypatch.setattr(Trainer, "recalibrate", lambda *_: None)
    funnel = Funnel.generate(50_000)
    is_late = np.arange(50_000) % 2 == 0
    funnel.labels[is_late & (funnel.labels[:, 0] == 1), 1:3] = -1
    funnel.labels[~is_late, 3] = -1
    _, predicted = train(funnel.job(tmp_path, {"heads": heads}, negative_rate=0.2, dense_rate=0.003))
    assert predicted.mean(0) == pytest.approx(TOMORROW.truth.mean(0), rel=0.08)


def test_weights_undo_a_log_that_was_sampled(tmp_path):
    funnel = Funnel.generate(40_000)
    is_kept = (funnel.labels[:, 3] == 1) | (np.arange(40_000) % 4 == 0)
    sampled = Funnel(*(part[is_kept] for part in funnel))
    _, predicted = train(sampled.job(tmp_path, weights=4.0 - 3 * sampled.labels[:, 3]))
    assert predicted.mean(0) == pytest.approx(TOMORROW.truth.mean(0), rel=0.08)


def test_recalibration_brings_back_each_bias():
    funnel = Funnel.generate(100_000)
    is_kept = (funnel.labels[:, 0] == 1) | (np.arange(100_000) % 4 == 0)
    click, cart, purchase, hide = funnel.labels.mean(0)
    expected = torch.tensor([click, cart / click, purchase / cart, hide]).logit().float()
    network = Network(FIELDS, ModelSettings(name="lr"))
    network.bias.data.fill_(expected[0] + 0.5)
    network.labels.biases.data.copy_(expected[1:] + torch.tensor([-0.5, 0.4, -0.6]))
    trainer = Trainer(network, OptimizerSettings.of(TrainSettings()))
    trainer.recalibrate([batch_of(Funnel(*(part[is_kept] for part in funnel)))], 0.25)
    assert [network.bias.item(), *network.labels.biases.tolist()] == pytest.approx(
        expected.tolist(), abs=0.04
    )


@pytest.mark.parametrize("heads", ["mmoe", "esmm"])
def test_labels_with_four_positives_with_none_or_never_known_do_no_harm(heads, tmp_path):
    funnel = Funnel.generate(6000)
    funnel.labels[:, 1:] = [0, 0, -1]
    funnel.labels[np.flatnonzero(funnel.labels[:, 0])[:4], 1] = 1
    outcome, predicted = train(funnel.job(tmp_path, {"heads": heads}, epochs="auto"))
    assert outcome.curve[-1]["auc_cart"] is outcome.curve[-1]["logloss_hide"] is None
    assert roc_auc_score(TOMORROW.labels[:, 0], predicted[:, 0]) > 0.69
    assert predicted[:, 1].min() > 4 / 6000 / 5 and predicted[:, 1].max() < 5 * 4 / 6000
    assert (predicted[:, 2] > 0).all() and (predicted[:, 3] == 0.5).all()


@pytest.mark.parametrize(
    ("losses", "entropies", "best_epoch", "expected"),
    [
        pytest.param([0.5, 0.49], [2, 3], 0, True, id="the click gains"),
        pytest.param([0.5, 0.51], [2, 1], 0, False, id="the click loses"),
        pytest.param([0.5, 0.5001], [2, 1.9], 0, True, id="a tie, and the others gain"),
        pytest.param([0.5, 0.4999], [2, 2.1], 0, False, id="a tie, and the others lose"),
        pytest.param([0.5, 0.5002, 0.5004], [2, 1.9, 1.8], 1, False, id="small losses add up"),
    ],
)
def test_further_labels_choose_only_among_epochs_that_suit_the_click(losses, entropies, best_epoch, expected):
    assert has_improved(losses, best_epoch, entropies) is expected


@pytest.mark.parametrize("heads", ["shared_bottom", "mmoe"])
def test_a_field_that_is_hidden_from_the_mlp_stays_hidden_from_the_heads(heads):
    network = Network(
        FIELDS, ModelSettings(name="deepfm", embedding_dim=2, hidden=[4], heads=heads, ensemble=2)
    )
    trainer = Trainer(network, OptimizerSettings.of(TrainSettings()))
    trainer.set_priors(Priors(dict.fromkeys(FIELDS.sizes, 0.3), {"item": 5}), 1000)
    trainer.learn([batch_of(Funnel.generate(100))], 1)
    for member in network.model.members:
        for layer in member.heads.input_layers:
            assert (~layer.weight.any(0)).nonzero().flatten().tolist() == [2, 3]


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    job = Funnel.generate(2000).job(tmp_path, {"heads": "mmoe"}, checkpoint_every="0s")
    (tmp_path / "whole").mkdir()
    whole, _ = train(replace(job, out=tmp_path / "whole"))
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(JobRunner, "_validate", lambda self: 1 / 0)
        train(job)
    resumed, _ = train(job)
    assert (resumed.resumed, resumed.weights, resumed.curve) == (True, whole.weights, whole.curve)


def test_a_warm_start_moves_every_labels_rows_by_value(tmp_path):
    job = Funnel.generate(2000).job(tmp_path)
    _, before = train(job)
    sources = {name: np.arange(size)[::-1] for name, size in FIELDS.sizes.items()}
    warm_start = WarmStart(tmp_path, FIELDS.sizes, sources, {name: ids < 0 for name, ids in sources.items()})
    network = Network(FIELDS, job.model).eval()
    trainer = Trainer(network, OptimizerSettings.of(job.settings))
    warm_start.copy_into(trainer.state(), network.table_fields, trainer.sharding)
    after = network.label_probabilities(TOMORROW._replace(ids=7 - TOMORROW.ids).features)
    np.testing.assert_allclose(after.detach(), before, atol=1e-6)
