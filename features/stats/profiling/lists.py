"""Whether a column's texts are lists, and how they are spelled."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features.parsing.lists import read_lists
from clickcross.features.parsing.unreadable import MAX_UNREADABLE_SHARE
from clickcross.features.parsing.values import texts_of
from clickcross.features.ragged import rows_of
from clickcross.features.stats.list_faults import MIN_PADDED_SHARE, PADDINGS
from clickcross.features.stats.profiling.counts import FEW_VALUES, ValueCounts, matching
from clickcross.features.stats.profiling.names import LIST_WORDS, is_named

# Hive's Ctrl-A, Ctrl-B and Ctrl-C, and ASCII's group, record and unit separators. Ordinary text has none.
CONTROL_SEPARATORS = "\x01\x02\x1d\x1e\x1f\x03"
# One that can stand inside another's items comes after it.
SEPARATORS = "\x01\x02\x1d\x1e\x1f|;^,# \t\x03"
WEIGHT_SEPARATORS = "\x03:="
# The share of rows that must hold a separator, so that a stray one makes no list.
MIN_SHARE = 0.01
# Fewer parts, of which some are 0, are more often those of a key or a version.
MIN_PADDED_LENGTH = 8
LISTS_READ = 2000
ITEMS_READ = 64

NUMBER = r"-?[\d.,]*\d([eE][-+]?\d+)?"
NO_WEIGHT = r"\\N|null|NULL"
FRACTION = r"-?\d*\.\d+([eE][-+]?\d+)?"
CLOCK_TIME = r"(^|[ T])([01]?\d|2[0-4]):[0-5]\d(:[0-5]\d(\.\d+)?)?$"
URL = r"^(\w+://|www\.|/)"
GUID = r"^\{[[:xdigit:]-]{36}\}$"
ID = r"^[\w-]*\d[\w-]*$"


def list_options(name: str, counts: ValueCounts) -> dict[str, Any] | None:
    """Returns the options of an `id` feature that reads these texts as lists, or None if they are not lists."""
    texts = counts.values
    if matching(texts, r"(?s)^(\[.*\]|\{.*\})$", counts.impressions) > 0.99:
        return _bracketed_options(texts)
    marked = texts.filter(texts.str.contains(f"[{SEPARATORS}]"))
    for separator in SEPARATORS:
        if not marked.str.contains(separator, literal=True).any():
            continue
        if separator == "\x03" and _weight_separator(texts) == separator:
            # A map that never has a second entry.
            return {"separator": "\x02", "weight_separator": separator}
        lists = _split(texts, separator)
        has_several = (lists.list.len() > 1).to_numpy()
        share = np.average(has_several, weights=counts.impressions)
        if separator in CONTROL_SEPARATORS and max(share, has_several.mean()) >= MIN_SHARE:
            return {"separator": separator, **_weight_options(_items(lists))}
        if share < MIN_SHARE:
            continue
        weights = _weight_options(_items(lists))
        if weights or _are_lists(name, lists, separator):
            return {"separator": separator, **weights}
    return None


def item_counts(counts: ValueCounts, options: dict[str, Any]) -> ValueCounts | None:
    """Returns the counts of the items in a sample of the lists, or None if their weights are not numbers."""
    every = slice(None, None, -(-len(counts.values) // LISTS_READ))
    separators = options.get("separator", ","), options.get("weight_separator")
    try:
        items = read_lists(texts_of(counts.values[every]), *separators, ITEMS_READ)
    except InputError:
        return None
    if len(items.unreadable) > MAX_UNREADABLE_SHARE * len(items.codes):
        return None
    assert items.offsets is not None
    owners = rows_of(items.offsets)
    texts = pl.Series(items.distinct.take(pa.array(items.codes)))
    return ValueCounts.of(texts, counts.impressions[every][owners], counts.clicks[every][owners])


def are_floats(texts: pl.Series) -> bool:
    """Returns whether the texts are lists of floats. Two bare fractions are more often coordinates."""
    # pandas writes ids as 7.0 once one of them is missing.
    has_fractions = matching(texts, r"\.\d*[1-9]") > 0.5
    bracketed = rf'^[\[{{]\s*"?{FRACTION}"?[,\s]'
    return (
        matching(texts, rf"{bracketed}|^({FRACTION}[{SEPARATORS}] ?){{2}}{FRACTION}") > 0.5 and has_fractions
    )


def could_be_lists(name: str, texts: pl.Series) -> bool:
    """Returns whether texts that read as numbers, such as 39,68 or 120 455 873, are lists."""
    # Decimals are equally long, or never end in 0.
    fractions = texts.str.extract(r"^\d+,(\d+)$").drop_nulls()
    uneven = fractions.str.len_chars().n_unique() > 1 and fractions.str.ends_with("0").any()
    if len(fractions) > 0 and (uneven or is_named(name, LIST_WORDS)):
        return True
    # Among many numbers with grouped thousands, some have a shorter first group, or a group such as 045.
    grouped = texts.filter(texts.str.contains(r"^\d+([ ,]\d{3})+$"))
    return len(grouped) > 2 * FEW_VALUES and matching(grouped, r"^\d\d?[ ,]|[ ,]0") == 0


def _bracketed_options(texts: pl.Series) -> dict[str, Any] | None:
    if matching(texts, GUID) > 0.9 or _are_intervals(texts):
        return None
    # The reader finds a map's weights by itself, but not those in ["a:0.5", "b:0.25"].
    items = _items(_split(texts.head(LISTS_READ).str.strip_chars("[]{}"), ","))
    is_map = matching(texts, r"""^\{(\s*["'][^"']*["']\s*:|[^,]*=|\d+: )""") > 0.5
    return {"multi": True, **({} if is_map else _weight_options(items.str.strip_chars("\"'")))}


def _are_intervals(texts: pl.Series) -> bool:
    """Returns whether the texts are pairs of numbers that do not overlap, such as [18,24] and [25,34]."""
    bounds = texts.str.extract_groups(r"^\[(\d+), ?(\d+)\]$").struct.unnest().cast(pl.Float64, strict=False)
    if len(texts) < 2 or bounds.null_count().row(0)[0]:
        return False
    return bool((np.diff(bounds.sort(bounds.columns).to_numpy().ravel()) >= 0).all())


def _split(texts: pl.Series, separator: str) -> pl.Series:
    """A separator at either end does not count, so #ff0000 is one item."""
    return texts.str.strip_chars(separator + " ").str.split(separator)


def _items(lists: pl.Series) -> pl.Series:
    items = lists.explode().drop_nulls().str.strip_chars()
    return items.filter(items != "")


def _weight_options(items: pl.Series) -> dict[str, Any]:
    separator = _weight_separator(items)
    return {"weight_separator": separator} if separator else {}


def _weight_separator(items: pl.Series) -> str | None:
    for separator in WEIGHT_SEPARATORS:
        if matching(items, rf"^[^{separator}]+{separator}\s*({NUMBER}|{NO_WEIGHT})$") > 0.9:
            are_ratios = matching(items, r"^[\d.]+:\d+$") == 1 and items.n_unique() <= FEW_VALUES / 2
            return None if are_ratios or matching(items, f"{CLOCK_TIME}|{URL}") > 0.9 else separator
    return None


def _are_lists(name: str, lists: pl.Series, separator: str) -> bool:
    """Returns whether texts without weights, split at this separator, look like lists."""
    lengths = lists.list.len()
    items = _items(lists)
    firsts = lists.list.first().str.strip_chars()
    later = _items(lists.filter(lengths > 1).list.slice(1))
    if later.is_empty() or _are_parts_of_one_value(lists, firsts, later):
        return False
    is_padded = lengths.n_unique() == 1 and np.mean(items.is_in(PADDINGS).to_numpy()) > MIN_PADDED_SHARE
    if is_padded and lengths[0] >= MIN_PADDED_LENGTH and items.n_unique() > FEW_VALUES:
        return True
    # In a list the same values stand anywhere, unlike in "Paris, France" or "[10,100)".
    recurs = np.mean(later.is_in(firsts.implode()).to_numpy()) > 0.5
    ragged = lengths.n_unique() > 2 and not items.str.contains(" ").any()
    are_ids = matching(items, ID) > 0.9
    # Ids of a large catalog seldom recur, but are equally long in every place.
    first_width, later_width = (np.mean(part.str.len_chars().to_numpy()) for part in (firsts, later))
    equally_long = first_width >= 4 and abs(first_width - later_width) <= 0.25
    # Exactly two items are more often the parts of a key, and a space or # may set off a suffix.
    is_list_length = np.mean(lengths.to_numpy()) >= 3 or (lengths.n_unique() > 1 and separator not in " #")
    alike = are_ids and equally_long and is_list_length
    if separator == " ":
        # Words recur in prose too.
        if are_ids:
            return bool(recurs or alike or is_named(name, LIST_WORDS) or lengths.n_unique() > 3)
        return bool(is_named(name, LIST_WORDS) and recurs and ragged)
    is_prose = matching(items, r"(\S+\s+){4}\S") > 0.25
    return bool(is_named(name, LIST_WORDS) or ((recurs or ragged or alike) and not is_prose))


def _are_parts_of_one_value(lists: pl.Series, firsts: pl.Series, later: pl.Series) -> bool:
    """Whether the separator stands inside a URL, a pair of brackets, coordinates or an RGB colour."""
    if matching(firsts, URL) > 0.5 > matching(later, URL):
        return True
    if (
        matching(firsts, r"\([^)]*$") > 0.5
        or min(matching(part, f"^{FRACTION}$") for part in (firsts, later)) > 0.9
    ):
        return True
    if not (lists.list.len() == 3).all():
        return False
    levels = _items(lists).cast(pl.UInt8, strict=False)
    return not levels.null_count() and bool((levels >= 250).any())
