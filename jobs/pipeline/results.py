"""The results of `ingest`, `features`, `train` and `run`. Their fields are those of `--json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clickcross.etl.ingest.run import IngestSummary
from clickcross.features.encoding.automatic import Addition
from clickcross.features.stats.label_counts import LabelTotals


@dataclass(frozen=True)
class IngestResult(IngestSummary):
    """What `ingest` did.

    Attributes:
        retracted: The files whose rows were removed.
        restored: The retracted files that were let in again.
        kept: The files whose stale rows `keep_old_rows` accepted.
        seconds: The time that it took.
    """

    retracted: list[str] = field(default_factory=list)
    restored: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FeaturesResult:
    """What the stages between ingest and training did.

    Attributes:
        encoding: The id of the current encoding.
        days: The days of the training window.
        left_out: Why each other day within the window's span is not used.
        rows_left_out: The rows of those days.
        rows_too_old: The rows of the days before the window.
        counted: The days that were counted.
        encoded: The days that were encoded.
        crossed: The days whose `cross_stats` were built.
        cut_values: How many of the window's values each feature lost to its `max_length`.
        seconds: The time of each stage.
        labels: The totals of each further label in the window's mature rows.
    """

    encoding: str
    days: list[str]
    left_out: dict[str, str]
    rows_left_out: int
    rows_too_old: int
    counted: list[str]
    encoded: list[str]
    crossed: list[str]
    cut_values: dict[str, int]
    seconds: dict[str, float]
    labels: dict[str, LabelTotals] = field(default_factory=dict)


@dataclass(frozen=True)
class RunResult:
    """What `train` or `run` did. If no model was due, it describes the champion.

    Attributes:
        model_id: The model's id.
        model: The name of its architecture.
        path: Its bundle.
        trained: False if the model existed already.
        mode: `full` or `warm`; `none` if no model was due.
        why: The reason for the mode.
        promoted: Whether the model is now the champion.
        passed: Whether it passed the gate.
        gate: The gate's reason.
        champion: The id of the champion.
        rows: The numbers of training, validation and holdout rows.
        holdout: `newest`, or `random` for logs without a time.
        holdout_clicks: The clicks in the holdout.
        metrics: The metrics on the holdout, from before the model learned it.
        auc_interval: The 95% confidence interval of that AUC.
        segments: The metrics for each column of `metrics.by` and each of its values.
        epochs: The epochs that early stopping kept.
        workers: The number of ranks.
        transport: How the ranks communicated.
        device: `cpu` or `cuda`.
        precision: `fp32` or `bf16`.
        rows_per_second: The speed of training.
        automatic: The crosses and counts that a search added to the model, with their gains.
        features: What the earlier stages did.
        ingest: What ingest did; None for `train`.
        seconds: The time of each stage.
        labels: For each further label: its `rows`, `positives` and metrics on the holdout, whether it was `judged`
            and `passed`, and the reason as `gate`.
    """

    model_id: str
    model: str
    path: Path
    trained: bool
    mode: str
    why: str
    promoted: bool
    passed: bool
    gate: str
    champion: str | None
    rows: dict[str, int]
    holdout: str
    holdout_clicks: int
    metrics: dict[str, float | None]
    auc_interval: tuple[float, float] | None
    segments: dict[str, dict[str, dict[str, int | float | None]]]
    epochs: int
    workers: int
    transport: str
    device: str
    precision: str
    rows_per_second: int
    automatic: list[Addition]
    features: FeaturesResult
    ingest: IngestResult | None
    seconds: dict[str, float]
    labels: dict[str, dict[str, Any]] = field(default_factory=dict)
