"""Takes a model's columns out of a caller's rows, in whichever form they come."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from clickcross.common.columns import require_column
from clickcross.common.errors import InputError
from clickcross.features.encoding.rows import PastLookup, RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.python_values import ListColumns, column_of, holds_objects, unambiguous
from clickcross.features.parsing.records import as_mapping, columns_of_records, match_keys, respelled
from clickcross.features.source import Source
from clickcross.serving.row_times import RowTimes

log = logging.getLogger(__name__)

SQL_HINT = (
    " The model reads the columns that source.sql makes, and only `score` without --no-sql runs that query."
)

# An Arrow table or batch, a pandas or Polars data frame, a mapping of columns, or a list of records.
Rows = Any


class RowSelector:
    """Turns a caller's rows into `RawRows`.

    Attributes:
        columns: The columns that a row must have. Others are ignored.
    """

    def __init__(self, spec: Spec, source: Source, row_times: RowTimes, history: PastLookup | None) -> None:
        self._row_times = row_times
        self._history = history
        self._time = source.time if spec.needs_time else None
        # The main list of each column in which the caller passes a sequence's newest items.
        self._passed = {column: name for name, columns in spec.passed_columns.items() for column in columns}
        self.columns = list(dict.fromkeys([*spec.columns, *self._passed, *filter(None, [self._time])]))
        # Histories read their members' keys, and no column.
        read = (spec.columns_of(name) for name in spec.features if name not in spec.histories)
        self._read_together = [set(columns) for columns in read if len(columns) > 1]
        for name, passed in spec.passed_columns.items():
            self._read_together.append({*spec.columns_of(name), *passed, str(self._time)})
        self._comma_columns = set(spec.comma_columns)
        self._sql_hint = SQL_HINT if source.sql else ""
        self._warned: set[tuple[str, str]] = set()

    def raw(self, rows: Rows) -> RawRows:
        """Returns the rows as `Encoding.encode` takes them, with their times parsed."""
        return self._raw_of(self._select(rows, self.columns))

    def raw_candidates(self, context: Any, candidates: Rows) -> tuple[RawRows | None, RawRows]:
        """Returns a context and its candidates as `Encoding.encode` takes them, each with its own columns."""
        context = as_mapping(context)
        values = {name: context[key] for name, key in match_keys(self.columns, context.keys()).items()}
        if isinstance(candidates, Sequence | Iterator):
            # An error names the first column.
            own_first = sorted(self.columns, key=values.__contains__)
            candidates, present = respelled(list(candidates), own_first)
            if defaults := {name: values[name] for name in present.intersection(values)}:
                candidates = [defaults | candidate for candidate in candidates]
        else:
            present = set(match_keys(self.columns, _column_names(candidates)))
        shared = {name: [value] for name, value in values.items() if name not in present}
        if names := [name for name in self.columns if name not in shared]:
            given = self._select(candidates, names)
            # A feature that reads both sides needs the context's columns in every row.
            mixed = (columns for columns in self._read_together if not columns <= shared.keys())
            repeated = set[str]().union(*mixed).intersection(shared)
        else:
            given = {}
            repeated = set(shared)
        if repeated:
            count = _row_count(candidates)
            given |= {name: shared[name] * count for name in repeated}
        return self._raw_of(shared) if shared else None, self._raw_of(given)

    def require(self, name: str, available: list[str], where: str) -> str:
        """Returns the available column that matches one of `columns`. Raises `InputError` if there is none."""
        try:
            return require_column(name, available, where)
        except InputError as error:
            hint = self._passing_hint(name) if name in self._passed else self._sql_hint
            raise InputError(str(error).rstrip() + hint) from None

    def warn_of_absence(self, column: str) -> None:
        """Warns, once for each column, that the records lack it."""
        self._warn_once("The records to score have no %r, so it counts as missing.%s", column, self._sql_hint)

    def _passing_hint(self, column: str) -> str:
        main = self._passed[column]
        columns = ", ".join(name for name, owner in self._passed.items() if owner == main)
        return (
            f" The sequence {main!r} has a short lag, so each row needs its newest items, as lists in: {columns}. "
            "They may be empty."
        )

    def _require_passed(self, records: list[Any], names: list[str]) -> None:
        """An absent key must not count as an empty list: the model would lack the newest items unnoticed."""
        passed = [name for name in names if name in self._passed]
        for record in records:
            if type(record) is dict and all(map(record.__contains__, passed)):
                continue
            found = match_keys(passed, as_mapping(record).keys())
            if absent := [name for name in passed if name not in found]:
                raise InputError(f"A record to score has no {absent[0]!r}.{self._passing_hint(absent[0])}")

    def _warn_once(self, message: str, name: str, *details: object) -> None:
        if (message, name) not in self._warned:
            self._warned.add((message, name))
            log.warning(message, name, *details)

    def _select(self, rows: Rows, names: list[str]) -> dict[str, Any]:
        """Returns the values of these columns, in the form in which they came."""
        if type(rows) is list or isinstance(rows, Sequence | Iterator):
            records = list(rows)
            if self._passed:
                self._require_passed(records, names)
            return dict(zip(names, columns_of_records(records, names, self.warn_of_absence), strict=True))
        keys = {str(key): key for key in _column_names(rows)}
        found = (
            name if name in keys else self.require(name, list(keys), "the rows to score") for name in names
        )
        return {name: rows[keys[spelling]] for name, spelling in zip(names, found, strict=True)}

    def _raw_of(self, given: dict[str, Any]) -> RawRows:
        for name in self._comma_columns and self._comma_columns.intersection(given):
            if holds_objects(given[name]):
                given[name] = unambiguous(given[name])
        are_lists = set(map(type, given.values())) == {list}
        named = given if are_lists else {name: column_of(values) for name, values in given.items()}
        if len(set(map(len, named.values()))) > 1:
            raise InputError("The columns to score differ in length.")
        columns = ListColumns(named) if are_lists else named
        times = self._row_times.read(columns[self._time]) if self._time and self._time in named else None
        return RawRows(columns, times, self._history)


def _column_names(table: Rows) -> Iterable[Any]:
    if isinstance(table, Mapping):
        return table
    if hasattr(table, "collect_schema") and not hasattr(table, "height"):
        raise InputError("The rows to score are a lazy frame. Collect it first.")
    if (names := getattr(table, "column_names", getattr(table, "columns", None))) is None:
        raise InputError(
            "The rows to score must be a table, or a list of records. Put a single record in a list."
        )
    return names


def _row_count(rows: Rows) -> int:
    return len(column_of(next(iter(rows.values()), []))) if isinstance(rows, Mapping) else len(rows)
