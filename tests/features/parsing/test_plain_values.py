"""The shortcut for plain values never disagrees with parsing them."""

import random

import numpy as np
import pytest

from clickcross.common.hashing import hash_texts
from clickcross.features.kinds.encoders import key_texts
from clickcross.features.parsing.plain_values import plain_floats, plain_id_hashes
from clickcross.features.parsing.python_values import column_of
from clickcross.features.parsing.values import as_text, canonical_ids

PIECES = [*"0017.,-Ee TFa\t\0\x1f\xa0\uff17\u3000点", "000", ".0", "True", "TRUE", "False", "FALSE", "E7"]


def test_an_id_is_hashed_only_where_parsing_would_leave_it_as_it_is():
    rng = random.Random(0)
    ids = ["".join(rng.choices(PIECES, k=rng.randrange(6))) for _ in range(20_000)]
    ids += [None, -7, 2**70, 7.0, True, b"7", "\ud83d"]
    expected = hash_texts(key_texts(canonical_ids(as_text(column_of(ids)))))
    found = {row: plain for row, value in enumerate(ids) if (plain := plain_id_hashes([value]))}
    assert len(found) > 3000
    assert [ids[row] for row, (hashes, _) in found.items() if hashes[0] != expected[row]] == []
    together, are_texts = plain_id_hashes([ids[row] for row in found])
    assert together.tolist() == expected[list(found)].tolist() and not are_texts


def test_usual_ids_take_the_shortcut():
    assert plain_id_hashes(["a1b2", "New York", "example.com", "007", "", None, "München"])[1]


@pytest.mark.parametrize("odd", ["1", True, 10**400, np.float32(0.1), [1]])
def test_only_pythons_own_numbers_take_the_shortcut(odd):
    np.testing.assert_array_equal(plain_floats([1, 2.5, None]), [1, 2.5, np.nan])
    assert plain_floats([1, odd]) is None
