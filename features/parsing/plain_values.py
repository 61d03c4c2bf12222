"""A shortcut for a caller's Python values that need no parsing. Arrow's calls would take most of a short request.

Each function returns None where it is in any doubt, and the values then go the usual way.
"""

from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from clickcross.common.hashing import hash_bytes
from clickcross.common.kernels import kernel

NUMBER_TYPES = {int, float, NoneType}
ID_TYPES = {str, int, NoneType}
DOT, COMMA, SPACE, DELETE, UPPER_E, UPPER_T, UPPER_F, LOWER_A, LOWER_E, LOWER_Z = b"., \x7fETFaez"
LOWER_CASE = 0x20


def plain_floats(values: list[Any]) -> np.ndarray | None:
    """Returns Python numbers as float64, with NaN for None."""
    if NUMBER_TYPES.issuperset(map(type, values)):
        with suppress(OverflowError):
            return np.array(values, np.float64)
    return None


def plain_id_hashes(values: list[Any]) -> tuple[np.ndarray, bool] | None:
    """Returns the hashes of ids that are in their canonical spelling, and whether all are texts. None is empty."""
    texts = ["" if value is None else value for value in values]
    try:
        try:
            joined, are_texts = "\0".join(texts), True
        except TypeError:
            if not ID_TYPES.issuperset(map(type, values)):
                return None
            joined, are_texts = "\0".join(map(str, texts)), False
        data = joined.encode()
    except ValueError:
        return None
    hashes = np.empty(len(values), np.uint64)
    return (hashes, are_texts) if _hash_canonical(np.frombuffer(data, np.uint8), hashes) else None


@kernel
def _hash_canonical(data: np.ndarray, hashes: np.ndarray) -> bool:
    """Hashes the texts between NULs. Returns False if they are not as many as `hashes`, or one may be respelled."""
    start = 0
    for row in range(len(hashes)):
        stop = start
        while stop < len(data) and data[stop]:
            stop += 1
        if stop > start and not _is_canonical(data, start, stop):
            return False
        hashes[row] = hash_bytes(data, start, stop)
        start = stop + 1
    return start == len(data) + 1


@kernel
def _is_canonical(data: np.ndarray, start: int, stop: int) -> bool:
    """Rules out all that `canonical_ids` changes: outer spaces, booleans, and numbers with marks or wide digits."""
    first, last = data[start], data[stop - 1]
    if not (SPACE < first < DELETE and SPACE < last < DELETE):
        return False
    if stop - start <= len("False") and first in (UPPER_T, UPPER_F) and last | LOWER_CASE == LOWER_E:
        return False
    has_mark = has_letter = False
    for position in range(start, stop):
        byte = data[position]
        # A history's keys give control characters a meaning.
        if byte < SPACE:
            return False
        has_mark |= (byte == DOT) | (byte == COMMA) | (byte > DELETE)
        has_letter |= (byte | LOWER_CASE >= LOWER_A) & (byte | LOWER_CASE <= LOWER_Z) & (byte != UPPER_E)
    return has_letter or not has_mark
