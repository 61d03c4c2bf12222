from collections.abc import Sequence

import torch
from torch import nn

from clickcross.train.layers import ALONE, Crossing, Deep, pair_places


class Model(Crossing):
    """Outer-product network (Qu et al. 2016): logit = MLP(x0, p).

    With `outer: sum`, p = s s^T for s = sum e_i. With `outer: kernel`, p holds e_i^T W_ij e_j for each pair.
    """

    linear_features = False
    pace = ALONE
    places: torch.Tensor

    def __init__(
        self,
        field_names: Sequence[str],
        embedding_dim: int,
        hidden: Sequence[int],
        outer: str,
        pairs: Sequence[Sequence[str]] | None,
    ) -> None:
        super().__init__()
        self.register_buffer("places", pair_places(field_names, pairs), persistent=False)
        kernels = torch.randn(self.places.shape[1], embedding_dim, embedding_dim) / embedding_dim**0.5
        self.kernels = nn.Parameter(kernels) if outer == "kernel" else None
        products = len(kernels) if outer == "kernel" else embedding_dim**2
        self.deep = Deep(len(field_names) * embedding_dim + products, hidden)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.deep(torch.cat([embedded.flatten(1), self.products(embedded)], 1))

    def products(self, embedded: torch.Tensor) -> torch.Tensor:
        if self.kernels is None:
            pooled = embedded.sum(1)
            return (pooled[:, :, None] * pooled[:, None]).flatten(1)
        by_field = embedded.transpose(0, 1).contiguous()
        left, right = (by_field.index_select(0, own) for own in self.places)
        return (left @ self.kernels * right).sum(2).T
