"""Detects ids that lost their spelling by arriving as numbers, booleans or times: 007, 1.50, a 19th digit, t."""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.numbers import floats_of
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.times import as_timestamps
from clickcross.features.parsing.times.strptime import strptime
from clickcross.features.parsing.values import NO_TEXT, as_booleans, as_text, canonical_ids

# The types that lose a spelling, under their names in Python and in Arrow.
LOSSY: dict[object, pa.DataType] = {
    **dict.fromkeys([int, np.int64, np.int32, pa.int64()], pa.int64()),
    **dict.fromkeys([float, np.float64, pa.float64()], pa.float64()),
    **dict.fromkeys([np.float32, pa.float32()], pa.float32()),
    **dict.fromkeys([bool, np.bool_, pa.bool_()], pa.bool_()),
    **{pa.timestamp(unit): pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")},
    datetime: pa.timestamp("us"),
}
TIME_FORMATS = ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%d")


class LostSpelling(NamedTuple):
    """A vocabulary text that a typed value may have stood for."""

    text: str
    # Whether the typed value's own spelling is in the vocabulary too, so that it may well be meant.
    is_ambiguous: bool


class TypedIds:
    """Checks the id columns of rows to score against the vocabularies."""

    def __init__(self, encoding: Encoding, warn: Callable[[str, str], None]) -> None:
        """`warn` is called with a column, and what may be wrong with it."""
        self._encoding = encoding
        self._warn = warn
        self._lost = cache(self._find_lost)
        self._at_risk = lru_cache(256)(self._find_at_risk)
        self._columns = {
            name: column
            for name, feature in encoding.spec.features.items()
            if feature.shape == "id" and (column := feature.id_column(name)) is not None
        }
        self._column_names = set(self._columns.values())

    def require_faithful(self, raw: RawRows) -> None:
        """Raises `InputError` for a value that is not in the vocabulary, but is the typed form of a text that is.

        Columns that the rows lack are skipped.
        """
        if not isinstance(columns := raw.columns, ListColumns):
            for name, column in self._columns.items():
                if column in columns:
                    self._check_array(name, columns[column], column in raw.typed)
            return
        if not (typed := frozenset(self._column_names.intersection(columns.lists) - columns.texts)):
            return
        for value_type in set(map(type, chain.from_iterable(map(columns.lists.__getitem__, typed)))):
            for name, lost in self._at_risk(typed, value_type):
                values = columns.lists[self._columns[name]]
                self._check(name, (value for value in values if type(value) is value_type), lost)

    def _find_at_risk(
        self, columns: frozenset[str], value_type: type
    ) -> list[tuple[str, dict[Any, LostSpelling]]]:
        """Returns the features of these columns that lose some spelling as this type, with what they lose."""
        # pandas has a subclass of its own.
        lossy = LOSSY.get(datetime if issubclass(value_type, datetime) else value_type)
        names = [name for name, column in self._columns.items() if lossy and column in columns]
        return [(name, lost) for name in names if (lost := self._lost(name, lossy))]

    def _check_array(self, name: str, column: pa.Array, was_typed: bool) -> None:
        data_type = pa.int64() if pa.types.is_integer(column.type) else column.type
        if was_typed and data_type == pa.string():
            # JSON's numbers are text by now, and texts such as 007 may be among them. Long ones kept their digits.
            texts = column.unique()
            numbers = floats_of(texts)
            was_number = pc.equal(canonical_ids(as_text(numbers)), canonical_ids(texts))
            column = numbers.filter(pc.and_(was_number, pc.less(pc.abs(numbers), 2.0**53)))
            data_type = pa.float64()
        if (
            pa.types.is_primitive(data_type)
            and data_type in LOSSY
            and (lost := self._lost(name, LOSSY[data_type]))
        ):
            values = column.unique()
            if data_type == pa.timestamp("ns"):
                # Without pandas, Python has no nanoseconds. No text in `lost` has any.
                values = values.filter(pc.equal(pc.nanosecond(values), 0))
            self._check(name, values.tolist(), lost)

    def _check(self, name: str, values: Iterable[Any], lost: dict[Any, LostSpelling]) -> None:
        for value in lost.keys() & values:
            came_as = "times" if isinstance(value, datetime) else "numbers"
            remedy = "as with dtype=str in pandas"
            if isinstance(value, bool | np.bool_):
                came_as = "booleans"
                remedy = "or train the feature with `boolean: true`"
            column = self._columns[name]
            text, is_ambiguous = lost[value]
            problem = f"came as {came_as}, but its ids are text: {value} may have been {text!r}."
            problem += f" Pass it as text, {remedy}."
            if not is_ambiguous:
                raise InputError(f"The column {column!r} {problem}")
            self._warn(column, problem)

    def _find_lost(self, name: str, data_type: pa.DataType) -> dict[Any, LostSpelling]:
        """Returns the values of this type that a vocabulary text converts to, but that convert back to another text."""
        vocabulary = self._encoding.vocabularies[name]
        values = _typed(vocabulary, data_type)
        spelled = canonical_ids(as_text(values))
        is_lost = pc.not_equal(spelled, vocabulary).fill_null(False)
        if not is_lost.true_count:
            return {}
        texts = vocabulary.filter(is_lost)
        ambiguous = pc.is_in(spelled.filter(is_lost), vocabulary)
        return {
            value: LostSpelling(text, is_ambiguous)
            for value, text, is_ambiguous in zip(
                values.filter(is_lost).tolist(), texts.tolist(), ambiguous.tolist(), strict=True
            )
        }


def _typed(texts: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Returns the texts converted to this type, with null where that fails."""
    if data_type == pa.bool_():
        return pc.index_in(as_booleans(texts), pa.array(["false", "true"])).cast(data_type)
    if pa.types.is_timestamp(data_type):
        return as_timestamps(strptime(texts, TIME_FORMATS, "UTC")[0]).cast(data_type, safe=False)
    if pa.types.is_floating(data_type):
        return pc.if_else(floats_of(texts).is_valid(), texts, NO_TEXT).cast(data_type)
    # Through decimals, since Arrow's integers refuse a plus sign, and fail on one that is too large.
    digits = pc.if_else(pc.match_substring_regex(texts, r"^[-+]?0*\d{1,19}$"), texts, NO_TEXT)
    whole = digits.cast(pa.decimal128(19))
    integers = whole.cast(data_type, safe=False)
    return pc.if_else(pc.equal(integers.cast(whole.type), whole), integers, None)
