"""The gate's rules for the labels beside the click."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from clickcross.common.labels import CLICK, UNKNOWN
from clickcross.train.evaluation.breakdowns import calibration_curve
from clickcross.train.evaluation.decision import GateDecision, LabelDecision
from clickcross.train.evaluation.gate import Baseline, ChampionMetrics, HoldoutPredictions, Rules
from clickcross.train.evaluation.labels import LabelScores, metrics_by_label
from clickcross.train.settings import GateSettings, MetricSettings

# In standard errors. It is more than the click gets, since each label is one more chance of a wrong refusal.
LABEL_Z_THRESHOLD = 3


class LabelHoldout(NamedTuple):
    """The holdout's rows, with the challenger's predictions of the further labels."""

    # Each label's parent, if it has one, and its positives in the whole window.
    parents: Mapping[str, str | None]
    window_positives: Mapping[str, int]
    # From the challenger's weights before it learned the holdout.
    scores: LabelScores
    # From its final weights, for the holdout's first rows only.
    final_logits: Mapping[str, torch.Tensor]


def judge_labels(
    holdout: LabelHoldout,
    baseline: Baseline | None,
    settings: GateSettings,
    metric_settings: MetricSettings,
    champion: ChampionMetrics | None = None,
) -> dict[str, LabelDecision]:
    """Judges the challenger on each further label.

    Args:
        holdout: The labels, the weights and the challenger's logits.
        baseline: A label that it does not predict is compared with a constant.
        settings: The `gate` section of the config.
        metric_settings: The `metrics` section.
        champion: How the champion did on its own holdout.
    """
    by_label = holdout.scores.by_label()
    baseline_scores = holdout.scores._replace(logits=baseline.label_logits if baseline else {})
    baseline_metrics = metrics_by_label(baseline_scores.by_label(), metric_settings)
    weights = _weights_of_known_rows(holdout.parents, holdout.scores)
    decisions = {}
    for name, metrics in metrics_by_label(by_label, metric_settings).items():
        refusal = None
        reason = why_not_judged = _too_few_labels(name, holdout, weights[name], settings)
        if reason is None:
            rules = _rules_for(name, holdout, weights[name], baseline, champion, settings)
            refusal = (
                rules.worse_than_baseline()
                or rules.below_champion()
                or rules.miscalibrated("positives")
                or rules.harmed_by_holdout()
            )
            reason = refusal or f"its logloss is {rules.loss:.4f}, and {rules.against}"
        decisions[name] = LabelDecision(
            judged=why_not_judged is None,
            passed=refusal is None,
            reason=reason,
            metrics=metrics,
            baseline_metrics=baseline_metrics.get(name),
            calibration_curve=calibration_curve(by_label[name]),
        )
    return decisions


def with_labels(decision: GateDecision, labels: dict[str, LabelDecision]) -> GateDecision:
    """Returns the decision on the click with those on the further labels, any of which can refuse the challenger."""
    decision = decision.model_copy(update={"labels": labels})
    for name, label in labels.items():
        if decision.passed and not label.passed:
            return decision.model_copy(update={"passed": False, "reason": f"for {name}, {label.reason}"})
    return decision


def _too_few_labels(
    name: str, holdout: LabelHoldout, weights: np.ndarray, settings: GateSettings
) -> str | None:
    values = holdout.scores.values[name]
    counts = [
        ("positives", "the holdout has", np.count_nonzero(weights[values == 1])),
        ("negatives", "the holdout has", np.count_nonzero(weights[values == 0])),
        # As when its column is new: the weights that are judged have had no chance to learn it.
        (
            "positives",
            "the rows before the holdout have",
            holdout.window_positives[name] - np.count_nonzero(values == 1),
        ),
    ]
    for kind, where, count in counts:
        if count < settings.min_clicks:
            return f"the gate needs {settings.min_clicks} {kind} (gate.min_clicks), and {where} {count}"
    return None


def _rules_for(
    name: str,
    holdout: LabelHoldout,
    weights: np.ndarray,
    baseline: Baseline | None,
    champion: ChampionMetrics | None,
    settings: GateSettings,
) -> Rules:
    """Returns the click's rules, for this label's rows that have a weight. The constant is their own rate."""
    rows = np.flatnonzero(weights)
    values = holdout.scores.values[name]
    final_logits = holdout.final_logits[name]
    predictions = HoldoutPredictions(
        torch.from_numpy(values[rows]),
        torch.from_numpy(weights[rows]),
        holdout.scores.logits[name][rows],
        final_logits[rows[rows < len(final_logits)]],
        float(weights[values == 1].sum() / weights.sum()),
    )
    reference = Baseline(torch.full([len(rows)], predictions.base_rate).logit(), "a constant")
    if baseline and name in baseline.label_logits:
        reference = baseline._replace(logits=baseline.label_logits[name][rows])
    record = (
        champion._replace(metrics=champion.labels[name]) if champion and name in champion.labels else None
    )
    return Rules(
        predictions, reference._replace(slack=LABEL_Z_THRESHOLD), record, settings, LABEL_Z_THRESHOLD
    )


def _weights_of_known_rows(parents: Mapping[str, str | None], scores: LabelScores) -> dict[str, np.ndarray]:
    """Returns each label's weights, which are 0 where it is unknown.

    An empty cell is unknown only where the parent is 1, so the known rows have too few positives, and a sound model
    would look miscalibrated. So a known row also stands for the unknown ones with the same value of the parent.
    """
    values = {CLICK: scores.clicks.labels.numpy(), **scores.values}
    weights = {CLICK: scores.clicks.weights.double().numpy()}
    for name, parent in parents.items():
        inherited = weights[parent or CLICK]
        weights[name] = inherited * (values[name] != UNKNOWN)
        for rows in (values[parent] == 0, values[parent] == 1) if parent else ():
            if known := weights[name][rows].sum():
                weights[name][rows] *= inherited[rows].sum() / known
    return weights
