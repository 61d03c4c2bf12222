"""A sequence's table: the items of a main list and its side lists, sorted by key and time.

docs/formats.md defines the file. `etl/stages/sequences.py` decides which days each table has.
"""

from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.common.hashing import absorb, hash_texts
from clickcross.common.kernels import kernel
from clickcross.common.parquet import parquet_writer, single_array
from clickcross.common.paths import atomically
from clickcross.common.row_order import DRAW_BITS, NEWEST, UNDATED
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds.encoders import key_texts
from clickcross.features.parsing.values import Values, flags_of

# The scorer and each task that encodes hold a whole table in memory.
MAX_ITEMS = 50_000_000
# A day's items are not sorted and trimmed before there are this many.
UNSORTED_ITEMS = 4_000_000
# In a table's footer: the time in milliseconds before which it has all items.
KNOWN_UNTIL = b"clickcross.known_until"
# A list's column has this before the name of its feature.
LIST_PREFIX = "items_"
LIST_TYPE = pa.dictionary(pa.int32(), pa.string())
PLACE_SCHEMA = pa.schema([("key", pa.uint64()), ("time", pa.int64()), ("day", pa.date32())])


def hashes_of(values: Values) -> np.ndarray:
    """Returns the hash of each item's text. A missing one has that of the empty text, which no table has as a key."""
    return hash_texts(key_texts(values.distinct)).take(values.codes)


def tie_breakers(keys: np.ndarray, times: np.ndarray, lists: Sequence[Values]) -> np.ndarray:
    """Returns numbers that order a key's items of one time.

    They depend only on what a caller passes too, so scoring orders such items as training did. The side lists
    decide only between equal items of the main list.
    """
    ties = keys.copy()
    absorb(ties, times.astype(np.uint64))
    absorb(ties, hashes_of(lists[0]))
    sides = np.zeros_like(ties)
    for side in lists[1:]:
        absorb(sides, hashes_of(side))
    return (ties << np.uint64(32)) | (sides >> np.uint64(32))


def sort_order(keys: np.ndarray, times: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Returns the positions of some items in order of key, time and `tie_breakers`."""
    # Ties are random, and so the slowest to sort. Few items need them.
    order = np.lexsort([times, keys])
    is_tied = (np.diff(keys[order]) == 0) & (np.diff(times[order]) == 0)
    if is_tied.any():
        places = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
        tied = order[places]
        order[places] = tied[np.lexsort([ties[tied], times[tied], keys[tied]])]
    return order


class TableBuilder:
    """Makes the tables of one main list. Its side lists are further columns of them."""

    def __init__(self, spec: Spec, name: str) -> None:
        self.name = name
        self._spec = spec
        self._sequence = spec.log_sequences[name]
        members = [name, *spec.sequences[name]]
        self._lists = [spec.log_sequences[member] for member in members]
        self._schema = pa.schema([*PLACE_SCHEMA, *((LIST_PREFIX + member, LIST_TYPE) for member in members)])

    @property
    def columns(self) -> list[str]:
        """The source columns of the key and of each list."""
        return [
            *self._spec.columns_of(self.name),
            *(self._spec.columns_of(sequence.of)[0] for sequence in self._lists),
        ]

    @property
    def definition(self) -> list[object]:
        """All that decides the items of a day."""
        spellings = [(sequence.fold, sequence.boolean) for sequence in self._lists]
        return [self._schema.names, self.columns, self._spec.counted_as(self.name), spellings]

    def empty(self) -> pa.Table:
        """Returns a table without items."""
        return self._schema.empty_table()

    def of_day(self, day: date, parts: Iterable[tuple[RawRows, np.ndarray]]) -> pa.Table:
        """Returns the table of one day, from its raw rows with their orders, and their labels.

        Raises:
            InputError: It has more than `MAX_ITEMS` items, or a column holds lists.
        """
        # With a short lag, each of the day's items is among the newest for some row.
        keep_from = NEWEST if self._sequence.short_lag is None else 0
        tables = []
        room = UNSORTED_ITEMS
        for raw, labels in parts:
            tables.append(self._items_of(day, raw, labels))
            room -= len(tables[-1])
            if room < 0:
                tables = [self._sorted_by_time(tables, keep_from)]
                room = max(UNSORTED_ITEMS, len(tables[0]))
        return self._sorted_by_time(tables, keep_from).drop_columns("tie")

    def extended(self, table: pa.Table, newer: pa.Table, first_day: date, keep_from: int) -> pa.Table:
        """Returns a table with the items of a later day added, and without those that no row can need.

        Args:
            table: The items so far.
            newer: The table of the later day.
            first_day: The items of earlier days have expired.
            keep_from: The earliest cut-off, in milliseconds. Of the items before it, each key keeps its newest.

        Raises:
            InputError: The result has more than `MAX_ITEMS` items.
        """
        items = pa.concat_tables([table, newer]).combine_chunks()
        # A stable sort merges two sorted runs in one pass.
        order = np.argsort(items["key"].to_numpy(), kind="stable")
        is_current = items["day"].cast(pa.int32()).to_numpy() >= (first_day - UNDATED).days
        return self._trimmed(items, order[is_current[order]], keep_from)

    def _items_of(self, day: date, raw: RawRows, labels: np.ndarray) -> pa.Table:
        """Returns the items among some rows, in no order, with a last column that breaks ties."""
        assert raw.orders is not None
        reader = RowReader(self._spec, raw)
        key = reader.values(str(self._sequence.by))
        lists = []
        for sequence, column in zip(self._lists, self.columns[1:], strict=True):
            texts = reader.texts(column)
            lists.append(texts._replace(distinct=sequence.canonical(texts.distinct)))
        is_item = _is_present(key) & _is_present(lists[0])
        if self._sequence.events == "clicks":
            is_item &= labels == 1
        keys = hashes_of(key)[is_item]
        times = raw.orders[is_item] >> DRAW_BITS
        lists = [values._replace(codes=values.codes[is_item]) for values in lists]
        columns = [values.distinct.dictionary_encode().take(values.codes) for values in lists]
        items = pa.table([keys, times, pa.repeat(day, len(keys)), *columns], schema=self._schema)
        return items.append_column("tie", pa.array(tie_breakers(keys, times, lists)))

    def _sorted_by_time(self, tables: list[pa.Table], keep_from: int) -> pa.Table:
        items = pa.concat_tables(tables).combine_chunks()
        order = sort_order(*(items[column].to_numpy() for column in ("key", "time", "tie")))
        return self._trimmed(items, order, keep_from)

    def _trimmed(self, items: pa.Table, order: np.ndarray, keep_from: int) -> pa.Table:
        """Returns the items at these positions, which sort them, less each key's that are too old to be needed."""
        keys, times = (items[column].to_numpy().take(order) for column in ("key", "time"))
        order = order[_are_needed(keys, times, keep_from, self._sequence.last)]
        if len(order) > MAX_ITEMS:
            raise InputError(
                f"The sequence {self.name!r} would hold over {MAX_ITEMS:,} items of all its keys together, which is "
                "the limit. Lower its last or days, use events: clicks, or give it a lag of whole days."
            )
        return items.take(order)


def write_table(table: pa.Table, path: Path, known_until: int = 0) -> None:
    """Writes a table atomically. `known_until` is the time in milliseconds before which it has all items."""
    lists = [name for name in table.column_names if name.startswith(LIST_PREFIX)]
    columns = [
        _without_unused_values(single_array(table[name])) if name in lists else table[name]
        for name in table.column_names
    ]
    stored = pa.table(columns, table.column_names, metadata={KNOWN_UNTIL: str(known_until)})
    encodings = dict.fromkeys(["time", "day"], "DELTA_BINARY_PACKED")
    with (
        atomically(path) as draft,
        parquet_writer(
            draft, stored.schema, use_dictionary=lists, column_encoding=encodings, write_statistics=False
        ) as writer,
    ):
        # Each further row group would repeat the whole dictionaries.
        writer.write_table(stored, MAX_ITEMS)


def _without_unused_values(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Otherwise each table would hand every value that it ever had on to the next."""
    is_used = np.zeros(len(column.dictionary), bool)
    is_used[column.indices.drop_null().to_numpy()] = True
    codes = pa.array(np.cumsum(is_used, dtype=np.int32) - 1, pa.int32()).take(column.indices)
    return pa.DictionaryArray.from_arrays(codes, column.dictionary.filter(pa.array(is_used)), safe=False)


def _is_present(values: Values) -> np.ndarray:
    return flags_of(values.distinct.is_valid()).take(values.codes)


@kernel
def _are_needed(keys: np.ndarray, times: np.ndarray, keep_from: int, last: int) -> np.ndarray:
    """Marks the items from `keep_from` on, and each key's `last` newest before it."""
    are_needed = np.empty(len(keys), np.bool_)
    older = 0
    for item in range(len(keys) - 1, -1, -1):
        if item + 1 == len(keys) or keys[item] != keys[item + 1]:
            older = 0
        older += times[item] < keep_from
        are_needed[item] = older <= last
    return are_needed
