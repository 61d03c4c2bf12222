"""Encoded rows: what a model gets for each feature and cross."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.features.encoding.cross_hash import Tokens
from clickcross.features.kinds.base import Shape
from clickcross.features.parsing.values import flags_of
from clickcross.features.ragged import Bag, offsets_of

VECTOR_TYPE = pa.list_(pa.float32())


@dataclass(frozen=True, slots=True)
class Vectors:
    """A field with a fixed number of floats in each row."""

    # float32 [rows, dim]. A missing vector is all NaN.
    matrix: np.ndarray

    @classmethod
    def of(cls, column: pa.Array, dim: int) -> "Vectors":
        """Returns the vectors in a column of `VECTOR_TYPE`."""
        matrix = np.full((len(column), dim), np.nan, np.float32)
        matrix[flags_of(column.is_valid())] = column.flatten().to_numpy().reshape(-1, dim)
        return cls(matrix)

    @classmethod
    def joined(cls, parts: Sequence["Vectors"]) -> "Vectors":
        """Returns the rows of these parts, end to end."""
        return cls(np.concatenate([part.matrix for part in parts]))

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: np.ndarray) -> "Vectors":
        """Returns the rows at these positions."""
        return Vectors(self.matrix[rows])

    def to_arrow(self) -> pa.Array:
        """Returns a column of `VECTOR_TYPE`, with null for missing."""
        is_present = ~np.isnan(self.matrix[:, 0])
        offsets = pa.array(offsets_of(is_present * self.matrix.shape[1]), pa.int32())
        return pa.ListArray.from_arrays(offsets, self.matrix[is_present].ravel(), mask=pa.array(~is_present))


# An encoded feature or cross: int32 ids, float32 numbers with NaN for missing, a bag, or vectors.
Field = np.ndarray | Bag | Vectors


def joined_field(parts: Sequence[Any]) -> Field:
    """Returns the rows of one field's parts, end to end."""
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else parts[0].joined(parts)


@dataclass(slots=True)
class Encoded:
    """The result of `Encoding.encode`. The fields of one shape lie together, in the order of `Spec.fields`."""

    # Each field's shape, and its index among the fields of that shape.
    layout: Mapping[str, tuple[Shape, int]]
    # int32 [id fields, rows] and float32 [number fields, rows].
    ids: np.ndarray
    numbers: np.ndarray
    bags: dict[str, Bag]
    vectors: dict[str, Vectors] = field(default_factory=dict)
    # The fields that came from a context alone, and so are the same in every row.
    shared: Collection[str] = ()
    # The bags that `features` stores without their weights.
    unweighted: Collection[str] = ()
    # For each feature whose lists were truncated to `max_length`, the number of items dropped.
    truncated: dict[str, int] = field(default_factory=dict)
    # Each feature's texts that it could not read, which count as missing.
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
        if shape == "vector":
            return self.vectors[name]
        return (self.ids if shape == "id" else self.numbers)[index]

    @property
    def fields(self) -> dict[str, Field]:
        """Each field, in the order of `Spec.fields`."""
        return {name: self[name] for name in self.layout}

    def to_arrow(self) -> dict[str, pa.Array]:
        """Returns each field as its column in the `features` table."""
        return {name: self._column_of(name) for name in self.layout}

    def _column_of(self, name: str) -> pa.Array:
        if name in self.unweighted:
            return self.bags[name].ids_to_arrow()
        values = self[name]
        return pa.array(values, from_pandas=True) if isinstance(values, np.ndarray) else values.to_arrow()
