"""The shortcut for plain values never disagrees with parsing them."""

import random

import numpy as np
import pytest
from support import fitted, raw_of

from clickcross.common.hashing import hash_texts
from clickcross.features.encoding.rows import RawRows
from clickcross.features.kinds import Id
from clickcross.features.kinds.encoders import key_texts
from clickcross.features.parsing.plain_values import plain_floats
from clickcross.features.parsing.python_values import ListColumns, column_of
from clickcross.features.parsing.values import as_text

PIECES = [*"0017.,-Ee TFa\t\0\x1f\xa0\uff17\u3000点", "000", ".0", "True", "TRUE", "False", "FALSE", "E7"]


OTHERS = [None, -7, 1, 0, 2**70, 7.0, -0.0, 0.5, 1e19, float("nan"), True, False, b"7", "\ud83d", "YES", "n"]


def drawn(rng):
    return rng.choice(OTHERS) if rng.random() < 0.1 else "".join(rng.choices(PIECES, k=rng.randrange(5)))


@pytest.mark.parametrize("options", [{}, {"fold": True}, {"boolean": True}, {"fold": True, "boolean": True}])
def test_an_id_takes_the_shortcut_only_to_the_hash_that_parsing_gives(options):
    rng, feature = random.Random(0), Id(**options)
    ids = [drawn(rng) for _ in range(15_000)]
    expected = hash_texts(key_texts(feature.canonical(as_text(column_of(ids)))))
    read = (feature.read_plain(ListColumns({"id": [value]}), ["id"]) for value in ids)
    found = {row: values.distinct[0] for row, values in enumerate(read) if values}
    assert len(found) > 3000
    assert [ids[row] for row in found if found[row] != expected[row]] == []
    together = feature.read_plain(ListColumns({"id": [ids[row] for row in found]}), ["id"])
    assert together.distinct.tolist() == list(found.values())


@pytest.mark.parametrize("options", [{"multi": True}, {"separator": "-", "fold": True, "max_length": 2}])
def test_a_list_takes_the_shortcut_only_to_the_bag_that_parsing_gives(options):
    rng, feature = random.Random(0), Id(**options)
    items = [
        [rng.choice(["a", "B", "7", "", 7, None, drawn(rng)]) for _ in range(rng.randrange(4))]
        for _ in range(2000)
    ]
    texts = [rng.choice(",-").join(map(str, row)) for row in items]
    lists = [*items, *texts, *(f"[{text}]" for text in texts), None]
    plain = [row for row in lists if feature.read_plain(ListColumns({"f": [row]}), ["f"])]
    assert len(plain) > 2000
    encoding = fitted({"features": {"f": {"type": "id", "hash_buckets": 10**6, **options}}}, {"f": ["a"]})
    assert (
        encoding.encode(RawRows(ListColumns({"f": plain}))).to_arrow()
        == encoding.encode(raw_of({"f": plain})).to_arrow()
    )


def test_usual_ids_take_the_shortcut():
    usual = ["a1b2", "New York", "example.com", "007", "", None, "München", 7, 9.0, True]
    assert Id().read_plain(ListColumns({"id": usual}), ["id"])


@pytest.mark.parametrize("odd", ["1", True, 10**400, np.float32(0.1), [1]])
def test_only_pythons_own_numbers_take_the_shortcut(odd):
    np.testing.assert_array_equal(plain_floats([1, 2.5, None]), [1, 2.5, np.nan])
    assert plain_floats([1, odd]) is None
