"""The `labels` section, and each label's value in a row."""

import random

import numpy as np
import pyarrow as pa
import pytest
from support import CONFIG

from clickcross.common.errors import InputError
from clickcross.features.encoding.labels import common_labels, read_labels
from clickcross.features.encoding.spec import Spec
from clickcross.jobs.config.schema import load_config, validated

MEANINGS = {
    "1": 1,
    " Yes": 1,
    "TRUE": 1,
    "1.0": 1,
    "0": 0,
    "n": 0,
    "False": 0,
    "": None,
    None: None,
    "\\N": None,
}


def config_with(labels):
    return validated(CONFIG | {"labels": labels}, None, "The config")


def values_of(labels, columns, clicks, **options):
    arrays = {name: pa.array(cells) for name, cells in columns.items()}
    read = read_labels(config_with(labels).labels, arrays, np.array(clicks), **options)
    return {name: values.tolist() for name, values in read.values.items()}, read.without_parent


@pytest.mark.parametrize("labels", [["a", "b"], {"a": None, "b": {}}])
def test_names_alone_are_enough(labels):
    assert config_with(labels).spec.model_dump()["labels"] == {"a": {}, "b": {}}


def test_parents_come_first_and_survive_a_dump():
    config = config_with({"paid": {"after": "Cart"}, "cart": {"after": "clicked"}, "long": {}})
    parents = [("cart", "click"), ("paid", "cart"), ("long", None)]
    for labels in (config.labels, load_config(config).labels, Spec.of_dump(config.spec.model_dump()).labels):
        assert [(name, label.after) for name, label in labels.items()] == parents


def test_a_config_without_labels_stores_nothing_of_them():
    plain = config_with({})
    assert "labels" not in plain.model_dump()
    assert "labels" not in plain.spec.model_dump()
    labelled = config_with(["a"])
    assert labelled.spec.fingerprint != plain.spec.fingerprint == labelled.spec.without_labels.fingerprint
    assert labelled.search_fingerprint == plain.search_fingerprint


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"a": {"after": "b"}, "b": {"after": "a"}}, "cycle: a after b after a"),
        ({"a": {"after": "a"}}, "cycle: a after a"),
        ({"a": {"after": "clickd"}}, "not a label.*clicked"),
        (["Click"], "names the click"),
        (["clicked"], "names the click"),
        (["a", "A"], "more than one label"),
        (["add to cart"], "letters, digits and _"),
        (["age"], "cannot be a feature too"),
        (["age_x_category"], "cannot be a feature too"),
        ({"a": {"column": "Price"}}, "cannot be a feature too"),
        ({"a": {"column": "clicked"}}, "which `source` uses"),
        ({"a": {"column": "time"}}, "which `source` uses"),
        ({"a": {"afer": "click"}}, "labels.a: unknown key 'afer'"),
        ([{"a": {}}], "only names"),
        ([f"a{number}" for number in range(33)], "at most 32"),
    ],
)
def test_a_bad_section_is_refused(labels, message):
    with pytest.raises(InputError, match=message):
        config_with(labels)


@pytest.mark.parametrize("empty", ["unknown", "negative"])
@pytest.mark.parametrize("size", [1, 3, 500])
def test_each_row_follows_the_rules_alone(size, empty):
    rng = random.Random(size)
    rows = [(rng.randrange(2), *rng.choices(list(MEANINGS), k=3)) for _ in range(size)]
    labels = {"long": {"empty": empty}, "cart": {"after": "click", "empty": empty}, "paid": {"after": "cart"}}

    def expected(cell, parent, empty):
        if parent != 1:
            return parent
        return MEANINGS[cell] if MEANINGS[cell] is not None else {"unknown": -1, "negative": 0}[empty]

    clicks, *cells = zip(*rows, strict=True)
    columns = {name: pa.array(column, pa.string()) for name, column in zip(labels, cells, strict=True)}
    values, without_parent = values_of(labels, columns, clicks, null=["\\N"])
    carts = [expected(cart, click, empty) for click, _, cart, _ in rows]
    assert values == {
        "click": list(clicks),
        "long": [expected(cell, 1, empty) for cell in cells[0]],
        "cart": carts,
        "paid": [expected(cell, cart, "unknown") for cell, cart in zip(cells[2], carts, strict=True)],
    }
    assert without_parent["cart"] == sum(not click and MEANINGS[cart] == 1 for click, _, cart, _ in rows)


def test_typed_columns_and_positive_words():
    labels = {"flag": {}, "sign": {}, "paid": {"column": "state", "positive": ["paid", 2]}}
    columns = {"flag": [True, False, None], "sign": [1.0, -1.0, np.nan], "state": ["PAID", "open", "2.0"]}
    values, _ = values_of(labels, columns, [0, 0, 0])
    assert values == {"click": [0, 0, 0], "flag": [1, 0, -1], "sign": [1, 0, -1], "paid": [1, 0, 1]}


def test_a_label_is_unknown_where_its_column_does_not_exist():
    labels = {"cart": {"after": "click", "empty": "negative"}, "paid": {"after": "cart"}}
    values, _ = values_of(labels, {"paid": [1, 0]}, [1, 0])
    assert values["cart"] == values["paid"] == [-1, -1]
    absent = {"cart": np.array([True, True, False])}
    values, _ = values_of(labels, {"cart": [None, None, 1], "paid": [0, 0, 1]}, [1, 0, 1], absent=absent)
    assert values["cart"] == values["paid"] == [-1, -1, 1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["1", "maybe"], "holds 'maybe'"), ([0, -1], "both -1 and 0"), ([[1], []], "lists")],
)
def test_a_label_that_is_not_binary_is_refused(cells, message):
    with pytest.raises(InputError, match=f"'like' is not binary.*{message}"):
        values_of(["like"], {"like": cells}, [1, 1])


def test_a_cell_whose_parent_is_zero_may_hold_anything():
    values, _ = values_of({"paid": {"after": "click"}}, {"paid": ["1", "n/a", "-1", "0"]}, [1, 0, 0, 1])
    assert values["paid"] == [1, 0, 0, 0]


def test_a_label_changes_with_its_parent():
    labels = {"long": {}, "cart": {}, "paid": {"after": "cart"}}
    changed = labels | {"long": {"column": "long"}, "cart": {"positive": "added"}}
    assert common_labels(config_with(labels).labels, config_with(changed).labels) == ["long"]
