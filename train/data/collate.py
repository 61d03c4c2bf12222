"""From encoded columns to tensors. The stream and the scorer share this code."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from clickcross.features.encoding.encoded import Field, Vectors
from clickcross.features.encoding.matrices import items_of, matrix_of
from clickcross.features.ragged import Bag
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import Layout


def collate(
    layout: Layout,
    chunks: Sequence[Sequence[Field]],
    edges: Sequence[int],
    destinations: np.ndarray | None = None,
    mapper: Callable[..., Iterable[Any]] = map,
) -> list[Features]:
    """Concatenates chunks of rows, permutes the rows, and splits them into batches.

    Args:
        chunks: Each holds a column for every field, in the layout's order.
        edges: The first row of each batch, and then the number of rows.
        destinations: Each row's position after the permutation. By default rows stay in order.
        mapper: Runs the work for each chunk, for example on a thread pool.
    """
    ids, numbers = (matrix_of(chunks, dtype, destinations, mapper) for dtype in (np.int32, np.float32))
    bags = [Bag.joined(columns) for columns in zip(*chunks, strict=True) if isinstance(columns[0], Bag)]
    if bags and destinations is not None:
        sources = np.empty_like(destinations)
        sources[destinations] = np.arange(len(destinations))
        bags = [bag.take(sources) for bag in bags]
    vectors = [
        _placed(parts, destinations) for parts in zip(*chunks, strict=True) if isinstance(parts[0], Vectors)
    ]
    return [
        Features(
            layout,
            torch.from_numpy(ids[start:stop]),
            torch.from_numpy(numbers[start:stop]) if numbers.shape[1] else None,
            tuple(Items(*map(torch.from_numpy, items_of(bag, start, stop))) for bag in bags),
            tuple(matrix[start:stop] for matrix in vectors),
        )
        for start, stop in pairwise(edges)
    ]


def _placed(parts: Sequence[Vectors], destinations: np.ndarray | None) -> torch.Tensor:
    """Returns the parts' rows at their destinations, with one copy."""
    edges = list(accumulate(map(len, parts), initial=0))
    matrix = np.empty((edges[-1], parts[0].matrix.shape[1]), np.float32)
    for part, (start, stop) in zip(parts, pairwise(edges), strict=True):
        matrix[slice(start, stop) if destinations is None else destinations[start:stop]] = part.matrix
    return torch.from_numpy(matrix)
