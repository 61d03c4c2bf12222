"""The record of the `events` table: which source files it holds, and what each gave to which day."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from clickcross.etl.table import DataFile, Snapshot
from clickcross.features.errors import InputError
from clickcross.features.fingerprint import fingerprint


def _summed_digests(digests: Iterable[int]) -> int:
    return sum(digests) % 2**64


class Tally(BaseModel):
    rows: int = 0
    clicks: int = 0
    # The same two, by the rows' weights.
    weight: float = 0
    clicked_weight: float = 0
    newest_order: int = 0
    # For each local hour: its rows, and the sum of the digests of what they hold.
    hours: list[int] = [0] * 24
    contents: list[int] = [0] * 24
    # The sum of digests that also cover each row's number.
    digest: int = 0

    def add(self, other: "Tally") -> None:
        for part in ("rows", "clicks", "weight", "clicked_weight"):
            setattr(self, part, getattr(self, part) + getattr(other, part))
        self.newest_order = max(self.newest_order, other.newest_order)
        self.hours = list(map(sum, zip(self.hours, other.hours, strict=True)))
        self.contents = list(map(_summed_digests, zip(self.contents, other.contents, strict=True)))
        self.digest = _summed_digests([self.digest, other.digest])

    def part(self, before_hour: int) -> str:
        return f"{_summed_digests(self.contents[:before_hour]):016x}@{before_hour}"


class Receipt(BaseModel):
    """What a task made of a file, or of its part of one."""

    name: str
    days: dict[str, Tally] = {}
    rejects: list[DataFile] = []
    # Rows that the SQL step left out, and for each day those whose id it had already.
    filtered: int = 0
    duplicates: Counter[str] = Counter()
    # The sum of the digests of its rows as they were read, before either of those; 0 if it has none.
    content: int = 0

    def add(self, other: "Receipt") -> None:
        for day, tally in other.days.items():
            self.days.setdefault(day, Tally()).add(tally)
        self.rejects += other.rejects
        self.content = _summed_digests([self.content, other.content])
        self.filtered += other.filtered
        self.duplicates += other.duplicates

    @property
    def rows(self) -> int:
        return sum(tally.rows for tally in self.days.values())

    @property
    def newest_order(self) -> int:
        return max((tally.newest_order for tally in self.days.values()), default=0)

    @property
    def rejected(self) -> int:
        return sum(file.rows for file in self.rejects)


class Delivery(Receipt):
    size: int
    modified_ns: int
    # For a file of a Delta table.
    table: str | None
    revision: str
    # From its path.
    day: str | None
    # Fingerprints of `Source.meaning`, and of all the settings that it was read with.
    meaning: str
    reading: str
    # The version of each side table that it was joined with, and the commit that it came with.
    tables: dict[str, str] = {}
    sequence: int = 0
    # A bit for each of `Deliveries.columns`, from the lowest: whether the file typed it as numbers.
    typed: int = 0
    # Whether rows that made some of its own duplicates may have gone since.
    orphaned: bool = False

    @property
    def version(self) -> tuple[int, int, str]:
        return self.size, self.modified_ns, self.revision


@dataclass(frozen=True)
class Day:
    total: Tally
    # A file's rejects are shared among its days, in proportion to their rows.
    rejected: float
    # Each file with rows in this day.
    files: dict[str, Tally]

    @property
    def rows(self) -> int:
        return self.total.rows

    @property
    def clicks(self) -> int:
        return self.total.clicks

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([(name, tally.digest) for name, tally in self.files.items()])

    def parts(self, before_hour: int = 24) -> list[str]:
        """A digest for each file's rows before this hour, whatever the files are called."""
        return sorted(tally.part(before_hour) for tally in self.files.values())

    def rows_of(self, parts: Collection[str]) -> int | None:
        """How many of its rows these earlier parts stand for; None if some of those rows are gone."""
        hour = int(next(iter(parts), "@24").partition("@")[2])
        # Compacting a source table moves the same rows to other files.
        if self.total.part(hour) == f"{_summed_digests(int(part[:16], 16) for part in parts):016x}@{hour}":
            return sum(self.total.hours[:hour])
        rows = {tally.part(hour): sum(tally.hours[:hour]) for tally in self.files.values()}
        return sum(rows[part] for part in parts) if rows.keys() >= set(parts) else None


NO_ROWS = Day(Tally(), 0, {})


class Deliveries(BaseModel):
    files: dict[str, Delivery] = {}
    retracted: dict[str, Delivery] = {}
    # Each source column as first spelled, with its Arrow type.
    columns: dict[str, str] = {}
    # For readers that have no config.
    timezone: str = "UTC"
    # How many commits have brought files.
    sequence: int = 0

    @classmethod
    def of(cls, events: Snapshot) -> "Deliveries":
        return cls.model_validate(events.record)

    def as_record(self) -> dict[str, Any]:
        """The days' fingerprints are there for `sql`, which has no time to work them out."""
        return self.model_dump(mode="json") | {
            "days": {name: day.fingerprint for name, day in self.days().items()}
        }

    def twins(self) -> list[list[str]]:
        """Each set of files that gave exactly the same rows."""
        by_content = defaultdict(list)
        for name, delivery in self.files.items():
            if delivery.content:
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
        totals, rejected = defaultdict[str, Tally](Tally), defaultdict[str, float](float)
        files = defaultdict[str, dict[str, Tally]](dict)
        for name, delivery in sorted(self.files.items()):
            reject_rate = delivery.rejected / max(delivery.rows, 1)
            for day, tally in delivery.days.items():
                totals[day].add(tally)
                rejected[day] += reject_rate * tally.rows
                files[day][name] = tally
        return {day: Day(total, rejected[day], files[day]) for day, total in sorted(totals.items())}
