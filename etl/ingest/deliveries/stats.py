"""Counts and digests of the rows that a log file gave."""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel

from clickcross.etl.storage.table import DataFile


def sum_digests(digests: Iterable[int]) -> int:
    """Returns the digest of several sets of rows together."""
    return sum(digests) % 2**64


def content_id_of(digests: Iterable[int], before_hour: int) -> str:
    """Returns the content id, `digest@hour`, of rows that all lie before this hour."""
    return f"{sum_digests(digests):016x}@{before_hour}"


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
        self.contents = list(map(sum_digests, zip(self.contents, other.contents, strict=True)))
        self.digest = sum_digests([self.digest, other.digest])

    def subtract(self, other: RowStats) -> None:
        """Takes the other rows away from these. `newest_order` stays, as an upper bound."""
        negated = {
            name: [-number for number in value] if isinstance(value, list) else -value
            for name, value in other
        }
        self.add(RowStats(**negated))

    def content_id(self, before_hour: int) -> str:
        """Returns the content id of the rows before this hour."""
        return content_id_of(self.contents[:before_hour], before_hour)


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
        self.content = sum_digests([self.content, other.content])
        self.keys += other.keys
        self.signature = sum_digests([self.signature, other.signature])
        self.dateless_signature = sum_digests([self.dateless_signature, other.dateless_signature])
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
    def days_read(self) -> set[str]:
        """Its days, and those in which all its rows were duplicates."""
        return {*self.days, *self.duplicates}

    @property
    def may_share_any_day(self) -> bool:
        """Whether it has row keys but no known day, so that a file of any day may have its rows."""
        return bool(self.keys) and not self.days_read

    @property
    def portable_signature(self) -> int:
        """The signature that stays the same under any name, even one with another date."""
        return self.dateless_signature or self.signature

    @property
    def main_days(self) -> list[str]:
        """Its days, less those that only a few late or early rows fall in."""
        max_rows = max((stats.rows for stats in self.days.values()), default=0)
        return sorted(day for day, stats in self.days.items() if stats.rows >= max_rows / 10)
