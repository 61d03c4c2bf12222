"""Where the window is cut: training rows, then a validation slice, then the holdout, by age."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from pydantic import Field

from clickcross.etl import spark
from clickcross.etl.deliveries import Day
from clickcross.etl.events import Events
from clickcross.features.columns import LABEL, ORDER
from clickcross.features.errors import InputError
from clickcross.features.rowgroups import RowGroup
from clickcross.features.settings import Settings

MIN_ROWS = 20
# Fewer new rows than this cannot tell two models apart.
MIN_UNSEEN_ROWS = 400
# The newest rows are narrowed down, in this many bins a round, until at most so many others come with them.
BINS, SPARE_ROWS = 256, 2_000_000
TITLE = "Finding the newest rows"


class Holdout(Settings):
    """The holdout is the newest rows that should hold `clicks` clicks, within both caps."""

    clicks: int = Field(20_000, ge=1)
    max_share: float = Field(0.1, gt=0, le=0.3)
    max_rows: int = Field(1_000_000, ge=1)


class Cut(NamedTuple):
    """The row orders at which the two later parts begin, and the first after the window."""

    validation: int
    holdout: int
    end: int


def find_cut(events: Events, days: Sequence[str], holdout: Holdout, seen: Cut | None = None) -> Cut:
    """`seen` is the champion's cut. The holdout is at most half of the rows after its end.

    Where those are too few to judge by, the champion's holdout is used again, so that the two can be compared.
    """
    window = {day: events.days[day] for day in days}
    rows, clicks, _, _ = events.totals(days, before=events.unripe)
    if rows < MIN_ROWS:
        raise InputError(f"The training window holds {rows} rows, and a model needs at least {MIN_ROWS}.")
    if clicks in (0, rows):
        raise InputError(
            f"Every label in the training window is {int(clicks > 0)}; a model needs both classes."
        )
    most = min(holdout.max_rows, ceil(holdout.max_share * rows))
    orders, labels = _newest(events, window, max(2 * most, min(rows, MIN_UNSEEN_ROWS)))
    end = int(orders[0]) + 1
    if seen and (unseen := int((orders >= seen.end).sum())) >= MIN_UNSEEN_ROWS:
        most = min(most, ceil(unseen / 2))
    elif seen and end >= seen.end:
        set_aside = rows - events.totals(days, before=seen.validation).rows
        if set_aside <= rows / 2:
            return seen._replace(end=end)
    # The click rate comes from rows that no holdout could include, so its labels cannot move the cut.
    contested = orders >= orders[most - 1]
    rate = (clicks - int(labels[contested].sum())) / max(rows - int(contested.sum()), 1)
    size = min(most, ceil(holdout.clicks / rate)) if rate else most
    return Cut(validation=int(orders[size + ceil(size / 2) - 1]), holdout=int(orders[size - 1]), end=end)


def _newest(events: Events, window: dict[str, Day], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The orders and labels of the newest `count` rows and any that tie with them, newest first."""
    days, rows = [], 0
    for day in reversed(window):
        if rows < count:
            days.append(day)
            rows += events.ripe_rows(day)
    groups = [group for of_day in events.row_groups(days).values() for group in of_day]
    floor = _floor(groups, range(events.unripe), count)
    reading = partial(_stamps, range(floor, events.unripe))
    parts = spark.over_groups(TITLE, reading, [group for group in groups if group.highest_order >= floor])
    orders, labels = map(np.concatenate, zip(*parts, strict=True))
    last = max(len(orders) - count, 0)
    newest = np.flatnonzero(orders >= np.partition(orders, last)[last])
    newest_first = newest[np.argsort(-orders[newest])]
    return orders[newest_first], labels[newest_first]


def _floor(groups: list[RowGroup], ripe: range, count: int) -> int:
    """An order from which there are `count` ripe rows, and not many more; the lowest if there are fewer."""
    low, rows = min(group.lowest_order for group in groups), 0
    for group in sorted(groups, key=lambda group: -group.lowest_order):
        if (rows := rows + group.rows * (group.highest_order in ripe)) >= count:
            low = group.lowest_order
            break
    high = min(max(group.highest_order for group in groups) + 1, ripe.stop)
    # Row groups that overlap in time say no more, so tasks count their rows in ever finer bins.
    while high - low > 1 and not spark.are_few(
        own := [group for group in groups if group.highest_order >= low and group.lowest_order < high]
    ):
        edges = range(low, high, -((low - high) // BINS))
        rows_in = np.sum(spark.run_tasks(TITLE, partial(_histogram, edges), own), axis=0)
        rows_from = rows_in[::-1].cumsum()[::-1]
        at = max(int((rows_from >= count).sum()) - 1, 0)
        low, high, count = edges[at], min(edges[at] + edges.step, high), count - (rows_from[at] - rows_in[at])
        if rows_in[at] <= SPARE_ROWS:
            break
    return low


def _histogram(edges: range, group: RowGroup) -> np.ndarray:
    orders = group.read([ORDER], orders=range(edges.start, edges.stop))[ORDER].to_numpy()
    return np.bincount((orders - edges.start) // edges.step, minlength=len(edges)).astype(np.int32)


def _stamps(orders: range, group: RowGroup) -> tuple[np.ndarray, np.ndarray]:
    read = group.read([ORDER, LABEL], orders=orders)
    return read[ORDER].to_numpy(), read[LABEL].to_numpy()
