"""Which columns `init` takes for vectors."""

import numpy as np
import pytest
from sample_support import clicks, decisions, feature

ROWS = 400
FLOATS = np.random.default_rng(0).normal(size=(ROWS, 6)).round(4)
IDS = np.random.default_rng(0).integers(50, size=(ROWS, 6))


def spelled(rows, separator):
    return [separator.join(map(str, row)) for row in rows]


@pytest.mark.parametrize(
    "values",
    [
        FLOATS.tolist(),
        [None, [], *FLOATS.tolist()],
        FLOATS.clip(0).tolist(),
        list(map(str, FLOATS)),
        [f"{{{text}}}" for text in spelled(FLOATS, ",")],
        *(spelled(FLOATS, separator) for separator in ",| "),
    ],
)
def test_floats_of_one_length_are_a_vector(values):
    assert feature(values) == {"type": "vector", "dim": 6}


@pytest.mark.parametrize("values", [IDS.tolist(), list(map(str, (IDS + 0.0).tolist())), spelled(IDS, "|")])
def test_whole_numbers_of_one_length_are_ids(values):
    assert feature(values)["type"] in ("id", "sequence")


def test_one_large_number_is_no_vector():
    assert feature([f"{number:,.2f}" for number in 5e6 + 1e5 * FLOATS[:, 0]])["type"] == "bucket"


def test_ragged_constant_and_leaking_floats_are_left_out():
    labels = clicks(np.random.default_rng(1), rows=ROWS)
    columns = {
        "ragged": [row[: 3 + index % 3] for index, row in enumerate(FLOATS.tolist())],
        "constant": [FLOATS[0].tolist()] * ROWS,
        "leak": [row if label else None for row, label in zip(FLOATS.tolist(), labels, strict=True)],
    }
    ragged, constant, leak = decisions(columns, labels).values()
    assert not (ragged.feature or constant.feature or leak.feature)
    assert (
        "lengths differ" in ragged.why and constant.why == "constant" and "gives the label away" in leak.why
    )
