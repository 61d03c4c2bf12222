"""A batch of tensors: named features, named labels and row weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from clickcross.train.data.fields import Fields, Layout


class Items(NamedTuple):
    """A list feature, unpadded. Each tensor is [items], in order of row and then of the list."""

    # int32: the row that each item belongs to.
    rows: torch.Tensor
    # int32
    ids: torch.Tensor
    # float32
    weights: torch.Tensor

    def sliced(self, start: int, stop: int) -> "Items":
        """Returns the items of the rows start..stop, with those rows numbered from 0."""
        items = slice(*torch.searchsorted(self.rows, self.rows.new_tensor([start, stop])).tolist())
        return Items(self.rows[items] - start, self.ids[items], self.weights[items])


@dataclass(frozen=True, eq=False)
class Features(Mapping[str, torch.Tensor | Items]):
    """Each field by name: int32 ids [rows], float32 numbers [rows] with NaN for missing, `Items`, or vectors.

    Fields of one shape are stored side by side, so that a table can look all of them up at once.
    """

    layout: Layout
    # [rows, id fields]
    ids: torch.Tensor
    # [rows, number fields], or None if there are none.
    numbers: torch.Tensor | None = None
    bags: tuple[Items, ...] = ()
    # For each vector field, float32 [rows, dim]. A missing vector is all NaN.
    vectors: tuple[torch.Tensor, ...] = ()

    @classmethod
    def pack(cls, fields: Fields, values: Mapping[str, Any], rows: int) -> "Features":
        """Returns the features that hold these tensors, which are given by field."""
        ids = [values[name].int() for name in fields.of_shape("id")]
        numbers = [values[name].float() for name in fields.of_shape("number")]
        return cls(
            fields.layout,
            torch.stack(ids, 1) if ids else torch.empty(rows, 0, dtype=torch.int32),
            torch.stack(numbers, 1) if numbers else None,
            tuple(values[name] for name in fields.of_shape("bag")),
            tuple(values[name].float() for name in fields.of_shape("vector")),
        )

    def __getitem__(self, name: str) -> Any:
        shape, index = self.layout[name]
        if shape == "bag":
            return self.bags[index]
        if shape == "vector":
            return self.vectors[index]
        return (self.numbers if shape == "number" and self.numbers is not None else self.ids)[:, index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout)

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def rows(self) -> int:
        return self.ids.shape[0]


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows' features, labels and weights."""

    features: Features
    # float32 [rows], by name. The first is the click.
    labels: Mapping[str, torch.Tensor]
    # float32 [rows], or None if every row has a weight of 1.
    weights: torch.Tensor | None = None

    def __len__(self) -> int:
        return self.features.rows

    @property
    def clicks(self) -> torch.Tensor:
        """The first label."""
        return next(iter(self.labels.values()))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """Returns the batch on this device."""
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Returns the batch in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return self.map(torch.Tensor.pin_memory)

    def split(self, max_rows: int) -> Iterator["Batch"]:
        """Yields consecutive batches of up to this many rows."""
        if len(self) <= max_rows:
            yield self
            return
        for start in range(0, len(self), max_rows):
            yield self._sliced(start, start + max_rows)

    def map(self, change: Callable[[torch.Tensor], Any]) -> "Batch":
        """Returns the batch with `change` applied to every tensor."""
        return self.map_rows(change, lambda bag: Items(*map(change, bag)))

    def map_rows(
        self, change: Callable[[torch.Tensor], Any], change_bag: Callable[[Items], Items]
    ) -> "Batch":
        """Returns the batch with `change` applied to each tensor of rows, and `change_bag` to each list feature."""
        old = self.features
        features = Features(
            old.layout,
            change(old.ids),
            None if old.numbers is None else change(old.numbers),
            tuple(map(change_bag, old.bags)),
            tuple(map(change, old.vectors)),
        )
        labels = {name: change(label) for name, label in self.labels.items()}
        return Batch(features, labels, None if self.weights is None else change(self.weights))

    def tensors(self) -> list[torch.Tensor]:
        """Returns every tensor, in a fixed order."""
        tensors: list[torch.Tensor] = []
        self.map(tensors.append)
        return tensors

    def _sliced(self, start: int, stop: int) -> "Batch":
        return self.map_rows(lambda tensor: tensor[start:stop], lambda bag: bag.sliced(start, stop))
