"""The `vector` kind, and the inner product and the cosine of two vectors."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import ValidationError
from support import fitted, raw_of

from clickcross.common.columns import feature_columns
from clickcross.common.errors import InputError
from clickcross.features.encoding.encoded import VECTOR_TYPE, Vectors
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing import vectors
from clickcross.features.parsing.python_values import column_of
from clickcross.features.parsing.values import as_text
from clickcross.features.ragged import BAG_TYPE

NAN = float("nan")
VECTOR = {"type": "vector", "dim": 3}


def joined(separator, around="{}"):
    return lambda row: around.format(separator.join(map(str, row)))


# Each spells a row of float32 with all its digits.
SPELLINGS = {
    "JSON": lambda row: json.dumps(row.tolist()),
    "JSON of texts": lambda row: json.dumps(list(map(str, row))),
    "Python": lambda row: str(row.tolist()),
    "tuple": lambda row: str(tuple(row.tolist())),
    "list of NumPy's scalars": lambda row: str(list(row)),
    "NumPy": lambda row: np.array2string(row, 40, 20),
    "NumPy's repr": lambda row: np.array_repr(row, 40, 20),
    "batch of one": lambda row: str([row.tolist()]),
    "Spark": joined(", ", "WrappedArray({})"),
    "PostgreSQL": joined(",", "{{{}}}"),
    "pgvector": joined(",", "[{}]"),
    **{f"split by {mark!r}": joined(mark) for mark in [",", ", ", " ", "\t", "|", ";", "\x02"]},
}
NATIVE = {
    "lists": lambda rows: [None if row is None else row.tolist() for row in rows],
    "arrays": list,
    "lists among NaN": lambda rows: [NAN if row is None else row.tolist() for row in rows],
    "pandas": lambda rows: pd.Series([NAN if row is None else row for row in rows]),
    "Polars": lambda rows: pl.Series(pa.array(rows, pa.list_(pa.float32()))),
    "large lists of doubles": lambda rows: pa.array(NATIVE["lists"](rows), pa.large_list(pa.float64())),
    "fixed-size lists": lambda rows: pa.array([rows[0], *rows], pa.list_(pa.float32(), len(rows[0])))[1:],
    "a matrix": lambda rows: np.stack([np.full_like(rows[0], NAN) if row is None else row for row in rows]),
}


def random_rows(seed, count=40):
    """Rows of any scale, some of them None; and the matrix that they should give."""
    rng = np.random.default_rng(seed)
    matrix = (rng.normal(size=(count, rng.integers(2, 20))) * 10.0 ** rng.integers(-9, 9)).astype(np.float32)
    matrix[rng.random(matrix.shape) < 0.1] = 0
    matrix[1:][rng.random(count - 1) < 0.2] = NAN
    return [None if np.isnan(row[0]) else row for row in matrix], matrix


def read(column, dim, null=()):
    values = vectors.read_vectors(column_of(column), dim, null)
    return vectors.matrix_in(values), values.unreadable.tolist()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_very_floats(spelling):
    for seed in range(5):
        rows, matrix = random_rows(seed)
        texts = pa.array(["x", *(None if row is None else SPELLINGS[spelling](row) for row in rows)])[1:]
        for column in (texts, texts.dictionary_encode(), texts.cast(pa.large_string())):
            np.testing.assert_equal(read(column, matrix.shape[1]), (matrix, []))


@pytest.mark.parametrize("form", NATIVE)
def test_native_floats_skip_their_text_and_equal_it(form, monkeypatch):
    monkeypatch.setattr(vectors, "as_text", lambda column: pytest.fail(f"{column.type} became text"))
    for seed in range(5):
        rows, matrix = random_rows(seed)
        np.testing.assert_equal(read(NATIVE[form](rows), matrix.shape[1]), (matrix, []))
    monkeypatch.undo()
    np.testing.assert_equal(read(as_text(column_of(NATIVE[form](rows))), matrix.shape[1]), (matrix, []))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_other_types_equal_the_text_that_events_stores(dtype):
    matrix = (np.random.default_rng(0).normal(size=(200, 8)) * 30).astype(dtype)
    for column in (column_of(matrix), as_text(column_of(matrix))):
        np.testing.assert_equal(read(column, 8)[0], matrix.astype(np.float32))


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        *((value, None) for value in [None, "", " ", "[]", "{}", "NA", "-1", [], [NAN] * 3, [None] * 3]),
        ([1.0, 2.0], "[2 numbers]"),
        ("1,2,3,4", "[4 numbers]"),
        (7.5, "[1 number]"),
        ("1,5;2,5;3,5", "[6 numbers]"),
        ([1.0, NAN, 3.0], "[..., nan, ...]"),
        ("{1,NULL,3}", "[..., nan, ...]"),
        ([1.0, 2.0, 1e300], "[..., inf, ...]"),
        ("[1, two, 3]", "[..., two, ...]"),
        ("loading...", "loading..."),
        ("(9,[4],[0.5])", "[..., [4], ...]"),
        ({"a": 1.0}, "[..., a, ...]"),
    ],
)
def test_what_is_no_vector_is_missing_and_a_fault_is_described(value, fault):
    good = [4.0, 5.0, 6.0]
    for others in ([], [good], [str(good)]):
        matrix, faults = read([*others, value, *others], 3, null=["-1"])
        np.testing.assert_equal(matrix, [good] * len(others) + [[NAN] * 3] + [good] * len(others))
        assert faults == ([fault] if fault else [])


def test_a_few_faults_are_counted_and_many_stop_the_fit():
    rows = [[1.0, 2.0, 3.0]] * 199 + [[1.0]]
    encoding = fitted({"features": {"f": VECTOR}}, {"f": rows})
    assert encoding.encode(raw_of({"f": rows})).unreadable["f"].tolist() == ["[1 number]"]
    with pytest.raises(InputError, match=r"199 of 200 values are not vectors.*\[3 numbers\].*`dim`"):
        fitted({"features": {"f": VECTOR | {"dim": 4}}}, {"f": [*rows[:-1], None]})


@pytest.mark.parametrize("spell", [str, repr])
def test_numpys_elision_is_an_error_that_names_it(spell):
    with pytest.raises(InputError, match=r"In column 'f', a vector has '\.\.\.'.*NumPy"):
        fitted({"features": {"f": VECTOR | {"dim": 1024}}}, {"f": [spell(np.arange(1024.0))]})


@pytest.mark.parametrize("seed", range(4))
def test_products_equal_numpys_also_with_a_context(seed):
    rows, left = random_rows(seed)
    rng = np.random.default_rng(seed)
    right = rng.normal(size=left.shape).astype(np.float32)
    right[0], right[1] = 0, NAN
    plain = {"type": "number", "standardize": False}
    features = dict.fromkeys("uv", VECTOR | {"dim": left.shape[1]}) | {
        "inner": plain | {"inner": ["u", "v"]},
        "cosine": plain | {"cosine": ["u", "v"]},
        "sign": {"type": "bucket", "cosine": ["u", "v"], "boundaries": [0]},
    }
    encoding = fitted({"features": features}, columns := {"u": rows, "v": right})
    encoded = encoding.encode(raw_of(columns))
    inner = np.einsum("ij,ij->i", left, right, dtype=float)
    with np.errstate(invalid="ignore"):
        cosine = inner / np.linalg.norm(np.float64(left), axis=1) / np.linalg.norm(np.float64(right), axis=1)
    np.testing.assert_allclose([encoded["inner"], encoded["cosine"]], [inner, cosine], rtol=1e-6)
    assert inner[0] == 0 and np.isnan(cosine[:2]).all()
    np.testing.assert_equal(encoded["sign"], np.where(np.isnan(cosine), 2, cosine >= 0))
    np.testing.assert_equal(Vectors.of(encoded.to_arrow()["u"], left.shape[1]).matrix, left)

    merged = raw_of({"u": [rows[0]] * len(rows), "v": right})
    ranked = encoding.encode(merged, context=RawRows({"u": column_of(rows[:1])}))
    assert ranked.shared == {"u"} and ranked.to_arrow() == encoding.encode(merged).to_arrow()


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"crosses": {"x": {"of": ["v", "ad"]}}}, "'x' uses 'v', which is a vector"),
        ({"f": {"type": "history", "of": "v"}}, "'f' uses 'v', which is a vector"),
        ({"f": {"type": "id", "hadamard": ["v", "v"]}}, "'v', which is not an id"),
        ({"f": {"type": "id", "shares": "v"}}, "has no vocabulary"),
        ({"f": {"type": "number", "cosine": ["v", "ad"]}}, "'ad', which is not a vector"),
        (
            {"f": {"type": "number", "inner": ["v", "ad"]}},
            "a vector of 3 numbers, and the second made of ids",
        ),
        ({"w": VECTOR | {"dim": 4}, "f": {"type": "bucket", "cosine": ["v", "w"]}}, "of 3 numbers.*of 4"),
        ({"f": {"type": "number", "cosine": ["v", "v"], "inner": ["v", "v"]}}, "cosine has no effect"),
        ({"f": VECTOR | {"dim": 4097}}, "less than or equal to 4096"),
        ({"f": {"type": "id", "freeze": False}}, "freeze has no effect without pretrained"),
        ({"f": {"type": "id", "pretrained": "a", "hash_buckets": 9}}, "pretrained has no effect"),
        ({"f": {"type": "id", "pretrained": "a", "shares": "ad"}}, "set it on 'ad'"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(sections, cause):
    features = {"v": VECTOR, "ad": {"type": "id"}} | {
        name: sections[name] for name in sections.keys() - {"crosses"}
    }
    with pytest.raises(ValidationError, match=cause):
        Spec.model_validate({"features": features, "crosses": sections.get("crosses", {})})


def test_a_list_that_becomes_a_vector_gets_a_new_column():
    schema = pa.schema({"a": BAG_TYPE, "b": VECTOR_TYPE})
    assert feature_columns(schema, {"a": "bag", "b": "vector"}) == {"a": "a", "b": "b"}
    assert feature_columns(schema, {"a": "vector", "b": "bag"}) == {"a": "_a_vector", "b": "_b_bag"}
