"""What a column's distinct texts look like: quantities, lists, or prose."""

import re
from typing import Any

import numpy as np
import polars as pl

ID_WORDS = {"id", "ids", "uid", "uuid", "code", "zip", "type", "category", "key", "hash", "version"}
QUANTITY_WORDS = {
    *("age", "amount", "bid", "cnt", "cost", "count", "days", "duration", "height", "length", "ms", "num"),
    *("ctr", "price", "rate", "ratio", "score", "seconds", "size", "total", "width"),
}
LIST_WORDS = {"tag", "tags", "ids", "list", "genres", "categories", "interests", "keywords", "topics"}
TEXT_WORDS = {"query", "title", "text", "description", "headline", "caption", "search"}
# With no more values than this, an id for each loses nothing against buckets.
FEW_VALUES = 32
WEIGHTED = r"^[^:]+:\s*-?[\d.,]+([eE][-+]?\d+)?$"


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_named(name: str, words: set[str]) -> bool:
    return not words.isdisjoint(words_of(name))


def is_named_as_id(name: str) -> bool:
    """By its last word: category_id is an id, and category_price is not."""
    last = "".join(words_of(name)[-1:])
    return last in ID_WORDS or (last.endswith("id") and not re.search("bid|paid|valid|grid|^mid", last))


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
        if is_named(name, LIST_WORDS) or recurs or ragged:
            return {"separator": separator}
    return None


def could_be_pairs(name: str, texts: pl.Series) -> bool:
    """Whether texts such as 39,68 are lists and not numbers. Decimals are equally long, or never end in 0."""
    fractions = texts.str.extract(r"^\d+,(\d+)$").drop_nulls()
    uneven = fractions.str.len_chars().n_unique() > 1 and fractions.str.ends_with("0").any()
    return len(fractions) > 0 and bool(uneven or is_named(name, LIST_WORDS))


def text_options(name: str, texts: pl.Series) -> dict[str, Any] | None:
    """Those of a `text` feature, if the cells are prose."""
    named = is_named(name, TEXT_WORDS) and not is_named_as_id(name)
    unspaced = np.mean(texts.str.count_matches(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]").to_numpy())
    words = np.mean(texts.str.count_matches(r"\S+").to_numpy())
    if len(texts) <= FEW_VALUES:
        return None
    if unspaced >= (2 if named else 8):
        return {"unit": "char"}
    return {} if words >= (1.2 if named else 3) else None


def is_quantity(name: str, numbers: np.ndarray, impressions: np.ndarray) -> bool:
    """From the column's finite numbers."""
    ascending = np.argsort(numbers)
    numbers, impressions = numbers[ascending], impressions[ascending]
    if (numbers != np.floor(numbers)).any():
        return True
    # Beyond 2^53 a number has lost digits, which only an id would mind.
    if len(numbers) <= FEW_VALUES or np.abs(numbers).max() > 2**53:
        return False
    return is_named(name, QUANTITY_WORDS) or (
        _frequency_is_smooth(numbers, impressions) and not _is_flat(numbers, impressions)
    )


def _frequency_is_smooth(numbers: np.ndarray, impressions: np.ndarray) -> bool:
    """Neighbouring quantities are about equally common; an id says nothing of the next id."""
    left, right = impressions[:-1], impressions[1:]
    surprise = np.abs(left - right) > 3 * np.sqrt(left + right) + 0.25 * (left + right)
    return bool(surprise.sum() <= max(4, 0.01 * len(numbers)))


def _is_flat(numbers: np.ndarray, impressions: np.ndarray) -> bool:
    """Serial numbers and hashes fill their range evenly: there are many of them, or each is as common as the next."""
    low, middle, high = np.quantile(numbers, [0.01, 0.5, 0.99])
    is_even = len(numbers) > 200 or impressions.max() < 1.5 * np.median(impressions) + 4 * np.sqrt(
        impressions.mean()
    )
    return bool(is_even and abs((middle - low) / (high - low) - 0.5) < 0.15)
