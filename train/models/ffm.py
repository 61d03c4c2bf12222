from collections.abc import Mapping
from typing import Any

import torch

from clickcross.train.layers import PAIRWISE, Crossing


class Model(Crossing):
    """Field-aware FM (Juan et al. 2016): logit = linear part + sum over i<j of <e_{i,j}, e_{j,i}>.

    A value's embedding holds a vector of `field_dim` for each field j that it meets.
    """

    rows_at_once = 256
    pace = PAIRWISE
    others: torch.Tensor

    @classmethod
    def width(cls, fields: int, options: Mapping[str, Any]) -> int:
        return int(fields * options["field_dim"])

    def __init__(self, fields: int, field_dim: int) -> None:
        super().__init__()
        others = 1 - torch.eye(fields)
        self.register_buffer("others", others[:, :, None].repeat(1, 1, field_dim), persistent=False)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        met = (
            embedded.detach().unflatten(2, self.others.shape[1:]).transpose(1, 2).contiguous() * self.others
        ).flatten(1)
        # This counts each pair twice, and its gradient, with one side held fixed, counts it once.
        twice = (embedded.flatten(1) * met).sum(1)
        return twice - twice.detach() / 2
