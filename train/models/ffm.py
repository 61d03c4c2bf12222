from collections.abc import Mapping
from typing import Any

import torch

from clickcross.train.layers import PAIRWISE, Crossing


class Model(Crossing):
    """Field-aware FM (Juan et al. 2016): logit = linear part + sum over i<j of <e_{i,j}, e_{j,i}>.

    A value's embedding holds a vector of `field_dim` for each field j that it meets.
    """

    pace = PAIRWISE

    @classmethod
    def width(cls, fields: int, options: Mapping[str, Any]) -> int:
        return int(fields * options["field_dim"])

    def __init__(self, fields: int, field_dim: int) -> None:
        super().__init__()
        self.shape = fields, field_dim

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        vectors = embedded.unflatten(2, self.shape)
        own = vectors.diagonal(dim1=1, dim2=2)
        return ((vectors * vectors.transpose(1, 2)).sum((1, 2, 3)) - (own * own).sum((1, 2))) / 2
