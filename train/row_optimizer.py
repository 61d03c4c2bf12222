"""The optimizer of an embedding table. A step touches, and ranks exchange, only the rows in the batch."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch

from clickcross.train.collectives import Group

INITIAL_SQUARES = 1.0


class RowRule(NamedTuple):
    rate: float
    l2: float


class RowAdagrad:
    """Row-wise Adagrad on the summed loss, with L2 that a row pays when it is next touched.

    For a row with gradient g, last touched `waited` epochs ago:
        squares += mean(g^2);  step = rate / sqrt(squares);  w = (w - step g) / (1 + step l2 waited)
    Over an epoch every row pays `l2` once, as it would under a penalty on the whole table.
    Each field's `rate` is multiplied by its spread, and its `l2` divided by the square of that.
    """

    def __init__(
        self, weight: torch.Tensor, rule: RowRule, group: Group, starts: Sequence[int] = (0,)
    ) -> None:
        """`starts` has the first row of each field."""
        self.starts = torch.tensor(starts, dtype=torch.int32, device=weight.device)
        self.spreads = weight.new_ones(len(starts))
        self.weight, self.rule, self.group = weight, rule, group
        self.squares = weight.new_full((len(weight),), INITIAL_SQUARES)
        self.touched_at = weight.new_zeros(len(weight), dtype=torch.float64)
        self.compiled = weight.is_cpu and find_spec("numba") is not None
        self._slots = torch.full((len(weight) if self.compiled else 0,), -1, dtype=torch.int32)

    def step(self, parts: Sequence[tuple[torch.Tensor, torch.Tensor]], now: float) -> None:
        """Takes what `summed_by_row` made of each part of a batch, and the time in epochs."""
        rows, grads = (
            parts[0] if len(parts) == 1 else self.summed_by_row(*map(torch.cat, zip(*parts, strict=True)))
        )
        if self.group.size > 1:
            # One exchange carries both: a gather only copies, so the gradients' bits travel as integers.
            packed = self.group.gather(torch.cat([rows[:, None], grads.view(torch.int32)], dim=1))
            rows, grads = packed[:, 0].contiguous(), packed[:, 1:].contiguous().view(torch.float32)
            rows, grads = self.summed_by_row(rows, grads)
        if self.compiled:
            from clickcross.train.row_kernels import adagrad

            tensors = self.weight, self.squares, self.touched_at, rows, grads, self.starts, self.spreads
            adagrad(*(tensor.numpy() for tensor in tensors), *map(float, self.rule), now)
            return
        squares = self.squares[rows] + grads.square().mean(1)
        spreads = self.spreads[torch.searchsorted(self.starts, rows, right=True) - 1]
        step = self.rule.rate * spreads * squares.rsqrt()
        shrink = 1 + step * self.rule.l2 / spreads.square() * (now - self.touched_at[rows]).float()
        self.weight[rows] = (self.weight[rows] - step[:, None] * grads) / shrink[:, None]
        self.squares[rows], self.touched_at[rows] = squares, now

    def summed_by_row(self, rows: torch.Tensor, grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Both ways add in a fixed order, without which ranks would drift apart."""
        if len(rows) == 0:
            return rows, grads
        if self.compiled:
            from clickcross.train.row_kernels import sum_by_row

            distinct, sums = sum_by_row(rows.numpy(), grads.contiguous().numpy(), self._slots.numpy())
            return torch.from_numpy(distinct), torch.from_numpy(sums)
        ordered, order = rows.sort(stable=True)
        distinct, lengths = ordered.unique_consecutive(return_counts=True)
        return distinct, torch.segment_reduce(grads[order], "sum", lengths=lengths, unsafe=True)
