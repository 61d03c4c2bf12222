"""Counts of the further labels: for each row, which a cross sums by cell, and for a whole day."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

import numpy as np

from clickcross.common.columns import label_counts_of
from clickcross.common.labels import CLICK, UNKNOWN
from clickcross.features.encoding.labels import Label, LabelValues


@dataclass(frozen=True)
class LabelTotals:
    """What some rows say of one further label.

    Attributes:
        known: The rows in which it is 1 or 0.
        positives: Those in which it is 1.
        eligible: The known rows whose parent is positive; all known rows if it has no parent.
        unknown: The rows that would be eligible if they were known.
        without_parent: The rows that the log calls positive although their parent is 0. They count as 0.
    """

    known: int = 0
    positives: int = 0
    eligible: int = 0
    unknown: int = 0
    without_parent: int = 0

    @classmethod
    def sum(cls, parts: Iterable["LabelTotals"]) -> "LabelTotals":
        """Returns the totals of all the parts' rows."""
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


def label_totals(labels: Mapping[str, Label], read: LabelValues) -> dict[str, LabelTotals]:
    """Returns the totals of each further label."""
    totals = {}
    for name, label in labels.items():
        values = read.values[name]
        following = values[read.values[label.after] == 1] if label.after else values
        totals[name] = LabelTotals(
            known=int(np.count_nonzero(values != UNKNOWN)),
            positives=int(np.count_nonzero(values == 1)),
            eligible=int(np.count_nonzero(following != UNKNOWN)),
            unknown=int(np.count_nonzero(following == UNKNOWN)),
            without_parent=read.without_parent[name],
        )
    return totals


def count_columns(labels: Mapping[str, Label]) -> list[str]:
    """Returns the names of the columns that count the further labels in a cross's cells."""
    no_rows = dict.fromkeys([CLICK, *labels], np.zeros(0))
    return list(label_flags(labels, no_rows))


def label_flags(labels: Mapping[str, Label], values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns, for each count column of each further label, whether each row counts in it."""
    flags = {}
    for name, label in labels.items():
        columns = label_counts_of(name)
        flags[columns.known] = values[name] != UNKNOWN
        flags[columns.positives] = values[name] == 1
        if label.after:
            flags[columns.eligible] = flags[columns.known] & (values[label.after] == 1)
    return flags
