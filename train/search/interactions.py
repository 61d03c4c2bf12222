"""Finds the fields whose values interact in low rank, as users and items do under matrix factorisation.

Main effects say nothing of this: such a field may have none. So each pair of large fields gets a fit of rank one to
the residuals of a logistic regression, which is then tested on rows that the fit has not seen.
"""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from clickcross.features.encoding.cross_hash import Tokens, crossed
from clickcross.train.backends.cpu.kernels.search import rank_one_gain
from clickcross.train.optim.logistic_fit import LogisticFit
from clickcross.train.search.crosses import Names, determines, map_candidates

# A field with fewer values has rows enough for each to learn its interactions under any prior.
MIN_VALUES = 32
MIN_ROWS_PER_VALUE = 3
# The fields with the most values are tried.
MAX_FIELDS = 12
TESTED_ONE_IN = 5
# A pair must lower the summed logloss by this much, which is five standard errors; and by this share of the curvature.
MIN_GAIN = 12.5
MIN_RELATIVE_GAIN = 0.004


def interacting_fields(
    ids: Mapping[str, np.ndarray], fit: LogisticFit, sampled_share: float
) -> dict[str, float]:
    """Returns each field that interacts with another, with the rows for each value of the sparser of the two.

    Args:
        ids: Each id field's column, over the rows of `fit`.
        sampled_share: The share of an epoch's rows that these are.
    """
    residuals, curvatures = (part.numpy() for part in fit.derivatives())
    rows = len(residuals)
    values = {name: int(np.count_nonzero(np.bincount(column))) for name, column in ids.items()}
    large = [name for name in ids if MIN_VALUES <= values[name] <= rows / MIN_ROWS_PER_VALUE]
    large = sorted(large, key=lambda name: -values[name])[:MAX_FIELDS]
    dense_ids = {
        name: (np.cumsum(np.bincount(ids[name]) > 0, dtype=np.int32) - 1)[ids[name]] for name in large
    }
    min_gain = max(MIN_GAIN, MIN_RELATIVE_GAIN * curvatures.sum() / TESTED_ONE_IN)

    def gain(pair: Names) -> float:
        start = np.random.default_rng(0).standard_normal(values[pair[1]], np.float32)
        left, right = (dense_ids[name] for name in pair)
        # Whole cells are set aside, since a cell that repeats is a matter for crosses and counts.
        cells = crossed("", [Tokens(side.astype(np.uint64)) for side in (left, right)]).hashes
        return rank_one_gain(left, right, residuals, curvatures, cells % TESTED_ONE_IN == 0, start)

    def is_determined(name: str, by: str) -> bool:
        return by != name and determines(dense_ids[by], dense_ids[name], values[by])

    pairs = list(combinations(large, 2))
    gains = dict(zip(pairs, map_candidates("Estimating priors", gain, pairs), strict=True))
    found: dict[str, float] = {}
    for pair in sorted(pairs, key=lambda pair: -gains[pair]):
        # A user's town seems to interact as the user does, and would only add weights to overfit with.
        if gains[pair] >= min_gain and not any(is_determined(name, by) for name in pair for by in found):
            found = dict.fromkeys(pair, rows / sampled_share / values[pair[0]]) | found
    return found
