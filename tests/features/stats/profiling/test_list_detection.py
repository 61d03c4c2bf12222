"""Detecting lists and their separators."""

import json

import numpy as np
import pytest
from sample_support import (
    CITIES,
    ID,
    NO_LISTS,
    ROWS,
    WORDS,
    clicks,
    decisions,
    feature,
    lists_of,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("separator", list("\x01\x02\x1d\x1f^# \t|;,"))
@pytest.mark.parametrize("weight_separator", [None, ":", "=", "\x03"])
@pytest.mark.parametrize("lengths", [(1, 6), (3, 4)], ids=["ragged", "even"])
def test_delimited_lists(rng, separator, weight_separator, lengths):
    cells = lists_of(rng, 170_300 + np.arange(60), lengths)
    expected = ID | {"separator": separator}
    if weight_separator:
        cells = [[f"{item}{weight_separator}{rng.integers(1, 9) / 10}" for item in cell] for cell in cells]
        expected["weight_separator"] = weight_separator
    assert feature([separator.join(cell) for cell in cells]) == expected


@pytest.mark.parametrize(
    ("items", "spelled", "options"),
    [
        (WORDS, lambda cell: f"[{', '.join(cell)}]", {"multi": True, "fold": True}),
        (WORDS, lambda cell: "{" + ",".join(cell) + "}", {"multi": True, "fold": True}),
        (
            WORDS,
            lambda cell: "{" + ", ".join(f"{item}=0.5" for item in cell) + "}",
            {"multi": True, "fold": True},
        ),
        (range(60), lambda cell: json.dumps(dict.fromkeys(cell, 0.5)), {"multi": True}),
        (range(60), lambda cell: str(dict.fromkeys(map(int, cell), 0.5)), {"multi": True}),
        (
            range(60),
            lambda cell: json.dumps([f"{item}:0.5" for item in cell]),
            {"multi": True, "weight_separator": ":"},
        ),
        (range(60), list, {"multi": True}),
        (range(60), lambda cell: f"{cell[0]}\x030.5", {"separator": "\x02", "weight_separator": "\x03"}),
        (
            range(60),
            lambda cell: "\x02".join([f"{cell[0]}\x03\\N", *(f"{item}\x030.5" for item in cell[1:])]),
            {"separator": "\x02", "weight_separator": "\x03"},
        ),
        (range(100, 1000), " ".join, {"separator": " "}),
        (range(100, 1000), ",".join, {"separator": ","}),
        (CITIES, "|".join, {"separator": "|", "fold": True}),
        (WORDS, lambda cell: " ".join(f"#{item}" for item in cell), {"separator": "#", "fold": True}),
        (["09:00", "12:30", "14:15", "18:45", "21:00"], ",".join, {"separator": ","}),
        (["16:9", "4:3", "1:1", "9:16", "4:5"], "|".join, {"separator": "|"}),
        (["#ff0000", "#00ff00", "#0000ff", "#a0b1c2", "#123456"], ",".join, {"separator": ","}),
    ],
)
def test_other_spellings_of_lists(rng, items, spelled, options):
    assert feature(list(map(spelled, lists_of(rng, items)))) == ID | options


@pytest.mark.parametrize("lengths", [(5, 6), (1, 3)])
def test_ids_that_never_recur_are_a_list(rng, lengths):
    cells = ["^".join(map(str, rng.integers(10**8, 10**9, rng.integers(*lengths)))) for _ in range(600)]
    assert feature(cells) == ID | {"separator": "^"}


def test_a_stray_control_character_is_no_separator(rng):
    prose = [NO_LISTS["prose"](rng) for _ in range(600)]
    assert feature([*prose, "red\x02shoes"]) == {"type": "text"}
    assert feature([*map("|".join, lists_of(rng, range(60))), "1\x022"]) == ID | {"separator": "|"}


@pytest.mark.parametrize("kind", NO_LISTS)
def test_what_is_no_list(rng, kind):
    entry = feature(rng.choice([NO_LISTS[kind](rng) for _ in range(400)], 1000))
    assert entry and not entry.keys() & {"multi", "separator", "weight_separator"}


@pytest.mark.parametrize(
    ("spelled", "why"),
    [
        ("{{os=ios, build={:.0f}}}", "nested record"),
        ("{{{0:.3f},NULL}}", "no vectors"),
        ("[{0:.3f} {0:.2f} ... {0:.1f}]", "as NumPy prints"),
    ],
)
def test_records_and_broken_vectors_are_left_out(rng, spelled, why):
    assert why in decisions({"x": list(map(spelled.format, 99 * rng.random(ROWS)))}, clicks(rng))["x"].why
