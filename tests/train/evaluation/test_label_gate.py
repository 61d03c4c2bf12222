"""The metrics and the gate's rules for further labels, on rows whose true probabilities are known."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from clickcross.train.evaluation.breakdowns import Scores
from clickcross.train.evaluation.decision import GateDecision
from clickcross.train.evaluation.gate import Baseline, ChampionMetrics
from clickcross.train.evaluation.label_gate import LabelHoldout, judge_labels, with_labels
from clickcross.train.evaluation.labels import LabelScores, metrics_by_label, scores_by_label
from clickcross.train.settings import GateSettings, MetricSettings

ROWS = 20_000


def holdout(seed=0, shift=-1.0, unknown=0.0):
    """Returns clicks, purchases after them, and the purchases' true logits."""
    rng = np.random.default_rng(seed)
    p_click, p_after = torch.tensor(rng.normal([[-1], [shift]], 1, (2, ROWS))).sigmoid()
    clicks = rng.random(ROWS) < p_click.numpy()
    bought = (clicks & (rng.random(ROWS) < p_after.numpy())).astype(np.int8)
    bought[clicks & (rng.random(ROWS) < unknown)] = -1
    scores = Scores(p_click.logit(), torch.tensor(clicks).float(), torch.ones(ROWS))
    return scores, bought, (p_click * p_after).logit()


def decide(clicks, bought, logits, baseline=None, final=None, champion=None, learned=1000):
    scores = LabelScores(clicks, {"bought": logits}, {"bought": bought})
    positives = {"bought": learned + (bought == 1).sum()}
    return judge_labels(
        LabelHoldout({"bought": "click"}, positives, scores, {"bought": logits if final is None else final}),
        Baseline(clicks.logits, label_logits={} if baseline is None else {"bought": baseline}),
        GateSettings(),
        MetricSettings(),
        champion,
    )["bought"]


def blurred(logits, size, seed=0):
    return logits + size * torch.randn(ROWS, generator=torch.Generator().manual_seed(seed))


def test_metrics_equal_scikit_learns_on_the_known_rows():
    clicks, bought, truth = holdout(unknown=0.3)
    clicks = clicks._replace(weights=torch.linspace(0.5, 2, ROWS))
    values = {"click": clicks.labels.numpy(), "bought": bought, "never": np.full(ROWS, -1)}
    scores = scores_by_label(clicks, torch.stack([clicks.logits, truth, truth], 1), values)
    metrics = metrics_by_label(scores, MetricSettings())
    known = bought >= 0
    labels, predicted, weights = bought[known], truth.sigmoid().numpy()[known], clicks.weights.numpy()[known]
    found = metrics["bought"]
    assert (found["rows"], found["positives"]) == (known.sum(), labels.sum())
    assert found["auc"] == pytest.approx(roc_auc_score(labels, predicted, sample_weight=weights))
    assert found["logloss"] == pytest.approx(log_loss(labels, predicted, sample_weight=weights))
    assert found["calibration"] == pytest.approx(predicted @ weights / (labels @ weights))
    assert metrics["never"]["rows"] == 0
    assert metrics["never"]["auc"] is None


@pytest.mark.parametrize("shift", [-1, -5.5])
def test_noise_refuses_no_sound_model(shift):
    for seed in range(10):
        clicks, bought, truth = holdout(seed, shift)
        decision = decide(clicks, bought, blurred(truth, 0.2, 1), blurred(truth, 0.2, 2))
        assert decision.judged
        assert decision.passed, decision.reason


def test_empty_cells_do_not_make_a_sound_model_look_miscalibrated():
    clicks, bought, truth = holdout(unknown=0.6)
    decision = decide(clicks, bought, truth)
    assert decision.metrics["calibration"] > 1.5
    assert decision.passed
    assert "times the positives" in decide(clicks, bought, truth - 0.8).reason


def test_a_worse_label_refuses_the_challenger():
    clicks, bought, truth = holdout()
    label = decide(clicks, bought, blurred(truth, 0.6), truth)
    assert label.baseline_metrics["logloss"] < label.metrics["logloss"]
    on_clicks = GateDecision(passed=True, reason="fine", metrics={}, baseline_metrics=None)
    assert "labels" not in on_clicks.model_dump()
    decision = with_labels(on_clicks, {"bought": label})
    assert not decision.passed
    assert decision.reason.startswith("for bought, its logloss of")
    assert GateDecision.model_validate_json(decision.model_dump_json()) == decision


def test_a_label_that_the_baseline_lacks_is_held_to_a_constant_and_to_the_champions_record():
    clicks, bought, truth = holdout()
    sound = decide(clicks, bought, truth)
    assert (sound.passed, sound.baseline_metrics) == (True, None)
    assert "worse than a constant's" in decide(clicks, bought, truth.flip(0)).reason
    assert "learning the holdout raised" in decide(clicks, bought, truth, final=truth.flip(0)[:5000]).reason
    champion = ChampionMetrics({}, 1, True, {"bought": sound.metrics})
    assert "on its own holdout" in decide(clicks, bought, blurred(truth, 0.6), champion=champion).reason


@pytest.mark.parametrize("value", [0, -1])
def test_a_label_with_too_few_positives_blocks_nothing(value):
    clicks, _, truth = holdout()
    bought = np.full(ROWS, value, np.int8)
    bought[:4] = 0 if value else 1
    decision = decide(clicks, bought, truth + 5, truth)
    assert (decision.judged, decision.passed) == (False, True)
    assert "needs 20 positives" in decision.reason


def test_a_label_that_is_known_only_in_the_holdout_is_not_judged():
    clicks, bought, _ = holdout()
    decision = decide(clicks, bought, torch.zeros(ROWS), learned=0)
    assert (decision.judged, decision.passed) == (False, True)
    assert decision.reason.endswith("the rows before the holdout have 0")
