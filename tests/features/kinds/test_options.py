"""Every option of a kind has an effect, or is refused."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from kind_support import LIST, random_maps
from pydantic import ValidationError
from support import encoded, fitted

from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import KINDS


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ({"f": {"type": "id", "hash_buckets": 9, "top_k": 5}}, "top_k has no effect"),
        ({"f": {"type": "id", "max_length": 5}}, "max_length has no effect"),
        ({"f": {"type": "bucket", "boundaries": [2, 1]}}, "must rise"),
        ({"a": {"type": "bucket"}, "f": {"type": "number", "inner": ["a", "a"]}}, "'a', which is not an id"),
        ({"f": {"type": "id", "hadamard": ["f", "f"]}}, "'f', which is not an id"),
        ({"f": {"type": "history", "of": "f"}}, "is a history itself"),
        ({"a": LIST, "f": {"type": "history", "of": ["a"] * 3}}, "262,144 combinations in a row.*4,096"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(features, cause):
    with pytest.raises(ValidationError, match=cause):
        Spec.model_validate({"features": features})


# For each kind: an entry, then options that each change what it gives. test_history.py has the history's.
NUMERIC = {
    "column": "m",
    "product": ["n", "m"],
    "inner": ["u", "v"],
    "decimal": ",",
    "method": "log",
    "buckets": 3,
}


OPTIONS = {
    "id": [
        (
            {"column": "ad"},
            {"column": "n", "min_count": 40, "top_k": 2, "rank_by": "clicks", "hash_buckets": 7},
        ),
        ({"column": "word"}, {"fold": True, "boolean": True}),
        ({"column": "word"}, {"shares": "ad"}),
        ({"column": "ad", "top_k": 2}, {"tail_buckets": 3}),
        ({"column": "ad", "rank_by": "clicks"}, {"min_clicks": 1}),
        ({"column": "tags"}, {"multi": True, "separator": ":", "weight_separator": ":"}),
        ({"column": "tags", "multi": True}, {"max_length": 1, "pooling": "sum"}),
        ({"hadamard": ["u", "v"]}, {"hadamard": ["u", "u"]}),
    ],
    "bucket": [({}, NUMERIC | {"boundaries": [5]})],
    "number": [({}, NUMERIC | {"log": True, "standardize": False})],
    "text": [
        ({"column": "tags"}, {"column": "ad", "unit": "char", "ngram": 2, "hash_buckets": 7}),
        ({"column": "tags"}, {"max_length": 1, "pooling": "sum"}),
    ],
    "time": [({"part": "hour"}, {"part": "weekday"})],
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_every_option_changes_the_output(kind):
    rng = random.Random(0)
    columns = {
        "f": [rng.choice(["1.500", str(rng.randrange(999))]) for _ in range(200)],
        **{name: [rng.randrange(1000) for _ in range(200)] for name in "nm"},
        **{name: random_maps(rng) for name in "uv"},
        "ad": [f"ad{int(rng.paretovariate(1))}" for _ in range(200)],
        "word": [rng.choice(["Paris", "PARIS", "t", "yes"]) for _ in range(200)],
        "tags": [f"a{rng.randrange(3)}:2,b{rng.randrange(3)}:3" for _ in range(200)],
    }
    labels = [rng.random() < 0.3 for _ in range(200)]
    times = [datetime(2026, 3, 2, tzinfo=UTC) + timedelta(hours=hours) for hours in range(200)]

    def output(options):
        features = {"f": {"type": kind, **options}, "u": LIST, "v": LIST, "ad": {"type": "id"}}
        encoding = fitted(
            {"features": features, "crosses": {"x": {"of": ["f", "ad"]}}}, columns, labels, times
        )
        return encoded(encoding, columns, times)

    for entry, changes in OPTIONS[kind]:
        assert [key for key, value in changes.items() if output(entry | {key: value}) == output(entry)] == []
    refused = {"number": {"boundaries"}}.get(kind, set())
    # test_vector.py and test_pretrained.py have these, which need other columns or a file.
    elsewhere = {"cosine", "pretrained", "freeze", "pretrained_file"} & KINDS[kind].model_fields.keys()
    tried = {key for _, changes in OPTIONS[kind] for key in changes} | elsewhere
    assert tried | refused | {"type"} == KINDS[kind].model_fields.keys()
