"""The Unicode rules that stored vocabularies and hashes rely on, where regex engines and libraries differ."""

import uuid
from itertools import pairwise

import pyarrow as pa
import pytest

from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.values import as_text, folded
from clickcross.features.parsing.words import characters_of, words_of

WORDS = {
    "Red-shoes, size_42!": ["red", "shoes", "size_42"],
    "ΟΔΟΣ ΣΟΦΟΣ": ["οδος", "σοφος"],
    "İz Straße": ["i\u0307z", "straße"],
    "cafe\u0301 \ufb01n ½ \uff21\uff76\uff9e": ["café", "fin", "1", "2", "aガ"],
    "हिंदी क्\u200dष": ["हिंदी", "क्\u200dष"],
    "a\u203fb ❶ 🅰😀x\0y": ["a\u203fb", "🅰", "x", "y"],
    " -- ": [],
    None: [],
}


def rows_of(offsets, units):
    return [units[start:stop].tolist() for start, stop in pairwise(offsets)]


def test_words_and_characters_are_the_same_alone_and_among_others():
    texts = pa.array(WORDS)
    expected = list(WORDS.values())
    assert rows_of(*words_of(texts)) == expected
    assert [rows_of(*words_of(pa.array([text], pa.string())))[0] for text in WORDS] == expected
    assert rows_of(*characters_of(texts[1:])) == [list(" ".join(words)) for words in expected[1:]]


def test_folding_joins_sharp_s_sigmas_and_widths():
    texts = ["Straße", "STRASSE", "οδοσ", "ΟΔΟΣ", "\uff21b", "E\u0301", None]
    assert folded(pa.array(texts)).tolist() == ["strasse", "strasse", "οδος", "οδος", "ab", "é", None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("₹\xa01,23,456.5", 123456.5),
        ("\u22121\u202f234,5\u2009€", -1234.5),
        ("(1\u2019234)", None),
        ("\uffe5\uff11\uff12", 12),
        ("$1$", None),
        ("\u0661\u0662", None),
    ],
)
def test_signs_spaces_and_digits_beyond_ascii(text, expected):
    (number,), (is_unreadable,) = parse_numbers(pa.array([text]), ".")
    assert (None if is_unreadable else number) == expected


def test_uuids_are_spelled_as_python_does():
    ids = [uuid.UUID(int=1), None, uuid.UUID(int=2**127 + 255)]
    column = pa.array([each and each.bytes for each in ids], pa.uuid())
    assert as_text(column[1:]).tolist() == [None, str(ids[2])]
    assert as_text(column[2:]).tolist() == [str(ids[2])]
