"""The gate's rules for the labels beside the click."""

from collections.abc import Mapping

import numpy as np
import torch

from clickcross.features.encoding.labels import CLICK, UNKNOWN
from clickcross.train.evaluation.breakdowns import calibration_curve
from clickcross.train.evaluation.decision import GateDecision, LabelDecision
from clickcross.train.evaluation.gate import Baseline, ChampionMetrics, HoldoutPredictions, Rules
from clickcross.train.evaluation.labels import LabelScores, metrics_by_label
from clickcross.train.settings import GateSettings, MetricSettings

# In standard errors. It is more than the click gets, since each label is one more chance of a wrong refusal.
LABEL_Z_THRESHOLD = 3


def judge_labels(
    parents: Mapping[str, str | None],
    scores: LabelScores,
    final_logits: Mapping[str, torch.Tensor],
    baseline: Baseline | None,
    settings: GateSettings,
    metric_settings: MetricSettings,
    champion: ChampionMetrics | None = None,
) -> dict[str, LabelDecision]:
    """Judges the challenger on each further label.

    Args:
        parents: Each label's parent, if it has one.
        scores: The challenger's scores of the holdout, before it learned it.
        final_logits: Each label's logits from its final weights, for the holdout's first rows only.
        baseline: A label that it does not predict is compared with a constant.
        settings: The `gate` section of the config.
        metric_settings: The `metrics` section.
        champion: How the champion did on its own holdout.
    """
    by_label = scores.by_label()
    baseline_logits = baseline.label_logits if baseline else {}
    baseline_metrics = metrics_by_label(scores._replace(logits=baseline_logits).by_label(), metric_settings)
    weights = _weights_of_known_rows(parents, scores)
    decisions = {}
    for name, metrics in metrics_by_label(by_label, metric_settings).items():
        rows = np.flatnonzero(weights[name])
        holdout = _holdout_of(scores.values[name], weights[name], scores.logits[name], final_logits[name])
        reason = _too_few_labels(holdout.labels, settings)
        is_judged = reason is None
        refusal = None
        if reason is None:
            reference = Baseline(torch.full_like(holdout.labels, holdout.base_rate).logit(), "a constant")
            if baseline and name in baseline_logits:
                reference = baseline._replace(logits=baseline_logits[name][rows])
            rules = Rules(
                holdout,
                reference._replace(slack=LABEL_Z_THRESHOLD),
                champion._replace(metrics=champion.labels[name])
                if champion and name in champion.labels
                else None,
                settings,
                LABEL_Z_THRESHOLD,
            )
            refusal = (
                rules.worse_than_baseline()
                or rules.below_champion()
                or rules.miscalibrated("positives")
                or rules.harmed_by_holdout()
            )
            reason = refusal or f"its logloss is {rules.loss:.4f}, and {rules.against}"
        decisions[name] = LabelDecision(
            judged=is_judged,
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


def _holdout_of(
    values: np.ndarray, weights: np.ndarray, logits: torch.Tensor, final_logits: torch.Tensor
) -> HoldoutPredictions:
    """Returns the rows that have a weight. Their own rate stands in for the base rate."""
    rows = np.flatnonzero(weights)
    return HoldoutPredictions(
        torch.from_numpy(values[rows]).double(),
        torch.from_numpy(weights[rows]),
        logits[rows],
        final_logits[rows[rows < len(final_logits)]],
        float(weights[values == 1].sum() / (weights.sum() or 1)),
    )


def _too_few_labels(labels: torch.Tensor, settings: GateSettings) -> str | None:
    for value, kind in ((1, "positives"), (0, "negatives")):
        if (count := int((labels == value).sum())) < settings.min_clicks:
            return (
                f"the gate needs {settings.min_clicks} {kind} (gate.min_clicks), and the holdout has {count}"
            )
    return None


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
