"""Each field's prior std: how widely its values differ in their effect on the logit.

One L2 cannot suit every field, since users may differ ten times as much as browsers.
"""

from collections.abc import Collection, Sequence
from math import sqrt
from typing import TYPE_CHECKING, NamedTuple

import torch

from clickcross.train.data.batch import Batch

if TYPE_CHECKING:
    from clickcross.train.optim.logistic_fit import LogisticFit

SWEEPS = 6
# A value's weight learns from a row's own day and later ones, which its counts lack. Together they would count twice.
COUNTED_FACTOR = 0.25
# Low, since it sets their learning rate too, and counts are many and much alike.
DENSE_PRIOR_STD = 0.1
# The least prior std of the embeddings of a field with full support, and the most of any.
INTERACTION_PRIOR_STD = 0.3
MAX_EMBEDDING_PRIOR_STD = 0.5
FULL_SUPPORT_ROWS = 5000
SPARSE_ROWS = 40
# Beside a linear part and counts, embeddings have little left to learn, and would mostly memorise.
MAX_BESIDE_COUNTS = 0.1


class Priors(NamedTuple):
    """What a sample of the rows says of each field."""

    # The prior std of its linear weights.
    linear: dict[str, float]
    # For a field that interacts in low rank, the rows for each value of the sparser field of its pair.
    interacting: dict[str, float]

    @property
    def has_sparse_interaction(self) -> bool:
        return any(rows and InteractionRegime.of(rows).is_sparse for rows in self.interacting.values())


class InteractionRegime(NamedTuple):
    """How the embeddings of a field that interacts in low rank are trained, whatever the model."""

    prior_std: float
    # The factor on train.embedding_rate.
    rate_factor: float
    init_std: float
    is_sparse: bool

    @classmethod
    def of(cls, rows_per_value: float) -> "InteractionRegime":
        """Returns the regime that suits this many rows for each value."""
        # The noise that an embedding could fit grows with its rows, so the prior tightens: 0.5 at 12, 0.4 at 120.
        prior_std = round(min(max(0.64 * rows_per_value**-0.1, 0.35), 0.55), 2)
        if rows_per_value < SPARSE_ROWS:
            # From a small start the strongest directions grow first, so early stopping also chooses the rank.
            return cls(prior_std, rate_factor=2.5, init_std=0.005, is_sparse=True)
        return cls(prior_std, rate_factor=5, init_std=0.04, is_sparse=False)


def fit_main_effects(
    batches: Sequence[Batch], dense: Collection[str] = (), counted: Collection[str] = ()
) -> tuple["LogisticFit", dict[str, float]]:
    """Returns a logistic regression on these rows, and each field's prior std in it.

    The `dense` numbers are fitted first, so that an id's prior is that of what its counts leave unexplained.
    """
    # It needs Numba, which the training loop can do without.
    from clickcross.train.optim.logistic_fit import LogisticFit, field_terms

    labels = torch.cat([batch.clicks for batch in batches])
    weights = torch.cat(
        [torch.ones_like(batch.clicks) if batch.weights is None else batch.weights for batch in batches]
    )
    terms = dict(field_terms([batch.features for batch in batches], skip=dense))
    fit = LogisticFit(labels, weights, list(terms.values()))
    if dense:
        columns = [torch.cat([batch.features[name] for batch in batches]) for name in dense]
        fit.fit_numbers(torch.stack(columns).nan_to_num_(0))
    fit.sweep(SWEEPS)
    prior_stds = {
        name: round(term.prior_std * (COUNTED_FACTOR if name in counted else 1), 2)
        for name, term in terms.items()
    }
    return fit, prior_stds | dict.fromkeys(dense, DENSE_PRIOR_STD)


def interaction_support(rows_per_value: float) -> float:
    """Returns, from 0 to 1, how far a field has enough rows to learn its interactions."""
    return min(1.0, sqrt(rows_per_value / FULL_SUPPORT_ROWS))


def embedding_prior_std(prior_std: float, support: float) -> float:
    """Returns the prior std of a field's embeddings, given that of its linear weights.

    A field with no effect of its own may still interact, so one with enough rows gets a floor.
    """
    return max(min(prior_std, MAX_EMBEDDING_PRIOR_STD), INTERACTION_PRIOR_STD * support)
