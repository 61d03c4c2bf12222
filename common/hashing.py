"""The hash behind ids and crosses. It is part of the stored format: docs/formats.md defines it."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from clickcross.common.kernels import kernel
from clickcross.common.prefetch import AHEAD, prefetch

STRING = pa.string()
FNV_OFFSET = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
FIRST_TABLE = np.zeros(1, np.int64)


@kernel
def mix(x: np.uint64) -> np.uint64:
    """Returns SplitMix64's finalizer of x: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def hash_bytes(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Returns the hash of a range of bytes."""
    state = FNV_OFFSET
    for position in range(np.uint64(start), np.uint64(stop)):
        state = (state ^ data[position]) * FNV_PRIME
    return mix(state)


@kernel
def _hash_slices(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        hashes[row] = hash_bytes(data, offsets[row], offsets[row + 1])
    return hashes


def hash_texts(texts: pa.Array) -> np.ndarray:
    """Returns a uint64 hash for each string or binary value. The hash of a null is undefined."""
    if len(texts) == 0:
        return np.empty(0, np.uint64)
    return _hash_slices(*slices_of(texts))


def slices_of(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the offsets and the bytes of some texts, as arrays that a Numba kernel can take."""
    _, offsets, data = (texts if texts.type == STRING else texts.cast(pa.binary())).buffers()
    starts = np.frombuffer(offsets, np.int32, len(texts) + 1, texts.offset * 4)
    return _read_only(starts), _read_only(np.frombuffer(data or b"", np.uint8))


def _read_only(array: np.ndarray) -> np.ndarray:
    """Numba compiles separately for writable and read-only arrays. This leaves it one case."""
    array.flags.writeable = False
    return array


@lru_cache(maxsize=4096)
def hash_text(text: str | bytes) -> np.uint64:
    """Returns the hash of one text, as `hash_texts` gives it."""
    return hash_texts(pa.array([text], pa.binary()))[0]


@kernel
def absorb(states: np.ndarray, tokens: np.ndarray) -> None:
    """Mixes one token into each state, in place. The order of successive calls matters."""
    for row in range(len(states)):
        states[row] = mix(states[row] ^ tokens[row])


@kernel
def buckets_of(hashes: np.ndarray, buckets: int) -> np.ndarray:
    """Returns each hash modulo the number of buckets, as int32."""
    ids = np.empty(len(hashes), np.int32)
    for row in range(len(hashes)):
        ids[row] = hashes[row] % np.uint64(buckets)
    return ids


class HashIndex:
    """Finds the positions of hashes in one or more tables of known hashes, by open addressing.

    The tables lie end to end in `known`, and table t begins at `starts[t]`. One call can search many of them.
    """

    def __init__(self, *tables: np.ndarray) -> None:
        self.known = np.concatenate(tables) if len(tables) > 1 else tables[0]
        self.starts = np.cumsum([0, *map(len, tables)])
        self._slot_starts = np.cumsum([0, *(1 << (2 * len(table)).bit_length() for table in tables)])
        self._slots = np.full(self._slot_starts[-1], -1, np.int32)
        for table, (start, stop) in zip(tables, pairwise(self._slot_starts), strict=True):
            _insert(self._slots[start:stop], table)

    def find(self, hashes: np.ndarray, tables: np.ndarray = FIRST_TABLE) -> np.ndarray:
        """Returns each hash's position in its table, or the table's length if it is not there.

        Args:
            hashes: An equal number for each of the `tables`, end to end.
            tables: The numbers of the tables to search.
        """
        return _find(self._slots, self._slot_starts, self.known, self.starts, tables, hashes)


@kernel
def _insert(slots: np.ndarray, known: np.ndarray) -> None:
    mask = len(slots) - 1
    for position in range(len(known)):
        slot = np.int64(known[position]) & mask
        while slots[slot] >= 0:
            slot = (slot + 1) & mask
        slots[slot] = position


@kernel
def _find(
    all_slots: np.ndarray,
    slot_starts: np.ndarray,
    all_known: np.ndarray,
    starts: np.ndarray,
    tables: np.ndarray,
    hashes: np.ndarray,
) -> np.ndarray:
    positions = np.empty(len(hashes), np.int32)
    rows = len(hashes) // len(tables)
    for index, table in enumerate(tables):
        slots = all_slots[slot_starts[table] : slot_starts[table + 1]]
        known = all_known[starts[table] : starts[table + 1]]
        mask = len(slots) - 1
        for row in range(index * rows, (index + 1) * rows):
            prefetch(slots, np.int64(hashes[min(row + AHEAD, len(hashes) - 1)]) & mask)
            slot = np.int64(hashes[row]) & mask
            while slots[slot] >= 0 and known[slots[slot]] != hashes[row]:
                slot = (slot + 1) & mask
            positions[row] = slots[slot] if slots[slot] >= 0 else len(known)
    return positions
