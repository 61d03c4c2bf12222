"""Dictionary-encoded texts, held against Arrow's own encoding."""

import numpy as np
import pyarrow as pa
import pytest

from clickcross.common import dictionaries
from clickcross.common.dictionaries import (
    LONG_COLUMN,
    codes_of,
    encode_texts,
    gather,
    map_values,
    without_unused,
)


def random_texts(seed):
    rng = np.random.default_rng(seed)
    words = [None, "", "é", *(str(number) * (number % 4) for number in range(rng.integers(1, 300)))]
    texts = pa.array([words[index] for index in rng.integers(seed % 2, len(words), 400)], pa.string())
    return texts[rng.integers(20) : rng.integers(20, 400)]


@pytest.mark.parametrize("seed", range(10))
def test_encoding_slicing_and_mapping_agree_with_arrow(seed):
    texts = random_texts(seed)
    encoded = encode_texts(texts)
    assert encoded.equals(texts.dictionary_encode())
    for rows in (slice(None), slice(3, 11), slice(0, 5), slice(0, 0)):
        assert without_unused(encoded[rows]).equals(texts[rows].dictionary_encode())

    def lengths(column):
        return np.array([-1 if text is None else len(text) for text in column.tolist()])

    assert map_values(lengths, encoded[5:]).tolist() == lengths(texts[5:]).tolist()


def test_texts_whose_hashes_collide_stay_apart(monkeypatch):
    monkeypatch.setattr(dictionaries, "hash_texts", lambda texts: np.zeros(len(texts), np.uint64))
    texts = random_texts(0)
    assert encode_texts(texts).equals(texts.dictionary_encode())


@pytest.mark.parametrize("rows", [100, 3 * LONG_COLUMN])
def test_codes_and_gathers_are_the_same_in_short_and_long_columns(rows):
    rng = np.random.default_rng(rows)
    column = pa.array(rng.integers(50, size=rows), mask=rng.random(rows) < 0.3).dictionary_encode()[11:-3]
    codes = codes_of(column)
    assert codes.tolist() == column.indices.fill_null(len(column.dictionary)).tolist()
    values = rng.integers(1 << 64, size=51, dtype=np.uint64)
    gathered = gather(values, codes)
    assert np.array_equal(gathered, values[codes]) and gathered.flags.writeable
