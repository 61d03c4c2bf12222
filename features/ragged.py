"""Ragged arrays: rows of different lengths, stored flat. Row i holds the items offsets[i]..offsets[i+1]."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

BAG_TYPE = pa.list_(pa.struct([("id", pa.int32()), ("weight", pa.float32())]))
# A bag whose weights are those of the mean. Without them it is written in half the time.
SEQUENCE_TYPE = pa.list_(pa.int32())


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Returns the offsets of rows with these lengths."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def offsets_in(lists: pa.Array) -> np.ndarray:
    """Returns the offsets of an Arrow list array's rows in `lists.flatten()`."""
    return offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())


def rows_of(offsets: np.ndarray) -> np.ndarray:
    """Returns each item's row."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def positions_of(offsets: np.ndarray) -> np.ndarray:
    """Returns each item's position in its row."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def mean_weights(offsets: np.ndarray) -> np.ndarray:
    """Returns for each item 1 over its row's length, as float32. No row may be empty."""
    lengths = np.diff(offsets)
    return np.repeat((1 / lengths).astype(np.float32), lengths)


def take(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets of just these rows, and the original position of each of their items."""
    lengths = offsets[rows + 1] - offsets[rows]
    taken = offsets_of(lengths)
    return taken, np.arange(taken[-1]) + np.repeat(offsets[rows] - taken[:-1], lengths)


def combinations(
    members: Sequence[np.ndarray | None],
) -> tuple[np.ndarray | None, Sequence[np.ndarray | slice]]:
    """Enumerates, row by row, every way to pick one item of each member. The last member varies fastest.

    Args:
        members: Each member's offsets, or None if it has one item in every row.

    Returns:
        The offsets of the combinations (None if every member's are), and for each member the items picked.
    """
    lengths = [np.diff(offsets) for offsets in members if offsets is not None]
    if not lengths:
        return None, [slice(None)] * len(members)
    combined = offsets_of(np.prod(lengths, axis=0))
    rows = rows_of(combined)
    rest = positions_of(combined)
    picks = []
    for offsets in reversed(members):
        if offsets is None:
            picks.append(rows)
        else:
            rest, position = np.divmod(rest, lengths.pop()[rows])
            picks.append(offsets[rows] + position)
    return combined, picks[::-1]


class Bag(NamedTuple):
    """A field with several weighted ids in each row, which the model pools into one."""

    offsets: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, column: pa.Array) -> "Bag":
        """Returns the bag in a column of `BAG_TYPE` or `SEQUENCE_TYPE`."""
        offsets = offsets_in(column)
        if column.type.value_type == SEQUENCE_TYPE.value_type:
            return cls(offsets, column.flatten().to_numpy(), mean_weights(offsets))
        return cls(offsets, *(part.to_numpy() for part in column.flatten().flatten()))

    @classmethod
    def joined(cls, bags: Sequence["Bag"]) -> "Bag":
        """Returns the rows of these bags, end to end."""
        offsets, ids, weights = zip(*bags, strict=True)
        lengths = np.concatenate([np.diff(part) for part in offsets])
        return cls(offsets_of(lengths), np.concatenate(ids), np.concatenate(weights))

    def take(self, rows: np.ndarray) -> "Bag":
        """Returns the rows at these positions."""
        offsets, items = take(self.offsets, rows)
        return Bag(offsets, self.ids[items], self.weights[items])

    def to_arrow(self) -> pa.Array:
        """Returns a column of `BAG_TYPE`."""
        items = pa.StructArray.from_arrays([self.ids, self.weights], fields=list(BAG_TYPE.value_type))
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), items)

    def ids_to_arrow(self) -> pa.Array:
        """Returns a column of `SEQUENCE_TYPE`."""
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), self.ids, SEQUENCE_TYPE)


NO_BAG = Bag(np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))
