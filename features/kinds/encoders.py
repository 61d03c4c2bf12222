"""The two ways from a value to an id: a lookup in a vocabulary, and a search among bucket boundaries."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.hashing import HashIndex, hash_text, hash_texts
from clickcross.common.kernels import kernel
from clickcross.features import ragged
from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.values import bytes_of, flags_of

# No UTF-8 text holds the byte 0xFF, so no value can share these tokens.
TAIL = b"\xfftail"
MISSING = b"\xffmissing"
# Joins the members of a history's key.
KEY_SEPARATOR = "\x1f"

# Up to this many boundaries, comparing with all of them is faster than a binary search, thanks to SIMD.
LINEAR_SEARCH_LIMIT = 64


class Encoder(ABC):
    """Turns the values of one or more features into ids, with one call for all of them.

    Every argument and result is flat: it holds an equal number of items for each feature, end to end. For a
    single feature that is simply a column. Values may also be the NumPy array from the kind's `read_plain`.
    """

    def __init__(self, features: int) -> None:
        # The numbers of the features that this encoder covers, among those whose tables it holds.
        self.selected = np.arange(features)

    def select(self, positions: Sequence[int]) -> Self:
        """Returns an encoder for some of the features. It shares the tables of this one."""
        encoder = copy(self)
        encoder.selected = self.selected.take(positions)
        return encoder

    @abstractmethod
    def ids_of(self, values: pa.Array) -> np.ndarray:
        """Returns the int32 id of each value from the feature's `read`."""

    @abstractmethod
    def tokens_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns a hash of what each id stands for. Crosses hash these, so renumbering does not move them."""

    def key_hashes_of(self, values: pa.Array) -> np.ndarray:
        """Returns the hash under which a history table finds each value. By default it is that of its id."""
        return self.tokens_of(self.ids_of(values))

    def numbers_of(self, values: pa.Array) -> np.ndarray | None:
        """Returns what the model gets for features of the shape `number`, whose ids serve only in crosses."""
        return None


class VocabularyEncoder(Encoder):
    """Gives a kept text its position, hashes other texts into the tail's buckets, and puts missing last."""

    def __init__(self, vocabularies: Sequence[pa.Array], tail_buckets: Sequence[int]) -> None:
        super().__init__(len(vocabularies))
        self._index = HashIndex(*map(hash_texts, vocabularies))
        self._tail_buckets = np.array(tail_buckets)

    def ids_of(self, values: pa.Array) -> np.ndarray:
        hashes = _hashes_of(values)
        ids = self._index.find(hashes, self.selected)
        _assign_tail_and_missing(
            ids, hashes, self._index.starts, self._tail_buckets, self.selected, _special_tokens()
        )
        return ids

    def tokens_of(self, ids: np.ndarray) -> np.ndarray:
        tables = self._index.starts, self._tail_buckets, self.selected, _special_tokens()
        return _vocabulary_tokens(ids.astype(np.int32, copy=False), self._index.known, *tables)

    def key_hashes_of(self, values: pa.Array) -> np.ndarray:
        """Returns the hash of the text itself, so that values in the tail have a history each."""
        return values if isinstance(values, np.ndarray) else hash_texts(key_texts(values))


class BucketEncoder(Encoder):
    """Gives a number the count of boundaries at or below it, and puts missing last."""

    def __init__(self, boundaries: Sequence[pa.Array]) -> None:
        """Takes each feature's boundaries as texts, in ascending order."""
        super().__init__(len(boundaries))
        self._boundaries = np.concatenate([parse_numbers(texts)[0] for texts in boundaries])
        self._starts = ragged.offsets_of(np.array([len(texts) for texts in boundaries]))
        # A bucket's token is the hash of its lower boundary.
        tokens = [
            np.concatenate([[hash_text("-inf")], hash_texts(texts), [hash_text(MISSING)]])
            for texts in boundaries
        ]
        self._tokens = np.concatenate(tokens)
        self._token_starts = ragged.offsets_of(np.array([len(table) for table in tokens]))

    def numbers_to_bucket(self, values: pa.Array) -> np.ndarray:
        """Returns the numbers that are compared with the boundaries."""
        return floats_in(values)

    def ids_of(self, values: pa.Array) -> np.ndarray:
        return _bucket_ids(self.numbers_to_bucket(values), self._boundaries, self._starts, self.selected)

    def tokens_of(self, ids: np.ndarray) -> np.ndarray:
        return _bucket_tokens(
            ids.astype(np.int32, copy=False), self._tokens, self._token_starts, self.selected
        )


def floats_in(values: pa.Array | np.ndarray) -> np.ndarray:
    """Returns the numbers from a feature's `read` or `read_plain`."""
    return values if isinstance(values, np.ndarray) else values.to_numpy()


def _hashes_of(values: pa.Array | np.ndarray) -> np.ndarray:
    """Returns the hashes of texts, with that of the empty text for null. `read_plain` has hashed its own."""
    if isinstance(values, np.ndarray):
        return values
    hashes = hash_texts(values)
    if values.null_count:
        hashes[flags_of(values.is_null())] = hash_text("")
    return hashes


def key_texts(texts: pa.Array) -> pa.Array:
    """Returns texts as parts of a history's keys: missing is empty, and none holds `KEY_SEPARATOR`."""
    texts = texts.fill_null("") if texts.null_count else texts
    has_separator = KEY_SEPARATOR.encode() in bytes_of(texts)
    return pc.replace_substring(texts, KEY_SEPARATOR, "\x1e") if has_separator else texts


@cache
def _special_tokens() -> np.ndarray:
    return np.array([hash_text(TAIL), hash_text(MISSING), hash_text("")], np.uint64)


@kernel
def _assign_tail_and_missing(
    ids: np.ndarray,
    hashes: np.ndarray,
    starts: np.ndarray,
    tail_buckets: np.ndarray,
    selected: np.ndarray,
    special_tokens: np.ndarray,
) -> None:
    """Completes the positions from `HashIndex.find` in place. An empty text is missing."""
    _, _, empty = special_tokens
    rows = len(ids) // len(selected)
    for index, feature in enumerate(selected):
        kept = starts[feature + 1] - starts[feature]
        for row in range(index * rows, (index + 1) * rows):
            if hashes[row] == empty:
                ids[row] = kept + tail_buckets[feature]
            elif tail_buckets[feature] > 1 and ids[row] == kept:
                ids[row] += np.int64(hashes[row] % np.uint64(tail_buckets[feature]))


@kernel
def _vocabulary_tokens(
    ids: np.ndarray,
    known: np.ndarray,
    starts: np.ndarray,
    tail_buckets: np.ndarray,
    selected: np.ndarray,
    special_tokens: np.ndarray,
) -> np.ndarray:
    tail, missing, _ = special_tokens
    tokens = np.empty(len(ids), np.uint64)
    rows = len(ids) // len(selected)
    for index, feature in enumerate(selected):
        kept = known[starts[feature] : starts[feature + 1]]
        for row in range(index * rows, (index + 1) * rows):
            bucket = ids[row] - len(kept)
            if bucket < 0:
                tokens[row] = kept[ids[row]]
            else:
                tokens[row] = missing if bucket == tail_buckets[feature] else tail + np.uint64(bucket)
    return tokens


@kernel
def _bucket_tokens(
    ids: np.ndarray, all_tokens: np.ndarray, starts: np.ndarray, selected: np.ndarray
) -> np.ndarray:
    tokens = np.empty(len(ids), np.uint64)
    rows = len(ids) // len(selected)
    for index, feature in enumerate(selected):
        for row in range(index * rows, (index + 1) * rows):
            tokens[row] = all_tokens[starts[feature] + ids[row]]
    return tokens


@kernel
def _bucket_ids(
    numbers: np.ndarray, all_boundaries: np.ndarray, starts: np.ndarray, selected: np.ndarray
) -> np.ndarray:
    """The search has no branch that depends on a comparison, since the CPU could not predict one."""
    ids = np.empty(len(numbers), np.int32)
    rows = len(numbers) // len(selected)
    for index, feature in enumerate(selected):
        boundaries = all_boundaries[starts[feature] : starts[feature + 1]]
        for row in range(index * rows, (index + 1) * rows):
            number = numbers[row]
            below = 0
            candidates = len(boundaries) + 1
            while candidates > LINEAR_SEARCH_LIMIT:
                below += (boundaries[below + candidates // 2 - 1] <= number) * (candidates // 2)
                candidates -= candidates // 2
            for position in range(np.uint64(below), np.uint64(below + candidates - 1)):
                below += boundaries[position] <= number
            ids[row] = len(boundaries) + 1 if np.isnan(number) else below
    return ids
