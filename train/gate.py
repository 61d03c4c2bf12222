"""The gate: whether a challenger may take the champion's place."""

from math import log, sqrt
from typing import NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from clickcross.train.bundle import Verdict
from clickcross.train.metrics import Metrics, metrics_of
from clickcross.train.settings import GateSettings

# A challenger is refused only for a difference of this many standard errors beyond the margin.
SURE = 2


class Holdout(NamedTuple):
    labels: torch.Tensor
    weights: torch.Tensor
    # The challenger's logits, from before it learned these rows; and for the first of them, from after.
    evaluated: torch.Tensor
    finished: torch.Tensor
    # The click rate of the window's other rows.
    base_rate: float


def judge(holdout: Holdout, champion: torch.Tensor | Metrics | None, settings: GateSettings) -> Verdict:
    """`champion` is its logits for the same rows; or its metrics on them from before it learned them."""
    labels, weights = holdout.labels.double(), holdout.weights.double() / holdout.weights.double().mean()
    own = metrics_of(holdout.evaluated, labels, weights)
    theirs = metrics_of(champion, labels, weights) if isinstance(champion, torch.Tensor) else champion

    def losses_of(logits: torch.Tensor) -> torch.Tensor:
        return binary_cross_entropy_with_logits(
            logits.double(), labels[: len(logits)], weights[: len(logits)], reduction="none"
        )

    losses = losses_of(holdout.evaluated)
    loss, before, after = losses.mean().item(), losses[: len(holdout.finished)], losses_of(holdout.finished)

    def verdict(passed: bool, reason: str) -> Verdict:
        return Verdict(passed=passed, reason=reason, metrics=own, champion_metrics=theirs)

    if theirs is None:
        rival, name = (
            losses_of(torch.full_like(labels, holdout.base_rate).logit(1e-9)).mean().item(),
            "a constant",
        )
        if loss >= rival:
            return verdict(False, f"its logloss of {loss:.4f} does not beat {name}'s {rival:.4f}")
    else:
        rival, name = theirs["logloss"] or 0.0, "the champion"
        if isinstance(champion, torch.Tensor):
            noise = _standard_error(losses - losses_of(champion))
        else:
            # With no rows to pair, the challenger's own two states show how far two models differ by chance.
            noise = _standard_error(before - after) * sqrt(len(before) / len(losses))
        if loss - rival > settings.margin * rival + SURE * noise:
            return verdict(False, f"its logloss of {loss:.4f} is worse than {name}'s {rival:.4f}")

    # Uneven weights make the clicks count for fewer.
    clicks = (labels @ weights).square().div((labels @ weights.square()).clamp(min=1e-300)).item()
    allowed = log(settings.max_calibration_ratio) + (SURE + 1) / sqrt(max(clicks, 1))
    # When the click rate shifts, both are off; keeping the one that is further off would not help.
    if _miscalibration(own) > max(allowed, _miscalibration(theirs)):
        return verdict(False, f"it predicts {own['calibration']:.2f} times the clicks that there were")
    finished = after.mean().item()
    if not finished <= before.mean() * (1 + settings.margin) + SURE * _standard_error(before):
        return verdict(
            False, f"learning the holdout raised its logloss on it from {before.mean():.4f} to {finished:.4f}"
        )
    return verdict(True, f"its logloss is {loss:.4f}, and {name}'s {rival:.4f}")


def _standard_error(values: torch.Tensor) -> float:
    return values.std(correction=0).item() / sqrt(len(values))


def _miscalibration(metrics: Metrics | None) -> float:
    calibration = metrics["calibration"] if metrics else None
    return 0.0 if calibration is None else abs(log(max(calibration, 1e-12)))
