from collections.abc import Sequence

import torch

from clickcross.train.layers import PAIRWISE, Crossing, Deep, pairwise_products


class Model(Crossing):
    """DeepFM (Guo et al. 2017): logit = linear part + sum over i<j of <e_i, e_j> + MLP(x0), on shared embeddings."""

    pace = PAIRWISE

    def __init__(self, fields: int, embedding_dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.deep = Deep(fields * embedding_dim, hidden)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return pairwise_products(embedded) + self.deep(embedded.flatten(1))
