"""One table that holds the rows of several fields."""

from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import nn

from clickcross.train.batch import Inputs

SHAPES = ("id", "number", "bag")


class Fields(NamedTuple):
    """Each field's number of ids, in batch order; the shape of those that are not one id; and the crosses."""

    sizes: Mapping[str, int]
    shapes: Mapping[str, str] = {}
    crosses: Collection[str] = ()

    def of_shape(self, shape: str) -> list[str]:
        return [name for name in self.sizes if self.shapes.get(name, "id") == shape]


class Embeddings(nn.Module):
    """The weights are a buffer, not a parameter: gradients stop at the rows that were looked up.

    A number multiplies its field's first row, or takes the second if it is missing. A bag is a weighted sum.
    """

    weight: torch.Tensor
    id_columns: torch.Tensor
    number_columns: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, fields: Fields, chosen: Collection[str], dim: int, scale: float) -> None:
        super().__init__()
        by_shape = [fields.of_shape(shape) for shape in SHAPES]
        # In the order of the table and of the result.
        self.names = [name for names in by_shape for name in names if name in chosen]
        ids, numbers, self._bags = ([at for at, name in enumerate(own) if name in chosen] for own in by_shape)
        *self.starts, rows = accumulate((fields.sizes[name] for name in self.names), initial=0)
        self.register_buffer(
            "weight", torch.randn(rows, dim).mul_(scale) if scale else torch.zeros(rows, dim)
        )
        self.register_buffer("id_columns", torch.tensor(ids, dtype=torch.int64), persistent=False)
        self.register_buffer("number_columns", torch.tensor(numbers, dtype=torch.int64), persistent=False)
        self.register_buffer("offsets", torch.tensor(self.starts, dtype=torch.int32), persistent=False)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self.pooled(self.weight.index_select(0, self.rows_of(inputs)), inputs)

    def rows_of(self, inputs: Inputs) -> torch.Tensor:
        """Every table row that the inputs use, flat."""
        ids = inputs.ids.index_select(1, self.id_columns)
        if (numbers := self._numbers(inputs)) is not None:
            ids = torch.cat([ids, numbers.isnan().int()], 1)
        single = len(self.names) - len(self._bags)
        rows = (ids + self.offsets[:single]).view(-1)
        bags = [
            inputs.bags[at].ids + start for at, start in zip(self._bags, self.starts[single:], strict=True)
        ]
        return torch.cat([rows, *bags]) if bags else rows

    def pooled(self, looked_up: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """From the weights of `rows_of` to [rows, fields, dim]."""
        count, dim, single = inputs.ids.shape[0], looked_up.shape[1], len(self.names) - len(self._bags)
        bags = [inputs.bags[at] for at in self._bags]
        own, *pooled = (
            looked_up.split([count * single, *(bag.ids.shape[0] for bag in bags)]) if bags else [looked_up]
        )
        embedded = own.view(count, single, dim)
        if (numbers := self._numbers(inputs)) is not None:
            factors = nn.functional.pad(numbers.nan_to_num(1.0), (len(self.id_columns), 0), value=1.0)
            embedded = embedded * factors[:, :, None]
        sums = [
            items.new_zeros(count, dim).index_add_(0, bag.rows, items * bag.weights[:, None])[:, None]
            for items, bag in zip(pooled, bags, strict=True)
        ]
        return torch.cat([embedded, *sums], 1) if bags else embedded

    def _numbers(self, inputs: Inputs) -> torch.Tensor | None:
        if inputs.numbers is None or not len(self.number_columns):
            return None
        return inputs.numbers.index_select(1, self.number_columns)
