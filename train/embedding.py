"""One table that holds the rows of several fields."""

from collections.abc import Sequence

import torch
from torch import nn


class Embeddings(nn.Module):
    """The weights are a buffer, not a parameter: gradients stop at the rows that were looked up."""

    weight: torch.Tensor
    columns: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, columns: Sequence[int], sizes: Sequence[int], dim: int, scale: float) -> None:
        """`columns` says where in a batch each field is; `sizes` how many rows it has."""
        super().__init__()
        rows = sum(sizes)
        self.register_buffer(
            "weight", torch.randn(rows, dim).mul_(scale) if scale else torch.zeros(rows, dim)
        )
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64), persistent=False)
        self.register_buffer("offsets", torch.tensor([0, *sizes]).cumsum(0)[:-1].int(), persistent=False)

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.index_select(1, self.columns).add_(self.offsets)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """[batch, fields] -> [batch, fields, dim]."""
        return self.weight.index_select(0, rows.view(-1)).view(*rows.shape, self.weight.shape[1])
