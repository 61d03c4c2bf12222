"""What the kinds that cut numbers into ranges have in common."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.hashing import hash_text, hash_texts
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


def bucket_ids(boundaries: Sequence[float] | np.ndarray, numbers: np.ndarray) -> np.ndarray:
    ids = np.searchsorted(boundaries, numbers, side="right").astype(np.int32)
    ids[np.isnan(numbers)] = len(boundaries) + 1
    return ids


def bucket_tokens(boundaries: pa.Array) -> np.ndarray:
    return np.concatenate([[hash_text("-inf")], hash_texts(boundaries), [hash_text(MISSING)]])
