"""The rows of some row groups that lie between two row orders."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from clickcross.features.columns import ORDER
from clickcross.features.order import NEWEST
from clickcross.features.rowgroups import RowGroup


class Selection(NamedTuple):
    start: int
    stop: int
    groups: list[RowGroup]
    # How many rows each group contributes: known in advance, so that the stream can be checked against it.
    counts: list[int]

    @classmethod
    def of(cls, groups: Iterable[RowGroup], start: int = 0, stop: int = NEWEST) -> "Selection":
        selection = cls(start, stop, [], [])
        for group in groups:
            if group.highest_order < start or group.lowest_order >= stop:
                continue
            whole = selection.holds_all_of(group)
            count = group.rows if whole else int(selection.holds(group.read([ORDER])[ORDER].to_numpy()).sum())
            if count:
                selection.groups.append(group)
                selection.counts.append(count)
        return selection

    def followed_by(self, later: "Selection") -> "Selection":
        """`later` starts where this stops."""
        counts = Counter(dict(zip(self.groups, self.counts, strict=True)))
        counts.update(dict(zip(later.groups, later.counts, strict=True)))
        return Selection(self.start, later.stop, list(counts), list(counts.values()))

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def holds(self, orders: np.ndarray) -> np.ndarray:
        return (orders >= self.start) & (orders < self.stop)

    def holds_all_of(self, group: RowGroup) -> bool:
        return self.start <= group.lowest_order and group.highest_order < self.stop
