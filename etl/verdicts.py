"""The `checks` table: each day's verdict, and what people decided about it."""

from collections.abc import Collection
from datetime import date
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel

from clickcross.etl.events import Events
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import DAY
from clickcross.features.health import Finding

# An open day is incomplete but not over: it is left out, and alarms no one.
State = Literal["unchecked", "ok", "open", "quarantined", "accepted", "skipped"]

SCHEMA = pa.schema([(DAY, pa.date32()), ("state", pa.string()), ("findings", pa.list_(pa.string()))])


class Verdict(BaseModel):
    state: State
    findings: list[Finding] = []
    # The rows that were judged, and a fingerprint of whatever else a failure depended on.
    parts: list[str]
    context: str = ""
    # Whether there was a champion when these rows were first judged.
    had_champion: bool = True
    # Whether it passed only by resembling an accepted day.
    waived: bool = False

    def __str__(self) -> str:
        return f"{self.state}: {self.why}" if self.why else self.state

    @property
    def vouches(self) -> bool:
        return self.waived or self.state == "accepted"

    @property
    def why(self) -> str:
        return "; ".join(finding.message for finding in self.findings if finding.fails)


class Verdicts:
    def __init__(self, warehouse: Warehouse, events: Events) -> None:
        self._table, self._events = warehouse.checks, events
        stored = self._table.snapshot().record.get("days", {})
        self._stored = {day: Verdict.model_validate(verdict) for day, verdict in stored.items()}
        self._days = dict(self._stored)

    def of(self, day: str) -> Verdict:
        """A check holds for the very rows that it saw. A person's decision also survives late rows."""
        parts = self._events.day(day).parts()
        verdict = self._days.get(day)
        decided = verdict and verdict.state in ("accepted", "skipped") and verdict.parts
        if verdict and (verdict.parts == parts or (decided and self._events.still_holds(day, verdict.parts))):
            return verdict
        return Verdict(state="unchecked", parts=parts)

    def usable(self, day: str) -> bool:
        return self._events.day(day).rows > 0 and self.of(day).state in ("unchecked", "ok", "accepted")

    def stands(self, day: str, parts: Collection[str]) -> bool:
        """Whether what was once made from these rows of the day can still be relied on."""
        return self._events.still_holds(day, parts) and self.usable(day)

    def window(self, until: date | None, length: int) -> list[str]:
        """The usable days among the `length` that end with the newest usable one up to `until`, less unripe ones."""
        usable = [day for day in self._events.days if day <= str(until or date.max) and self.usable(day)]
        usable = [day for day in usable if self._events.ripe_rows(day)]
        return [
            day for day in usable if (date.fromisoformat(usable[-1]) - date.fromisoformat(day)).days < length
        ]

    def days(self) -> list[str]:
        return sorted(self._days)

    def set(self, day: str, verdict: Verdict) -> None:
        self._days[day] = verdict

    def save(self) -> None:
        if self._days != self._stored:
            rows = [
                {
                    DAY: date.fromisoformat(day),
                    "state": one.state,
                    "findings": [it.message for it in one.findings],
                }
                for day, one in sorted(self._days.items())
            ]
            record = {"days": {day: verdict.model_dump() for day, verdict in self._days.items()}}
            self._table.replace(pa.Table.from_pylist(rows, SCHEMA), record)
            self._stored = dict(self._days)
