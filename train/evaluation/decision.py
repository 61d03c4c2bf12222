"""The gate's decision, as a bundle stores it. Nothing here imports torch."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class LabelDecision(BaseModel):
    """How a challenger did on one label beside the click."""

    # False if the holdout had too few positives to tell. The label then passes.
    judged: bool
    passed: bool
    reason: str
    # With `rows` and `positives`, on the holdout's rows in which the label is known.
    metrics: dict[str, int | float | None]
    # None unless the baseline predicts this label too.
    baseline_metrics: dict[str, int | float | None] | None
    calibration_curve: list[tuple[float, float]]

    @property
    def summary(self) -> dict[str, Any]:
        """The metrics and the verdict side by side, as results show them."""
        return {**self.metrics, "judged": self.judged, "passed": self.passed, "gate": self.reason}


class GateDecision(BaseModel):
    """Whether a challenger passed the gate, and why."""

    # An alias is the key in stored bundles.
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    passed: bool
    reason: str
    # Whether it looks too good to be true, so that a person must decide.
    suspicious: bool = False
    # Whether the holdout had too few clicks to tell.
    undecided: bool = False
    # The challenger's and its baseline's, on the holdout, before either learned it.
    metrics: dict[str, float | None]
    baseline_metrics: dict[str, float | None] | None = Field(alias="champion_metrics")
    # The challenger's, by column and value.
    segments: dict[str, dict[str, dict[str, int | float | None]]] = {}
    # For each tenth of the holdout, by prediction: the mean prediction, and the click rate.
    calibration_curve: list[tuple[float, float]] = []
    labels: dict[str, LabelDecision] = Field({}, exclude_if=lambda labels: not labels)
