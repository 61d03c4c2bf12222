import torch

from clickcross.train.layers import PAIRWISE, Crossing, pairwise_products


class Model(Crossing):
    """Factorization machine (Rendle 2010): logit = linear part + sum over i<j of <e_i, e_j>."""

    pace = PAIRWISE

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return pairwise_products(embedded)
