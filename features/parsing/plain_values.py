"""A shortcut for a caller's Python values that need no parsing. Arrow's calls would take most of a short request.

Each function returns None where it is in any doubt, and the values then go the usual way.
"""

import string
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from clickcross.common.hashing import hash_bytes
from clickcross.common.kernels import kernel

NUMBER_TYPES = {int, float, NoneType}
ID_TYPES = {str, int, NoneType}

# The classes of bytes, as bits. E is no letter here, since it may begin an exponent.
LETTER, MARK, CONTROL, SPACE, WIDE = (1 << bit for bit in range(5))
CLASSES = np.zeros(256, np.uint8)
CLASSES[list(string.ascii_letters.replace("E", "").encode())] = LETTER
CLASSES[list(b".,")] = MARK
CLASSES[: ord(" ")] = CONTROL
CLASSES[ord(" ")] = SPACE
CLASSES[128:] = WIDE


def plain_floats(values: list[Any]) -> np.ndarray | None:
    """Returns Python numbers as float64, with NaN for None."""
    if set(map(type, values)) <= NUMBER_TYPES:
        with suppress(OverflowError):
            return np.fromiter(values, np.float64, len(values))
    return None


def plain_id_hashes(values: list[Any]) -> tuple[np.ndarray, bool] | None:
    """Returns the hashes of ids that are in their canonical spelling, and whether all are texts. None is empty."""
    texts = ["" if value is None else value for value in values]
    try:
        try:
            joined, are_texts = "\0".join(texts), True
        except TypeError:
            if not set(map(type, values)) <= ID_TYPES:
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
        classes = 0
        while stop < len(data) and data[np.uint64(stop)]:
            classes |= CLASSES[data[np.uint64(stop)]]
            stop += 1
        if stop > start and _may_be_respelled(data[start], data[stop - 1], stop - start, classes):
            return False
        hashes[row] = hash_bytes(data, start, stop)
        start = stop + 1
    return start == len(data) + 1


@kernel
def _may_be_respelled(first: int, last: int, length: int, classes: int) -> bool:
    """Covers all that `canonical_ids` changes, and the control characters that a history's keys replace."""
    may_have_outer_spaces = (CLASSES[first] | CLASSES[last]) & (SPACE | WIDE) != 0
    may_be_number = classes & (MARK | WIDE) != 0 and classes & LETTER == 0
    may_be_boolean = length <= len("False") and first in (ord("T"), ord("F")) and last in (ord("e"), ord("E"))
    return may_have_outer_spaces or may_be_number or may_be_boolean or classes & CONTROL != 0
