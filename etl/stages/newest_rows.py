"""Finding the window's newest rows, without reading a whole day in the driver."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from clickcross.common.columns import LABEL, ORDER
from clickcross.common.row_groups import RowGroup
from clickcross.etl.spark.tasks import fit_on_driver, map_row_groups, run_tasks
from clickcross.etl.stages.events import Events

# Each round of the search counts rows in this many bins of time.
BINS = 256
# The search ends once it would read no more than this many older rows with the newest.
SPARE_ROWS = 2_000_000
TITLE = "Finding the newest rows"


def newest_rows(events: Events, window: Sequence[str], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the orders and labels of the newest `count` mature rows and any that tie with them, newest first."""
    days = []
    rows = 0
    for day in reversed(window):
        if rows < count:
            days.append(day)
            # A day that reaches past the watermark may give few rows, or none.
            if events.day(day).total.newest_order < events.label_watermark:
                rows += events.day(day).rows
    groups = [group for day_groups in events.row_groups(days).values() for group in day_groups]
    lowest = _lower_bound(groups, range(events.label_watermark), count)
    read = partial(_orders_and_labels, range(lowest, events.label_watermark))
    parts = map_row_groups(TITLE, read, [group for group in groups if group.highest_order >= lowest])
    orders, labels = map(np.concatenate, zip(*parts, strict=True))
    last = max(len(orders) - count, 0)
    newest = np.flatnonzero(orders >= np.partition(orders, last)[last])
    newest_first = newest[np.argsort(-orders[newest])]
    return orders[newest_first], labels[newest_first]


def _lower_bound(groups: list[RowGroup], mature: range, count: int) -> int:
    """Returns an order from which there are `count` mature rows, and not many more; the lowest if there are fewer."""
    low = min(group.lowest_order for group in groups)
    rows = 0
    for group in sorted(groups, key=lambda group: -group.lowest_order):
        if group.highest_order in mature:
            rows += group.rows
        if rows >= count:
            low = group.lowest_order
            break
    high = min(max(group.highest_order for group in groups) + 1, mature.stop)
    # Where row groups overlap in time their statistics say no more, so tasks count their rows in ever finer bins.
    while high - low > 1 and not fit_on_driver(
        overlapping := [group for group in groups if group.highest_order >= low and group.lowest_order < high]
    ):
        edges = range(low, high, -((low - high) // BINS))
        rows_in = np.sum(run_tasks(TITLE, partial(_histogram, edges), overlapping), axis=0)
        rows_from = rows_in[::-1].cumsum()[::-1]
        found = max(int((rows_from >= count).sum()) - 1, 0)
        low, high = edges[found], min(edges[found] + edges.step, high)
        count -= rows_from[found] - rows_in[found]
        if rows_in[found] <= SPARE_ROWS:
            break
    return low


def _histogram(edges: range, group: RowGroup) -> np.ndarray:
    orders = group.read([ORDER], orders=range(edges.start, edges.stop))[ORDER].to_numpy()
    return np.bincount((orders - edges.start) // edges.step, minlength=len(edges)).astype(np.int32)


def _orders_and_labels(orders: range, group: RowGroup) -> tuple[np.ndarray, np.ndarray]:
    columns = group.read([ORDER, LABEL], orders=orders)
    return columns[ORDER].to_numpy(), columns[LABEL].to_numpy()
