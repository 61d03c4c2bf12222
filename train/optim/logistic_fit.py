"""A quick logistic regression on rows in memory, for the priors and for the search for crosses.

It takes Newton steps one field at a time. Each field's weights have a Gaussian prior, whose std is the one under
which they are most likely (empirical Bayes; MacKay 1992, "Bayesian Interpolation").
"""

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from clickcross.common.kernels import kernel
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import SHAPES
from clickcross.train.data.standardize import moments_of, standardized

# Assumed where the sample says little, with the weight of one value.
DEFAULT_PRIOR_STD = 0.2
MIN_PRIOR_STD = 0.03
MAX_PRIOR_STD = 1.5
PRIOR_STEPS = 10
# A Newton step on a rare label can overshoot.
MAX_STEP = 1.5
# On the weights of numbers that are fitted jointly.
NUMBER_L2 = 10.0
NUMBER_STEPS = 5


class FieldTerm:
    """One field's term of the logit: a weight for each id."""

    def __init__(self, values: Items | torch.Tensor, rows: int) -> None:
        """`values` is each row's id, or its weighted items."""
        self._items = values if isinstance(values, Items) else None
        ids = values.ids if isinstance(values, Items) else values
        # A large table is renumbered to the ids that the sample has.
        self._ids = ids.unique(return_inverse=True)[1] if len(ids) and ids.max() > 2 * len(ids) else ids
        self._weights = torch.zeros(int(self._ids.max()) + 1 if len(ids) else 0)
        self.prior_std = DEFAULT_PRIOR_STD
        if self._items:
            # A row's items all move at once, so each one's curvature allows for the whole row's weight.
            sizes = self._items.weights.abs()
            self._leverage = sizes * torch.bincount(self._items.rows, sizes, rows)[self._items.rows]

    def newton_step(self, residuals: torch.Tensor, curvatures: torch.Tensor) -> torch.Tensor:
        """Updates the prior std and then the weights. Returns the change in each row's logit."""
        rows = len(residuals)
        items = self._items
        if items:
            residuals = residuals[items.rows] * items.weights
            curvatures = curvatures[items.rows] * self._leverage
        gradient, hessian = torch.from_numpy(
            _sums_by_id(self._ids.numpy(), residuals.numpy(), curvatures.numpy(), len(self._weights))
        )
        # The new weights solve (hessian + 1 / prior_std^2) w = target.
        target = gradient + hessian * self._weights
        step = self._step_toward(target, hessian)
        self._weights += step
        changes = step.index_select(0, self._ids)
        return torch.bincount(items.rows, changes * items.weights, rows).float() if items else changes

    def _step_toward(self, target: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
        """Updates the prior std, and returns each weight's step under it."""
        self.prior_std = _likeliest_prior_std(target.numpy(), hessian.numpy(), self.prior_std)
        return (
            (target / (hessian + self.prior_std**-2) - self._weights).nan_to_num().clamp(-MAX_STEP, MAX_STEP)
        )


@kernel
def _sums_by_id(ids: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray, size: int) -> np.ndarray:
    """Returns [2, size]: each id's sum of the residuals, and of the curvatures."""
    sums = np.zeros((size, 2), np.float32)
    for row in range(len(ids)):
        sums[np.uint64(ids[row]), 0] += residuals[row]
        sums[np.uint64(ids[row]), 1] += curvatures[row]
    return sums.T.copy()


@partial(kernel, error_model="numpy", fastmath={"reassoc"})
def _likeliest_prior_std(target: np.ndarray, hessian: np.ndarray, prior_std: float) -> float:
    """Returns the prior std after some of MacKay's fixed-point steps from this one."""
    for _ in range(PRIOR_STEPS):
        prior_precision = np.float32(1 / prior_std**2)
        sum_of_squares = np.float32(DEFAULT_PRIOR_STD**2)
        determined = np.float32(1)
        for index in range(len(target)):
            variance = np.float32(1) / (hessian[index] + prior_precision)
            sum_of_squares += (target[index] * variance) ** 2
            determined += hessian[index] * variance
        prior_std = np.sqrt(sum_of_squares / determined)
        # The first test also fails for NaN.
        prior_std = min(prior_std, MAX_PRIOR_STD) if prior_std > MIN_PRIOR_STD else MIN_PRIOR_STD
    return prior_std


class VectorTerm(FieldTerm):
    """A vector field's term: a weight for each standardized dimension, and one for missing."""

    def __init__(self, vectors: torch.Tensor) -> None:
        self._inputs = torch.cat([standardized(vectors, moments_of(vectors)), vectors[:, :1].isnan()], 1)
        self._weights = torch.zeros(self._inputs.shape[1])
        self.prior_std = DEFAULT_PRIOR_STD

    def newton_step(self, residuals: torch.Tensor, curvatures: torch.Tensor) -> torch.Tensor:
        hessian = curvatures.float() @ self._inputs.square()
        gradient = residuals.float() @ self._inputs
        step = self._step_toward(gradient + hessian * self._weights, hessian)
        # Dimensions that move together would overshoot, so the step's length is a Newton step of its own.
        changes = self._inputs @ step
        slope = (gradient - self._weights / self.prior_std**2) @ step
        curvature = curvatures.float() @ changes.square() + step @ step / self.prior_std**2
        length = (slope / curvature).nan_to_num(0).clamp(0, 1)
        self._weights += length * step
        return length * changes


class LogisticFit:
    """logit = bias + the sum of the terms. A row with a weight of 0 is predicted, but not learned."""

    def __init__(self, labels: torch.Tensor, weights: torch.Tensor, terms: Sequence[FieldTerm]) -> None:
        self._labels = labels
        self._weights = weights
        self._terms = terms
        self.logits = torch.full_like(labels, ((labels @ weights + 0.5) / (weights.sum() + 1)).logit().item())

    def derivatives(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each row's residual and curvature: minus the loss's first derivative, and its second."""
        predicted = self.logits.sigmoid()
        return self._weights * (self._labels - predicted), self._weights * predicted * (1 - predicted)

    def sweep(self, times: int, terms: Sequence[FieldTerm] = ()) -> None:
        """Takes a Newton step on each of these terms in turn, by default on all of them."""
        for _ in range(times):
            for term in terms or self._terms:
                self.logits = self.logits + term.newton_step(*self.derivatives())

    def fit_numbers(self, numbers: torch.Tensor) -> None:
        """Adds a weighted sum of numbers [count, rows] to the logits, which then stays fixed.

        The weights are fitted jointly, since numbers that are much alike would take hundreds of sweeps.
        """
        numbers = torch.cat([numbers, torch.ones_like(numbers[:1])])
        weights = torch.zeros(len(numbers), dtype=torch.float64)
        for _ in range(NUMBER_STEPS):
            residuals, curvatures = self.derivatives()
            gradient = (numbers @ residuals).double() - NUMBER_L2 * weights
            step = torch.linalg.solve(penalized_hessian(numbers, curvatures), gradient)
            change = step.float() @ numbers
            # A whole step can overshoot, as where clicks are rare.
            for share in (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 0):
                if self._loss(self.logits + share * change) <= self._loss(self.logits):
                    break
            self.logits = self.logits + share * change
            weights += share * step

    def _loss(self, logits: torch.Tensor) -> torch.Tensor:
        return binary_cross_entropy_with_logits(logits, self._labels, self._weights, reduction="sum")

    def with_terms(self, terms: Sequence[FieldTerm]) -> "LogisticFit":
        """Returns a copy with further terms, fitted to the residuals while the others stay fixed."""
        larger = copy(self)
        larger._terms = [*self._terms, *terms]
        larger.sweep(3, terms)
        return larger


def penalized_hessian(numbers: torch.Tensor, curvatures: torch.Tensor) -> torch.Tensor:
    """Returns the loss's second derivatives by the weights of numbers [count, rows], in float64."""
    hessian = NUMBER_L2 * torch.eye(len(numbers), dtype=torch.float64)
    # In parts, since a long sum in float32 would err by more than the L2.
    for part, roots in zip(numbers.split(8192, 1), curvatures.sqrt().split(8192), strict=True):
        scaled = part * roots
        hessian += scaled @ scaled.T
    return hessian


def field_terms(batches: Sequence[Features], skip: Collection[str] = ()) -> Iterator[tuple[str, FieldTerm]]:
    """Yields each field's name and its term over these batches' rows: in the order of `SHAPES`."""
    *starts, rows = accumulate((batch.rows for batch in batches), initial=0)
    layout = batches[0].layout
    for name in sorted(
        (name for name in layout if name not in skip), key=lambda name: SHAPES.index(layout[name][0])
    ):
        parts = [batch[name] for batch in batches]
        shape, _ = layout[name]
        if shape == "id":
            yield name, FieldTerm(torch.cat(parts), rows)
        elif shape == "vector":
            yield name, VectorTerm(torch.cat(parts))
        elif shape == "number":
            numbers = torch.cat(parts)
            yield (
                name,
                FieldTerm(Items(torch.arange(rows), numbers.isnan().int(), numbers.nan_to_num(1)), rows),
            )
        else:
            bags = [bag._replace(rows=bag.rows + start) for bag, start in zip(parts, starts, strict=True)]
            yield name, FieldTerm(Items(*map(torch.cat, zip(*bags, strict=True))), rows)
