"""From encoded fields to the loop's inputs. The stream and the scorer both come through here."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from clickcross.features import ragged
from clickcross.features.encoding import Field
from clickcross.features.ragged import Bag
from clickcross.train.batch import Inputs, Items


def inputs_of(
    parts: Sequence[Sequence[Field]], edges: Sequence[int], places: np.ndarray | None = None
) -> list[Inputs]:
    """Joins the parts' rows, moves each to its place, and cuts them at the edges. A part has every field."""
    ids, numbers = (_matrix(parts, kind, edges[-1], places) for kind in (np.int32, np.float32))
    bags = [Bag.joined(own) for own in zip(*parts, strict=True) if isinstance(own[0], Bag)]
    if bags and places is not None:
        sources = np.empty_like(places)
        sources[places] = np.arange(len(places))
        bags = [bag.take(sources) for bag in bags]
    return [
        Inputs(
            ids[start:stop],
            numbers[start:stop] if numbers.shape[1] else None,
            tuple(_items(bag, start, stop) for bag in bags),
        )
        for start, stop in pairwise(edges)
    ]


def _matrix(
    parts: Sequence[Sequence[Field]], kind: type, rows: int, places: np.ndarray | None
) -> torch.Tensor:
    wanted = [at for at, field in enumerate(parts[0]) if not isinstance(field, Bag) and field.dtype == kind]
    matrix: np.ndarray = np.empty((rows, len(wanted)), kind)
    start = 0
    for part in parts if wanted else ():
        own = np.stack([part[at] for at in wanted]).T
        span = slice(start, start + len(own))
        matrix[span if places is None else places[span]], start = own, span.stop
    return torch.from_numpy(matrix)


def _items(bag: Bag, start: int, stop: int) -> Items:
    items = slice(bag.offsets[start], bag.offsets[stop])
    rows = ragged.rows_of(bag.offsets[start : stop + 1]).astype(np.int32)
    return Items(*map(torch.from_numpy, (rows, bag.ids[items], bag.weights[items])))
