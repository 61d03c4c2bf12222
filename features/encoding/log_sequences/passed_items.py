"""The newest items of a sequence with a short lag, which a caller passes since the bundle cannot have them."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features import ragged
from clickcross.features.encoding.log_sequences.table import sort_order, tie_breakers
from clickcross.features.encoding.rows import RowReader
from clickcross.features.kinds.log_sequence import LogSequence, time_column
from clickcross.features.parsing.plain_values import plain_list
from clickcross.features.parsing.python_values import ListColumns, column_of
from clickcross.features.parsing.sequences import OrderedLists
from clickcross.features.parsing.values import Values, canonical_ids

# Takes some times as texts and the name of their column, and returns UTC microseconds.
TimeReader = Callable[[pa.Array, str], np.ndarray]


class PassedItems(NamedTuple):
    """The items that some rows come with, each row's oldest first."""

    offsets: np.ndarray
    # In milliseconds.
    times: np.ndarray
    # The main list, then its side lists.
    lists: list[Values]


def read_passed_items(
    sequences: Mapping[str, LogSequence], reader: RowReader, keys: np.ndarray, read_times: TimeReader
) -> PassedItems:
    """Returns the items in the columns of a sequence's lists, sorted as a table would have them.

    Args:
        sequences: The main list, then its side lists, by name.
        reader: The caller's rows.
        keys: The hash of each row's key.
        read_times: Parses the items' times.

    Raises:
        InputError: A list is not as long as the main list, or an item has no readable time.
    """
    name = next(iter(sequences))
    separator = sequences[name].separator
    main = _lists_in(reader, name, separator)
    rows, positions = main.present()

    def at_items(column: str) -> Values:
        lists = main if column == name else _lists_in(reader, column, separator)
        places = lists.offsets[rows] + positions
        if np.array_equal(lists.offsets, main.offsets):
            return Values(lists.distinct, lists.codes[places])
        # Text cannot tell an empty list from a list of one missing item.
        is_given = places < lists.offsets[rows + 1]
        if lists.overhangs(main).any() or (np.diff(main.offsets)[rows[~is_given]] > 1).any():
            raise InputError(f"The column {column!r} needs one item for each of those in {name!r}.")
        codes = np.full(len(rows), len(lists.distinct) - 1)
        codes[is_given] = lists.codes[places[is_given]]
        return Values(lists.distinct, codes)

    texts = at_items(time_column(name))
    times = read_times(texts.distinct.take(texts.codes), time_column(name)) // 1000
    lists = []
    for member, sequence in sequences.items():
        values = at_items(member)
        lists.append(Values(sequence.respelled(values.distinct), values.codes))
    offsets = ragged.offsets_of(np.bincount(rows, minlength=len(keys)))
    if (times[1:] > times[:-1]).all():
        return PassedItems(offsets, times, lists)
    order = sort_order(rows, times, tie_breakers(keys[rows], times, lists))
    return PassedItems(
        offsets, times[order], [Values(distinct, codes[order]) for distinct, codes, *_ in lists]
    )


def _lists_in(reader: RowReader, column: str, separator: str) -> OrderedLists:
    """Plain Python lists skip the parser of lists, whose many calls would slow a short request."""
    if isinstance(columns := reader.raw.columns, ListColumns):
        cells = [plain_list(cell, separator) for cell in columns.lists[column]]
        if len(plain := [cell for cell in cells if cell is not None]) == len(cells):
            texts, codes, *_ = Values.per_row(column_of([*chain(*plain), None]), reader.null)
            return OrderedLists(np.cumsum([0, *map(len, plain)]), canonical_ids(texts), codes[:-1])
    return OrderedLists.of(column, reader.column(column), separator, reader.null)
