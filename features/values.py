"""From a raw column to ids and numbers. Every value passes through text, so its file's type cannot matter."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.errors import InputError

BOOLEANS = ["True", "TRUE", "False", "FALSE"]
NO_NUMBER = ["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"]


def column_of(values: Any) -> pa.Array:
    """An Arrow array from a data frame's column or a list, even one that mixes numbers and text."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable | pa.Array | pa.ChunkedArray):
        raise InputError(f"A column must be a list of values, not {values!r}. Put a single record in a list.")
    try:
        column = (
            values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
        )
    except (pa.ArrowException, OverflowError):
        return pa.concat_arrays([_cell_as_text(value) for value in values])
    if isinstance(column, pa.ChunkedArray):
        # Combining copies even a single chunk.
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _cell_as_text(value: object) -> pa.Array:
    # Arrow has no integers beyond 64 bits.
    return as_text(pa.array([str(value) if type(value) is int else value], from_pandas=True))


def as_text(column: pa.Array) -> pa.Array:
    """The column as `events` stores it: scalars as text, NaN as null, lists and maps holding text."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_text(column.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType):
        return as_text(column.storage)
    if pa.types.is_floating(kind):
        return _floats_as_text(column)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.array(
            [None if raw is None else _bytes_as_text(raw) for raw in column.tolist()], pa.string()
        )
    return column.cast(text_type(kind))


def text_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_map(kind):
        return pa.map_(pa.string(), text_type(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, text_type(field.type)) for field in kind])
    return pa.list_(text_type(kind.value_type)) if pa.types.is_nested(kind) else pa.string()


def _floats_as_text(column: pa.Array) -> pa.Array:
    # Arrow would spell the id 10000000000 as 1e+10.
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole).cast(pa.string())
    fractions = pc.if_else(whole | np.isnan(numbers), pa.scalar(None, column.type), column)
    return pc.coalesce(integers, fractions.cast(pa.string()))


def _bytes_as_text(raw: bytes) -> str:
    """Some writers store plain strings as binary; other bytes are escaped, and stay distinct."""
    return raw.decode(errors="backslashreplace")


class Distinct(NamedTuple):
    """A column as its distinct texts, so that each is parsed once: row i holds `texts[codes[i]]`."""

    texts: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, column: pa.Array) -> "Distinct":
        coded = column if pa.types.is_dictionary(column.type) else as_text(column).dictionary_encode()
        texts = pa.concat_arrays([as_text(coded.dictionary), pa.nulls(1, pa.string())])
        return cls(texts, coded.indices.cast(pa.int32()).fill_null(len(texts) - 1).to_numpy())


def canonical_ids(texts: pa.Array) -> pa.Array:
    """One spelling per id: 7, " 7" and 7.0 agree, 007 stays whole, and an empty text is missing."""
    ids = pc.utf8_trim_whitespace(texts)
    # The byte searches spare most columns the slower rewrites.
    raw = ids.buffers()[2].to_pybytes() if len(ids) else b""
    if b"." in raw:
        ids = pc.replace_substring_regex(ids, r"^(-?\d+)\.0+$", r"\1")
    if b"T" in raw or b"F" in raw:
        ids = pc.if_else(pc.is_in(ids, pa.array(BOOLEANS)), pc.ascii_lower(ids), ids)
    return pc.if_else(pc.equal(pc.binary_length(ids), 0), pa.scalar(None, pa.string()), ids)


def parse_numbers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, NaN where there is none; and which texts are neither a number nor a word for missing."""
    trimmed = pl.Series(texts).str.strip_chars()
    numbers = trimmed.cast(pl.Float64, strict=False)
    unreadable = numbers.is_null() & ~trimmed.str.to_lowercase().is_in(NO_NUMBER).fill_null(True)
    return numbers.fill_null(np.nan).to_numpy(), unreadable.to_numpy()
