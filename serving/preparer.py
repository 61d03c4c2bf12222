"""Encodes a caller's rows for a bundle's model. It needs no torch, so it can also feed an exported model."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.common.columns import require_column
from clickcross.common.errors import DamagedFile, InputError
from clickcross.features.encoding.encoded import Encoded
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.matrices import network_inputs
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.numbers import require_few_unreadable
from clickcross.features.parsing.python_values import ListColumns, column_of, unambiguous
from clickcross.features.parsing.records import as_mapping, columns_of_records, match_keys, respelled
from clickcross.serving.bundle import REMEDY, Manifest
from clickcross.serving.drift.monitor import DriftMonitor, Monitor
from clickcross.serving.history_features import ServedHistory
from clickcross.serving.model_registry import bundle_at
from clickcross.serving.onnx_network import named_inputs
from clickcross.serving.row_times import RowTimes
from clickcross.serving.typed_ids import TypedIds

log = logging.getLogger(__name__)

MAX_STRAY_VALUES = 20
SQL_HINT = (
    " The model reads the columns that source.sql makes, and only `score` without --no-sql runs that query."
)

# An Arrow table or batch, a pandas or Polars data frame, a mapping of columns, or a list of records.
Rows = Any


class Problems:
    """Counts the values that encoding dropped or could not read."""

    def __init__(self) -> None:
        self.rows = 0
        # For each feature, the number of items dropped from lists that were too long.
        self.truncated: dict[str, int] = {}
        # For each feature, the number of texts that were not numbers, and the first of them.
        self.unreadable: dict[str, tuple[int, str]] = {}

    def add(self, encoded: Encoded) -> None:
        """Adds the problems found in encoding these rows."""
        self.rows += encoded.rows
        for name, values in encoded.truncated.items():
            self.truncated[name] = self.truncated.get(name, 0) + values
        for name, texts in encoded.unreadable.items():
            count, example = self.unreadable.get(name, (0, texts[0].as_py()))
            self.unreadable[name] = count + len(texts), example

    def require_readable(self, where: str) -> None:
        """Raises `InputError` if so many values are not numbers that a column must be of the wrong kind."""
        for name, (count, example) in self.unreadable.items():
            if count > MAX_STRAY_VALUES:
                require_few_unreadable(count, self.rows, example, f"the feature {name!r} of {where}")


class Preparer:
    """Turns raw rows into the inputs of a bundle's model, exactly as training did.

    Rows may be an Arrow table, a pandas or Polars data frame, a mapping of columns, or a list of records.

    Args:
        bundle: A bundle's folder, or the path of a warehouse's champion.

    Attributes:
        columns: The columns that a row must have. Others are ignored.
        monitor: It compares the rows with those of training, and warns if they are far off. `monitor.report()` has the
            figures.

    Raises:
        InputError: There is no bundle there, or it is damaged or from a newer release.
    """

    def __init__(self, bundle: str | Path) -> None:
        self.folder = bundle_at(bundle)
        self.manifest = Manifest.load(self.folder)
        with in_bundle():
            self.encoding = Encoding.load(self.folder)
            served = ServedHistory.load(self.folder) if self.encoding.spec.histories else None
            self.served_history = served
            self._history = load_history_tables(self.encoding, served.paths(self.folder) if served else {})
        self._source = self.manifest.source
        self._row_times = RowTimes(self._source, served.counted_until if served else None)
        self._time = self._source.time if self.encoding.spec.needs_time else None
        self.columns = list(dict.fromkeys([*self.encoding.spec.columns, *filter(None, [self._time])]))
        self.monitor: Monitor = DriftMonitor(self.folder, self.manifest, self.encoding, served)
        spec = self.encoding.spec
        # Histories read their members' keys, and no column.
        read = (spec.columns_of(name) for name in spec.features if name not in spec.histories)
        self._read_together = [set(columns) for columns in read if len(columns) > 1]
        self._comma_columns = self.encoding.spec.comma_columns
        self._typed_ids = TypedIds(self.encoding, partial(self._warn_once, "The column %r %s"))
        self._sql_hint = SQL_HINT if self._source.sql else ""
        self._warned: set[tuple[str, str]] = set()

    def encode(self, rows: Rows) -> pa.Table:
        """Returns a column for each feature and cross, as the `features` table has it under this encoding.

        Raises:
            InputError: A column is absent or of the wrong kind, or a time or a number is ambiguous or unusable.
        """
        return pa.table(self._encoded(rows).to_arrow())

    def inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the inputs of the exported network, by name. Raises `InputError` as `encode` does."""
        encoded = self._encoded(rows)
        return named_inputs(next(network_inputs(encoded, max(encoded.rows, 1))))

    def raw(self, rows: Rows) -> RawRows:
        """Returns the rows as `Encoding.encode` takes them, with their times parsed."""
        return self._raw_of(self._select_columns(rows, self.columns))

    def raw_candidates(self, context: Any, candidates: Rows) -> tuple[RawRows | None, RawRows]:
        """Returns a context and its candidates as `Encoding.encode` takes them, each with its own columns."""
        context = as_mapping(context)
        shared = {name: context[key] for name, key in match_keys(self.columns, context.keys()).items()}
        if isinstance(candidates, Sequence | Iterator):
            candidates, present = respelled(list(candidates), self.columns)
            count = len(candidates)
            if overridden := {name: shared[name] for name in present.intersection(shared)}:
                candidates = [overridden | candidate for candidate in candidates]
        else:
            present = set(match_keys(self.columns, _column_names(candidates)))
            count = None
        shared = {name: [value] for name, value in shared.items() if name not in present}
        names = [name for name in self.columns if name not in shared]
        given = self._select_columns(candidates, names) if names else {}
        if count is None:
            first = list(islice(_column_names(candidates), 1))
            count = len(column_of(candidates[first[0]])) if first else 0
        # A feature that reads both sides needs the context's columns in every row.
        needed = set().union(*(columns for columns in self._read_together if not columns <= shared.keys()))
        given |= {name: shared[name] * count for name in (needed.intersection(shared) if names else shared)}
        return self._raw_of(shared) if shared else None, self._raw_of(given)

    def checked(self, raw: RawRows, problems: Problems, context: RawRows | None = None) -> Iterator[Encoded]:
        """Encodes the rows in slices, adds to `problems`, and shows each slice to the monitor.

        Raises:
            InputError: A value cannot be read, or is an id that has lost its spelling.
        """
        for rows in self.encoding.slices_of(raw):
            yield self._encode_and_check(rows, problems, context)

    def _encode_and_check(self, raw: RawRows, problems: Problems, context: RawRows | None = None) -> Encoded:
        encoded = self.encoding.encode(raw, context=context)
        # After encoding, which finds the columns that hold only text and so need no check.
        self._typed_ids.require_faithful(raw)
        if context is not None:
            self._typed_ids.require_faithful(context)
        problems.add(encoded)
        for name, texts in encoded.unreadable.items():
            self._warn_once(
                "%s has values that are not numbers, such as %r. They count as missing.",
                name,
                texts[0].as_py(),
            )
        self.monitor.observe(encoded, raw, context)
        return encoded

    def warn_of_absence(self, column: str) -> None:
        """Warns, once for each column, that the records lack it."""
        self._warn_once("The records to score have no %r, so it counts as missing.%s", column, self._sql_hint)

    def require(self, name: str, available: list[str], where: str) -> str:
        """Returns the available column that matches one of `columns`. Raises `InputError` if there is none."""
        try:
            return require_column(name, available, where)
        except InputError as error:
            raise InputError(str(error).rstrip() + self._sql_hint) from None

    def _warn_once(self, message: str, name: str, *details: object) -> None:
        if (message, name) not in self._warned:
            self._warned.add((message, name))
            log.warning(message, name, *details)

    def _select_columns(self, rows: Rows, names: list[str]) -> dict[str, Any]:
        """Returns the values of these columns, in the form in which they came."""
        if isinstance(rows, list | Sequence | Iterator):
            return dict(zip(names, columns_of_records(list(rows), names, self.warn_of_absence), strict=True))
        spelled = {str(name): name for name in _column_names(rows)}
        return {
            name: rows[
                spelled[name if name in spelled else self.require(name, list(spelled), "the rows to score")]
            ]
            for name in names
        }

    def _raw_of(self, given: dict[str, Any]) -> RawRows:
        for name in self._comma_columns:
            values = given.get(name, ())
            if name in given and (
                isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object"
            ):
                given[name] = unambiguous(values)
        are_lists = set(map(type, given.values())) == {list}
        named = given if are_lists else {name: column_of(values) for name, values in given.items()}
        if len(set(map(len, named.values()))) > 1:
            raise InputError("The columns to score differ in length.")
        columns = ListColumns(named) if are_lists else named
        times = self._row_times.read(columns[self._time]) if self._time and self._time in named else None
        return RawRows(columns, times, self._history)

    def _encoded(self, rows: Rows) -> Encoded:
        return self._encode_and_check(self.raw(rows), Problems())


def _column_names(table: Rows) -> Iterable[Any]:
    names = (
        table
        if isinstance(table, Mapping)
        else getattr(table, "column_names", getattr(table, "columns", None))
    )
    if names is None:
        raise InputError(
            "The rows to score must be a table, or a list of records. Put a single record in a list."
        )
    return names


@contextmanager
def in_bundle() -> Iterator[None]:
    """Makes a `DamagedFile` raised in the block give the remedy for a damaged bundle."""
    try:
        yield
    except DamagedFile as error:
        raise DamagedFile(error.path, REMEDY) from None
