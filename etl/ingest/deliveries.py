"""The record of the `events` table: which log files it holds, and what each gave to which day.

The fields of the pydantic models are stored, so their names and their order are part of the warehouse's format.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from itertools import chain
from typing import Literal, cast

import pyarrow as pa
from pydantic import BaseModel

from clickcross.common.columns import name_key
from clickcross.common.fingerprint import fingerprint
from clickcross.common.paths import remove
from clickcross.etl.storage.delivery_lists import (
    period_of,
    read_lists,
    unlisted_delivery_lists,
    write_list,
)
from clickcross.etl.storage.records import EventsRecord
from clickcross.etl.storage.table import DataFile, Snapshot
from clickcross.features.parsing.column_types import ColumnType, column_type


def _sum_digests(digests: Iterable[int]) -> int:
    return sum(digests) % 2**64


def _content_id(digests: Iterable[int], before_hour: int) -> str:
    return f"{_sum_digests(digests):016x}@{before_hour}"


class RowStats(BaseModel):
    """Counts and digests of some rows of one day. They are sums, so they do not depend on how rows are batched."""

    rows: int = 0
    clicks: int = 0
    # The same two counts, weighted.
    weight: float = 0
    clicked_weight: float = 0
    newest_order: int = 0
    # For each local hour: its number of rows, and the sum of their digests.
    hours: list[int] = [0] * 24
    contents: list[int] = [0] * 24
    # The sum of digests that also cover each row's number in its file.
    digest: int = 0

    def add(self, other: RowStats) -> None:
        """Adds the other rows to these."""
        self.rows += other.rows
        self.clicks += other.clicks
        self.weight += other.weight
        self.clicked_weight += other.clicked_weight
        self.newest_order = max(self.newest_order, other.newest_order)
        self.hours = list(map(sum, zip(self.hours, other.hours, strict=True)))
        self.contents = list(map(_sum_digests, zip(self.contents, other.contents, strict=True)))
        self.digest = _sum_digests([self.digest, other.digest])

    def subtract(self, other: RowStats) -> None:
        """Takes the other rows away from these. `newest_order` stays, as an upper bound."""
        negated = {
            name: [-number for number in value] if isinstance(value, list) else -value
            for name, value in other
        }
        self.add(RowStats(**negated))

    def content_id(self, before_hour: int) -> str:
        """Returns a content id, `digest@hour`, of the rows before this hour."""
        return _content_id(self.contents[:before_hour], before_hour)


class FileStats(BaseModel):
    """What reading a log file, or a fragment of one, produced. It accounts for every row that was read."""

    name: str
    days: dict[str, RowStats] = {}
    # Its data files in the `rejects` table.
    rejects: list[DataFile] = []
    # Rows that the SQL step or `forget` left out.
    filtered: int = 0
    # For each day: the rows whose id it had already, and the rows that are past the retention.
    duplicates: Counter[str] = Counter()
    expired: Counter[str] = Counter()
    # The sum of the digests of its rows as they were read, before any was left out; 0 if it has none.
    content: int = 0
    # The files of those rows' keys, and a digest of the keys in any order. Format 1 has neither.
    keys: list[DataFile] = []
    signature: int = 0
    # Where the day comes from the file's path: a signature that leaves that day out.
    dateless_signature: int = 0
    # For each column, a bit for each type of value that it holds.
    cell_types: dict[str, int] = {}

    def add(self, other: FileStats) -> None:
        """Adds what another fragment of the same file produced."""
        for day, stats in other.days.items():
            self.days.setdefault(day, RowStats()).add(stats)
        self.rejects += other.rejects
        self.content = _sum_digests([self.content, other.content])
        self.keys += other.keys
        self.signature = _sum_digests([self.signature, other.signature])
        self.dateless_signature = _sum_digests([self.dateless_signature, other.dateless_signature])
        for name, bits in other.cell_types.items():
            self.cell_types[name] = self.cell_types.get(name, 0) | bits
        self.filtered += other.filtered
        self.duplicates += other.duplicates
        self.expired += other.expired

    def has_rows_of(self, other: FileStats) -> bool:
        """Returns whether both have exactly the same rows. If `other` has no keys, the order must agree too."""
        if other.keys:
            return self.signature == other.signature != 0
        return self.content == other.content != 0

    @property
    def rows(self) -> int:
        return sum(stats.rows for stats in self.days.values())

    @property
    def rejected(self) -> int:
        return sum(file.rows for file in self.rejects)

    @property
    def keyed_rows(self) -> int:
        return sum(file.rows for file in self.keys)

    @property
    def newest_order(self) -> int:
        return max((stats.newest_order for stats in self.days.values()), default=0)

    @property
    def main_days(self) -> list[str]:
        """Its days, less those that only a few late or early rows fall in."""
        max_rows = max((stats.rows for stats in self.days.values()), default=0)
        return sorted(day for day, stats in self.days.items() if stats.rows >= max_rows / 10)


class Delivery(FileStats):
    """One version of a log file, with the settings under which it was read."""

    size: int
    modified_ns: int
    # The name of the source table that it belongs to, if any.
    table: str | None
    revision: str
    # The day in its path.
    day: str | None
    # Fingerprints of `Source.meaning`, of `Source.query` (empty in format 1), and of all the source's settings.
    meaning: str
    query: str = ""
    reading: str
    # The version of each side table that it was joined with.
    tables: dict[str, str] = {}
    # `Deliveries.sequence` of the commit that brought it.
    sequence: int = 0
    # Masks over `Deliveries.columns`: the columns that it has, and those that it types as numbers.
    present: int = 0
    typed: int = 0
    # False if it was empty, or plain text with no line break at its end; and in format 1.
    ends_whole: bool = False
    # For each day, the stats of former files whose rows all moved into it unchanged. Models and day checks cite them.
    absorbed: dict[str, list[RowStats]] = {}
    # Whether its rows are known to belong here, although source.path no longer covers it.
    adopted: bool = False
    # For a retracted file: whether it is a copy of another file, whose rows stay.
    is_copy: bool = False
    # Whether it must be read again, because rows that it had duplicates of may have been removed.
    orphaned: bool = False

    @property
    def version(self) -> tuple[int, int, str]:
        return self.size, self.modified_ns, self.revision

    @property
    def path_date(self) -> date | None:
        """`day` as a date."""
        return date.fromisoformat(self.day) if self.day else None

    @property
    def listed_under(self) -> str:
        """The day that decides which delivery list holds it."""
        return self.day or max([*self.days, *self.expired], default="empty")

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
        if self.expired and not self.days:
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
    version: tuple[int, int, str]

    def accepts(self, version: tuple[int, int, str]) -> bool:
        """Returns whether a user has let this version of the file in."""
        return self.is_readable and self.decision == "accepted" and self.version == version


@dataclass(frozen=True)
class EventsDay:
    """What one day of `events` holds, in total and from each log file."""

    # A file's rejected rows are shared among its days, in proportion to their rows.
    rejected: float
    files: dict[str, RowStats]
    # Former files whose rows have all moved into `files`.
    absorbed: Sequence[RowStats] = ()

    @cached_property
    def total(self) -> RowStats:
        """Summed on demand, since a command looks at few of the warehouse's days."""
        total = RowStats()
        for stats in self.files.values():
            total.add(stats)
        return total

    @cached_property
    def rows(self) -> int:
        return sum(stats.rows for stats in self.files.values())

    @property
    def newest_order(self) -> int:
        return max((stats.newest_order for stats in self.files.values()), default=0)

    @property
    def clicks(self) -> int:
        return self.total.clicks

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([(name, stats.digest) for name, stats in self.files.items()])

    def content_ids(self, before_hour: int = 24) -> list[str]:
        """Returns a content id for each file's rows before this hour. The files' names play no part in it."""
        return sorted(stats.content_id(before_hour) for stats in self.files.values())

    def rows_of(self, content_ids: Collection[str]) -> int | None:
        """Returns how many rows these earlier content ids stand for, or None if some of those rows are gone."""
        hour = int(next(iter(content_ids), "@24").partition("@")[2])
        digests = [int(content_id[:16], 16) for content_id in content_ids]
        # Compacting a source table moves the same rows to other files, so only the sum agrees.
        if self.total.content_id(hour) == _content_id(digests, hour):
            return sum(self.total.hours[:hour])
        rows = {
            stats.content_id(hour): sum(stats.hours[:hour])
            for stats in [*self.files.values(), *self.absorbed]
        }
        return (
            sum(rows[content_id] for content_id in content_ids) if rows.keys() >= set(content_ids) else None
        )


NO_ROWS = EventsDay(0, {})


class Expiry(BaseModel):
    """The first day that `gc` has kept, and the retention in days that it applied."""

    first: str
    days: int


class _DeliveryList(BaseModel):
    files: dict[str, Delivery] = {}
    retracted: dict[str, Delivery] = {}


# A command opens `events` several times.
@lru_cache(maxsize=4096)
def _parse_list(content: bytes) -> _DeliveryList:
    return _DeliveryList.model_validate_json(content)


class Deliveries(BaseModel):
    """The record of `events`: its ingested, retracted and held files, each by name."""

    files: dict[str, Delivery] = {}
    retracted: dict[str, Delivery] = {}
    holds: dict[str, Hold] = {}
    # Each source column as first spelled, with its Arrow type.
    columns: dict[str, str] = {}
    # The types of value in the rows of format 1, whose deliveries do not say.
    cell_types: dict[str, int] = {}
    # For readers that have no config.
    timezone: str = "UTC"
    # How many commits ingest has made.
    sequence: int = 0
    expiry: Expiry | None = None
    # The types in which the SQL step saw the newest logs, from `schema_as_text`.
    query_schema: str | None = None

    @classmethod
    def of(cls, events: Snapshot[EventsRecord]) -> Deliveries:
        """Reads the deliveries of this version of `events`. Readers share them, so change only a copy."""
        if isinstance(events.record["files"], dict):
            return cls.model_validate(events.record)
        lists = list(map(_parse_list, read_lists(events).values()))
        record = cls.model_validate({**events.record, "files": {}})
        record.files = dict(sorted(chain.from_iterable(stored.files.items() for stored in lists)))
        record.retracted = dict(sorted(chain.from_iterable(stored.retracted.items() for stored in lists)))
        return record

    def draft(self) -> Deliveries:
        """Returns a copy whose entries may be replaced or removed, and whose holds may be changed.

        It shares the deliveries, since copying all would take seconds in an old warehouse. See `editable`.
        """
        holds = {name: hold.model_copy(deep=True) for name, hold in self.holds.items()}
        return self.model_copy(
            update={"files": dict(self.files), "retracted": dict(self.retracted), "holds": holds}
        )

    def editable(self, name: str, is_retracted: bool = False) -> Delivery:
        """Replaces a delivery of a `draft` with a copy that may be changed, and returns that."""
        entries = self.retracted if is_retracted else self.files
        entries[name] = entries[name].model_copy(deep=True)
        return entries[name]

    def commit(
        self, events: Snapshot[EventsRecord], schema: pa.Schema, add: Sequence[DataFile], drop: Iterable[str]
    ) -> None:
        """Commits data files to `events`, with these deliveries as its record."""
        # The fingerprints and the types are stored for `sql`, which reads no delivery list.
        summary = {
            "days": {name: day.fingerprint for name, day in self.days().items()},
            "types": self._column_types(),
            "files": self._write_lists(events),
        }
        record = cast(EventsRecord, self.model_dump(mode="json", exclude={"files", "retracted"}) | summary)
        events.table.commit(schema, add, drop, record)
        # The previous version's lists stay, for a reader that opened the table just before the commit.
        for path in unlisted_delivery_lists(events.table, [record, events.record]):
            remove(path)

    def days(self) -> dict[str, EventsDay]:
        """Returns every day that has rows, oldest first."""
        rejected = defaultdict[str, float](float)
        files = defaultdict[str, dict[str, RowStats]](dict)
        absorbed = defaultdict[str, list[RowStats]](list)
        for name, delivery in sorted(self.files.items()):
            reject_rate = delivery.rejected / max(delivery.rows, 1) if delivery.rejects else 0
            for day, stats in delivery.days.items():
                rejected[day] += reject_rate * stats.rows
                files[day][name] = stats
                absorbed[day] += delivery.absorbed.get(day, [])
        return {day: EventsDay(rejected[day], files[day], absorbed[day]) for day in sorted(files)}

    def columns_in(self, mask: int) -> list[str]:
        """Returns the columns of a mask, whose lowest bit is the first column."""
        return [name for index, name in enumerate(self.columns) if mask >> index & 1]

    def column_mask(self, columns: Iterable[str]) -> int:
        """Returns the mask of these columns."""
        keys = set(map(name_key, columns))
        return sum(1 << index for index, name in enumerate(self.columns) if name_key(name) in keys)

    def open_holds(self) -> dict[str, Hold]:
        """Returns the held files about which no user has decided."""
        return {name: hold for name, hold in self.holds.items() if hold.decision is None}

    def is_accepted(self, delivery: Delivery) -> bool:
        """Returns whether this version of a file was held, and a user has let it in."""
        hold = self.holds.get(delivery.name)
        return hold is not None and hold.accepts(delivery.version)

    def first_retained_day(self, retention: int | None) -> date:
        """Returns the day before which new rows count as expired. A longer retention, or none, lifts the limit."""
        if self.expiry and retention and retention <= self.expiry.days:
            return date.fromisoformat(self.expiry.first)
        return date.min

    def expired_days(self) -> set[str]:
        """Returns the days that had rows past the retention."""
        return {day for delivery in self.files.values() for day in delivery.expired}

    def key_files(self) -> set[str]:
        """Returns the names of all the row key files that are in use."""
        deliveries = [*self.files.values(), *self.retracted.values()]
        return {file.path for delivery in deliveries for file in delivery.keys}

    def _write_lists(self, events: Snapshot[EventsRecord]) -> list[str]:
        """Writes the delivery lists that differ from this version's, and returns the names of all.

        Each day of the newest month has its own. Earlier months have one each, since on S3 each is a request.
        """
        days = {delivery.listed_under for delivery in [*self.files.values(), *self.retracted.values()]}
        newest_month = max((day[:7] for day in days - {"empty"}), default="")
        periods = {day: day if day.startswith(newest_month) else day[:7] for day in days}
        lists = defaultdict[str, _DeliveryList](_DeliveryList)
        for name, delivery in sorted(self.files.items()):
            lists[periods[delivery.listed_under]].files[name] = delivery
        for name, delivery in sorted(self.retracted.items()):
            lists[periods[delivery.listed_under]].retracted[name] = delivery
        unchanged = {
            period_of(name): name
            for name, content in read_lists(events).items()
            if lists.get(period_of(name)) == _parse_list(content)
        }
        return [
            unchanged.get(period) or write_list(events.table, period, deliveries.model_dump(mode="json"))
            for period, deliveries in sorted(lists.items())
        ]

    def _column_types(self) -> dict[str, ColumnType]:
        bits = dict.fromkeys(self.columns, 0) | self.cell_types
        previous = None
        for delivery in self.files.values():
            # Most files have the types of the one before.
            if delivery.days and delivery.cell_types != previous:
                previous = delivery.cell_types
                for name, found in previous.items():
                    bits[name] |= found
        return {name: column_type(found) for name, found in bits.items()}
