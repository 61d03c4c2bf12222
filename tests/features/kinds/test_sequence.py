"""Sequences from a column, shared vocabularies, and products with a plain id, against naive Python."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest
from kind_support import named
from pydantic import ValidationError
from support import encoded, fitted, raw_of

from clickcross.common.errors import InputError
from clickcross.features.encoding.definitions import Definitions
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.stats.counts import count_feature
from clickcross.features.stats.list_faults import misreading_in
from clickcross.train.data.fields import Fields

ID = {"type": "id", "min_count": 1}
SPELLINGS = {
    "native": lambda items: items,
    "delimited": lambda items: "|".join(item or "" for item in items),
    "json": json.dumps,
    "python": repr,
    "numpy scalars": lambda items: repr([item and np.str_(item) for item in items]),
    "numpy": lambda items: repr(np.array(items, object)),
    "scala": lambda items: f"WrappedArray({', '.join(item or 'null' for item in items)})",
    "spark": lambda items: f"[{', '.join(item or 'null' for item in items)}]",
    "postgresql": lambda items: f"{{{','.join(item or 'NULL' for item in items)}}}",
}


def features_of(**options):
    return {
        "item": ID,
        "brand": ID,
        "seen": {"type": "sequence", "separator": "|", "shares": "item", **options},
        "brands": {"type": "sequence", "beside": "seen", "shares": "brand"},
    }


def random_rows(rng, gaps, rows=60):
    def value(prefix):
        return None if rng.random() < gaps else f"{prefix}{rng.randrange(9)}"

    lengths = [rng.randrange(9) for _ in range(rows)]
    return {
        "item": [value("i") for _ in lengths],
        "brand": [value("b") for _ in lengths],
        "seen": [[value("i") for _ in range(length)] for length in lengths],
        "brands": [[value("b") for _ in range(length)] for length in lengths],
    }


def items_in(encoding, columns, name):
    return [[item for item, _ in bag] for bag in named(encoding, encoded(encoding, columns)[name], name)]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("gaps", [0, 0.25])
def test_the_newest_items_stay_in_order_and_side_lists_line_up(spelling, newest_first, gaps):
    rows = random_rows(random.Random(f"{spelling}{newest_first}"), gaps)
    columns = rows | {name: list(map(SPELLINGS[spelling], rows[name])) for name in ("seen", "brands")}
    encoding = fitted({"features": features_of(last=4, newest_first=newest_first)}, columns)
    expected = []
    for items, brands in zip(rows["seen"], rows["brands"], strict=True):
        pairs = [(item, brand or "<missing>") for item, brand in zip(items, brands, strict=True) if item]
        expected.append((pairs[::-1] if newest_first else pairs)[-4:] or [("<missing>", "<missing>")])
    assert items_in(encoding, columns, "seen") == [[item for item, _ in pairs] for pairs in expected]
    assert items_in(encoding, columns, "brands") == [[brand for _, brand in pairs] for pairs in expected]

    together = encoding.encode(raw_of(columns))
    assert not together.truncated and not together.unreadable
    assert np.allclose(np.add.reduceat(together["seen"].weights, together["seen"].offsets[:-1]), 1)
    for row in range(len(expected)):
        alone = encoding.encode(RawRows(ListColumns({name: [cells[row]] for name, cells in columns.items()})))
        for name in ("seen", "brands"):
            assert alone[name].to_arrow() == together[name].to_arrow()[row : row + 1]


def test_a_side_list_of_another_length_is_missing_and_counted():
    clean = {"item": ["a"], "brand": ["x"], "seen": ["a|b"], "brands": ["x|y"]}
    encoding = fitted({"features": features_of()}, clean)
    columns = {name: cells * 5 for name, cells in clean.items()}
    columns["brands"] = ["x", "x|y|x", None, "x|y|", "x|"]
    gap = "<missing>"
    assert items_in(encoding, columns, "brands") == [[gap, gap]] * 3 + [["x", "y"], ["x", gap]]
    unreadable = encoding.encode(raw_of(columns)).unreadable
    assert unreadable["brands"].tolist() == ["[length 1, not 2]", "[length 3, not 2]"]
    with pytest.raises(InputError, match="2 of 5 values are not lists as long as those of 'seen'"):
        fitted({"features": features_of()}, columns)


@pytest.mark.parametrize("cell", ["(7, 8, 9)", "(np.int64(7), np.int64(8), np.int64(9))", "array([7, 8, 9])"])
def test_a_printed_tuple_is_a_list_and_a_word_in_brackets_is_not(cell):
    columns = {"f": [cell, "(7,)", "()", "(none)"]}
    encoding = fitted({"features": {"f": {"type": "sequence", "min_count": 1}}}, columns)
    assert items_in(encoding, columns, "f") == [["7", "8", "9"], ["7"], ["<missing>"], ["(none)"]]
    plain = encoding.encode(RawRows(ListColumns(columns)))
    assert plain.to_arrow() == encoding.encode(raw_of(columns)).to_arrow()


def test_a_list_that_numpy_has_shortened_is_refused():
    with pytest.raises(InputError, match="in place of its middle"):
        fitted({"features": {"f": {"type": "sequence"}}}, {"f": [str(np.arange(2000))]})


def test_padding_takes_no_place_and_a_side_list_keeps_its_own_zeros():
    columns = {
        "item": ["a"] * 3,
        "brand": ["0"] * 3,
        "seen": ["a|b|0|0", "0|0|0|c", "0|0|0|0"],
        "brands": ["0|x|0|0", "0|0|0|y", "0|0|0|0"],
    }
    encoding = fitted({"features": features_of(padding=0, last=2)}, columns)
    assert items_in(encoding, columns, "seen") == [["a", "b"], ["c"], ["<missing>"]]
    assert items_in(encoding, columns, "brands") == [["0", "x"], ["y"], ["<missing>"]]


@pytest.mark.parametrize(
    ("cell", "advice"),
    [("a,b,0,0", "50% of its items are '0'"), ("a|b|c", "100% of its items hold '|'"), ("a,b,c,d,0,e", None)],
)
def test_the_counts_show_padding_and_a_wrong_separator(cell, advice):
    spec = Spec.model_validate({"features": {"f": {"type": "sequence"}}})
    found = misreading_in(count_feature(spec, "f", raw_of({"f": [cell, None]}), np.zeros(2, np.int8)))
    assert (found and found.partition(". ")[0]) == advice


def test_a_map_is_no_sequence():
    with pytest.raises(InputError, match="'f' holds maps or pairs"):
        fitted({"features": {"f": {"type": "sequence"}}}, {"f": [{"a": 0.5}]})


def test_rows_without_any_item_encode():
    encoding = fitted({"features": features_of()}, random_rows(random.Random(0), 0))
    for rows in (0, 2):
        columns = dict.fromkeys(encoding.spec.columns, pa.nulls(rows))
        assert items_in(encoding, columns, "brands") == [["<missing>"]] * rows


@pytest.mark.parametrize("options", [{"fold": True, "top_k": 2, "tail_buckets": 5}, {"hash_buckets": 97}])
def test_a_value_has_one_id_in_all_the_features_that_share_a_vocabulary(options):
    features = {
        "item": {"type": "id", **options},
        "previous": {"type": "id", "shares": "item"},
        "seen": {"type": "sequence", "shares": "item"},
    }
    encoding = fitted({"features": features}, {"item": ["a"] * 9, "previous": ["b"] * 9, "seen": ["c,c"] * 9})
    assert encoding.vocabularies["item"].tolist() == (["c", "a"] if "top_k" in options else [])
    values = ["a", "C", "new", "newer", None]
    fields = encoded(encoding, dict.fromkeys(features, values))
    assert fields["item"] == fields["previous"] == [bag[0][0] for bag in fields["seen"]]
    assert Fields.of(encoding).shared == {"previous": "item", "seen": "item"}
    assert Spec.of_dump(encoding.spec.model_dump()) == encoding.spec


def test_a_config_keeps_its_features_as_written_so_that_their_owner_can_change():
    definitions = Definitions.model_validate({"features": features_of(last=7)})
    assert Spec.of(definitions, "UTC").features["brands"].last == 7
    assert "last" not in definitions.model_dump()["features"]["brands"]


@pytest.mark.parametrize(
    ("changes", "attended"),
    [
        ({}, ["seen"]),
        ({"seen": {"type": "sequence"}}, ["seen"]),
        ({"seen": {"type": "sequence", "shares": "item", "pooling": "mean"}}, []),
        ({"seen": {"type": "sequence"}, "brands": {"type": "sequence", "beside": "seen"}}, []),
    ],
)
def test_attention_is_the_default_where_there_is_a_query(changes, attended):
    spec = Spec.model_validate({"features": features_of() | changes})
    assert spec.attended == attended
    assert spec.sequences == {"seen": ["brands"]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"f": {"type": "sequence", "shares": "iten"}}, "not a feature. Did you mean 'item'"),
        ({"f": {"type": "id", "shares": "f"}}, "the feature itself"),
        ({"f": {"type": "id", "shares": "seen"}}, "shares those of 'item' itself"),
        ({"n": {"type": "bucket"}, "f": {"type": "id", "shares": "n"}}, "has no vocabulary of ids"),
        ({"f": {"type": "id", "shares": "item", "top_k": 5}}, "set it on 'item'"),
        ({"f": {"type": "id", "shares": "item", "fold": True}}, "takes its fold from 'item'"),
        ({"f": {"type": "sequence", "beside": "seen", "last": 3}}, "takes its last from 'seen'"),
        ({"f": {"type": "sequence", "beside": "item"}}, "is not a sequence"),
        ({"f": {"type": "sequence", "beside": "brands"}}, "is a side list itself"),
        ({"f": {"type": "sequence", "max_length": 3}}, "set by last"),
        ({"f": {"type": "sequence", "pooling": "attention"}}, "needs a query"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(changes, cause):
    with pytest.raises(ValidationError, match=cause):
        Spec.model_validate({"features": features_of() | changes})


@pytest.mark.parametrize("seed", range(3))
def test_products_with_a_plain_id_count_its_matches(seed):
    columns = random_rows(random.Random(seed), 0.2, rows=200)
    features = features_of() | {
        "times": {"type": "number", "inner": ["brand", "brands"], "standardize": False},
        "known": {"type": "id", "hadamard": ["brands", "brand"], "min_count": 1},
    }
    encoding = fitted({"features": features}, columns)
    fields = encoded(encoding, columns)
    known = named(encoding, fields["known"], "known")
    for row, brand in enumerate(columns["brand"]):
        pairs = zip(columns["seen"][row], columns["brands"][row], strict=True)
        brands = [other for item, other in pairs if item and other]
        assert fields["times"][row] == (brands.count(brand) if brand and brands else None)
        assert known[row] == [(brand, brands.count(brand)) if brand in brands else ("<missing>", 1)]
