"""Reading one version of the `events` table, for the stages after ingest."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from functools import lru_cache, partial, reduce
from itertools import chain
from math import ceil
from operator import and_, or_
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from clickcross.common.columns import (
    LABEL,
    METADATA_COLUMNS,
    ORDER,
    TIME,
    WEIGHT,
    find_column,
    name_key,
    require_column,
    stored_name,
)
from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.parquet import write_parquet
from clickcross.common.row_groups import RowGroup, row_groups
from clickcross.common.row_order import ALL_ORDERS, NEWEST, span_of, time_of
from clickcross.common.settings import as_timedelta
from clickcross.etl.ingest.deliveries import NO_ROWS, Deliveries, EventsDay
from clickcross.etl.spark.tasks import fit_on_driver, map_row_groups, run_tasks
from clickcross.etl.stages.labels import DayLabels
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.source import Source

SAMPLED_GROUPS = 12


class LabelledRows(NamedTuple):
    """Raw rows of one day, with their labels, weights and row orders."""

    day: str
    raw: RawRows
    labels: np.ndarray
    weights: np.ndarray
    orders: np.ndarray
    # The labels beside the click, if they were asked for.
    further: Mapping[str, np.ndarray] = {}

    def taken(self, rows: slice | np.ndarray) -> LabelledRows:
        """Returns the rows in a slice, or at the given positions."""
        further = {name: values[rows] for name, values in self.further.items()}
        return LabelledRows(
            self.day, self.raw.sliced(rows), self.labels[rows], self.weights[rows], self.orders[rows], further
        )


class Totals(NamedTuple):
    """Rows and clicks, as counts and as sums of the rows' weights."""

    rows: int
    clicks: int
    weight: float
    clicked_weight: float


def read_raw(
    group: RowGroup, columns: Mapping[str, str], with_time: bool, orders: range = ALL_ORDERS
) -> tuple[RawRows, np.ndarray]:
    """Returns the raw rows and the labels of a row group of `events`.

    Args:
        columns: The name in `events` of each source column to read.
        with_time: Whether to read the rows' times and orders too.
        orders: Only rows with these orders are read.
    """
    read = group.read([TIME, ORDER] if with_time else [], list(columns.values()), orders)
    typed = [name for name, stored in columns.items() if name_key(stored) in group.typed]
    raw = RawRows(
        {name: read[stored] for name, stored in columns.items()},
        read.get(TIME),
        typed=typed,
        is_from_files=True,
        orders=read[ORDER].to_numpy() if with_time else None,
    )
    return raw, _labels_in(group, orders)


@lru_cache(maxsize=64)
def _labels_in(group: RowGroup, orders: range) -> np.ndarray:
    """Cached, since a task reads its row groups once for each feature."""
    return group.read([LABEL], orders=orders)[LABEL].to_numpy()


class Events:
    """One version of `events`.

    A row is mature once `source.label_delay` has passed, so that its click has arrived if there was one.

    Attributes:
        days: The totals and the log files of each day that has rows, oldest first.
        expired: The days that have lost rows to the retention.
        label_watermark: The row order from which rows are not mature.
    """

    def __init__(self, warehouse: Warehouse, source: Source) -> None:
        self._warehouse = warehouse
        self._snapshot = warehouse.events.snapshot()
        self.version = self._snapshot.version
        self.deliveries = Deliveries.of(self._snapshot)
        self.days = self.deliveries.days()
        self.expired = self.deliveries.expired_days()
        self.label_watermark = NEWEST
        self._watermark_day_and_hour = str(date.max), 0
        if self.days and (delay := span_of(as_timedelta(source.label_delay))):
            # From the newest row, not the clock: only later logs can bring the late clicks.
            self.label_watermark = max(max(day.newest_order for day in self.days.values()) - delay, 0)
            local = time_of(self.label_watermark).astimezone(ZoneInfo(source.timezone))
            self._watermark_day_and_hour = str(local.date()), local.hour

    def day(self, day: str) -> EventsDay:
        """Returns the day's totals, which are zero if it has no rows."""
        return self.days.get(day, NO_ROWS)

    def require_rows(self, until: date | None) -> None:
        """Raises `InputError` unless there are rows up to this day."""
        if not self.deliveries.files:
            raise InputError("The warehouse holds no events yet. Run `clickcross ingest` first.")
        if not self.days:
            raise InputError("The log files hold no rows.")
        if until and str(until) < min(self.days):
            raise InputError(f"There are no events up to {until}: the first day is {min(self.days)}.")

    def mature_rows(self, day: str) -> int:
        """Returns the number of the day's rows in whole hours before the label watermark."""
        hours = self._mature_hours(day)
        # Most days are wholly mature, and need no sums by hour.
        return self.day(day).rows if hours == 24 else sum(self.day(day).total.hours[:hours])

    def mature_content_ids(self, day: str) -> list[str]:
        """Returns the content id of each file's mature rows of the day. Clicks that arrive in time change none."""
        return self.day(day).content_ids(self._mature_hours(day))

    def _mature_hours(self, day: str) -> int:
        last_day, hour = self._watermark_day_and_hour
        if day == last_day:
            return hour
        return 24 if day < last_day else 0

    def still_has_rows(self, day: str, content_ids: Collection[str]) -> bool:
        """Whether the rows with these content ids are all there, unchanged. Late rows may have joined them."""
        return day in self.days and self.days[day].rows_of(content_ids) is not None

    def totals(self, days: Collection[str], before: int) -> Totals:
        """Returns the totals of these days' rows before this order. It reads the rows after it, which should be few."""
        sums = np.array(
            [[getattr(self.days[day].total, part) for part in Totals._fields] for day in days]
        ).sum(0)
        for later in map_row_groups(
            "Summing the newest rows", partial(_totals_from, before), self.groups_from(days, before)
        ):
            sums -= later
        return Totals(int(sums[0]), int(sums[1]), *sums[2:].tolist())

    def stored_columns(self, columns: Iterable[str]) -> dict[str, str]:
        """Returns the name in `events` of each source column. Raises `InputError` for one that the logs lack."""
        known = list(self.deliveries.columns)
        return {column: stored_name(require_column(column, known, "the logs")) for column in columns}

    def labels(self, spec: Spec, day: str, is_strict: bool = True) -> DayLabels:
        """Returns the reader of the spec's further labels on this day. See `DayLabels`."""
        return DayLabels.of(spec, self.deliveries, day, self.day(day).files)._replace(is_strict=is_strict)

    def row_groups(self, days: Iterable[str]) -> dict[str, list[RowGroup]]:
        """Returns each day's row groups. Raises `ClickcrossError` if their rows are not what ingest wrote."""
        groups = {}
        for day, paths in self._snapshot.paths(days).items():
            typed = tuple(name_key(stored_name(name)) for name in self._typed_columns(day, and_))
            groups[day] = [group._replace(typed=typed) for group in row_groups(paths)]
            found = sum(group.rows for group in groups[day])
            if found != self.days[day].rows:
                raise ClickcrossError(
                    f"`events` has {found:,} rows for {day}, but ingest wrote {self.days[day].rows:,}: "
                    "something else has changed the table. Restore it, or ingest into a new warehouse."
                )
        return groups

    def require_one_decimal_mark(self, day: str, columns: Iterable[str]) -> None:
        """Raises `InputError` if a column with a decimal comma is text in some of the day's files only."""
        mixed = set(self._typed_columns(day, or_)) - set(self._typed_columns(day, and_))
        for column in filter(None, (find_column(column, mixed) for column in columns)):
            raise InputError(
                f"The column {column!r} has decimal: ',', but of the files of {day} some hold it as text and others as "
                "numbers, so 1.234 is ambiguous. Deliver that day in one form."
            )

    def _typed_columns(self, day: str, combine: Callable[[int, int], int]) -> list[str]:
        """Returns the columns that all (`and_`) or any (`or_`) of the day's files typed as numbers."""
        bits = reduce(combine, (self.deliveries.files[name].typed for name in self.days[day].files))
        return self.deliveries.columns_in(bits)

    def days_from(self, days: Iterable[str], order: int) -> list[str]:
        """Returns those of the days that have rows from this order on."""
        return [day for day in days if self.days[day].total.newest_order >= order]

    def groups_from(self, days: Iterable[str], order: int) -> list[RowGroup]:
        """Returns the days' row groups that have rows from this order on."""
        return [
            group
            for group in chain(*self.row_groups(self.days_from(days, order)).values())
            if group.highest_order >= order
        ]

    def rows_in(
        self, days: Iterable[str], orders: range, columns: Sequence[str], labels_of: Spec | None = None
    ) -> Generator[LabelledRows]:
        """Yields the days' rows with these orders. It may write scratch files, so the caller holds the write lock.

        Args:
            labels_of: A spec whose further labels to read too.
        """
        groups = [
            (day, group)
            for day in days
            for group in self.groups_from([day], orders.start)
            if group.lowest_order < orders.stop
        ]
        labels = {day: self.labels(labels_of, day) for day in dict(groups)} if labels_of else {}
        with ExitStack() as stack:
            if not fit_on_driver(group for _, group in groups):
                # In logs that are not sorted by time, every row group holds a few of them.
                stored = [
                    *map(stored_name, columns),
                    *(name for day in labels.values() for name in day.columns.values()),
                ]
                copy_rows = partial(
                    _copy_rows, stack.enter_context(self._warehouse.scratch()), stored, orders
                )
                copies = run_tasks("Gathering the newest rows", copy_rows, [group for _, group in groups])
                groups = [
                    (day, copy) for (day, _), parts in zip(groups, copies, strict=True) for copy in parts
                ]
            for day, group in groups:
                yield _read_labelled(day, group, columns, orders, labels.get(day))

    def sample(
        self,
        day: str,
        rows: int,
        columns: Sequence[str],
        min_groups: int = SAMPLED_GROUPS,
        labels_of: Spec | None = None,
    ) -> Iterator[LabelledRows]:
        """Yields about this many of the day's mature rows, spread evenly over at least `min_groups` row groups."""
        groups = [group for group in self.row_groups([day])[day] if group.lowest_order < self.label_watermark]
        # Skips as many row groups as the number of rows and their spread allow.
        groups = groups[:: max(1, min(len(groups) // min_groups, self.days[day].rows // rows))]
        share = min(1, rows / max(sum(group.rows for group in groups), 1))
        labels = self.labels(labels_of, day) if labels_of else None
        for group in groups:
            part = _read_labelled(day, group, columns, range(self.label_watermark), labels)
            size = len(part.labels)
            yield part if share == 1 else part.taken(np.linspace(0, size - 1, ceil(share * size), dtype=int))


def _totals_from(order: int, group: RowGroup) -> Totals:
    read = group.read([LABEL, WEIGHT], orders=range(order, NEWEST))
    labels, weights = read[LABEL].to_numpy(), read[WEIGHT].to_numpy().astype(np.float64)
    return Totals(len(labels), labels.sum(dtype=int), weights.sum(), weights @ labels)


def _copy_rows(folder: Path, stored: Sequence[str], orders: range, group: RowGroup) -> list[RowGroup]:
    path = folder / uuid4().hex
    write_parquet(
        path,
        pa.table(group.read([*METADATA_COLUMNS, *dict.fromkeys(stored)], orders=orders)),
    )
    return [copy._replace(typed=group.typed) for copy in row_groups([path])]


def _read_labelled(
    day: str, group: RowGroup, columns: Sequence[str], orders: range, further: DayLabels | None
) -> LabelledRows:
    raw, labels = read_raw(group, {name: stored_name(name) for name in columns}, True, orders)
    assert raw.orders is not None
    weights = group.read([WEIGHT], orders=orders)[WEIGHT].to_numpy()
    return LabelledRows(
        day, raw, labels, weights, raw.orders, further.further(group, orders) if further else {}
    )
