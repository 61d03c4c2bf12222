"""Infers the type of a column of texts. `events` stores text, and analysts want numbers, booleans and times."""

from typing import Literal

import numpy as np
import pyarrow as pa

from clickcross.common.hashing import hash_texts, slices_of
from clickcross.common.kernels import kernel

ColumnType = Literal["integer", "number", "boolean", "date", "time", "text"]
# A bit for each type of value, so that the types found in many files combine by `or`.
INTEGER, FRACTION, BOOLEAN, DATE, TIME, TEXT = (1 << bit for bit in range(6))
TYPES: dict[int, ColumnType] = {
    INTEGER: "integer",
    FRACTION: "number",
    INTEGER | FRACTION: "number",
    BOOLEAN: "boolean",
    DATE: "date",
    TIME: "time",
    DATE | TIME: "time",
}
# With more, a whole number may not fit 64 bits.
MAX_DIGITS = 18
BOOLEANS = ["true", "True", "TRUE", "false", "False", "FALSE", "t", "f"]
# These say nothing of the type.
MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "null", "NULL", "None", "\\N"]
SPACE, PLUS, MINUS, DOT, ZERO, NINE, COLON, E, LOWER_CASE = b" +-.09:e "


def column_type(value_types: int) -> ColumnType:
    """Returns the type of a column whose values have these type bits."""
    return TYPES.get(value_types, "text")


def value_types(column: pa.Array, known: int = 0) -> int:
    """Returns the type bits of the column's values, together with those already `known`."""
    if known & TEXT or column.null_count == len(column):
        return known
    if not pa.types.is_string(column.type):
        return TEXT
    # Arrow allows a null to have bytes. If none has any, nulls read as empty texts and need not be dropped.
    if column.null_count and np.diff(slices_of(column)[0])[np.asarray(column.is_null())].any():
        column = column.drop_null()
    words = hash_texts(pa.array([*BOOLEANS, *MISSING]))
    others = np.empty(len(column), np.bool_)
    found = known | _numbers_and_times(*slices_of(column), others)
    if found & TEXT or not others.any():
        return found
    hashes = hash_texts(column.filter(others).drop_null())
    is_boolean = np.isin(hashes, words[: len(BOOLEANS)])
    if is_boolean.any():
        found |= BOOLEAN
    return found if np.isin(hashes, words).all() else found | TEXT


@kernel
def _numbers_and_times(offsets: np.ndarray, data: np.ndarray, others: np.ndarray) -> int:
    """Returns the type bits found, and marks in `others` the texts short enough to be a boolean or missing."""
    found = 0
    for row in range(len(others)):
        start, stop = offsets[row], offsets[row + 1]
        while start < stop and data[start] == SPACE:
            start += 1
        while start < stop and data[stop - 1] == SPACE:
            stop -= 1
        value_type = _type_of(data, start, stop) if start < stop else 0
        others[row] = value_type == TEXT
        if value_type != TEXT:
            found |= value_type
        elif stop - start > len("false"):
            return found | TEXT
    return found


@kernel
def _type_of(data: np.ndarray, start: int, stop: int) -> int:
    first = start + (data[start] == MINUS)
    end = _after_digits(data, first, stop)
    if end == start + 4 and stop >= start + 10 and data[end] == data[end + 3] == MINUS:
        if _after_digits(data, end + 1, stop) != end + 3 or _after_digits(data, end + 4, stop) != end + 6:
            return TEXT
        return (
            DATE if stop == start + 10 else TIME if stop >= start + 16 and data[start + 13] == COLON else TEXT
        )
    # 007 is an id, which a number would not keep.
    if not 0 < end - first <= MAX_DIGITS or (data[first] == ZERO and end > first + 1):
        return TEXT
    found = INTEGER
    if end < stop and data[end] == DOT:
        dot = end
        end = _after_digits(data, dot + 1, stop)
        found = INTEGER if end == dot + 2 and data[dot + 1] == ZERO else FRACTION
    if end + 1 < stop and data[end] | LOWER_CASE == E:
        sign = data[end + 1] in (PLUS, MINUS)
        # 12e45 is more likely a hash.
        if sign or data[first + 1] == DOT:
            found = FRACTION
            end = _after_digits(data, end + 1 + sign, stop)
    return found if end == stop else TEXT


@kernel
def _after_digits(data: np.ndarray, position: int, stop: int) -> int:
    while position < stop and ZERO <= data[position] <= NINE:
        position += 1
    return position
