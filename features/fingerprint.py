"""Short digests that tell whether work is still fresh."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from clickcross.features.columns import name_key
from clickcross.features.hashing import absorb, hash_text, hash_texts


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
        texts = (
            pa.array(map(repr, column.tolist()), pa.string()) if pa.types.is_nested(column.type) else column
        )
        absorb(states, hash_texts(texts))
    return states
