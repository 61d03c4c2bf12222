"""What the models share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import nn


class Crossing(nn.Module):
    """The part of a model that works on embeddings: [rows, fields, dim] -> [rows]."""

    # Whether features are embedded at all.
    embeds: ClassVar[bool] = True
    # Whether each feature also has a weight in the linear part. Explicit crosses always do.
    linear_features: ClassVar[bool] = True


class Mlp(nn.Sequential):
    """[rows, inputs] -> [rows, hidden[-1]], with a ReLU after every layer."""

    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        layers = ((nn.Linear(*sizes), nn.ReLU(inplace=True)) for sizes in pairwise([inputs, *hidden]))
        super().__init__(*(module for layer in layers for module in layer))


class Logit(nn.Linear):
    """[rows, inputs] -> [rows], in fp32 under any autocast: bf16 would round away small differences."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x.float() @ self.weight[0]
