"""What the kinds that cut numbers into ranges have in common."""

from abc import abstractmethod

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.hashing import hash_text, hash_texts, kernel
from clickcross.features.kinds.base import MISSING, MISSING_NAME, Encoder, Feature


class Ranged(Feature):
    @abstractmethod
    def starts(self, vocabulary: pa.Array) -> pa.Array:
        """The lowest value of each range but the first, as text."""

    def names(self, vocabulary: pa.Array, ids: pa.Array) -> pa.Array:
        return self._ranges(vocabulary).take(ids)

    def readable(self, values: pa.Array, vocabulary: pa.Array, encoder: Encoder) -> pa.Array:
        return self._ranges(vocabulary).take(encoder.ids_of(values))

    def ids_of_readable(self, texts: pa.Array, vocabulary: pa.Array, encoder: Encoder) -> pa.Array:
        return pc.index_in(texts, self._ranges(vocabulary))

    def _ranges(self, vocabulary: pa.Array) -> pa.Array:
        starts = self.starts(vocabulary).tolist()
        lows = ["(-inf", *(f"[{start}" for start in starts)]
        return pa.array(
            [*(f"{low}, {high})" for low, high in zip(lows, [*starts, "inf"], strict=True)), MISSING_NAME]
        )


@kernel
def bucket_ids(boundaries: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """How many boundaries are at or below each number. The search does not branch on what it finds."""
    ids = np.empty(len(numbers), np.int32)
    for at in range(len(numbers)):
        below, left = 0, len(boundaries) + 1
        while left > 1:
            below += (boundaries[below + left // 2 - 1] <= numbers[at]) * (left // 2)
            left -= left // 2
        ids[at] = len(boundaries) + 1 if np.isnan(numbers[at]) else below
    return ids


def bucket_tokens(boundaries: pa.Array) -> np.ndarray:
    return np.concatenate([[hash_text("-inf")], hash_texts(boundaries), [hash_text(MISSING)]])
