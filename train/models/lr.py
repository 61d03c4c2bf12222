from collections.abc import Mapping
from typing import Any

import torch

from clickcross.train.layers import Crossing


class Model(Crossing):
    """Logistic regression: logit = bias + a weight per value and per explicit cross.

    That is the network's linear part alone, so nothing is added here.
    """

    @classmethod
    def width(cls, fields: int, options: Mapping[str, Any]) -> int:
        return 0

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return embedded.new_zeros(embedded.shape[0])
