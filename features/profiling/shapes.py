"""What a column's distinct texts look like: quantities, lists, or prose."""

import re
from typing import Any

import numpy as np
import polars as pl

ID_WORDS = {"id", "ids", "uid", "uuid", "code", "zip", "type", "category", "key", "hash", "version"}
QUANTITY_WORDS = {
    *("age", "amount", "bid", "cnt", "cost", "count", "days", "duration", "height", "length", "ms", "num"),
    *("price", "rate", "ratio", "score", "seconds", "size", "total", "width"),
}
LIST_WORDS = {"tag", "tags", "ids", "list", "genres", "categories", "interests", "keywords", "topics"}
TEXT_WORDS = {"query", "title", "text", "description", "headline", "caption", "search"}
# With no more values than this, an id for each loses nothing against buckets.
FEW_VALUES = 32
WEIGHTED = r"^[^:]+:\s*-?[\d.,]+([eE][-+]?\d+)?$"


def words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def list_options(name: str, texts: pl.Series, impressions: np.ndarray) -> dict[str, Any] | None:
    """Those of an `id` feature that reads these cells as lists, if they are lists."""
    if np.average(texts.str.contains(r"(?s)^(\[.*\]|\{.*\})$"), weights=impressions) > 0.99:
        return {"multi": True}
    for separator in "|;,":
        cells = texts.str.split(separator)
        lengths = cells.list.len()
        if np.average(lengths > 1, weights=impressions) < 0.01:
            continue
        items = cells.explode().str.strip_chars()
        if items.str.contains(WEIGHTED).mean() > 0.9:  # type: ignore[operator]
            return {"separator": separator, "weight_separator": ":"}
        later = cells.filter(lengths > 1).list.slice(1).explode().str.strip_chars()
        # In a list the same values stand anywhere, unlike in "Paris, France" or "[10,100)".
        recurs = later.is_in(cells.list.first().str.strip_chars().implode()).mean() > 0.5  # type: ignore[operator]
        ragged = lengths.n_unique() > 2 and not items.str.contains(" ").any()
        if words_of(name) & LIST_WORDS or recurs or ragged:
            return {"separator": separator}
    return None


def could_be_pairs(name: str, texts: pl.Series) -> bool:
    """Whether texts such as 39,68 are lists and not numbers. Decimals are equally long, or never end in 0."""
    fractions = texts.str.extract(r"^\d+,(\d+)$").drop_nulls()
    uneven = fractions.str.len_chars().n_unique() > 1 and fractions.str.ends_with("0").any()
    return len(fractions) > 0 and bool(uneven or words_of(name) & LIST_WORDS)


def text_options(name: str, texts: pl.Series) -> dict[str, Any] | None:
    """Those of a `text` feature, if the cells are prose."""
    named = bool(words_of(name) & TEXT_WORDS) and not words_of(name) & ID_WORDS
    unspaced = np.mean(texts.str.count_matches(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]").to_numpy())
    words = np.mean(texts.str.count_matches(r"\S+").to_numpy())
    if len(texts) <= FEW_VALUES:
        return None
    if unspaced >= (2 if named else 8):
        return {"unit": "char"}
    return {} if words >= (1.2 if named else 3) else None


def is_quantity(name: str, numbers: np.ndarray, impressions: np.ndarray) -> bool:
    """From the column's finite numbers."""
    words, ascending = words_of(name), np.argsort(numbers)
    numbers, impressions = numbers[ascending], impressions[ascending]
    if words & ID_WORDS or (numbers != np.floor(numbers)).any():
        return not words & ID_WORDS
    # Beyond 2^53 a number has lost digits, which only an id would mind.
    if len(numbers) <= FEW_VALUES or np.abs(numbers).max() > 2**53:
        return False
    return bool(words & QUANTITY_WORDS) or (
        _frequency_is_smooth(numbers, impressions) and not _is_flat(numbers)
    )


def _frequency_is_smooth(numbers: np.ndarray, impressions: np.ndarray) -> bool:
    """Neighbouring quantities are about equally common; an id says nothing of the next id."""
    left, right = impressions[:-1], impressions[1:]
    surprise = np.abs(left - right) > 3 * np.sqrt(left + right) + 0.25 * (left + right)
    return bool(surprise.sum() <= max(4, 0.01 * len(numbers)))


def _is_flat(numbers: np.ndarray) -> bool:
    """Serial numbers and hashes fill their range evenly, and there are many of them."""
    low, middle, high = np.quantile(numbers, [0.01, 0.5, 0.99])
    return bool(len(numbers) > 200 and abs((middle - low) / (high - low) - 0.5) < 0.15)
