"""A row's key: a hash that identifies it in any file, at any position, and in any format.

The lowest bit is its label. The other bits do not depend on the label, so a row with a corrected one is found too.
Keys are stored, so docs/formats.md defines them.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.common.columns import loose_key, name_key
from clickcross.common.dictionaries import map_values
from clickcross.common.hashing import FNV_OFFSET, FNV_PRIME, absorb, hash_text, mix, slices_of
from clickcross.common.kernels import kernel

SPACE, DOT, DASH, ZERO, NINE, T, F, Z, E, BRACE, LOWER_CASE = b" .-09TFZe{ "
# Where an ISO time has its first dash, and its T.
ISO_DASH, ISO_T = 4, 10


class RowKeys(NamedTuple):
    """The keys of some rows."""

    dated: np.ndarray
    # For rows that take their time from their file's date: keys that leave that date out.
    dateless: np.ndarray | None = None


def row_keys(
    batch: pa.RecordBatch,
    value_hashes: Mapping[str, np.ndarray],
    ignored: Collection[str],
    moments: np.ndarray,
    labels: np.ndarray,
    has_time: bool = True,
) -> RowKeys:
    """Returns the keys of a batch of text. An empty value counts as a column that is not there.

    Args:
        value_hashes: The hashes of the batch's exact values.
        ignored: Columns that do not count.
        moments: An integer for each row's time.
        has_time: False if the moments come from the file's date.
    """
    sums = np.zeros(batch.num_rows, np.uint64)
    skipped = set(map(loose_key, ignored))
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if loose_key(name) in skipped or column.null_count == len(column):
            continue
        hashes = value_hashes[name_key(name)]
        if pa.types.is_nested(column.type):
            hashes = np.where(column.is_valid().to_numpy(zero_copy_only=False), hashes, hash_text(""))
        elif pa.types.is_dictionary(column.type):
            if _may_need_normalizing(*slices_of(column.dictionary)):
                hashes = map_values(_hash_normalized, column)
        elif _may_need_normalizing(*slices_of(column)):
            hashes = _hash_normalized(column)
        _add_values(sums, hash_text(loose_key(name)), hashes, hash_text(""))

    def finished(moments: np.ndarray) -> np.ndarray:
        keys = sums.copy()
        absorb(keys, moments.astype(np.uint64))
        return np.asarray(keys & ~np.uint64(1) | (labels == 1))

    return RowKeys(finished(moments), None if has_time else finished(np.zeros(len(sums))))


def normalize_numbers(texts: pa.Array) -> pa.Array:
    """Respells each number with a fraction or an exponent, to 6 digits. It is too slow for the stored keys."""
    if not pa.types.is_string(texts.type):
        return texts
    text = pl.col("text")
    number = pl.when(text.str.contains("[.eE]")).then(text.cast(pl.Float64, strict=False))
    whole = pl.when(number == number.round()).then(number.cast(pl.Int64, strict=False))
    normalized = pl.coalesce(whole.cast(pl.String), number.round_sig_figs(6).cast(pl.String), text)
    return pl.DataFrame({"text": texts}).select(normalized).to_series().to_arrow().cast(pa.string())


def _hash_normalized(texts: pa.Array) -> np.ndarray:
    return np.asarray(_normalized_hashes(*slices_of(texts.fill_null(""))))


@kernel
def _add_values(keys: np.ndarray, salt: np.uint64, hashes: np.ndarray, empty: np.uint64) -> None:
    for row in range(len(keys)):
        keys[row] += mix(salt ^ hashes[row]) * np.uint64(hashes[row] != empty)


@kernel
def _may_need_normalizing(offsets: np.ndarray, data: np.ndarray) -> bool:
    """Most columns have none of the bytes that `_normalized_hash` acts on, which spares them a second hashing."""
    found = False
    texts = data[offsets[0] : offsets[-1]]
    for index in range(len(texts)):
        byte = texts[index]
        found |= (byte == SPACE) | (byte == DOT) | (byte == T) | (byte == F) | (byte == Z)
    return found


@kernel
def _normalized_hashes(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        hashes[row] = _normalized_hash(data, offsets[row], offsets[row + 1])
    return hashes


@kernel
def _normalized_hash(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Hashes a text, leaving out what writers spell differently.

    That is outer spaces, a fraction's trailing zeros, the case of a boolean, a time's T and Z, and spaces in JSON.
    """
    while start < stop and data[start] == SPACE:
        start += 1
    is_time = stop - start > ISO_T and data[start + ISO_DASH] == DASH
    while start < stop and (data[stop - 1] == SPACE or (is_time and data[stop - 1] == Z)):
        stop -= 1
    dot = stop - 1
    while dot > start and ZERO <= data[dot] <= NINE:
        dot -= 1
    if dot > start and data[dot] == DOT:
        while data[stop - 1] == ZERO:
            stop -= 1
        if stop - 1 == dot:
            stop = dot
    is_boolean = 4 <= stop - start <= 5 and data[start] in (T, F) and data[stop - 1] | LOWER_CASE == E
    is_json = start < stop and data[start] | LOWER_CASE == BRACE
    state = FNV_OFFSET
    for index in range(start, stop):
        if is_json and data[index] == SPACE:
            continue
        byte = SPACE if is_time and index == start + ISO_T and data[index] == T else data[index]
        state = (state ^ np.uint64(byte | LOWER_CASE if is_boolean else byte)) * FNV_PRIME
    return mix(state)
