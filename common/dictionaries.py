"""Dictionary-encoded texts, which are hashed, checked and written once for each distinct value."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from clickcross.common.hashing import hash_texts, slices_of
from clickcross.common.kernels import kernel
from clickcross.common.prefetch import AHEAD, prefetch

ENCODED = pa.dictionary(pa.int32(), pa.string())
# A column whose first values hardly ever repeat, such as a request's id, gains nothing from a dictionary.
SAMPLE_VALUES = 4096
MAX_DISTINCT_SHARE = 0.995
# Up to this many rows, NumPy is about as quick as a kernel.
LONG_COLUMN = 16_384


def has_repeats(column: pa.Array) -> bool:
    """Returns whether the column is worth a dictionary, judging by its first values."""
    return len(column[:SAMPLE_VALUES].unique()) <= MAX_DISTINCT_SHARE * SAMPLE_VALUES


def encode_texts(texts: pa.Array) -> pa.DictionaryArray:
    """Returns what Arrow's `dictionary_encode` does, in a third of the time where many values differ."""
    if not len(texts):
        return texts.dictionary_encode()
    is_valid = texts.is_valid().to_numpy(zero_copy_only=False)
    codes, first_rows = _encode(hash_texts(texts), *slices_of(texts), is_valid)
    return _dictionary_array(codes, texts.take(first_rows))


def without_unused(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Returns the column with only the entries that its rows use, in the order of their first use."""
    codes = codes_of(column)
    if _are_in_order(codes, len(column.dictionary)):
        return column
    codes, used = _renumber(codes, len(column.dictionary))
    return _dictionary_array(codes, column.dictionary.take(used))


def map_values(function: Callable[[pa.Array], np.ndarray], column: pa.DictionaryArray) -> np.ndarray:
    """Returns `function` of the decoded column, by calling it on the dictionary and a null."""
    entries = pa.concat_arrays([column.dictionary, pa.nulls(1, column.type.value_type)])
    return gather(function(entries), codes_of(column))


def codes_of(column: pa.DictionaryArray) -> np.ndarray:
    """Returns each row's entry, as read-only int32. A null has the one after the last."""
    indices = column.indices if column.type.index_type == pa.int32() else column.indices.cast(pa.int32())
    if not indices.null_count:
        return indices.to_numpy()
    null_code = len(column.dictionary)
    # Arrow's `fill_null` branches on each row, and takes several times as long.
    validity, data = indices.buffers()
    rows = slice(indices.offset, indices.offset + len(indices))
    codes = np.frombuffer(data, np.int32, rows.stop)[rows] - null_code
    codes *= np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[rows]
    codes += null_code
    codes.flags.writeable = False
    return codes


def gather(values: np.ndarray, codes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Returns `values[codes]`, in `out` if that is given, for codes that are known to be in range."""
    if len(codes) <= LONG_COLUMN or values.dtype.kind not in "iuf":
        return values.take(codes, out=out)
    # NumPy would first widen the codes, and check each.
    return _gather(values, codes, np.empty(len(codes), values.dtype) if out is None else out)


def repeated(text: str, rows: int) -> pa.DictionaryArray:
    """Returns a column with the same text in every row."""
    return _dictionary_array(np.zeros(rows, np.int32), pa.array([text]))


def _dictionary_array(codes: np.ndarray, dictionary: pa.Array) -> pa.DictionaryArray:
    """A negative code is a null."""
    validity = pa.py_buffer(np.packbits(codes >= 0, bitorder="little")) if codes.min(initial=0) < 0 else None
    indices = pa.Array.from_buffers(pa.int32(), len(codes), [validity, pa.py_buffer(codes)])
    return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)


@kernel
def _gather(values: np.ndarray, codes: np.ndarray, out: np.ndarray) -> np.ndarray:
    for row in range(len(codes)):
        out[row] = values[np.uint64(codes[row])]
    return out


@kernel
def _are_in_order(codes: np.ndarray, size: int) -> bool:
    """Returns whether the codes first appear in order, and all `size` of them do."""
    count = 0
    for code in codes:
        if count == size:
            break
        if (code > count) & (code != size):
            return False
        count += code == count
    return count == size


@kernel
def _renumber(codes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the new codes, and the former code of each."""
    unseen = -2
    new_codes = np.full(size + 1, unseen, np.int32)
    new_codes[size] = -1
    used = np.empty(size, np.int32)
    renumbered = np.empty(len(codes), np.int32)
    count = 0
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        if new_codes[code] == unseen:
            new_codes[code] = count
            used[count] = code
            count += 1
        renumbered[row] = new_codes[code]
    return renumbered, used[:count]


@kernel
def _encode(
    hashes: np.ndarray, offsets: np.ndarray, data: np.ndarray, is_valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's code, and the first row of each code. The table of first rows uses open addressing."""
    mask = (2 << int(np.ceil(np.log2(len(hashes))))) - 1
    slots = np.full(mask + 1, -1, np.int32)
    codes = np.full(len(hashes), -1, np.int32)
    first_rows = np.empty(len(hashes), np.int32)
    count = 0
    last = len(hashes) - 1
    for row in range(len(hashes)):
        prefetch(slots, np.int64(hashes[min(row + AHEAD, last)]) & mask)
        # This slot has arrived by now, and names the row that is likely to be compared.
        likely = slots[np.int64(hashes[min(row + AHEAD // 2, last)]) & mask]
        prefetch(hashes, likely)
        prefetch(offsets, likely)
        prefetch(codes, likely)
        if not is_valid[row]:
            continue
        slot = np.int64(hashes[row]) & mask
        first = slots[slot]
        while first >= 0 and not (hashes[first] == hashes[row] and _are_equal(offsets, data, first, row)):
            slot = (slot + 1) & mask
            first = slots[slot]
        if first >= 0:
            codes[row] = codes[first]
        else:
            slots[slot] = row
            first_rows[count] = row
            codes[row] = count
            count += 1
    return codes, first_rows[:count]


@partial(kernel, inline="always")
def _are_equal(offsets: np.ndarray, data: np.ndarray, row: int, other: int) -> bool:
    length = offsets[row + 1] - offsets[row]
    is_equal = length == offsets[other + 1] - offsets[other]
    for index in range(length if is_equal else 0):
        is_equal &= data[np.uint64(offsets[row] + index)] == data[np.uint64(offsets[other] + index)]
    return is_equal
