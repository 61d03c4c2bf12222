"""The optimizer of an embedding table. A step touches only the rows in the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

INITIAL_SQUARES = 1.0
# The stored tensors that have an entry for each row of a table.
ROW_STATE = ("weight", "squares", "touched_at")


class AdagradSettings(NamedTuple):
    """A table's learning rate and L2, for a field with a prior std of 1."""

    learning_rate: float
    l2: float


class RowAdagrad:
    """Row-wise Adagrad on the summed loss, with lazy L2: a row pays it when it is next touched.

    For a row with gradient g, in a field with prior std s and rate factor f, last touched `elapsed` epochs ago:

        squares += mean(g^2)
        step = learning_rate rate_scale f s / sqrt(squares)
        w = (w - step g) / (1 + step elapsed l2 / s^2)

    Over an epoch every row pays its L2 once, as it would under a penalty on the whole table.
    """

    def __init__(self, weight: torch.Tensor, settings: AdagradSettings, starts: Sequence[int] = (0,)) -> None:
        """`starts` has the first row of each field."""
        self.weight = weight
        self.settings = settings
        self.starts = torch.tensor(starts, device=weight.device)
        self.prior_stds = weight.new_ones(len(starts))
        self.rate_factors = weight.new_ones(len(starts))
        # The schedule's factor. A tensor, so that a CUDA graph sees it change.
        self.rate_scale = weight.new_ones(())
        self.squares = weight.new_full((len(weight),), INITIAL_SQUARES)
        self.touched_at = weight.new_zeros(len(weight), dtype=torch.float64)
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    def state(self) -> dict[str, torch.Tensor]:
        """Returns every tensor that it changes besides the weights, by the name under which it is stored."""
        return {
            "squares": self.squares,
            "touched_at": self.touched_at,
            "spreads": self.prior_stds,
            "rate_factors": self.rate_factors,
        }

    def field_rates(self) -> torch.Tensor:
        """Returns each field's learning rate at this point of the schedule."""
        return self.settings.learning_rate * self.prior_stds * self.rate_factors * self.rate_scale

    def lookup(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns a copy of these rows of the table."""
        return self.weight.index_select(0, rows)

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        """Adds gradients for the next step. A row may repeat."""
        self._pending.append((rows, grads))

    def _pop_pending(self) -> tuple[torch.Tensor, torch.Tensor]:
        pending = self._pending
        self._pending = []
        rows, grads = pending[0] if len(pending) == 1 else map(torch.cat, zip(*pending, strict=True))
        return rows, grads.contiguous()

    def step(self, now: torch.Tensor) -> None:
        """Applies the pending gradients. `now` is the time in epochs, in float64 on the table's device."""
        # No shape depends on the data, so a GPU need not report to the host: every repeat of a row writes the same.
        # The sums are in a fixed order, without which ranks would drift apart.
        rows, grads = self._pop_pending()
        if not len(rows):
            return
        rows, order = rows.long().sort(stable=True)
        runs = (rows != torch.cat([rows[:1], rows[:-1]])).cumsum(0)
        lengths = torch.zeros_like(runs).index_add_(0, runs, torch.ones_like(runs))
        grads = torch.segment_reduce(grads[order], "sum", lengths=lengths, unsafe=True)[runs]
        squares = self.squares[rows] + grads.square().mean(1)
        fields = torch.searchsorted(self.starts, rows, right=True) - 1
        prior_stds = self.prior_stds[fields]
        step = self.field_rates()[fields] * squares.rsqrt()
        shrink = 1 + step * self.settings.l2 / prior_stds.square() * (now - self.touched_at[rows]).float()
        self.weight.index_copy_(0, rows, (self.weight[rows] - step[:, None] * grads) / shrink[:, None])
        self.squares.index_copy_(0, rows, squares)
        self.touched_at.index_copy_(0, rows, now.expand(len(rows)))
