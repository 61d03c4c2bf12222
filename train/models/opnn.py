from collections.abc import Sequence
from itertools import groupby

import torch
from torch import nn

from clickcross.train.layers import ALONE, Crossing, Deep, pair_places


class Model(Crossing):
    """Outer-product network (Qu et al. 2016): logit = MLP(x0, p).

    With `outer: sum`, p = s s^T for s = sum e_i. With `outer: kernel`, p holds e_i^T W_ij e_j for each pair.
    """

    rows_at_once = 512
    linear_features = False
    pace = ALONE

    def __init__(
        self,
        field_names: Sequence[str],
        embedding_dim: int,
        hidden: Sequence[int],
        outer: str,
        pairs: Sequence[Sequence[str]] | None,
    ) -> None:
        super().__init__()
        places = pair_places(field_names, pairs).T.tolist()
        self.partners = [
            (left, [right for _, right in own]) for left, own in groupby(places, lambda pair: pair[0])
        ]
        self.counts = [len(rights) for _, rights in self.partners]
        kernels = torch.randn(len(places), embedding_dim, embedding_dim) / embedding_dim**0.5
        self.kernels = nn.Parameter(kernels) if outer == "kernel" else None
        products = len(kernels) if outer == "kernel" else embedding_dim**2
        self.deep = Deep(len(field_names) * embedding_dim + products, hidden)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.deep(torch.cat([embedded.flatten(1), self.products(embedded)], 1))

    def products(self, embedded: torch.Tensor) -> torch.Tensor:
        if self.kernels is None:
            pooled = embedded.sum(1)
            return (pooled[:, :, None] * pooled[:, None]).flatten(1)
        # One field's pairs at a time stay in the cache; all of them at once would not.
        fields, products = embedded.unbind(1), []
        for (left, rights), kernels in zip(self.partners, self.kernels.split(self.counts), strict=True):
            mixed = fields[left] @ kernels
            products.append((mixed * torch.stack([fields[right] for right in rights])).sum(2))
        return torch.cat(products).T
