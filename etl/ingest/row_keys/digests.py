"""Digests: hashes of the exact content of rows. Unlike a row key, a digest changes with a value's spelling."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from clickcross.common.columns import name_key
from clickcross.common.dictionaries import map_values
from clickcross.common.hashing import absorb, hash_text, hash_texts
from clickcross.features import ragged
from clickcross.features.parsing.values import entries_of


def value_hashes(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Returns a hash of each value of a batch of text, by its column's `name_key`."""
    return dict(zip(map(name_key, batch.schema.names), map(_hash_column, batch.columns), strict=True))


def row_digests(hashes: Mapping[str, np.ndarray], metadata: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a digest of each row, from the hashes of its values and some integer metadata columns."""
    names = sorted(hashes)
    digests = np.full(len(metadata[0]), hash_text("\0".join(names)))
    for column in metadata:
        absorb(digests, column.astype(np.uint64))
    for name in names:
        absorb(digests, hashes[name])
    return digests


def content_digest(digests: np.ndarray, row_numbers: np.ndarray) -> int:
    """Returns one digest of these rows and their numbers. Those of a file's batches add up to the file's."""
    numbered = digests.copy()
    absorb(numbered, row_numbers.astype(np.uint64))
    return int(numbered.sum())


def _hash_column(column: pa.Array) -> np.ndarray:
    if pa.types.is_dictionary(column.type):
        return map_values(_hash_column, column)
    if pa.types.is_map(column.type):
        column = entries_of(column)
    if pa.types.is_struct(column.type):
        hashes = np.zeros(len(column), np.uint64)
        for field in column.flatten():
            absorb(hashes, _hash_column(field))
        return hashes
    if pa.types.is_list(column.type):
        offsets = ragged.offsets_in(column)
        items = _hash_column(column.flatten())
        absorb(items, ragged.positions_of(offsets).astype(np.uint64))
        # The sum of each list's items.
        return np.diff(np.insert(items.cumsum(), 0, 0)[offsets])
    if not column.null_count:
        return hash_texts(column)
    return np.where(column.is_valid().to_numpy(zero_copy_only=False), hash_texts(column), hash_text(""))
