"""The exact area under the ROC curve, with row weights. A tie counts as half."""

from collections.abc import Iterator

import numpy as np


def auc_with_influence(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the AUC, and how far each row moves it. Both classes must have some weight.

    The sum of the squared influences is DeLong's estimate of the AUC's variance.
    """
    positives, negatives = (weights * is_class / (weights @ is_class) for is_class in (labels, 1 - labels))
    negatives_below, positives_below = _weights_below(
        scores, np.zeros(len(scores), int), negatives, positives
    )
    positives_above = 1 - positives_below
    auc = float(positives @ negatives_below)
    return auc, positives * (negatives_below - auc) + negatives * (positives_above - auc)


def group_auc(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> float | None:
    """Returns GAUC: the mean of each group's AUC, weighted by the group's total weight.

    Only groups with rows of both classes count. Returns None if there is no such group.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    positives = np.bincount(groups, weights * labels)
    negatives = np.bincount(groups, weights * (1 - labels))
    pairs = positives * negatives
    is_defined = pairs > 0
    if not is_defined.any():
        return None
    (negatives_below,) = _weights_below(scores, groups, weights * (1 - labels))
    ordered = np.bincount(groups, weights * labels * negatives_below)
    aucs = ordered[is_defined] / pairs[is_defined]
    return float(np.average(aucs, weights=(positives + negatives)[is_defined]))


def _weights_below(scores: np.ndarray, groups: np.ndarray, *weightings: np.ndarray) -> Iterator[np.ndarray]:
    """Yields for each row the weight of its group's rows with a lower score, plus half that of its ties.

    There is one result for each weighting. They share the sort, which takes most of the time.
    """
    order = np.lexsort((scores, groups))
    starts_group = np.diff(groups[order], prepend=-1) != 0
    runs = np.cumsum(starts_group | (np.diff(scores[order], prepend=np.nan) != 0)) - 1
    first_runs = runs[starts_group][np.cumsum(starts_group) - 1]
    for weights in weightings:
        tied = np.bincount(runs, weights[order])
        before = np.cumsum(tied) - tied
        below = np.empty(len(scores))
        below[order] = before[runs] + tied[runs] / 2 - before[first_runs]
        yield below
