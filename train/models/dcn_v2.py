from collections.abc import Sequence

import torch
from torch import nn

from clickcross.train.layers import ALONE, Crossing, Deep, Linear, Logit


class Model(Crossing):
    """DCN-V2 (Wang et al. 2021): x_{l+1} = x0 * (W_l x_l + b_l) + x_l, with W full, low-rank, or a mixture.

    Stacked, logit = MLP(x_L). Parallel, logit = x_L . v + MLP(x0).
    """

    linear_features = False
    pace = ALONE

    def __init__(
        self,
        fields: int,
        embedding_dim: int,
        hidden: Sequence[int],
        cross_layers: int,
        rank: int | str,
        experts: int,
        structure: str,
    ) -> None:
        super().__init__()
        width = fields * embedding_dim
        self.layers = nn.ModuleList(_layer(width, rank, experts) for _ in range(cross_layers))
        self.deep = Deep(width, hidden)
        self.logit = Logit(width) if structure == "parallel" else None

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        x0 = embedded.flatten(1)
        return self.logit(self.crossed(x0)) + self.deep(x0) if self.logit else self.deep(self.crossed(x0))

    def crossed(self, x0: torch.Tensor) -> torch.Tensor:
        x = x0
        for layer in self.layers:
            x = (x0 * layer(x).to(x.dtype)).add_(x)
        return x


def _layer(width: int, rank: int | str, experts: int) -> nn.Module:
    if isinstance(rank, str):
        return Linear(width, width)
    if experts == 1:
        return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
    return Mixture(width, rank, experts)


class Mixture(nn.Module):
    """sum over experts k of softmax(G x)_k U_k tanh(C_k tanh(V_k x)), plus b."""

    def __init__(self, width: int, rank: int, experts: int) -> None:
        super().__init__()
        self.gate = Linear(width, experts, bias=False)
        self.down, self.up = Linear(width, experts * rank, bias=False), Linear(experts * rank, width)
        self.inner = nn.Parameter(torch.randn(experts, rank, rank) / rank**0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        low = self.down(x).tanh().unflatten(1, self.inner.shape[:2])
        low = torch.einsum("bkr,ksr->bks", low, self.inner).tanh()
        return self.up((low * self.gate(x).softmax(1)[:, :, None]).flatten(1))
