"""Short digests that tell whether work is still fresh."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from clickcross.features import ragged
from clickcross.features.columns import name_key
from clickcross.features.hashing import absorb, hash_text, hash_texts
from clickcross.features.values import entries_of


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def row_digests(batch: pa.RecordBatch, stamps: Sequence[np.ndarray]) -> np.ndarray:
    """A hash of each row's texts and stamps. Their sum does not depend on how the rows were batched."""
    names = sorted(batch.schema.names, key=name_key)
    states = np.full(batch.num_rows, hash_text("\0".join(map(name_key, names))))
    for stamp in stamps:
        absorb(states, stamp.astype(np.uint64))
    for name in names:
        column = batch[name]
        absorb(states, _cell_hashes(column))
    return states


def _cell_hashes(column: pa.Array) -> np.ndarray:
    if pa.types.is_map(column.type):
        column = entries_of(column)
    if pa.types.is_struct(column.type):
        states = np.zeros(len(column), np.uint64)
        for part in column.flatten():
            absorb(states, _cell_hashes(part))
        return states
    if pa.types.is_list(column.type):
        offsets, items = ragged.offsets_in(column), _cell_hashes(column.flatten())
        absorb(items, ragged.places_of(offsets).astype(np.uint64))
        return np.diff(np.insert(items.cumsum(), 0, 0)[offsets])
    return hash_texts(column.fill_null(""))
