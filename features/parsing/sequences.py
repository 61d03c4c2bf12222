"""Parses a column of ordered lists, whose items may line up with those of another column."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.features import ragged
from clickcross.features.parsing.lists import parse_lists
from clickcross.features.parsing.plain_values import plain_list
from clickcross.features.parsing.values import NO_TEXTS, Values, canonical_ids, flags_of


class OrderedLists(NamedTuple):
    """Each row's items as its cell has them. A missing item keeps its place."""

    offsets: np.ndarray
    # Item i is `distinct[codes[i]]`. The last entry is null.
    distinct: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, name: str, column: pa.Array, separator: str, null: Sequence[str]) -> "OrderedLists":
        """Parses the column with this name. Raises `InputError` if it holds maps or pairs."""
        items, list_codes = parse_lists(column, separator, None, null)
        if items.weights.null_count < len(items.weights):
            raise InputError(
                f"The column {name!r} holds maps or pairs, and a sequence needs a list of ids. "
                "For weighted ids, use {type: id, multi: true}."
            )
        lengths = np.bincount(items.owners, minlength=list_codes.max(initial=0) + 1)
        offsets, picks = ragged.take(ragged.offsets_of(lengths), list_codes)
        values = Values.of(items.texts, null)
        return cls(offsets, canonical_ids(values.distinct), values.codes[picks])

    def without(self, padding: str) -> "OrderedLists":
        """Returns the lists with this item as missing."""
        is_padding = pc.equal(self.distinct, canonical_ids(pa.array([padding]))[0])
        return self._replace(distinct=pc.if_else(is_padding, None, self.distinct))

    def present(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row of each item that is not missing, and its position in that row."""
        items = np.flatnonzero(flags_of(self.distinct.is_valid())[self.codes])
        rows = ragged.rows_of(self.offsets)[items]
        return rows, items - self.offsets[rows]

    def overhangs(self, other: "OrderedLists") -> np.ndarray:
        """Returns whether each row has an item past the end of the other's list."""
        rows, positions = self.present()
        lengths = np.diff(other.offsets)
        return np.bincount(rows[positions >= lengths[rows]], minlength=len(lengths)) > 0

    def has_items(self) -> np.ndarray:
        """Returns whether each row has any item that is not missing."""
        return np.bincount(self.present()[0], minlength=len(self.offsets) - 1) > 0


def newest_items(lists: OrderedLists, main: OrderedLists, last: int, newest_first: bool) -> Values:
    """Returns each row's newest items, oldest first. A row without any gets one, which is missing.

    Args:
        lists: The lists to take items from.
        main: The lists that decide which places are taken: those where they have an item. If they are not `lists`
            itself, a row whose two lists differ in length is unreadable, and all its items are missing.
        last: The most items in a row.
        newest_first: Whether the cells begin with their newest item.
    """
    rows, positions = main.present()
    lengths = np.bincount(rows, minlength=len(main.offsets) - 1)
    offsets = ragged.offsets_of(np.clip(lengths, 1, last))
    ages = ragged.positions_of(ragged.offsets_of(lengths))
    if not newest_first:
        ages = lengths[rows] - 1 - ages
    is_kept = ages < last
    unreadable = NO_TEXTS
    if lists is not main:
        is_aligned = ~(lists.overhangs(main) | main.overhangs(lists))
        is_kept &= is_aligned[rows]
        unreadable = _lengths_in_words(lists, main, np.flatnonzero(~is_aligned & lists.has_items()))
    rows = rows[is_kept]
    codes = np.full(offsets[-1], len(lists.distinct) - 1)
    codes[offsets[rows + 1] - 1 - ages[is_kept]] = lists.codes[lists.offsets[rows] + positions[is_kept]]
    return Values(lists.distinct, codes, offsets, np.full(len(codes), np.nan), unreadable)


def plain_newest_items(
    cells: Sequence[Any], main_cells: Sequence[Any], separator: str, last: int, newest_first: bool
) -> tuple[list[Any], np.ndarray] | None:
    """The shortcut of `newest_items` for plain Python values. Returns the items and their offsets, or None."""
    items: list[Any] = []
    offsets = [0]
    for cell, main_cell in zip(cells, main_cells, strict=True):
        own = plain_list(cell, separator)
        main = own if cell is main_cell else plain_list(main_cell, separator)
        if own is None or main is None or len(own) != len(main) or not _are_all_present(main):
            return None
        items += (own[:last][::-1] if newest_first else own[-last:]) or [None]
        offsets.append(len(items))
    return items, np.array(offsets)


def _are_all_present(items: list[Any]) -> bool:
    return None not in items and all(str(item).strip() for item in items)


def _lengths_in_words(lists: OrderedLists, main: OrderedLists, rows: np.ndarray) -> pa.Array:
    own, other = (pa.array(np.diff(side.offsets)[rows]).cast(pa.string()) for side in (lists, main))
    return pc.binary_join_element_wise("[length ", own, ", not ", other, "]", "")
