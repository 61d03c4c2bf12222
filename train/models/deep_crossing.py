from collections.abc import Sequence

import torch
from torch import nn

from clickcross.train.layers import ALONE, Crossing, Linear, Logit, Mlp


class Model(Crossing):
    """Deep Crossing (Shan et al. 2016): logit = x_L . v, where x_{l+1} = ReLU(W'_l ReLU(W_l x_l + b_l) + b'_l + x_l).

    There is one residual unit for each entry of `hidden`, which is its inner width.
    """

    linear_features = False
    pace = ALONE

    def __init__(self, fields: int, embedding_dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        width = fields * embedding_dim
        self.units = nn.ModuleList(
            nn.Sequential(Mlp(width, [inner]), Linear(inner, width)) for inner in hidden
        )
        self.logit = Logit(width)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        x = embedded.flatten(1)
        for unit in self.units:
            x = (unit(x) + x).relu_()
        return self.logit(x)
