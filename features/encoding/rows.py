"""Raw rows, and the reader that gives a spec's features their values from them."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features import ragged
from clickcross.features.encoding.cross_hash import Tokens
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds.encoders import Encoder
from clickcross.features.kinds.reader import PastCounts
from clickcross.features.parsing.numbers import Mark, parse_numbers, require_one_mark
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.times import micros_of
from clickcross.features.parsing.values import EXACT_NUMBERS, Values, is_number
from clickcross.features.parsing.zones import to_local


class PastLookup(Protocol):
    """The tables of a spec's history features and sequences from the logs. `history_table.py` implements it."""

    def counts(self, features: tuple[str, ...], reader: "RowReader") -> PastCounts:
        """Returns what these features know of the reader's rows."""

    def sequence(self, main: str, reader: "RowReader") -> Mapping[str, Values]:
        """Returns the values of this main list and of its side lists in the reader's rows."""


class RawRows(NamedTuple):
    """Rows as a log or a caller gives them."""

    # Keyed as in `Spec.columns`. A caller's rows also have the `Spec.passed_columns`.
    columns: Mapping[str, pa.Array]
    # UTC timestamps, if the spec uses them.
    times: pa.Array | None = None
    # What was known before these rows, if the spec has history features or sequences from the logs.
    history: PastLookup | None = None
    # The columns that their file typed as numbers. Their texts have a decimal point, whatever a feature says.
    typed: Collection[str] = ()
    # Whether one program wrote all the rows, so that two different decimal marks among them are an error.
    is_from_files: bool = False
    # The `_order` of rows from `events`, which decides their folds.
    orders: np.ndarray | None = None

    @property
    def rows(self) -> int:
        """The number of rows."""
        columns = self.columns.lists if isinstance(self.columns, ListColumns) else self.columns
        return len(next(iter(columns.values())) if self.times is None else self.times)

    def sliced(self, rows: slice | np.ndarray) -> "RawRows":
        """Returns the rows in a slice, or at the given positions."""

        def part(column: pa.Array) -> pa.Array:
            return column[rows] if isinstance(rows, slice) else column.take(rows)

        columns = {name: part(column) for name, column in self.columns.items()}
        return self._replace(
            columns=columns,
            times=None if self.times is None else part(self.times),
            orders=None if self.orders is None else self.orders[rows],
        )


class RowReader:
    """Reads features from raw rows. It implements `kinds.reader.Reader`, where the methods are described."""

    def __init__(self, spec: Spec, raw: RawRows, deduplicate: bool = True) -> None:
        """With `deduplicate`, each distinct text of a column is parsed once, which pays in a long column."""
        self._spec = spec
        self.raw = raw
        self._to_values = Values.of if deduplicate else Values.per_row
        self._values: dict[str, Values] = {}
        self._local_times: np.ndarray | None = None
        # Caches: for `key_hashes_of`, to which a stack adds its features; and for the lookup of histories.
        self.key_hashes: dict[str, Tokens] = {}
        self.past: dict[Hashable, PastCounts] = {}

    @property
    def null(self) -> Sequence[str]:
        return self._spec.null

    def column(self, name: str) -> pa.Array:
        return self.raw.columns[name]

    def columns_of(self, feature: str) -> list[str]:
        return self._spec.columns_of(feature)

    def texts(self, column: str) -> Values:
        array = self.column(column)
        if pa.types.is_nested(array.type):
            raise InputError(
                f"The column {column!r} holds lists or maps. Its feature needs {{type: id, multi: true}}."
            )
        return self._to_values(array, self.null)

    def numbers(self, column: str, decimal: Mark | None) -> Values:
        array = self.column(column)
        if array.type in EXACT_NUMBERS and not self.null:
            # Adding 0.0 gives floats, and turns -0.0 into 0.0 as its text does.
            return Values.of_numbers(array.to_numpy(zero_copy_only=False) + 0.0)
        texts = self.texts(column)
        mark = None if column in self.raw.typed or is_number(array.type) else decimal
        try:
            numbers, is_unreadable = parse_numbers(texts.distinct, mark)
            if self.raw.is_from_files:
                require_one_mark(texts.distinct, mark)
        except InputError as error:
            raise InputError(f"In column {column!r}, {error}") from None
        if is_unreadable.any():
            texts = texts._replace(unreadable=texts.distinct.take(texts.codes[is_unreadable[texts.codes]]))
        return texts._replace(distinct=pa.array(numbers))

    def local_times(self) -> np.ndarray:
        if self._local_times is None:
            self._local_times = to_local(micros_of(self.raw.times), self._spec.timezone)
        return self._local_times

    def values(self, feature: str) -> Values:
        if feature not in self._values:
            self._values[feature] = self._spec.features[feature].read(feature, self)
        return self._values[feature]

    def member_keys(self, feature: str) -> list[Values]:
        members = self._spec.members_of(feature)
        return [self._spec.features[member].count_keys(member, self) for member in members]

    def history(self, features: Sequence[str]) -> PastCounts:
        assert self.raw.history is not None
        return self.raw.history.counts(tuple(features), self)

    def log_sequence(self, main: str) -> Mapping[str, Values]:
        assert self.raw.history is not None
        found = self.raw.history.sequence(main, self)
        self._values |= found
        return found

    def take_from(self, context: "RowReader", lists: Iterable[str]) -> None:
        """Gives every row the values of these features, which hold lists, in a context's one row."""
        for name in lists:
            values = context.values(name)
            assert values.offsets is not None and values.weights is not None
            offsets, items = ragged.take(values.offsets, np.zeros(self.raw.rows, int))
            self._values[name] = Values(values.distinct, values.codes[items], offsets, values.weights[items])

    def key_hashes_of(self, feature: str, encoder: Encoder) -> Tokens:
        """Returns the hashes under which a history table finds the feature's values."""
        if feature not in self.key_hashes:
            values = self.values(feature)
            self.key_hashes[feature] = Tokens(
                encoder.key_hashes_of(values.distinct)[values.codes], values.offsets
            )
        return self.key_hashes[feature]
