"""A pinned version of the `events` table, as the later stages see it."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from itertools import chain
from math import ceil

import numpy as np
import pyarrow as pa

from clickcross.etl.deliveries import NO_ROWS, Day, Deliveries
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import LABEL, require_column, stored_name
from clickcross.features.errors import ClickcrossError, InputError
from clickcross.features.rowgroups import RowGroup, row_groups
from clickcross.features.spec import Spec

# Work on many days is committed in parts of about this size, so that a kill loses little.
COMMIT_ROWS = 200_000_000
COMMIT_DAYS = 100
SAMPLED_GROUPS = 12

# Raw columns by name, and their labels.
RawRows = Iterator[tuple[dict[str, pa.Array], np.ndarray]]


class Events:
    def __init__(self, warehouse: Warehouse) -> None:
        self._snapshot = warehouse.events.snapshot()
        self.version = self._snapshot.version
        self.deliveries = Deliveries.of(self._snapshot)
        self.deliveries.require_no_twins()
        self.days = self.deliveries.days()

    def day(self, day: str) -> Day:
        return self.days.get(day, NO_ROWS)

    def require_rows(self, until: date | None) -> None:
        if not self.deliveries.files:
            raise InputError("The warehouse holds no events yet. Run `clickcross ingest` first.")
        if not self.days:
            raise InputError("The log files hold no rows.")
        if until and str(until) < min(self.days):
            raise InputError(f"There are no events up to {until}: the first day is {min(self.days)}.")

    def still_holds(self, day: str, parts: Iterable[str]) -> bool:
        """Whether rows that a day once had are all there unchanged; late rows may have joined them."""
        return day in self.days and set(parts) <= set(self.days[day].parts)

    def in_commits(self, days: Iterable[str]) -> Iterator[list[str]]:
        """At least one batch of days, even if it is empty."""
        batch, rows = list[str](), 0
        for day in days:
            if rows >= COMMIT_ROWS or len(batch) == COMMIT_DAYS:
                yield batch
                batch, rows = [], 0
            batch.append(day)
            rows += self.days[day].rows
        yield batch

    def stored_columns(self, spec: Spec) -> dict[str, str]:
        """The name in `events` of each column that the spec reads."""
        known = list(self.deliveries.columns)
        return {column: stored_name(require_column(column, known, "the logs")) for column in spec.columns}

    def row_groups(self, days: Iterable[str]) -> dict[str, list[RowGroup]]:
        groups = {day: row_groups(paths) for day, paths in self._snapshot.paths(days).items()}
        for day, of_day in groups.items():
            found = sum(group.rows for group in of_day)
            if found != self.days[day].rows:
                raise ClickcrossError(
                    f"`events` has {found:,} rows for {day}, but ingest wrote {self.days[day].rows:,}: "
                    "something else has changed the table. Restore it, or ingest into a new warehouse."
                )
        return groups

    def groups_from(self, days: Iterable[str], order: int) -> list[RowGroup]:
        return [group for group in chain(*self.row_groups(days).values()) if group.highest_order >= order]

    def rows_from(self, days: Iterable[str], order: int, columns: Sequence[str]) -> RawRows:
        """The rows from this order on."""
        for group in self.groups_from(days, order):
            read = group.read([LABEL], list(map(stored_name, columns)), order)
            yield {name: read[stored_name(name)] for name in columns}, read[LABEL].to_numpy()

    def sample(self, day: str, rows: int, columns: Sequence[str]) -> RawRows:
        """About this many rows, spread over the day."""
        groups = self.row_groups([day])[day]
        groups = groups[:: ceil(len(groups) / SAMPLED_GROUPS)]
        stride = ceil(sum(group.rows for group in groups) / rows)
        for group in groups:
            read = group.read([LABEL], list(map(stored_name, columns)))
            yield (
                {name: read[stored_name(name)][::stride] for name in columns},
                read[LABEL].to_numpy()[::stride],
            )
