"""`Scorer.rank` gives what `predict` gives the merged rows, however the columns are divided."""

import random

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from support import fitted, logs_of, raw_of, released_project

from clickcross.jobs import InputError, Scorer

ROWS = logs_of(9, 40)
FORMS = [
    list,
    iter,
    pl.DataFrame,
    pa.Table.from_pylist,
    lambda records: pl.DataFrame(records).to_dict(as_series=False),
]


@pytest.fixture(scope="module", params=["format-2", "format-3"])
def scorer(request, tmp_path_factory):
    return Scorer(
        released_project(tmp_path_factory.mktemp("stored"), request.param).warehouse / "models/champion"
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_columns_may_form_the_context(scorer, seed):
    rng = random.Random(seed)
    shared = scorer.columns if seed == 0 else rng.sample(scorer.columns, rng.randrange(len(scorer.columns)))
    context = ROWS.select(shared).to_dicts()[seed] if shared else {}
    candidates = ROWS.drop(shared).to_dicts() if seed else [{}] * 3
    expected = scorer.predict([context | candidate for candidate in candidates])
    np.testing.assert_allclose(
        scorer.rank(context, FORMS[seed % len(FORMS)](candidates)), expected, rtol=1e-5
    )


def test_a_candidates_own_value_overrides_the_contexts_under_any_spelling(scorer):
    context = ROWS.drop("ad_id").to_dicts()[0] | {"device": "phone"}
    expected = scorer.predict(
        [context | {"ad_id": "ad1", "device": name} for name in ("phone", "tablet", None)]
    )
    context["Device"] = context.pop("device")
    candidates = [{"ad_id": "ad1"}, {"Ad Id": "ad1", "DEVICE": "tablet"}, {"ad_id": "ad1", "device": None}]
    np.testing.assert_allclose(scorer.rank(context, candidates), expected, rtol=1e-5)
    assert len(set(expected)) > 1


def test_no_candidates_get_no_scores(scorer):
    context = ROWS.drop("ad_id").to_dicts()[0]
    assert scorer.rank(context, []).shape == scorer.rank(context, {"ad_id": []}).shape == (0,)


@pytest.mark.parametrize(
    ("context", "candidates", "cause"),
    [
        ([{"device": "phone"}], ROWS, "must map names to values"),
        ({"device": "phone"}, ROWS.drop("ad_id"), "no column 'ad_id'"),
        ({"device": "phone"}, [{"item": 1}], "no column"),
        (ROWS.drop("ad_id").to_dicts()[0], [{"item": 1}], "no column 'ad_id'"),
        ({"time": None}, ROWS.drop("time"), "has no time"),
        ({"time": "soon"}, ROWS.drop("time"), "'soon' does not read as a time"),
    ],
)
def test_a_request_that_cannot_be_ranked_says_why(scorer, context, candidates, cause):
    with pytest.raises(InputError, match=cause):
        scorer.rank(context, candidates)


def test_a_contexts_lists_are_encoded_once_and_crossed_with_each_candidate():
    features = {
        "seen": {"type": "id", "separator": "|"},
        "query": {"type": "text"},
        "age": {"type": "number"},
        "tags": {"type": "id", "separator": "|"},
        "common": {"type": "bucket", "inner": ["seen", "tags"]},
    }
    crosses = {"x": {"of": ["seen", "tags", "age"]}, "y": {"of": ["query", "age"]}}
    context = {"seen": ["a|b|c"], "query": ["red shoes"], "age": [31]}
    merged = {name: values * 3 for name, values in context.items()} | {"tags": ["a", "", "b|c|d"]}
    encoding = fitted({"features": features, "crosses": crosses}, merged)
    candidates = raw_of({name: merged[name] for name in ("seen", "tags")})
    encoded = encoding.encode(candidates, context=raw_of(context))
    assert encoded.to_arrow() == encoding.encode(raw_of(merged)).to_arrow()
    assert encoded.shared == {"seen", "query", "age", "y"}
