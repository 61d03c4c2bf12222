from collections.abc import Sequence

import torch
from torch import nn

from clickcross.train.layers import Crossing, Deep, Logit


class Model(Crossing):
    """xDeepFM (Lian et al. 2018): logit = linear part + MLP(x0) + v . (every CIN row, summed over its dim).

    The CIN's row h of layer k is X^k_h = sum over i, j of W^k_{h,i,j} X^{k-1}_i * e_j, with X^0 the embeddings.
    """

    rows_at_once = 512

    def __init__(
        self, fields: int, embedding_dim: int, hidden: Sequence[int], cin_layers: Sequence[int]
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList(
            torch.randn(rows, before, fields) / (before * fields) ** 0.5
            for before, rows in zip([fields, *cin_layers], cin_layers, strict=False)
        )
        self.logit = Logit(sum(cin_layers))
        self.deep = Deep(fields * embedding_dim, hidden)

    def forward(self, embedded: torch.Tensor) -> torch.Tensor:
        return self.logit(self.pooled_rows(embedded)) + self.deep(embedded.flatten(1))

    def pooled_rows(self, embedded: torch.Tensor) -> torch.Tensor:
        """[rows, fields, dim] -> [rows, sum(cin_layers)]. The products X_i * e_j, which are large, are never formed."""
        *inner, last = self.weights
        x = x0 = embedded.transpose(1, 2).contiguous()
        pooled = []
        for weight in inner:
            mixed = (x0 @ weight.flatten(0, 1).T).unflatten(2, weight.shape[:2])
            x = (mixed * x[:, :, None]).sum(3)
            pooled.append(x.sum(1))
        # Only the last layer's sums are needed, and those come from inner products.
        pooled.append((x.transpose(1, 2) @ x0).flatten(1) @ last.flatten(1).T)
        return torch.cat(pooled, 1)
