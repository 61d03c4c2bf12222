"""The metrics of the labels beside the click."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from clickcross.common.labels import CLICK, UNKNOWN
from clickcross.train.evaluation.breakdowns import Scores, metrics_and_segments
from clickcross.train.evaluation.metrics import Metrics
from clickcross.train.settings import MetricSettings


class LabelScores(NamedTuple):
    """A model's scores of some rows, for the click and for the further labels."""

    clicks: Scores
    # For every row: the logits of the further labels that the model predicts, and each one's 1, 0 or `UNKNOWN`.
    logits: Mapping[str, torch.Tensor]
    values: Mapping[str, np.ndarray]

    @classmethod
    def concatenate(cls, parts: "list[LabelScores]") -> "LabelScores":
        """Returns all the parts' rows."""
        return cls(
            Scores.concatenate([part.clicks for part in parts]),
            {name: torch.cat([part.logits[name] for part in parts]) for name in parts[0].logits},
            {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values},
        )

    def by_label(self) -> dict[str, Scores]:
        """Returns the scores of each further label that the model predicts, on the rows in which it is known."""
        scores = {}
        for name, logits in self.logits.items():
            rows = np.flatnonzero(self.values[name] != UNKNOWN)
            scores[name] = Scores(
                logits[rows],
                torch.tensor(self.values[name][rows], dtype=torch.float32),
                self.clicks.weights[rows],
                {column: ids.take(rows) for column, ids in self.clicks.columns.items()},
            )
        return scores


def scores_by_label(
    clicks: Scores, label_logits: torch.Tensor, values: Mapping[str, np.ndarray]
) -> dict[str, Scores]:
    """Returns each further label's scores on the rows in which it is known.

    Args:
        clicks: The click's scores, which give the rows' weights and columns.
        label_logits: [rows, labels], the click first.
        values: Each further label's 1, 0 or `UNKNOWN`, in the order of the logits. The click's may come first.
    """
    names = [name for name in values if name != CLICK]
    return LabelScores(clicks, dict(zip(names, label_logits.T[1:], strict=True)), values).by_label()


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
