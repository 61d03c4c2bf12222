"""The record of the `events` table: which source files it holds, and what each gave to which day."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from clickcross.etl.table import DataFile, Snapshot
from clickcross.features.errors import InputError
from clickcross.features.fingerprint import fingerprint


class Tally(BaseModel):
    rows: int = 0
    clicks: int = 0
    # Rows in each local hour.
    hours: list[int] = [0] * 24
    # The sum of the rows' digests, modulo 2^64.
    digest: int = 0

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.clicks += other.clicks
        self.hours = [own + more for own, more in zip(self.hours, other.hours, strict=True)]
        self.digest = (self.digest + other.digest) % 2**64


class Receipt(BaseModel):
    """What a task made of a file, or of its part of one."""

    name: str
    days: dict[str, Tally] = {}
    rejects: list[DataFile] = []

    def add(self, other: "Receipt") -> None:
        for day, tally in other.days.items():
            self.days.setdefault(day, Tally()).add(tally)
        self.rejects += other.rejects

    @property
    def rows(self) -> int:
        return sum(tally.rows for tally in self.days.values())

    @property
    def content(self) -> str:
        return fingerprint(sorted((day, tally.digest) for day, tally in self.days.items()))

    @property
    def rejected(self) -> int:
        return sum(file.rows for file in self.rejects)


class Delivery(Receipt):
    size: int
    modified_ns: int
    # From {date} in its path.
    day: str | None
    # Fingerprints of `Source.meaning`, and of all the settings that it was read with.
    meaning: str
    reading: str


@dataclass(frozen=True)
class Day:
    rows: int
    clicks: int
    hours: tuple[int, ...]
    # A file's rejects are shared among its days, in proportion to their rows.
    rejected: float
    # For each file with rows in this day: a digest of those rows, its name, and their number.
    files: tuple[tuple[str, str, int], ...]

    @property
    def parts(self) -> tuple[str, ...]:
        """The day's content, whatever its files are called."""
        return tuple(digest for digest, _, _ in self.files)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def rows_beyond(self, parts: Collection[str]) -> int:
        return sum(rows for digest, _, rows in self.files if digest not in parts)


NO_ROWS = Day(0, 0, (0,) * 24, 0, ())


class Deliveries(BaseModel):
    files: dict[str, Delivery] = {}
    retracted: dict[str, Delivery] = {}
    # Each source column as first spelled, with its Arrow type.
    columns: dict[str, str] = {}
    # The record is written before the job runs. The tasks leave this many receipts beside it.
    receipts_due: int = 0

    @classmethod
    def of(cls, events: Snapshot) -> "Deliveries":
        deliveries = cls.model_validate(events.record)
        folder = events.table.record_path(events.sequence).with_suffix("")
        for number in range(deliveries.receipts_due):
            receipt = Receipt.model_validate(json.loads((folder / f"{number}.json").read_bytes()))
            deliveries.files[receipt.name].add(receipt)
        deliveries.receipts_due = 0
        return deliveries

    def as_record(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def twins(self) -> list[list[str]]:
        """Each set of files that gave exactly the same rows."""
        by_content = defaultdict(list)
        for name, delivery in self.files.items():
            if delivery.rows:
                by_content[delivery.content].append(name)
        return [names for names in by_content.values() if len(names) > 1]

    def require_no_twins(self) -> None:
        for first, second, *_ in self.twins():
            raise InputError(
                f"{second} holds the same rows as {first}, so each would count twice. "
                "Move one of them away and ingest again."
            )

    def days(self) -> dict[str, Day]:
        """Every day that has rows, oldest first."""
        totals, rejected, parts = (
            defaultdict[str, Tally](Tally),
            defaultdict[str, float](float),
            defaultdict(list),
        )
        for name, delivery in sorted(self.files.items()):
            reject_rate = delivery.rejected / max(delivery.rows, 1)
            for day, tally in delivery.days.items():
                totals[day].add(tally)
                rejected[day] += reject_rate * tally.rows
                parts[day].append((f"{tally.digest:016x}", name, tally.rows))
        return {
            day: Day(total.rows, total.clicks, tuple(total.hours), rejected[day], tuple(sorted(parts[day])))
            for day, total in sorted(totals.items())
        }
