"""Encoded rows: what a model gets for each feature and cross."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.features.encoding.cross_hash import Tokens
from clickcross.features.kinds.base import Shape
from clickcross.features.ragged import Bag

# An encoded feature or cross: int32 ids, float32 numbers with NaN for missing, or a bag.
Field = np.ndarray | Bag


def joined_field(parts: Sequence[Any]) -> Field:
    """Returns the rows of one field's parts, end to end."""
    return Bag.joined(parts) if isinstance(parts[0], Bag) else np.concatenate(parts)


@dataclass(slots=True)
class Encoded:
    """The result of `Encoding.encode`. The fields of one shape lie together, in the order of `Spec.fields`."""

    # Each field's shape, and its index among the fields of that shape.
    layout: Mapping[str, tuple[Shape, int]]
    # int32 [id fields, rows] and float32 [number fields, rows].
    ids: np.ndarray
    numbers: np.ndarray
    bags: dict[str, Bag]
    # The fields that came from a context alone, and so are the same in every row.
    shared: Collection[str] = ()
    # For each feature whose lists were truncated to `max_length`, the number of items dropped.
    truncated: dict[str, int] = field(default_factory=dict)
    # Each feature's texts that should have been numbers, and count as missing.
    unreadable: dict[str, pa.Array] = field(default_factory=dict)
    # The bucket ids of the numbers that `bucketed` named.
    bucket_ids: dict[str, np.ndarray] = field(default_factory=dict)
    # The hashes by which a history counts the values of its members, and of the features that `keyed` named.
    key_hashes: dict[str, Tokens] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.ids.shape[1]

    def __getitem__(self, name: str) -> Field:
        shape, index = self.layout[name]
        if shape == "bag":
            return self.bags[name]
        return (self.ids if shape == "id" else self.numbers)[index]

    @property
    def fields(self) -> dict[str, Field]:
        """Each field, in the order of `Spec.fields`."""
        return {name: self[name] for name in self.layout}

    def to_arrow(self) -> dict[str, pa.Array]:
        """Returns each field as its column in the `features` table."""
        return {
            name: values.to_arrow() if isinstance(values, Bag) else pa.array(values, from_pandas=True)
            for name, values in self.fields.items()
        }
