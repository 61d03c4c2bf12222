"""Parses a column with several values in a row: native lists or maps, delimited text, or JSON."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.features import ragged
from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.values import (
    NO_TEXTS,
    Values,
    as_json,
    as_text,
    bytes_of,
    canonical_ids,
    entries_of,
    is_list,
    nulled,
)

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"
# How NumPy's repr, Scala and Python's tuples wrap a list. A tuple needs a comma, since (none) is a plain value.
WRAPPED = r"(?s)^\s*(?:array\(\[(.*)\](?:,\s*\w+=.*)?\)|(?:WrappedArray|ArraySeq|List)\((.*)\))\s*$"
TUPLE = r"^\s*\(([^()]*,[^()]*|)\)\s*$"


class ParsedItems(NamedTuple):
    """The items of some lists, in order."""

    # The number of each item's list.
    owners: np.ndarray
    texts: pa.Array
    # As text; null where an item has none.
    weights: pa.Array


def read_lists(
    column: pa.Array,
    separator: str,
    weight_separator: str | None,
    max_length: int,
    canonical: Callable[[pa.Array], pa.Array] = canonical_ids,
    null: Sequence[str] = (),
) -> Values:
    """Returns the items of each row, with their weights. Null items are dropped.

    Args:
        column: Lists, maps, or texts that spell them.
        separator: What stands between the items of delimited text.
        weight_separator: What stands between an item and its weight, if anything.
        max_length: Longer lists are truncated, as by `truncate_lists`.
        canonical: Gives each item its one spelling.
        null: The texts that stand for a missing value.
    """
    items, codes = parse_lists(column, separator, weight_separator, null)
    texts = canonical(nulled(items.texts, null))
    weights, unreadable = parse_numbers(items.weights)
    weighted = items.weights.is_valid().to_numpy(zero_copy_only=False)
    unreadable = unreadable | np.isinf(weights)
    uses = np.bincount(codes, minlength=items.owners.max(initial=0) + 1)
    bad = items.weights.take(np.repeat(np.flatnonzero(unreadable), uses[items.owners[unreadable]]))
    kept = texts.is_valid().to_numpy(zero_copy_only=False) & (np.isfinite(weights) | ~weighted)
    weights = np.where(weighted, weights, np.nan)[kept]
    return truncate_lists(items.owners[kept], texts.filter(kept), weights, codes, max_length, bad)


def parse_lists(
    column: pa.Array, separator: str, weight_separator: str | None, null: Sequence[str]
) -> tuple[ParsedItems, np.ndarray]:
    """Returns the items of the column's lists as they are spelled, null ones too; and the number of each row's list."""
    if pa.types.is_nested(column.type):
        column = as_text(column)
    if pa.types.is_map(column.type) and column.type.item_type == pa.string():
        entries = entries_of(column)
        items = ParsedItems(_owners_of(entries), *entries.flatten().flatten())
        codes = np.arange(len(column))
        items = items._replace(texts=pc.if_else(items.weights.is_valid(), items.texts, None))
    elif is_list(column.type) and column.type.value_type == pa.string():
        items = _split_weights(column, weight_separator)
        codes = np.arange(len(column))
    else:
        if pa.types.is_nested(column.type):
            column = pa.array(
                [None if value is None else as_json(value) for value in column.tolist()], pa.string()
            )
        distinct_lists = Values.of(column, null)
        items = _parse_texts(distinct_lists.distinct, separator, weight_separator)
        codes = distinct_lists.codes
    return items, codes


def truncate_lists(
    owners: np.ndarray,
    texts: pa.Array,
    weights: np.ndarray,
    codes: np.ndarray,
    max_length: int,
    unreadable: pa.Array = NO_TEXTS,
) -> Values:
    """Returns the rows' values, with at most `max_length` items in a row.

    The heaviest items stay, and among equals the first. An empty list gets one item, which is missing.

    Args:
        owners: The number of each item's list, in ascending order.
        texts: The items.
        weights: Each item's weight, or NaN if none was given.
        codes: The number of each row's list.
        max_length: The largest number of items in a row.
        unreadable: The weights that were not numbers.
    """
    lengths = np.bincount(owners, minlength=codes.max(initial=0) + 1)
    coded = Values.of(texts)
    items = coded.codes
    if (lengths > max_length).any():
        heaviest_first = np.lexsort((-np.abs(np.nan_to_num(weights, nan=1)), owners))
        kept = np.sort(heaviest_first[ragged.positions_of(ragged.offsets_of(lengths)) < max_length])
        items = items[kept]
        weights = weights[kept]
    truncated = int(np.maximum(lengths - max_length, 0)[codes].sum())
    lengths = np.minimum(lengths, max_length)
    empty = ragged.offsets_of(lengths)[:-1][lengths == 0]
    items = np.insert(items, empty, len(coded.distinct) - 1)
    weights = np.insert(weights, empty, np.nan)
    offsets, picks = ragged.take(ragged.offsets_of(np.maximum(lengths, 1)), codes)
    return Values(coded.distinct, items[picks], offsets, weights[picks], unreadable, truncated)


def shared_items(left: Values, right: Values) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Returns the items that a row has on both sides: their rows, their texts, and their weights multiplied."""
    texts = pa.concat_arrays([left.distinct, right.distinct]).drop_null().unique().sort()
    left_keys, left_weights = _weights_by_item(left, texts)
    right_keys, right_weights = _weights_by_item(right, texts)
    keys, in_left, in_right = np.intersect1d(left_keys, right_keys, assume_unique=True, return_indices=True)
    rows, positions = np.divmod(keys, len(texts))
    return rows, texts.take(positions), left_weights[in_left] * right_weights[in_right]


def _weights_by_item(values: Values, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns a key for each distinct item of each row, from its row and its position in `texts`, and its weight."""
    values = values.as_lists()
    assert values.offsets is not None and values.weights is not None
    positions = pc.index_in(values.distinct, texts).fill_null(-1).to_numpy()[values.codes]
    present = positions >= 0
    keys = (ragged.rows_of(values.offsets) * len(texts) + positions)[present]
    # The keys are nearly sorted, which suits a stable sort.
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return keys[order[starts]], np.add.reduceat(np.nan_to_num(values.weights[present][order], nan=1), starts)


def _owners_of(lists: pa.Array) -> np.ndarray:
    return ragged.rows_of(ragged.offsets_in(lists))


def _split_weights(lists: pa.Array, weight_separator: str | None) -> ParsedItems:
    texts = lists.flatten()
    if weight_separator is None:
        return ParsedItems(_owners_of(lists), texts, pa.nulls(len(texts), pa.string()))
    parts = pc.split_pattern(texts, weight_separator, max_splits=1, reverse=True)
    padded = pc.list_slice(parts, 0, 2, return_fixed_size_list=True)
    return ParsedItems(_owners_of(lists), pc.list_element(padded, 0), pc.list_element(padded, 1))


def _parse_texts(texts: pa.Array, separator: str, weight_separator: str | None) -> ParsedItems:
    if b"(" in bytes_of(texts):
        texts = _unwrapped(texts, separator)
    bracketed = pc.match_substring_regex(texts, r"(?s)^\s*(\[.*\]|\{.*\})\s*$").fill_null(False)
    plain = _split_weights(pc.split_pattern(pc.if_else(bracketed, None, texts), separator), weight_separator)
    positions = np.flatnonzero(bracketed)
    if not len(positions):
        return plain
    parsed = [_parse_literal(text.strip(), separator) for text in texts.take(positions).tolist()]
    values = pa.array([[value for value, _ in pairs] for pairs in parsed], pa.list_(pa.string()))
    weights = pa.array([weight for pairs in parsed for _, weight in pairs], pa.string())
    split = _split_weights(values, weight_separator)
    given = weights.is_valid()
    owners = np.concatenate([plain.owners, positions[split.owners]])
    order = np.argsort(owners, kind="stable")
    return ParsedItems(
        owners[order],
        pa.concat_arrays([plain.texts, pc.if_else(given, values.flatten(), split.texts)]).take(order),
        pa.concat_arrays([plain.weights, pc.coalesce(weights, split.weights)]).take(order),
    )


def _unwrapped(texts: pa.Array, separator: str) -> pa.Array:
    """Returns printed arrays and tuples as bracketed lists, and NumPy's scalars as their values."""
    texts = pc.replace_substring_regex(texts, NUMPY_SCALAR, r"\1")
    texts = pc.replace_substring_regex(texts, WRAPPED, r"[\1\2]")
    return pc.replace_substring_regex(texts, TUPLE, r"[\1]") if separator == "," else texts


def _parse_literal(text: str, separator: str) -> list[tuple[str | None, str | None]]:
    """Returns the items and weights of a list or map as JSON, Python, NumPy, Spark, Athena or PostgreSQL print it."""
    try:
        parsed = json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        try:
            parsed = ast.literal_eval(_as_python(text))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parsed = _unquoted_items(text, separator if separator in text else ",")
    if type(parsed) is list and ... in parsed:
        raise InputError(
            "A list has '...' in place of its middle, as NumPy prints an array of over 1,000 items. "
            "Those items are lost: write lists as Parquet lists, or with json.dumps(array.tolist())."
        )
    entries = (
        parsed.items()
        if isinstance(parsed, Mapping)
        else sorted(parsed, key=str)
        if type(parsed) is set
        else parsed
    )
    return [_pair(entry) for entry in entries]


def _unquoted_items(text: str, separator: str) -> list[Any]:
    """Splits a printed list whose items have no quotes, except where PostgreSQL needs them."""
    parts = re.findall(rf'(\s*"(?:[^"\\]|\\.)*"|.*?)(?:{re.escape(separator)}|$)', text[1:-1], re.DOTALL)
    arrow = " -> " if " -> " in text or text[0] == "[" else "="
    if text[1:-1].strip() and not text[:-1].endswith(separator):
        # The pattern also matches nothing at the very end.
        parts.pop()
    items = list[Any]()
    for part in (part.strip() for part in parts):
        if re.fullmatch(r'".*"', part, re.DOTALL):
            items.append(re.sub(r"\\(.)", r"\1", part[1:-1]))
        elif part in ("null", "NULL"):
            items.append(None)
        else:
            items.append(part.split(arrow, 1) if arrow in part else part)
    return items


def _as_python(text: str) -> str:
    """Returns the text as a Python literal. NumPy prints no commas, and Python cannot read its own nan."""
    items = re.findall(rf"{QUOTED}|[^\s,]+|,", text[1:-1])
    if text[0] == "[" and all(re.fullmatch(rf"{QUOTED}|[-+.\de]+|nan|None", item) for item in items):
        text = f"[{', '.join(items)}]"
    return re.sub(rf"({QUOTED})|\bnan\b", lambda match: match[1] or "None", text)


def _pair(entry: Any) -> tuple[str | None, str | None]:
    parts = list(entry.values()) if isinstance(entry, Mapping) else entry
    if isinstance(parts, list | tuple) and len(parts) == 2:
        return (None, None) if None in parts else (str(parts[0]), str(parts[1]))
    return None if entry is None else str(entry), None
