"""Parses a column with a vector of floats in each row: native lists, delimited text, or printed lists."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.features import ragged
from clickcross.features.parsing.lists import NUMPY_SCALAR
from clickcross.features.parsing.numbers import floats_of, plain_numbers, says_missing
from clickcross.features.parsing.values import (
    NO_TEXT,
    NO_TEXTS,
    Values,
    as_json,
    as_text,
    bytes_of,
    flags_of,
    is_list,
)

MIN_DIM, MAX_DIM = 2, 4096
# A larger number counts as infinite. This leaves room for sums in float32.
MAX_MAGNITUDE = 1e30
EXAMPLE_LENGTH = 40
# Numbers of these types become the same float32 with or without their text.
NATIVE_TYPES = (pa.float32(), pa.float64(), pa.int8(), pa.int16(), pa.int32(), pa.int64())

SEPARATORS = b",;|^\x01\x02\"'"
AS_SPACES = bytes.maketrans(SEPARATORS, b" " * len(SEPARATORS))
# Only the outer brackets go, so that a nested or a sparse vector is not taken for a plain one.
OUTER = " \t\r\n[]{}"
# A tuple, or a call such as array([...], dtype=float32).
CALL = r"(?s)^\s*\w*\((.*?)(?:,\s*\w+=.*)?\)\s*$"
ELISION = r"\d[.,]*\s+\.\.\.,?\s+-?\d"


class Numbers(NamedTuple):
    """The items of some lists, end to end."""

    offsets: np.ndarray
    # NaN where an item is missing or unreadable.
    values: np.ndarray
    # The positions of the unreadable items, and their texts.
    unreadable: np.ndarray = np.empty(0, np.int64)
    texts: pa.Array = NO_TEXTS


def read_vectors(column: pa.Array, dim: int, null: Sequence[str] = ()) -> Values:
    """Returns each row's vector, for `matrix_in`. One that is empty or all NaN is missing.

    A vector of another length, or with an item that is no finite number, is missing too. `unreadable` describes each.

    Args:
        column: Lists, or texts that spell them.
        dim: The length that a vector must have.
        null: The texts that stand for a missing value.

    Raises:
        InputError: A vector was printed with `...` in place of its middle.
    """
    if pa.types.is_dictionary(column.type) and not pa.types.is_nested(column.type.value_type):
        column, codes, *_ = Values.of(column)
    else:
        codes = np.arange(len(column))
    numbers = read_numbers(column, null)
    lengths = np.diff(numbers.offsets)
    is_good = lengths == dim
    whole = numbers.values if (is_good | (lengths == 0)).all() else numbers.values[is_good.repeat(lengths)]
    whole = whole.reshape(-1, dim)
    is_finite = (np.abs(whole) <= MAX_MAGNITUDE).all(axis=1)
    is_good[is_good] = is_finite
    if is_good.all():
        return Values(_as_lists(whole.astype(np.float32, copy=False)), codes)
    matrix = np.full((len(lengths), dim), np.nan, np.float32)
    matrix[is_good] = whole[is_finite]
    faults = _faults(numbers, np.flatnonzero(~is_good & (lengths > 0)), dim)
    return Values(_as_lists(matrix), codes, unreadable=faults.take(codes).drop_null())


def holds_vectors(values: Values) -> bool:
    """Returns whether the values came from `read_vectors`."""
    return pa.types.is_fixed_size_list(values.distinct.type)


def matrix_in(values: Values) -> np.ndarray:
    """Returns the result of `read_vectors` as float32 [rows, dim]. A missing vector is all NaN."""
    return values.distinct.flatten().to_numpy().reshape(-1, values.distinct.type.list_size)[values.codes]


def read_numbers(column: pa.Array, null: Sequence[str] = ()) -> Numbers:
    """Returns the items of a column that `read_vectors` takes, whatever their number. It raises the same error."""
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    if is_list(column.type) and column.type.value_type in NATIVE_TYPES:
        items = column.flatten().to_numpy(zero_copy_only=False)
        return Numbers(ragged.offsets_in(column), items if items.dtype.kind == "f" else items + 0.0)
    lists = as_text(column)
    if lists.type != pa.list_(pa.string()):
        if pa.types.is_nested(lists.type):
            lists = pa.array([as_json(value) if value else None for value in lists.tolist()], pa.string())
        lists = _split(lists, null)
    texts = lists.flatten()
    if (values := plain_numbers(texts)) is not None:
        return Numbers(ragged.offsets_in(lists), values)
    texts = pc.utf8_trim_whitespace(texts)
    floats = floats_of(texts)
    unreadable = np.flatnonzero(flags_of(floats.is_null()) & ~says_missing(texts))
    values = floats.to_numpy(zero_copy_only=False)
    return Numbers(ragged.offsets_in(lists), values, unreadable, texts.take(unreadable))


def row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns the inner product of each row of two matrices, in float64."""
    return np.multiply(left, right, dtype=np.float64).sum(axis=1)


def norms_of(matrix: np.ndarray) -> np.ndarray:
    """Returns the Euclidean norm of each row, in float64."""
    return np.sqrt(row_products(matrix, matrix))


def _as_lists(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])


def _split(texts: pa.Array, null: Sequence[str]) -> pa.Array:
    raw = bytes_of(texts)
    if b"..." in raw and pc.match_substring_regex(texts, ELISION).true_count:
        raise InputError(
            "a vector has '...' in place of its middle, as NumPy prints an array of over 1,000 numbers. "
            "Those numbers are lost: write vectors as Parquet lists, or with json.dumps(array.tolist())."
        )
    if null:
        texts = pc.if_else(pc.is_in(texts, pa.array(null)), NO_TEXT, texts)
    if b"(" in raw:
        texts = pc.replace_substring_regex(
            pc.replace_substring_regex(texts, NUMPY_SCALAR, r"\1"), CALL, r"\1"
        )
    # Splitting by a pattern would take several times as long as all the rest.
    spaced = pa.py_buffer(bytes_of(texts).translate(AS_SPACES))
    texts = pa.Array.from_buffers(texts.type, len(texts), [*texts.buffers()[:2], spaced], offset=texts.offset)
    texts = pc.ascii_trim(texts, OUTER)
    return pc.ascii_split_whitespace(pc.if_else(pc.equal(texts, ""), NO_TEXT, texts))


def _faults(numbers: Numbers, suspects: np.ndarray, dim: int) -> pa.Array:
    """Returns for each list what is wrong with it, or null. The texts recur, so that counting them takes no room."""
    faults: list[str | None] = [None] * (len(numbers.offsets) - 1)
    starts = numbers.offsets[suspects]
    firsts = np.searchsorted(numbers.unreadable, starts)
    for row, start, stop, first in zip(suspects, starts, numbers.offsets[suspects + 1], firsts, strict=True):
        values = numbers.values[start:stop]
        if first < len(numbers.unreadable) and numbers.unreadable[first] < stop:
            text = numbers.texts[first].as_py()[:EXAMPLE_LENGTH]
            faults[row] = text if len(values) == 1 else f"[..., {text}, ...]"
        elif len(values) == dim and not np.isnan(values).all():
            faults[row] = f"[..., {'nan' if np.isnan(values).any() else 'inf'}, ...]"
        elif not np.isnan(values).all():
            faults[row] = f"[{len(values):,} number{'s' if len(values) > 1 else ''}]"
    return pa.array(faults, pa.string())
