"""The gate: whether a challenger may take the champion's place."""

from collections.abc import Mapping
from functools import partial
from math import log, sqrt
from typing import NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from clickcross.train.evaluation.decision import GateDecision
from clickcross.train.evaluation.metrics import Metrics, metrics_of
from clickcross.train.settings import GateSettings

# A challenger is refused only for a difference of this many standard errors beyond the margin.
Z_THRESHOLD = 2
# An AUC this high suggests a leak, unless a person has promoted a champion with a near-perfect one.
PERFECT_AUC = 0.995
NEAR_PERFECT_AUC = 0.97
# The share of a model's gain over the constant that another day's rows may take from it.
DRIFT = 1 / 3
# The variance of the difference between two sound models, as a share of that of one's gain over the constant.
SAME_ROWS_VARIANCE = 0.1


class HoldoutPredictions(NamedTuple):
    """The holdout's rows, with the challenger's predictions."""

    labels: torch.Tensor
    weights: torch.Tensor
    # From the challenger's weights before it learned the holdout.
    logits: torch.Tensor
    # From its final weights, for the holdout's first rows only.
    final_logits: torch.Tensor
    # The click rate of the window's other rows.
    base_rate: float


class ChampionMetrics(NamedTuple):
    """How the champion did on its own holdout, before it learned it."""

    metrics: Metrics
    # The share of the rows that the two holdouts have in common.
    holdout_overlap: float
    # True if there is no baseline, or if replaced rows may have harmed the baseline too.
    must_match: bool
    # Its metrics on the further labels that the gate judged, and that mean the same today.
    labels: Mapping[str, Metrics] = {}


class Baseline(NamedTuple):
    """The baseline that the challenger must match: a model that has not learned the holdout either."""

    logits: torch.Tensor
    name: str = "the champion"
    note: str = ""
    # How many standard errors of the difference the challenger may trail by, beyond the margin.
    slack: float = Z_THRESHOLD
    # For the further labels that it shares with the challenger.
    label_logits: Mapping[str, torch.Tensor] = {}


def judge(
    holdout: HoldoutPredictions,
    baseline: Baseline | None,
    settings: GateSettings,
    suspicion: str | None = None,
    champion: ChampionMetrics | None = None,
) -> GateDecision:
    """Decides whether the challenger may become the champion.

    Args:
        holdout: The labels, the weights and the challenger's logits.
        baseline: Without one, the challenger only has to beat a constant.
        settings: The `gate` section of the config.
        suspicion: A reason to have a person look, such as a new sign that a feature leaks the label.
        champion: How the champion did on its own holdout.
    """
    rules = Rules(holdout, baseline, champion, settings)
    decision = partial(GateDecision, metrics=rules.metrics, baseline_metrics=rules.baseline_metrics)
    if reason := rules.too_few_labels():
        return decision(passed=False, reason=reason, undecided=True)
    if reason := suspicion or rules.too_good():
        return decision(passed=False, reason=reason, suspicious=True)
    if (
        reason := rules.worse_than_baseline()
        or rules.no_better_than_constant()
        or rules.below_champion()
        or rules.miscalibrated()
        or rules.harmed_by_holdout()
    ):
        return decision(passed=False, reason=reason)
    matched = (
        ", and it matches the champion's score" if champion and champion.must_match and not baseline else ""
    )
    return decision(passed=True, reason=f"its logloss is {rules.loss:.4f}, and {rules.against}{matched}")


class Rules:
    """The rules for one label. Each returns its reason to refuse the challenger, or None.

    Args:
        z_threshold: How many standard errors beyond the margin a difference must be.
    """

    def __init__(
        self,
        holdout: HoldoutPredictions,
        baseline: Baseline | None,
        champion: ChampionMetrics | None,
        settings: GateSettings,
        z_threshold: float = Z_THRESHOLD,
    ) -> None:
        self._z_threshold = z_threshold
        self._holdout = holdout
        self._baseline = baseline
        self._champion = champion
        self._settings = settings
        self._labels = labels = holdout.labels.double()
        self._weights = holdout.weights.double() / holdout.weights.double().mean()
        self.metrics = metrics_of(holdout.logits, labels, self._weights)
        self.baseline_metrics = metrics_of(baseline.logits, labels, self._weights) if baseline else None
        self._losses = self._losses_of(holdout.logits)
        self._constant_losses = self._losses_of(torch.full_like(labels, holdout.base_rate).logit(1e-9))
        baseline_losses = self._losses_of(baseline.logits) if baseline else self._constant_losses
        self.loss = self._losses.mean().item()
        self._constant = self._constant_losses.mean().item()
        self._baseline_loss = baseline_losses.mean().item()
        self._paired_noise = _standard_error(self._losses - baseline_losses)
        self._entropy = self.metrics["normalized_entropy"] or 1
        self._champion_entropy = (champion and champion.metrics["normalized_entropy"]) or 1
        name, note = (baseline.name, baseline.note) if baseline else ("a constant", "")
        self.against = f"{name}'s {self._baseline_loss:.4f}{note}"

    def too_few_labels(self) -> str | None:
        """The holdout is too small to judge by."""
        minimum = self._settings.min_clicks
        for label, kind in ((1, "clicks"), (0, "rows without a click")):
            if (count := int(((self._labels == label) & (self._weights > 0)).sum())) < minimum:
                return f"the gate needs {minimum} {kind} (gate.min_clicks), and the holdout has {count}"
        return None

    def too_good(self) -> str | None:
        """The gain is so large that a leak is likelier."""
        trusted_ratio = 1 - self._settings.max_gain
        ending = "is too good to trust (gate.max_gain)"
        if (
            self._baseline
            and self.loss
            < trusted_ratio * min(self._baseline_loss, self._constant)
            - self._z_threshold * self._paired_noise
        ):
            return f"its logloss of {self.loss:.4f}, beside {self.against}, {ending}"
        noise = _standard_error(self._losses) / self._constant
        if (
            self._champion
            and self._entropy < trusted_ratio * min(self._champion_entropy, 1) - self._z_threshold * noise
        ):
            return (
                f"its normalized entropy of {self._entropy:.4f}, after {self._champion_entropy:.4f}, {ending}"
            )
        champion_auc = (self._champion and self._champion.metrics["auc"]) or 0
        if trusted_ratio and (self.metrics["auc"] or 0) >= PERFECT_AUC and champion_auc < NEAR_PERFECT_AUC:
            return f"its AUC of {self.metrics['auc']:.4f} {ending}"
        return None

    def worse_than_baseline(self) -> str | None:
        """The logloss trails the baseline's beyond the margin and noise."""
        margin = self._settings.margin * self._baseline_loss
        if (
            self._baseline
            and self.loss - self._baseline_loss > margin + self._baseline.slack * self._paired_noise
        ):
            return f"its logloss of {self.loss:.4f} is worse than {self.against}"
        return None

    def no_better_than_constant(self) -> str | None:
        """The logloss does not beat that of the base rate."""
        if not self.loss < self._constant:
            return f"its logloss of {self.loss:.4f} does not beat a constant's {self._constant:.4f}"
        return None

    def below_champion(self) -> str | None:
        """The normalized entropy trails the champion's on its own holdout, beyond noise and drift."""
        if not (self._champion and self._champion.must_match):
            return None
        other_rows = 1 - self._champion.holdout_overlap
        champion_entropy = self._champion_entropy
        noise = _standard_error(self._losses - self._constant_losses) / self._constant
        # Two holdouts differ by chance and by their days, and two models on the same rows differ a little too.
        allowed = max(
            self._z_threshold * noise * sqrt(2 * other_rows + SAME_ROWS_VARIANCE),
            DRIFT * other_rows * (1 - champion_entropy),
        )
        if self._entropy - champion_entropy <= self._settings.margin + allowed:
            return None
        return (
            f"its normalized entropy of {self._entropy:.4f} is worse than the champion's "
            f"{champion_entropy:.4f} on its own holdout"
        )

    def miscalibrated(self, positives: str = "clicks") -> str | None:
        """The predicted clicks are far from the real ones, and further than the baseline's."""
        labels = self._labels
        weights = self._weights
        # Uneven weights make the clicks count for fewer.
        clicks = (labels @ weights).square().div((labels @ weights.square()).clamp(min=1e-300)).item()
        allowed = log(self._settings.max_calibration_ratio) + (Z_THRESHOLD + 1) / sqrt(max(clicks, 1))
        # When the click rate shifts, both are off; keeping the one that is further off would not help.
        if _miscalibration(self.metrics) > max(allowed, _miscalibration(self.baseline_metrics)):
            return f"it predicts {self.metrics['calibration']:.2f} times the {positives} that there were"
        return None

    def harmed_by_holdout(self) -> str | None:
        """Learning the holdout made the final weights worse on it."""
        if not len(self._holdout.final_logits):
            return None
        before = self._losses[: len(self._holdout.final_logits)]
        after = self._losses_of(self._holdout.final_logits).mean()
        if after <= before.mean() * (1 + self._settings.margin) + self._z_threshold * _standard_error(before):
            return None
        return f"learning the holdout raised its logloss on it from {before.mean():.4f} to {after:.4f}"

    def _losses_of(self, logits: torch.Tensor) -> torch.Tensor:
        rows = slice(len(logits))
        return binary_cross_entropy_with_logits(
            logits.double(), self._labels[rows], self._weights[rows], reduction="none"
        )


def _standard_error(values: torch.Tensor) -> float:
    return values.std(correction=0).item() / sqrt(len(values))


def _miscalibration(metrics: Metrics | None) -> float:
    calibration = metrics["calibration"] if metrics else None
    return 0.0 if calibration is None else abs(log(max(calibration, 1e-12)))
