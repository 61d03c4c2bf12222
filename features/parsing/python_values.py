"""Converts a caller's Python values to Arrow columns. A value's text never depends on the values beside it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.common.parquet import single_array
from clickcross.features.parsing.values import NO_TEXTS, as_json, as_text

SCALARS = {str, int, float, bool}
# What Arrow raises for values that it cannot convert.
UNFIT = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


class ListColumns(Mapping[str, pa.Array]):
    """Columns that stay Python lists until they are read, since most are converted together with others."""

    def __init__(self, lists: Mapping[str, Sequence[Any]]) -> None:
        self.lists = lists
        self._arrays: dict[str, pa.Array] = {}
        # The columns that were found to hold only text.
        self.texts: set[str] = set()

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._arrays:
            self._arrays[name] = column_of(self.lists[name])
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.lists)

    def __len__(self) -> int:
        return len(self.lists)

    def values_of(self, names: Sequence[str]) -> list[Any]:
        """Returns these columns' values end to end."""
        values: list[Any] = []
        for name in names:
            values += self.lists[name]
        return values

    def join(self, names: Sequence[str]) -> pa.Array | None:
        """Returns these columns end to end, or None if a value is not a plain scalar."""
        values = self.values_of(names)
        if type(next((value for value in values if value is not None), None)) is str:
            # Arrow refuses any other value as text, so the usual case needs no check of each value's type.
            with suppress(*UNFIT):
                texts = column_of(pa.array(values, NO_TEXTS.type))
                self.texts.update(names)
                return texts
        types = _types_of(values)
        return _column_of_list(values, types) if types <= SCALARS else None


def column_of(values: Any) -> pa.Array:
    """Returns an Arrow array from a data frame's column or a list, even one that mixes numbers and text.

    Raises:
        InputError: It is not a column, or a value is of a type that cannot be scored.
    """
    if isinstance(values, list | tuple):
        return _column_of_list(values, _types_of(values))
    if isinstance(values, pa.ChunkedArray):
        return single_array(values)
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"A column must be a list of values, not {values!r}. Put a single record in a list.")
    if hasattr(values, "to_arrow"):
        # Arrow has no integers of 128 bits, which Polars makes of 64-bit hashes.
        return column_of(list(values) if "Int128" in str(getattr(values, "dtype", "")) else values.to_arrow())
    if str(getattr(values, "dtype", "object")) != "object":
        with suppress(pa.ArrowException):
            return column_of(pa.array(values, from_pandas=True))
    return column_of(list(values))


def holds_objects(column: Any) -> bool:
    """Returns whether a column is a list, or of dtype object, so that its values may differ in type."""
    return isinstance(column, list | tuple) or str(getattr(column, "dtype", "")) == "object"


def _types_of(values: Sequence[Any]) -> set[type]:
    return set(map(type, values)) - {NoneType}


def _column_of_list(values: Sequence[Any], types: set[type]) -> pa.Array:
    """Converts mixed values to text. Arrow would turn True into 1.0, and give every map all the maps' keys."""
    # A float among the others is often NaN, for missing.
    if (
        types <= {int, float}
        or types <= {str, float}
        or types in ({list, float}, {np.ndarray, float})
        or (len(types) == 1 and _are_alike(values, next(iter(types))))
    ):
        # Naming the type spares Arrow a pass to find it.
        arrow_type = NO_TEXTS.type if str in types else pa.int64() if types == {int} else None
        try:
            column = pa.array(values, arrow_type, from_pandas=types != {int})
            return column if isinstance(column, pa.Array) else column_of(column)
        except UNFIT:
            pass
    if types <= {str, int}:
        # Arrow has no integers beyond 64 bits. Half an emoji is read as it is in JSON Lines.
        texts = [value if value is None else str(value).encode(errors="replace") for value in values]
        return column_of(pa.array(texts, NO_TEXTS.type))
    positions = defaultdict[type, list[int]](list)
    for position, value in enumerate(values):
        positions[type(value)].append(position)
    parts = [_alike_as_text([values[position] for position in group]) for group in positions.values()]
    return pa.concat_arrays(parts).take(np.argsort(list(chain(*positions.values()))))


def _are_alike(values: Sequence[Any], value_type: type) -> bool:
    """Returns whether Arrow keeps each value as it is. It would unify the scales of decimals, and time zones."""
    if issubclass(value_type, datetime):
        return len({value.tzinfo for value in values if value is not None}) == 1
    return not issubclass(value_type, Mapping | Decimal)


def unambiguous(values: Sequence[Any]) -> list[Any]:
    """Returns the values with floats in exponent form. Under a decimal comma, the text 1.234 would mean 1234."""
    return [
        f"{value:.17e}" if isinstance(value, float | np.floating | Decimal) else value for value in values
    ]


def _alike_as_text(values: Sequence[Any]) -> pa.Array:
    if isinstance(values[0], Mapping | list | tuple | np.ndarray):
        return pa.array(list(map(as_json, values)))
    if _types_of(values) <= SCALARS:
        return as_text(column_of(values))
    try:
        # One by one, or decimals of different scales, and times in different zones, would be brought to one.
        return pa.concat_arrays([as_text(pa.array([value], from_pandas=True)) for value in values])
    except UNFIT:
        raise InputError(
            f"A value to score must be text, a number, a time or a list, not {values[0]!r}."
        ) from None
