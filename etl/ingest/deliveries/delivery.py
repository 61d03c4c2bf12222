"""The record's entry for one log file: an ingested or retracted one, or a held one."""

from datetime import date
from typing import Literal

from pydantic import BaseModel

from clickcross.etl.ingest.deliveries.stats import FileStats, RowStats

# A file's size, the time of its last change, and its revision.
type Version = tuple[int, int, str]
# What a file is listed under if neither its path nor a row gives it a day.
NO_DAY = "empty"


class Provenance(BaseModel):
    """Where a log file belongs and how it was read. With its version, that decides whether to read it again."""

    # The name of the source table that it belongs to, if any.
    table: str | None
    # The day in its path.
    day: str | None
    # Fingerprints of `Source.meaning`, of `Source.query` (empty in format 1), and of all the source's settings.
    meaning: str
    query: str = ""
    reading: str
    # The version of each side table that it was joined with.
    tables: dict[str, str] = {}
    # Whether its rows are known to belong here, although source.path no longer covers it.
    adopted: bool = False
    # Whether it must be read again, because rows that it had duplicates of may have been removed.
    orphaned: bool = False

    @property
    def path_date(self) -> date | None:
        """`day` as a date."""
        return date.fromisoformat(self.day) if self.day else None


class Delivery(Provenance, FileStats):
    """One version of a log file, with what reading it produced."""

    size: int
    modified_ns: int
    revision: str
    # `Deliveries.sequence` of the commit that brought it.
    sequence: int = 0
    # Masks over `Deliveries.columns`: the columns that it has, and those that it types as numbers.
    present: int = 0
    typed: int = 0
    # False if it was empty, or plain text with no line break at its end; and in format 1.
    ends_whole: bool = False
    # For each day, the stats of former files whose rows all moved into it unchanged. Models and day checks cite them.
    absorbed: dict[str, list[RowStats]] = {}
    # For a retracted file: whether it is a copy of another file, whose rows stay.
    is_copy: bool = False

    @property
    def version(self) -> Version:
        return self.size, self.modified_ns, self.revision

    @property
    def listed_under(self) -> str:
        """The day that decides which delivery list holds it."""
        return self.day or max([*self.days, *self.expired], default=NO_DAY)

    @property
    def is_expired(self) -> bool:
        """Whether all its days are past the retention."""
        return bool(self.expired) and not self.days

    def remove_erased_rows(self, day: str, erased: RowStats) -> None:
        """Removes erased rows from a day. Content ids of the day's former files are then no longer valid."""
        self.days[day].subtract(erased)
        self.filtered += erased.rows
        self.absorbed.pop(day, None)
        if not self.days[day].rows:
            del self.days[day]

    def expire(self, first: str) -> None:
        """Counts the rows of the days before `first` as expired."""
        for day in [day for day in self.days if day < first]:
            self.expired[day] += self.days.pop(day).rows
            self.absorbed.pop(day, None)
        self.release_if_expired()

    def release_if_expired(self) -> None:
        """Drops its rejected rows and its row keys, once all its days have expired."""
        if self.is_expired:
            self.rejects = []
            self.keys = []

    def absorb(self, former: Delivery) -> None:
        """Keeps the stats of a file whose rows all moved into this one, so that its content ids stay valid."""
        for day, former_stats in former.days.items():
            absorbed = self.absorbed.setdefault(day, [])
            for stats in [former_stats, *former.absorbed.get(day, [])]:
                if all(
                    stats.contents != known.contents for known in [self.days.get(day, RowStats()), *absorbed]
                ):
                    absorbed.append(stats)


class Hold(BaseModel):
    """The record of a held file, which is kept out of `events` until it changes or a user decides."""

    why: str
    # The days that are quarantined meanwhile, as far as they are known.
    days: list[str]
    # A fingerprint of the file, the settings and the side tables. When it changes, the file is tried again.
    attempt: str
    # What to do about it, besides a retraction.
    remedy: str
    is_readable: bool = False
    # The other files that have its rows, with fingerprints of their versions.
    overlaps: dict[str, str] = {}
    # `Deliveries.sequence` when it was held.
    sequence: int = 0
    # What a user decided about its days. Accepting an overlap says that the rows really happened twice.
    decision: Literal["accepted", "skipped"] | None = None
    # The version of the file that was held. A decision applies to no other.
    version: Version

    def accepts(self, version: Version) -> bool:
        """Returns whether a user has let this version of the file in."""
        return self.is_readable and self.decision == "accepted" and self.version == version
