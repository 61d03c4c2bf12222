"""The spellings of a binary label, and reading the click."""

from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features.parsing.values import TRUTHS, Values, canonical_ids

SPELLINGS = {text: int(truth) for text, truth in TRUTHS.items()} | {"+1": 1, "-1": 0}
NOT_BINARY = (
    "the label is not binary (0/1, -1/1, true/false, yes/no, or a click's own word in source.positive; "
    "init: --positive)"
)


def label_of(text: str | None, positive: Sequence[str] = ()) -> int:
    """Returns 1, 0, or -1 if the text is no label. If `positive` values are given, any other text is 0."""
    if text is None:
        return -1
    return int(text.lower() in map(str.lower, positive)) if positive else SPELLINGS.get(text.lower(), -1)


def spellings_of(positive: Sequence[str]) -> list[str]:
    """Returns a config's `positive` values, spelled as a column's values are when the two are compared."""
    return canonical_ids(pa.array(positive, pa.string())).drop_null().tolist()


def require_one_negative(spellings: Collection[str], where: str) -> None:
    """Raises `InputError` if a file's labels have both -1 and 0, since one of them then means something else."""
    if "-1" in spellings and "0" in spellings:
        raise InputError(f"In {where}, {NOT_BINARY}: it holds both -1 and 0.")


class LabelReader:
    """Reads one file's labels, batch by batch.

    Attributes:
        spellings: The standard spellings that it has met. With `positive` values it takes no note of any.
    """

    def __init__(self, where: str, positive: Sequence[str] = ()) -> None:
        self._where = where
        self._positive = spellings_of(positive)
        self.spellings: set[str] = set()

    def __call__(self, column: pa.Array) -> np.ndarray:
        """Returns 1, 0 or -1 (no label) for each row, as int8. Raises `InputError` if the file has both -1 and 0."""
        values = Values.of(column)
        spelled = canonical_ids(values.distinct).tolist()
        if not self._positive:
            # A categorical column may list values that no row has.
            self.spellings.update(SPELLINGS.keys() & compress(spelled, np.bincount(values.codes)))
            require_one_negative(self.spellings, self._where)
        return np.array([label_of(text, self._positive) for text in spelled], np.int8)[values.codes]
