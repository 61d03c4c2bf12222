"""A shortcut for a caller's Python values that need no parsing. Arrow's calls would take most of a short request.

Each function returns None where it is in any doubt, and the values then go the usual way.
"""

import string
from contextlib import suppress
from math import isnan
from types import NoneType
from typing import Any

import numpy as np

from clickcross.common.hashing import hash_bytes
from clickcross.common.kernels import kernel
from clickcross.features.parsing.values import TRUTHS

NUMBER_TYPES = {int, float, NoneType}
ID_TYPES = {str, int, NoneType}
BOOLEANS = {text.encode(): str(truth).lower().encode() for text, truth in TRUTHS.items()}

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


def plain_id_texts(values: list[Any]) -> tuple[str, bool] | None:
    """Returns the values as `as_text` spells them, with NULs between them; and whether all were texts or None."""
    texts = ["" if value is None else value for value in values]
    with suppress(TypeError):
        return "\0".join(texts), True
    types = set(map(type, values))
    with suppress(ValueError):
        if types <= ID_TYPES:
            return "\0".join(map(str, texts)), False
        if types <= {*ID_TYPES, bool, float}:
            return "\0".join(map(_as_id_text, texts)), False
    return None


def _as_id_text(value: str | int | float) -> str:
    """Raises `ValueError` for a float that is neither whole nor NaN."""
    if type(value) is not float:
        return str(value).lower() if type(value) is bool else str(value)
    if isnan(value):
        return ""
    if not value.is_integer() or abs(value) >= 2**63:
        raise ValueError
    return str(int(value))


def plain_id_hashes(texts: str, count: int, fold: bool = False, boolean: bool = False) -> np.ndarray | None:
    """Returns the hashes of so many ids from `plain_id_texts`, under the options of the `id` kind."""
    try:
        data = texts.encode()
    except UnicodeError:
        return None
    hashes = np.empty(count, np.uint64)
    if not _hash_canonical(np.frombuffer(data, np.uint8), hashes) or (fold and not data.isascii()):
        return None
    if fold or boolean:
        ids = (data.lower() if fold else data).split(b"\0")
        respelled = [BOOLEANS.get(text.lower(), text) for text in ids] if boolean else ids
        _hash_canonical(np.frombuffer(b"\0".join(respelled), np.uint8), hashes)
    return hashes


def plain_list(value: Any, separator: str) -> list[Any] | None:
    """Returns the items of a Python list of ids or a delimited text. None and the empty text have none."""
    if type(value) is str and "[" not in value and "{" not in value and "(" not in value:
        return value.split(separator) if value else []
    if type(value) is list and set(map(type, value)) <= ID_TYPES:
        return value
    return [] if value is None else None


def plain_items(lists: list[Any], separator: str, max_length: int) -> tuple[list[Any], np.ndarray] | None:
    """Returns the items of Python lists or delimited texts, with their offsets. An empty row has the item None."""
    items: list[Any] = []
    offsets = [0]
    for value in lists:
        if (listed := plain_list(value, separator)) is None:
            return None
        present = [item for item in listed if item not in ("", None)]
        if len(present) > max_length:
            return None
        items += present or [None]
        offsets.append(len(items))
    return items, np.array(offsets)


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
