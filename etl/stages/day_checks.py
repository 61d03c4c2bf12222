"""The `checks` table: the result of each day's check, and what people decided about it."""

from collections.abc import Collection, Iterable, Mapping
from datetime import date
from itertools import islice
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel

from clickcross.common.columns import DAY
from clickcross.etl.ingest.deliveries import EventsDay
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.records import ChecksRecord
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.stats.day_health import Finding

# An open day is incomplete because it is not over. It is left out, and raises no alarm.
DayState = Literal["unchecked", "ok", "open", "quarantined", "accepted", "skipped"]

SCHEMA = pa.schema([(DAY, pa.date32()), ("state", pa.string()), ("findings", pa.list_(pa.string()))])


class DayCheck(BaseModel):
    """The result of checking one day. Its fields are part of the stored format."""

    state: DayState
    findings: list[Finding] = []
    # The content ids of the rows that were checked, and a fingerprint of whatever else a failure depended on.
    parts: list[str]
    context: str = ""
    # Whether there was a champion when these rows were first checked.
    had_champion: bool = True
    # Whether it passed only by resembling an accepted day.
    waived: bool = False
    # The content ids of what `forget` leaves of those rows. The result holds for these too.
    parts_left: list[str] = []

    def __str__(self) -> str:
        return f"{self.state}: {self.why}" if self.why else self.state

    @property
    def sets_precedent(self) -> bool:
        """Whether the next day may pass by resembling this one."""
        return self.waived or self.state == "accepted"

    @property
    def why(self) -> str:
        """The messages of the checks that failed."""
        return "; ".join(finding.message for finding in self.findings if finding.fails)


class DayChecks:
    """The checks of all days, as they apply to one version of `events`. Only `save` writes."""

    def __init__(self, warehouse: Warehouse, events: Events) -> None:
        self.events = events
        # Why each day with a held file is incomplete or in doubt.
        self.held = {day: hold.why for hold in events.deliveries.open_holds().values() for day in hold.days}
        self._table = warehouse.checks
        record = self._table.snapshot().record
        self._checks = {day: DayCheck.model_validate(check) for day, check in record["days"].items()}
        self._saved = dict(self._checks), record["held"]

    def of(self, day: str) -> DayCheck:
        """Returns the day's check. A held file quarantines its days, whatever their other rows are like."""
        check = self.of_rows(day)
        if day in self.held and check.state != "skipped":
            finding = Finding(check="held", message=self.held[day].rstrip("."))
            return DayCheck(state="quarantined", findings=[finding], parts=check.parts)
        return check

    def of_rows(self, day: str) -> DayCheck:
        """Returns the check of the rows that the day has now, ignoring held files.

        A check holds for exactly the rows that it saw, in any files. A person's decision also survives late rows.
        """
        return self._valid_check(day) or DayCheck(state="unchecked", parts=self.events.day(day).content_ids())

    def stored(self, day: str) -> DayCheck | None:
        """Returns the day's last check, even if its rows have changed since."""
        return self._checks.get(day)

    def is_usable(self, day: str) -> bool:
        """Whether a model may learn the day."""
        return day not in self.held and self._has_good_rows(day)

    def last_usable(self, count: int, days: Iterable[str]) -> list[str]:
        """Returns the newest `count` usable ones of these days, oldest first. It looks at no earlier day."""
        return sorted(islice(filter(self.is_usable, sorted(days, reverse=True)), count))

    def are_rows_valid(self, day: str, content_ids: Collection[str]) -> bool:
        """Whether work that was done on these rows of the day can still be relied on."""
        return day in self.events.expired or (
            self.events.still_has_rows(day, content_ids) and self._has_good_rows(day)
        )

    def window(self, until: date | None, length: int) -> list[str]:
        """Returns the training window: the usable days with mature rows, of the newest `length` up to `until`."""
        window = list[str]()
        # From the newest back, so that the days before the window cost nothing.
        for day in reversed(self.events.days):
            if window and (date.fromisoformat(window[0]) - date.fromisoformat(day)).days >= length:
                break
            if day <= str(until or date.max) and self.is_usable(day) and self.events.mature_rows(day):
                window.append(day)
        return window[::-1]

    def days(self) -> list[str]:
        """Returns the days that have a check or a held file."""
        return sorted({*self._checks, *self.held})

    def set(self, day: str, check: DayCheck) -> None:
        """Replaces the day's check, in memory until `save`."""
        self._checks[day] = check

    def carry_over(self, days: Mapping[str, EventsDay]) -> None:
        """Saves that these days' checks also hold for the rows that an erasure is about to leave."""
        for name, day in days.items():
            if (check := self.of_rows(name)).state != "unchecked":
                self.set(name, check.model_copy(update={"parts_left": day.content_ids()}))
        self.save()

    def save(self) -> None:
        """Rewrites the table, if anything has changed."""
        if (self._checks, self.held) == self._saved:
            return
        checks = {day: self.of(day) if day in self.held else self._checks[day] for day in self.days()}
        rows = [
            {
                DAY: date.fromisoformat(day),
                "state": check.state,
                "findings": [finding.message for finding in check.findings],
            }
            for day, check in checks.items()
        ]
        record = ChecksRecord(
            days={day: check.model_dump() for day, check in self._checks.items()}, held=self.held
        )
        self._table.replace(pa.Table.from_pylist(rows, SCHEMA), record)
        self._saved = dict(self._checks), self.held

    def _valid_check(self, day: str) -> DayCheck | None:
        if not (check := self._checks.get(day)):
            return None
        events = self.events.day(day)
        if check.parts_left and events.rows_of(check.parts_left) is not None:
            check = check.model_copy(update={"parts": check.parts_left, "parts_left": []})
        if not check.parts:
            return None if day in self.events.days else check
        rows = events.rows_of(check.parts)
        is_valid = rows is not None and (rows == events.rows or check.state in ("accepted", "skipped"))
        return check if is_valid else None

    def _has_good_rows(self, day: str) -> bool:
        check = self._valid_check(day)
        return self.events.day(day).rows > 0 and (not check or check.state in ("unchecked", "ok", "accepted"))
