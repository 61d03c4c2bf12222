"""Profiles a sample of the logs, to choose each column's kind of feature or give a reason to leave it out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.common.columns import DAY, LABEL
from clickcross.common.errors import InputError
from clickcross.common.row_order import UNDATED
from clickcross.features.parsing.numbers import MARKS, Mark, parse_numbers, require_one_mark
from clickcross.features.parsing.times import detect_time_format, local_days, parse_times
from clickcross.features.parsing.vectors import MAX_DIM
from clickcross.features.parsing.zones import MISSING
from clickcross.features.stats.profiling import lists, words
from clickcross.features.stats.profiling.column import Column
from clickcross.features.stats.profiling.counts import FEW_VALUES
from clickcross.features.stats.profiling.leaks import leak_in, rare_outcome_in
from clickcross.features.stats.profiling.names import (
    TIME_WORDS,
    is_named,
    is_named_as_id,
    is_named_as_quantity,
)
from clickcross.features.stats.profiling.numbers import is_quantity
from clickcross.features.stats.profiling.sequences import find_sequences
from clickcross.features.stats.profiling.vectors import norm_texts, vector_dim

TIMES_TRIED = 2000
NESTED = "a nested record; source.sql can take columns from it"


class ColumnDecision(NamedTuple):
    """What `init` makes of one column, and why."""

    # A feature's entry in the config, or None to leave the column out.
    feature: dict[str, Any] | None
    why: str


def profile_columns(
    columns: Iterable[tuple[str, pa.Array]], metadata: pa.Table, timezone: str, decimal: Mark | None
) -> dict[str, ColumnDecision]:
    """Returns the decision on each column of a sample.

    Args:
        columns: The name and the texts of each column.
        metadata: The label and the day of each row.
        timezone: The zone of times that have no offset.
        decimal: The decimal mark, if the user stated it.

    Raises:
        InputError: A column's numbers are ambiguous.
    """
    labels = metadata[LABEL].to_numpy()
    arrays = dict(columns)
    vectors = {name: _as_vectors(name, values, labels) for name, values in arrays.items()}
    sampled = [Column(name, values, labels) for name, values in arrays.items() if not vectors[name]]
    # One program wrote all the columns, so a decimal mark that some of them show applies to the others.
    shown = {
        mark for column in sampled if column.is_numeric for mark in MARKS if column.spellings.only_with(mark)
    }
    decimal = decimal or (shown.pop() if len(shown) == 1 else None)
    decisions = {column.name: _judge(column, sampled, metadata, timezone, decimal) for column in sampled}
    entries = {name: decision.feature for name, decision in decisions.items() if decision.feature}
    for name, entry in find_sequences({column.name: column for column in sampled}, entries):
        order = "" if "beside" in entry else "; taken as oldest first, or else set newest_first"
        decisions[name] = ColumnDecision(entry, decisions[name].why + order)
    return {name: vectors[name] or decisions[name] for name in arrays}


def _as_vectors(name: str, values: pa.Array, labels: np.ndarray) -> ColumnDecision | None:
    """Decides on a column of vectors, whose texts are too long to profile. Returns None for any other."""
    try:
        if not (dim := vector_dim(values)):
            return None
        if dim > MAX_DIM:
            return ColumnDecision(None, f"vectors of {dim:,} floats, and the limit is {MAX_DIM:,}")
        norms = Column(name, norm_texts(values, dim), labels)
    except InputError as error:
        return ColumnDecision(None, str(error))
    if leak := leak_in(norms.counts, None):
        return ColumnDecision(None, f"gives the label away: {leak}")
    missing = 1 - norms.impressions.sum() / len(values)
    return ColumnDecision(
        {"type": "vector", "dim": dim}, "floats" + (f", {missing:.1%} missing" if missing else "")
    )


def _judge(
    column: Column, columns: list[Column], metadata: pa.Table, timezone: str, decimal: Mark | None
) -> ColumnDecision:
    texts = column.present.values
    rows = len(metadata)
    if column.counts.num_rows == 1:
        return ColumnDecision(None, "constant" if len(texts) else "always empty")
    numbers = None
    options: dict[str, Any] = {}
    if column.is_numeric and not is_named_as_id(column.name):
        numbers, options = _numbers(column, decimal)
    padded = None if numbers is None else np.append(numbers, [np.nan] * column.counts["value"].null_count)
    if leak := leak_in(column.counts, padded) or rare_outcome_in(column.counts):
        return ColumnDecision(None, f"gives the label away: {leak}")
    if why := _time_column_reason(column, metadata, timezone):
        return ColumnDecision(None, why)
    missing = 1 - column.impressions.sum() / rows
    description = f"{len(texts):,} values" + (f", {missing:.1%} missing" if missing else "")
    if (
        numbers is not None
        and not _is_row_number(numbers, rows)
        and is_quantity(column, numbers, metadata[DAY], columns)
    ):
        return ColumnDecision({"type": "bucket", **options}, description)
    if not column.is_numeric and (decision := _by_spelling(column, description)):
        return decision
    if column.is_unique:
        return ColumnDecision(None, "a different value in every row")
    return ColumnDecision({"type": "id", **_id_options(column)}, description)


def _id_options(column: Column) -> dict[str, Any]:
    if words.is_boolean(column.name, column.present.values):
        return {"boolean": True}
    return {"fold": True} if not column.is_numeric and words.should_fold(column.name, column.present) else {}


def _by_spelling(column: Column, description: str) -> ColumnDecision | None:
    """Decides on a column that is not numbers, by how its texts look. Returns None for a plain id."""
    name = column.name
    texts = column.present.values
    if pa.types.is_struct(column.data_type) or texts.str.contains(r'^\{.*": ?("[^-\d]|[\[{])').any():
        return ColumnDecision(None, NESTED)
    if lists.are_floats(texts):
        return ColumnDecision(
            None, "lists of floats, but no vectors: their lengths differ, or they have gaps"
        )
    if (listed := lists.list_options(name, column.present)) is not None:
        if (items := lists.item_counts(column.present, listed)) is None:
            return ColumnDecision(None, NESTED)
        fold = {"fold": True} if words.should_fold(name, items) else {}
        return ColumnDecision({"type": "id", **listed, **fold}, f"lists, {description}")
    if (prose := words.text_options(name, column.present)) is not None:
        return ColumnDecision({"type": "text", **prose}, description)
    if len(texts) > FEW_VALUES and texts.str.contains(r"^-?[\d.,]+ ?(%|[a-zA-Z]{1,3})$").all():
        return ColumnDecision(None, f"numbers with a unit, such as {texts[0]!r}; source.sql can take it off")
    fractions = texts.str.contains(r"^-?\d+[.,]\d+$").sum() > FEW_VALUES
    if (
        column.is_stray.any()
        and column.stray_share < 0.5
        and not is_named_as_id(name)
        and (fractions or is_named_as_quantity(name))
        and len(texts) > FEW_VALUES
    ):
        stray = texts[int((column.impressions * column.is_stray).argmax())]
        return ColumnDecision(
            None, f"numbers, but {column.stray_share:.0%} is text such as {stray!r}; source.sql can clean it"
        )
    return None


def _numbers(column: Column, decimal: Mark | None) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns the column's numbers, and the `decimal` option if later rows could need it."""
    shown = [mark for mark in MARKS if column.spellings.only_with(mark)]
    decimal = shown[0] if len(shown) == 1 else decimal
    needed = decimal == "," or column.present.values.str.contains(",").any()
    try:
        require_one_mark(column.texts, decimal)
        return parse_numbers(column.texts, decimal)[0], {"decimal": decimal} if needed else {}
    except InputError as error:
        raise InputError(f"In column {column.name!r}, {error}") from None


def _is_row_number(numbers: np.ndarray, rows: int) -> bool:
    return len(numbers) == rows > 100 and bool(np.median(np.diff(np.sort(numbers))) == 1)


def _time_column_reason(column: Column, metadata: pa.Table, timezone: str) -> str | None:
    """Returns why to leave out a column of times, whose values will never recur; None for any other column."""
    every = slice(None, None, -(-len(metadata) // TIMES_TRIED))
    texts = column.row_texts[every]
    days = pl.Series(metadata[DAY][every])
    try:
        times = parse_times(texts, detect_time_format(texts, timezone, column.name), timezone)
    except InputError:
        return None
    if days[0] != UNDATED:
        same = (pl.Series(local_days(times, timezone)) == days).sum()
        return "repeats the time; {type: time} gives its hour or weekday" if same >= 0.9 * len(days) else None
    is_time = is_named(column.name, TIME_WORDS) and MISSING not in times
    return "looks like a time; if it is the impression's, pass it as --time" if is_time else None
