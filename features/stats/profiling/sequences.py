"""Which lists of a sample are sequences, which of those line up, and which column is each one's candidate."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickcross.common.errors import InputError
from clickcross.features.parsing.sequences import OrderedLists
from clickcross.features.parsing.values import canonical_ids
from clickcross.features.stats.list_faults import PADDINGS
from clickcross.features.stats.profiling.column import Column
from clickcross.features.stats.profiling.names import ID_WORDS, SEQUENCE_WORDS, SET_WORDS, is_named, words_of

ROWS_READ = 10_000
# A set, such as an item's tags, never has a value twice. A history has in at least this share of its longer lists.
MIN_REPEAT_SHARE = 0.05
MIN_ALIGNED_SHARE = 0.99
# How far a list's items and its candidate's values must be distributed alike, from 0 to 1.
MIN_OVERLAP = 0.15

Entry = dict[str, Any]


class _Lists(NamedTuple):
    """A list column in some of the sample's rows."""

    name: str
    separator: str
    padding: str | None
    lengths: np.ndarray
    # The `row` and `value` of each item.
    items: pl.DataFrame

    @classmethod
    def of(cls, column: Column, entry: Entry, every: slice) -> "_Lists":
        separator = entry.get("separator", ",")
        lists = OrderedLists.of(column.name, column.row_texts[every], separator, ())
        values = pl.Series(lists.distinct).gather(lists.codes).drop_nulls()
        items = pl.DataFrame({"row": lists.present()[0], "value": values})
        lengths = np.diff(lists.offsets)
        padding = _padding_in(items, lengths)
        return cls(
            column.name, separator, padding, lengths, items.filter(pl.col("value").ne_missing(padding))
        )

    @property
    def is_history(self) -> bool:
        repeats = self.items.group_by("row").agg(pl.col("value").n_unique() < pl.len())["value"]
        is_repetitive = repeats.sum() > MIN_REPEAT_SHARE * (self.lengths > 1).sum()
        looks_ordered = bool(is_repetitive or self.padding) and not is_named(self.name, SET_WORDS)
        return looks_ordered or is_named(self.name, SEQUENCE_WORDS)

    def lines_up_with(self, other: "_Lists") -> bool:
        """Lists that are all of one length may match by chance, unless both are named as histories."""
        is_filled = (self.lengths > 0) & (other.lengths > 0)
        lengths = self.lengths[is_filled]
        is_telling = len(np.unique(lengths)) > 1 or (self.is_history and other.is_history)
        matches = (lengths == other.lengths[is_filled]).sum()
        return self.separator == other.separator and is_telling and matches > MIN_ALIGNED_SHARE * len(lengths)

    def likeness_to(self, name: str, values: pl.Series) -> float:
        """Returns how much a column of ids looks like the candidate, or 0 if it has other values altogether."""
        shares = [
            side.drop_nulls().rename("value").value_counts(normalize=True)
            for side in (self.items["value"], values)
        ]
        both = shares[0].join(shares[1], "value")
        overlap = float(both.select(pl.min_horizontal(pl.exclude("value")).sum()).item())
        is_namesake = bool(
            (set(words_of(name)) - ID_WORDS) & {word.removesuffix("s") for word in words_of(self.name)}
        )
        if overlap < MIN_OVERLAP and not (is_namesake and overlap):
            return 0
        # Dense integer ids all overlap, but only the candidate turns up in its own row's list.
        matched = self.items.filter(self.items["value"] == values.gather(self.items["row"]))["row"].n_unique()
        return is_namesake + overlap + matched / len(values)


def _padding_in(items: pl.DataFrame, lengths: np.ndarray) -> str | None:
    """Returns the usual mark for padding that fills these lists, if they are all equally long."""
    marks = items["value"].filter(items["value"].is_in(PADDINGS)).value_counts(sort=True)
    if len(np.unique(lengths[lengths > 0])) > 1 or marks.is_empty():
        return None
    mark, count = marks.row(0)
    # Padding lies in one run at an end of each list.
    is_mark = pl.col("value") == mark
    runs = items.group_by("row").agg((is_mark != is_mark.shift()).sum())["value"]
    return mark if count > MIN_REPEAT_SHARE * len(items) and (runs <= 1).all() else None


def find_sequences(
    columns: Mapping[str, Column], entries: Mapping[str, Entry]
) -> Iterator[tuple[str, Entry]]:
    """Yields the name and the new entry of each list that is a sequence, given the entries of all the features."""
    ids = {name: entry for name, entry in entries.items() if entry["type"] == "id" and "boolean" not in entry}
    listed = [name for name, entry in ids.items() if entry.keys() & {"separator", "multi"}]
    if not listed:
        return
    every = slice(None, None, -(-len(columns[listed[0]].row_texts) // ROWS_READ))
    candidates = {
        name: pl.Series(canonical_ids(columns[name].row_texts[every])) for name in ids if name not in listed
    }
    lists = []
    for name in listed:
        if "weight_separator" not in ids[name]:
            # Maps have no order.
            with suppress(InputError):
                lists.append(_Lists.of(columns[name], ids[name], every))
    # The items have more values than what describes them.
    lists.sort(key=lambda found: -found.items["value"].n_unique())
    while lists:
        main, *others = lists
        group = [main, *(other for other in others if other.lines_up_with(main))]
        lists = [other for other in others if not any(other is member for member in group)]
        for member in group if any(member.is_history for member in group) else ():
            entry: Entry = {"type": "sequence"}
            if member is not main:
                entry["beside"] = main.name
            else:
                entry |= {"separator": main.separator} if main.separator != "," else {}
                entry |= {"padding": main.padding} if main.padding else {}
            likeness = {name: member.likeness_to(name, values) for name, values in candidates.items()}
            if any(likeness.values()):
                entry["shares"] = max(likeness, key=likeness.__getitem__)
            elif "fold" in ids[member.name]:
                entry["fold"] = True
            yield member.name, entry
