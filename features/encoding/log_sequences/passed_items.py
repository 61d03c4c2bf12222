"""The newest items of a sequence with a short lag, which a caller passes since the bundle cannot have them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features import ragged
from clickcross.features.encoding.log_sequences.table import sort_order, tie_breakers
from clickcross.features.encoding.rows import RowReader
from clickcross.features.kinds.log_sequence import LogSequence, time_column
from clickcross.features.parsing.sequences import OrderedLists
from clickcross.features.parsing.values import Values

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
    parsed = {
        column: OrderedLists.of(column, reader.column(column), sequences[name].separator, reader.null)
        for column in (*sequences, time_column(name))
    }
    rows, positions = parsed[name].present()

    def at_items(column: str) -> Values:
        lists = parsed[column]
        # Text cannot tell an empty list from a list of one missing item.
        is_given = positions < np.diff(lists.offsets)[rows]
        is_short = rows[~is_given]
        if lists.overhangs(parsed[name]).any() or (np.diff(parsed[name].offsets)[is_short] > 1).any():
            raise InputError(f"The column {column!r} needs one item for each of those in {name!r}.")
        codes = np.full(len(rows), len(lists.distinct) - 1)
        codes[is_given] = lists.codes[(lists.offsets[rows] + positions)[is_given]]
        return Values(lists.distinct, codes)

    texts = at_items(time_column(name))
    times = read_times(texts.distinct.take(texts.codes), time_column(name)) // 1000
    lists = []
    for member, sequence in sequences.items():
        values = at_items(member)
        lists.append(values._replace(distinct=sequence.respelled(values.distinct)))
    order = sort_order(rows, times, tie_breakers(keys[rows], times, lists))
    return PassedItems(
        ragged.offsets_of(np.bincount(rows, minlength=len(keys))),
        times[order],
        [values._replace(codes=values.codes[order]) for values in lists],
    )
