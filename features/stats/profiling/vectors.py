"""Whether a column holds vectors: lists of floats that are all of one length."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features import ragged
from clickcross.features.kinds.buckets import round_significant
from clickcross.features.parsing.unreadable import MAX_UNREADABLE_SHARE
from clickcross.features.parsing.values import as_text, flags_of
from clickcross.features.parsing.vectors import MIN_DIM, matrix_in, norms_of, read_numbers, read_vectors

ROWS_READ = 2000
PART_ROWS = 4096


def vector_dim(column: pa.Array) -> int | None:
    """Returns the length of the column's vectors, or None if it holds something else, or one value only.

    Raises:
        InputError: The vectors were printed with `...` in place of their middles.
    """
    present = np.flatnonzero(flags_of(column.is_valid()))
    sample = column.take(present[:: len(present) // ROWS_READ + 1])
    numbers = read_numbers(sample)
    rows = ragged.rows_of(numbers.offsets)
    lengths = np.diff(numbers.offsets)
    if not lengths.any() or (dim := int(np.bincount(lengths[lengths > 0]).argmax())) < MIN_DIM:
        return None
    # Bare texts such as 48.9,2.4 are more often coordinates, and 1,234,567.5 is one number.
    is_bracketed = pa.types.is_nested(sample.type) or pc.match_substring_regex(sample, r"[\[{]").true_count
    fractions = np.bincount(rows, np.nan_to_num(numbers.values) % 1 > 0, len(lengths))[lengths > 0]
    if np.median(fractions) < (1 if is_bracketed else 2) or not (is_bracketed or dim > 2):
        return None
    vectors = read_vectors(sample, dim)
    matrix = matrix_in(vectors)
    matrix = matrix[~np.isnan(matrix[:, 0])]
    is_readable = len(vectors.unreadable) <= MAX_UNREADABLE_SHARE * len(sample)
    return dim if is_readable and (matrix != matrix[:1]).any() else None


def norm_texts(column: pa.Array, dim: int) -> pa.Array:
    """Returns each vector's rounded norm, under which the pipeline counts it."""
    parts = (column[start : start + PART_ROWS] for start in range(0, len(column), PART_ROWS))
    norms = np.concatenate([norms_of(matrix_in(read_vectors(part, dim))) for part in parts])
    return as_text(pa.array(round_significant(norms)))
