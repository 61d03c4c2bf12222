"""The hash of a cross. It is part of the stored format: docs/formats.md defines it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clickcross.common.hashing import absorb, buckets_of, hash_text
from clickcross.common.kernels import kernel
from clickcross.features import ragged
from clickcross.features.encoding.definitions import Cross


class Tokens(NamedTuple):
    """A hash for each item of some rows. `offsets` and `weights` are None if each row has one item."""

    hashes: np.ndarray
    offsets: np.ndarray | None = None
    weights: np.ndarray | None = None


def crossed(name: str, members: Sequence[Tokens]) -> Tokens:
    """Returns the hash of each combination of the members' items in each row, with their weights multiplied."""
    offsets, picks = ragged.combinations([member.offsets for member in members])
    states = np.empty(len(members[0].hashes) if offsets is None else offsets[-1], np.uint64)
    states.fill(hash_text(name))
    factors = []
    for (hashes, _, weights), pick in zip(members, picks, strict=True):
        absorb(states, hashes[pick])
        if weights is not None:
            factors.append(weights[pick])
    return Tokens(states, offsets, np.prod(factors, axis=0) if factors else None)


class ScalarCrosses:
    """Crosses of single values. One call hashes them all, since a call for each would make a short request slow."""

    def __init__(self, crosses: Mapping[str, Cross], token_rows: Mapping[str, int]) -> None:
        """`token_rows` has each feature's row in the matrix of tokens."""
        self._seeds = np.array(list(map(hash_text, crosses)), np.uint64)
        self._buckets = np.array([cross.buckets for cross in crosses.values()], np.int64)
        self._starts = ragged.offsets_of(np.array([len(cross.of) for cross in crosses.values()], np.int64))
        self._members = np.array(
            [token_rows[name] for cross in crosses.values() for name in cross.of], np.int64
        )

    def write_ids(self, tokens: np.ndarray, ids: np.ndarray) -> None:
        """Fills the last rows of `ids` [fields, rows] with the crosses of `tokens` [features, rows]."""
        if len(self._seeds):
            _write_ids(tokens, self._members, self._starts, self._seeds, self._buckets, ids)


@kernel
def _write_ids(
    tokens: np.ndarray,
    members: np.ndarray,
    starts: np.ndarray,
    seeds: np.ndarray,
    buckets: np.ndarray,
    ids: np.ndarray,
) -> None:
    for cross, seed in enumerate(seeds):
        states = np.full(ids.shape[1], seed)
        for member in members[starts[cross] : starts[cross + 1]]:
            absorb(states, tokens[member])
        for row, bucket in enumerate(buckets_of(states, buckets[cross])):
            ids[len(ids) - len(seeds) + cross, row] = bucket
