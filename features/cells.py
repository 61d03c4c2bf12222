"""A caller's Python values as Arrow columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.features.errors import InputError
from clickcross.features.values import NO_TEXTS, as_json, as_text

SCALARS = {str, int, float, bool}


class Cells(Mapping[str, pa.Array]):
    """Columns that stay lists until they are read, since most are read together with others."""

    def __init__(self, lists: Mapping[str, Sequence[Any]]) -> None:
        self.lists, self._read = lists, dict[str, pa.Array]()

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._read:
            self._read[name] = column_of(self.lists[name])
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.lists)

    def __len__(self) -> int:
        return len(self.lists)

    def joined(self, names: Sequence[str]) -> pa.Array | None:
        """These columns end to end, if every cell is a plain scalar."""
        cells = list[Any]()
        for name in names:
            cells += self.lists[name]
        if type(cells[0]) is str:
            # Arrow refuses any other cell as text, so the usual case needs no look at their types.
            with suppress(pa.ArrowException):
                return column_of(pa.array(cells, NO_TEXTS.type))
        kinds = _kinds_of(cells)
        return _column_of_cells(cells, kinds) if kinds <= SCALARS else None


def column_of(values: Any) -> pa.Array:
    """An Arrow array from a data frame's column or a list, even one that mixes numbers and text."""
    if isinstance(values, list | tuple):
        return _column_of_cells(values, _kinds_of(values))
    if isinstance(values, pa.ChunkedArray):
        # Combining copies even a single chunk.
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"A column must be a list of values, not {values!r}. Put a single record in a list.")
    if hasattr(values, "to_arrow"):
        return column_of(values.to_arrow())
    if str(getattr(values, "dtype", "object")) != "object":
        with suppress(pa.ArrowException):
            return column_of(pa.array(values, from_pandas=True))
    return column_of(list(values))


def _kinds_of(cells: Sequence[Any]) -> set[type]:
    return set(map(type, cells)) - {NoneType}


def _column_of_cells(cells: Sequence[Any], kinds: set[type]) -> pa.Array:
    """Given unlike cells, Arrow would turn True into 1.0. Given maps, it would give each a place for every key."""
    # A float among the others is often NaN, for missing.
    if (
        kinds <= {int, float}
        or kinds <= {str, float}
        or (len(kinds) == 1 and not issubclass(next(iter(kinds)), Mapping))
    ):
        # Naming the type spares Arrow a pass to find it.
        kind = NO_TEXTS.type if str in kinds else pa.int64() if kinds == {int} else None
        try:
            column = pa.array(cells, kind, from_pandas=kinds != {int})
            return column if isinstance(column, pa.Array) else column_of(column)
        except (pa.ArrowException, OverflowError):
            pass
    if kinds <= {str, int}:
        # Arrow has no integers beyond 64 bits.
        return pa.array([cell if cell is None else str(cell) for cell in cells], NO_TEXTS.type)
    places = defaultdict[type, list[int]](list)
    for at, cell in enumerate(cells):
        places[type(cell)].append(at)
    texts = [_alike_as_text([cells[at] for at in own]) for own in places.values()]
    return pa.concat_arrays(texts).take(np.argsort(list(chain(*places.values()))))


def _alike_as_text(cells: Sequence[Any]) -> pa.Array:
    if isinstance(cells[0], Mapping | list | tuple | np.ndarray):
        return pa.array(list(map(as_json, cells)))
    if _kinds_of(cells) <= SCALARS:
        return as_text(column_of(cells))
    # Decimals of different scales, or times in different zones, would be brought to one.
    return pa.concat_arrays([as_text(pa.array([cell], from_pandas=True)) for cell in cells])
