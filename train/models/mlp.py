from collections.abc import Sequence

import torch

from clickcross.train.layers import ALONE, Crossing, Deep


class Model(Crossing):
    """logit = MLP(x0): the control that says whether explicit crossing pays at all.

    x0 is the embeddings end to end, [rows, fields * dim].
    """

    linear_features = False
    pace = ALONE

    def __init__(self, fields: int, embedding_dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.deep = Deep(fields * embedding_dim, hidden)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.deep(embedded.flatten(1))
