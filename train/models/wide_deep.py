from collections.abc import Sequence

import torch

from clickcross.train.layers import Crossing, Logit, Mlp


class Model(Crossing):
    """Wide & Deep (Cheng et al. 2016): logit = linear part + MLP(x0), trained jointly.

    x0 is the embeddings end to end, [rows, fields * dim].
    """

    def __init__(self, fields: int, embedding_dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.mlp = Mlp(fields * embedding_dim, hidden)
        self.logit = Logit(hidden[-1])

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.logit(self.mlp(embedded.flatten(1)))
