"""The metrics of the labels beside the click."""

from collections.abc import Mapping

import numpy as np
import torch

from clickcross.features.encoding.labels import CLICK, UNKNOWN
from clickcross.train.evaluation.breakdowns import Scores, metrics_and_segments
from clickcross.train.evaluation.metrics import Metrics
from clickcross.train.settings import MetricSettings


def scores_by_label(
    clicks: Scores, label_logits: torch.Tensor, values: Mapping[str, np.ndarray]
) -> dict[str, Scores]:
    """Returns each further label's scores on the rows in which it is known.

    Args:
        clicks: The click's scores, which give the rows' weights and columns.
        label_logits: [rows, labels], the click first.
        values: Each further label's 1, 0 or `UNKNOWN`, in the order of the logits. The click's may come first.
    """
    scores = {}
    for index, name in enumerate((name for name in values if name != CLICK), 1):
        rows = np.flatnonzero(values[name] != UNKNOWN)
        scores[name] = Scores(
            label_logits[rows, index],
            torch.tensor(values[name][rows], dtype=torch.float32),
            clicks.weights[rows],
            {column: ids.take(rows) for column, ids in clicks.columns.items()},
        )
    return scores


def metrics_by_label(scores: Mapping[str, Scores], settings: MetricSettings) -> dict[str, Metrics]:
    """Returns each label's `rows`, `positives` and metrics, from what `scores_by_label` gives."""
    overall = settings.model_copy(update={"by": []})
    return {
        name: {
            "rows": len(label.labels),
            "positives": int(label.labels.count_nonzero()),
            **metrics_and_segments(label, overall)[0],
        }
        for name, label in scores.items()
    }
