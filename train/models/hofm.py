from collections.abc import Mapping
from typing import Any

import torch

from clickcross.train.layers import PAIRWISE, Crossing


class Model(Crossing):
    """Higher-order FM (Blondel et al. 2016): logit = linear part + sum over m = 2..order of A_m.

    A_m, the ANOVA kernel, sums the element-wise product of every m fields. Each order has its own embeddings.
    """

    rows_at_once = 512
    pace = PAIRWISE

    @classmethod
    def width(cls, fields: int, options: Mapping[str, Any]) -> int:
        return int(options["embedding_dim"] * (options["order"] - 1))

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        self.dim = embedding_dim

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        kernels = [anova(own, order) for order, own in enumerate(embedded.split(self.dim, 2), 2)]
        return torch.cat(kernels, 1).sum(1)


def anova(embedded: torch.Tensor, order: int) -> torch.Tensor:
    """[rows, fields, dim] -> [rows, dim], by Newton's identities: m A_m = sum over t of ±A_{m-t} sum_i e_i^t."""
    power, sums = embedded, [embedded.sum(1)]
    for _ in range(order - 1):
        power = power * embedded
        sums.append(power.sum(1))
    kernels = [torch.ones_like(sums[0])]
    for m in range(1, order + 1):
        kernels.append(torch.stack([(-1) ** t * kernels[m - 1 - t] * sums[t] for t in range(m)]).sum(0) / m)
    return kernels[-1]
