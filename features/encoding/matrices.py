"""Turns encoded fields, which are columns, into the row-major matrices that a network takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np

from clickcross.common.kernels import kernel
from clickcross.common.prefetch import prefetch
from clickcross.features import ragged
from clickcross.features.encoding.encoded import Encoded, Field
from clickcross.features.ragged import Bag

TILE_ROWS = 64
# More rows in one forward pass would push the activations out of the cache.
FORWARD_ROWS = 1024


class NetworkInputs(NamedTuple):
    """A batch of encoded rows, as a network takes it."""

    # [rows, id fields], and [rows, number fields] if there are any.
    ids: np.ndarray
    numbers: np.ndarray | None
    # For each bag, what `items_of` returns.
    bags: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]
    # For each vector field, [rows, dim].
    vectors: Sequence[np.ndarray] = ()


def network_inputs(encoded: Encoded, max_rows: int) -> Iterator[NetworkInputs]:
    """Yields the rows in order, in at least one batch of at most `max_rows`."""
    for start in range(0, max(encoded.rows, 1), max_rows):
        stop = min(start + max_rows, encoded.rows)
        yield NetworkInputs(
            encoded.ids[:, start:stop].T.copy(),
            encoded.numbers[:, start:stop].T.copy() if len(encoded.numbers) else None,
            [items_of(bag, start, stop) for bag in encoded.bags.values()],
            [field.matrix[start:stop] for field in encoded.vectors.values()],
        )


def matrix_of(
    parts: Sequence[Sequence[Field]],
    kind: type,
    places: np.ndarray | None = None,
    mapper: Callable[..., Iterable[Any]] = map,
) -> np.ndarray:
    """Returns the fields of one dtype as a matrix of rows by fields.

    Args:
        parts: Runs of rows, each with every field.
        kind: The dtype of the fields to take: int32 for ids, or float32 for numbers.
        places: Each row's position in the result. By default rows keep their order.
        mapper: A `map` with which to copy the parts, such as a thread pool's.
    """
    dtype: np.dtype = np.dtype(kind)
    wanted = [type(field) is np.ndarray and field.dtype == dtype for field in parts[0]]
    lengths = [len(part[0].offsets) - 1 if isinstance(part[0], Bag) else len(part[0]) for part in parts]
    width = wanted.count(True)
    matrix: np.ndarray = np.empty((sum(lengths), width), kind)

    def copy_part(part: Sequence[Field], stop: int, rows: int) -> None:
        columns = np.concatenate(list(compress(part, wanted))).reshape(width, rows)
        targets = np.arange(stop - rows, stop) if places is None else places[stop - rows : stop]
        _scatter(columns.view(np.int32), targets, matrix.view(np.int32))

    if width:
        list(mapper(copy_part, parts, accumulate(lengths), lengths))
    return matrix


def items_of(bag: Bag, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, id and weight of each item of the rows from `start` to `stop`."""
    items = slice(bag.offsets[start], bag.offsets[stop])
    return ragged.rows_of(bag.offsets[start : stop + 1]).astype(np.int32), bag.ids[items], bag.weights[items]


@kernel
def _scatter(columns: np.ndarray, places: np.ndarray, matrix: np.ndarray) -> None:
    """Transposes through a tile, since columns a power of two apart would evict one another from the cache."""
    width = len(columns)
    tile = np.empty((TILE_ROWS, width), np.int32)
    for start in range(0, len(places), TILE_ROWS):
        targets = places[start : start + TILE_ROWS]
        for row in range(len(targets)):
            for field in range(0, width + 15, 16):
                prefetch(matrix, targets[row] * width + min(field, width - 1))
        for field in range(width):
            column = columns[field, start:]
            for row in range(len(targets)):
                tile[row, field] = column[row]
        for row in range(len(targets)):
            target = np.uint64(targets[row])
            for field in range(width):
                matrix[target, field] = tile[row, field]
