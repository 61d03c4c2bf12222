"""A pinned version of the `events` table, as the later stages see it."""

from collections.abc import Iterable
from datetime import date, timedelta

from clickcross.etl.deliveries import Day, Deliveries
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import require_column, stored_name
from clickcross.features.errors import ClickcrossError, InputError
from clickcross.features.rowgroups import RowGroup, row_groups
from clickcross.features.spec import Spec


class Events:
    def __init__(self, warehouse: Warehouse) -> None:
        self._snapshot = warehouse.events.snapshot()
        self.version = self._snapshot.version
        self.deliveries = Deliveries.of(self._snapshot)
        self.deliveries.require_no_twins()
        self.days = self.deliveries.days()

    def window(self, until: date | None, length: int) -> dict[str, Day]:
        """The days with rows among the `length` that end with the newest one up to `until`."""
        known = [day for day in self.days if until is None or day <= str(until)]
        if not known:
            if self.days:
                raise InputError(
                    f"There are no events up to {until}: the first day is {next(iter(self.days))}."
                )
            if self.deliveries.files:
                raise InputError("The log files hold no rows.")
            raise InputError("The warehouse holds no events yet. Run `clickcross ingest` first.")
        first = str(date.fromisoformat(known[-1]) - timedelta(length - 1))
        return {day: self.days[day] for day in known if day >= first}

    def still_holds(self, day: str, parts: Iterable[str]) -> bool:
        """Whether rows that a day once had are all there unchanged; late rows may have joined them."""
        return day in self.days and set(parts) <= set(self.days[day].parts)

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
