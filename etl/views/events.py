"""The typed columns of the `events` view. The table itself stores text."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import FILE, name_key, require_column, stored_name
from clickcross.common.errors import InputError
from clickcross.etl.storage.column_types import column_types
from clickcross.etl.storage.delivery_lists import read_deliveries
from clickcross.etl.storage.records import EventsRecord
from clickcross.etl.storage.table import Snapshot
from clickcross.etl.views.engine import Engine

if TYPE_CHECKING:
    from clickcross.features.parsing.numbers import Mark

log = logging.getLogger(__name__)

RAW_VIEW = "events_raw"
# Ingest has seen every value of such a column, so only the null markers fail to cast.
CASTS = {
    "integer": "TRY_CAST(replace({}, '.0', '') AS BIGINT)",
    "number": "nullif(TRY_CAST({} AS DOUBLE), CAST('NaN' AS DOUBLE))",
    "boolean": "TRY_CAST({} AS BOOLEAN)",
}
TIME_TYPES = {"date": pa.date32(), "time": pa.timestamp("us", "UTC")}


def typed_columns(engine: Engine, events: Snapshot[EventsRecord], spec: dict[str, Any]) -> dict[str, str]:
    """Returns the SQL for each source column that is not nested, by stored name. `spec` is a spec as JSON."""
    types = {name_key(stored_name(name)): (name, kind) for name, kind in column_types(events).items()}
    decimals, id_columns = _feature_columns(spec, [name for name, _ in types.values()])
    columns = {}
    for field in events.schema:
        if name_key(field.name) not in types or pa.types.is_nested(field.type):
            continue
        name, kind = types[name_key(field.name)]
        value = engine.quoted(field.name)
        key = name_key(name)
        if spec.get("null"):
            value = f"CASE WHEN {value} IN ({engine.literals(spec['null'])}) THEN NULL ELSE {value} END"
        if key in decimals and (
            (kind == "text" and key not in id_columns) or (kind == "number" and decimals[key] == ",")
        ):
            has_comma = decimals[key] == ","
            numbers = _NumberParser(name, decimals[key], _typed_files(events, name) if has_comma else [])
            value = engine.call(numbers, pa.float64(), value, *([FILE] if has_comma else []))
        elif kind in TIME_TYPES:
            times = _TimeParser(name, kind, events.record["timezone"])
            value = engine.call(times, TIME_TYPES[kind], value)
        # As ids, the versions 1.1 and 1.10 differ.
        elif kind in CASTS and not (kind == "number" and key in id_columns and key not in decimals):
            value = CASTS[kind].format(value)
        columns[field.name] = value
    return columns


def column_key(name: str, columns: list[str]) -> str | None:
    """Returns the `name_key` of the source column that `name` refers to, or None if there is none."""
    try:
        return name_key(require_column(name, columns, "events"))
    except InputError:
        return None


def _feature_columns(spec: dict[str, Any], columns: list[str]) -> tuple[dict[str, Mark | None], set[str]]:
    """Returns the columns that features read as numbers, each with its decimal mark, and those read as ids.

    Importing the feature kinds is too slow for `sql`, so a kind is recognized by its stored options: one with
    `decimal` parses numbers, and one with `min_count` keeps a vocabulary of ids. The column of any other kind
    keeps the type that ingest found.
    """
    decimals: dict[str, Mark | None] = {}
    id_columns = set()
    for name, options in spec.get("features", {}).items():
        if options.get("inner") or options.get("cosine") or options.get("hadamard"):
            # These are computed from other features, and read no column.
            continue
        for column in options.get("product") or [options.get("column") or name]:
            if (key := column_key(column, columns)) is None:
                continue
            if "decimal" in options:
                decimals[key] = decimals.get(key) or options["decimal"]
            elif "min_count" in options:
                id_columns.add(key)
    return decimals, id_columns


def _typed_files(events: Snapshot[EventsRecord], column: str) -> list[str]:
    """Returns the source files that stored this column as numbers rather than text."""
    bit = 1 << list(events.record["columns"]).index(column)
    return [
        name for name, delivery in read_deliveries(events)["files"].items() if delivery.get("typed", 0) & bit
    ]


@dataclass
class _Parser:
    """A SQL function that parses a text column, and warns once about values that it cannot parse."""

    column: str

    def __post_init__(self) -> None:
        self._has_warned = False

    def _warn(self, unreadable: pa.Array, kind: str) -> None:
        if len(unreadable) and not self._has_warned:
            self._has_warned = True
            message = "In events, %r is NULL where its text is no %s, such as %r. %s has the text."
            log.warning(message, self.column, kind, unreadable[0].as_py(), RAW_VIEW)


@dataclass
class _NumberParser(_Parser):
    """Parses numbers as the pipeline does."""

    decimal: Mark | None
    # Numbers from these files have a decimal point, whatever `decimal` says.
    typed_files: Collection[str]

    def __call__(self, texts: pa.Array, files: pa.Array | None = None) -> pa.Array:
        if files is None or not self.typed_files:
            return self._read(texts, self.decimal)
        typed = pc.is_in(files, pa.array(self.typed_files))
        return pc.coalesce(
            self._read(pc.if_else(typed, texts, None), None),
            self._read(pc.if_else(typed, None, texts), self.decimal),
        )

    def _read(self, texts: pa.Array, decimal: Mark | None) -> pa.Array:
        from clickcross.features.parsing.numbers import parse_numbers

        encoded = texts.cast(pa.string()).dictionary_encode()
        try:
            numbers, unreadable = parse_numbers(encoded.dictionary, decimal)
        except InputError as error:
            raise InputError(f"In column {self.column!r}, {error} {RAW_VIEW} has the text.") from None
        self._warn(encoded.dictionary.filter(unreadable), "number")
        return pa.array(numbers, from_pandas=True).take(encoded.indices)


@dataclass
class _TimeParser(_Parser):
    """Parses dates and times. The engines' casts disagree on formats, and on the hour that repeats when DST ends."""

    kind: str
    timezone: str

    def __call__(self, texts: pa.Array) -> pa.Array:
        from clickcross.features.parsing.times import as_timestamps, parse_times

        encoded = pc.if_else(pc.match_substring(texts, "-"), texts, None).dictionary_encode()
        zone = self.timezone if self.kind == "time" else "UTC"
        times = as_timestamps(parse_times(encoded.dictionary, "iso", zone))
        self._warn(encoded.dictionary.filter(times.is_null()), self.kind)
        return times.cast(TIME_TYPES[self.kind]).take(encoded.indices)
