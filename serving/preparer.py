"""Encodes a caller's rows for a bundle's model. It needs no torch, so it can also feed an exported model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.common.columns import require_column
from clickcross.common.errors import DamagedFile, InputError
from clickcross.features.encoding.encoding import Encoded, Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.matrices import items_of, matrix_of
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.python_values import ListColumns, column_of, columns_of_records, unambiguous
from clickcross.features.ragged import Bag
from clickcross.features.stats.counts import require_few_unreadable
from clickcross.serving.bundle import REMEDY, Manifest
from clickcross.serving.history_features import ServedHistory
from clickcross.serving.model_registry import bundle_at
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

    def add(self, encoded: Encoded, rows: int) -> None:
        """Adds the problems found in encoding this many rows."""
        self.rows += rows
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

    Raises:
        InputError: There is no bundle there, or it is damaged or from a newer release.
    """

    def __init__(self, bundle: str | Path) -> None:
        self.folder = bundle_at(bundle)
        self.manifest = Manifest.load(self.folder)
        with in_bundle():
            self.encoding = Encoding.load(self.folder)
            served = ServedHistory.load(self.folder) if self.encoding.spec.histories else None
            self._history = load_history_tables(self.encoding, served.paths(self.folder) if served else {})
        self._source = self.manifest.source
        self._row_times = RowTimes(self._source, served.counted_until if served else None)
        self._time = self._source.time if self.encoding.spec.needs_time else None
        self.columns = list(dict.fromkeys([*self.encoding.spec.columns, *filter(None, [self._time])]))
        self._shapes = set(self.encoding.spec.shapes.values())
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
        fields = list(self._encoded(rows).fields.values())
        inputs = {"ids": matrix_of([fields], np.int32)}
        if "number" in self._shapes:
            inputs["numbers"] = matrix_of([fields], np.float32)
        if "bag" in self._shapes:
            for index, bag in enumerate(field for field in fields if isinstance(field, Bag)):
                items = zip(("rows", "ids", "weights"), items_of(bag, 0, len(inputs["ids"])), strict=True)
                inputs |= {f"bag{index}_{name}": part for name, part in items}
        return inputs

    def raw(self, rows: Rows) -> RawRows:
        """Returns the rows as `Encoding.encode` takes them, with their times parsed."""
        given = dict(zip(self.columns, self._select_columns(rows), strict=True))
        for name in self._comma_columns:
            values = given[name]
            if isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object":
                given[name] = unambiguous(values)
        are_lists = set(map(type, given.values())) == {list}
        named = given if are_lists else {name: column_of(values) for name, values in given.items()}
        if len(set(map(len, named.values()))) > 1:
            raise InputError("The columns to score differ in length.")
        columns = ListColumns(named) if are_lists else named
        times = self._row_times.read(columns[self._time]) if self._time else None
        return RawRows(columns, times, self._history)

    def review(self, raw: RawRows, problems: Problems) -> None:
        """Checks rows after encoding. Refuses ids that lost their spelling, and warns of unreadable numbers."""
        self._typed_ids.require_faithful(raw)
        for name, (_, example) in problems.unreadable.items():
            self._warn_once(
                "%s has values that are not numbers, such as %r. They count as missing.", name, example
            )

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

    def _select_columns(self, rows: Rows) -> list[Any]:
        """Returns the values of each of `columns`, in the form in which they came."""
        if isinstance(rows, Sequence | Iterator):
            return columns_of_records(list(rows), self.columns, self.warn_of_absence)
        names = (
            rows
            if isinstance(rows, Mapping)
            else getattr(rows, "column_names", getattr(rows, "columns", None))
        )
        if names is None:
            raise InputError(
                "The rows to score must be a table, or a list of records. Put a single record in a list."
            )
        spelled = {str(name): name for name in names}
        return [
            rows[spelled[name if name in spelled else self.require(name, list(spelled), "the rows to score")]]
            for name in self.columns
        ]

    def _encoded(self, rows: Rows) -> Encoded:
        raw = self.raw(rows)
        problems = Problems()
        problems.add(encoded := self.encoding.encode(raw), raw.rows)
        self.review(raw, problems)
        return encoded


@contextmanager
def in_bundle() -> Iterator[None]:
    """Makes a `DamagedFile` raised in the block give the remedy for a damaged bundle."""
    try:
        yield
    except DamagedFile as error:
        raise DamagedFile(error.path, REMEDY) from None
