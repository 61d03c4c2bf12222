from collections.abc import Sequence

import torch

from clickcross.train.layers import ALONE, Crossing, Deep, pair_places


class Model(Crossing):
    """Inner-product network (Qu et al. 2016): logit = MLP(x0, <e_i, e_j> for each pair of fields)."""

    rows_at_once = 1024
    linear_features = False
    pace = ALONE
    places: torch.Tensor

    def __init__(
        self,
        field_names: Sequence[str],
        embedding_dim: int,
        hidden: Sequence[int],
        pairs: Sequence[Sequence[str]] | None,
    ) -> None:
        super().__init__()
        left, right = pair_places(field_names, pairs)
        self.register_buffer("places", left * len(field_names) + right, persistent=False)
        self.deep = Deep(len(field_names) * embedding_dim + len(left), hidden)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.deep(torch.cat([embedded.flatten(1), self.products(embedded)], 1))

    def products(self, embedded: torch.Tensor) -> torch.Tensor:
        return (
            (embedded @ embedded.transpose(1, 2))
            .flatten(1)
            .gather(1, self.places.expand(embedded.shape[0], -1))
        )
