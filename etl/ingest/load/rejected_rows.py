"""Rejected rows: counting a log file's bad rows, and writing them to the `rejects` table."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.common.parquet import write_parquet
from clickcross.etl.ingest.deliveries import FileStats
from clickcross.etl.readers.base import FilePart, OnMalformed, ignore_malformed
from clickcross.etl.storage.forgotten import Forgotten
from clickcross.etl.storage.table import DataFile, Table
from clickcross.features.source import Source

REJECT_SCHEMA = pa.schema([("file", pa.string()), ("text", pa.string()), ("reason", pa.string())])
REJECTS_PER_FILE = 100_000


class RejectCount(NamedTuple):
    """The good and the bad rows of a file, or of a part of it."""

    # The file's name in messages.
    where: str
    accepted: int
    rejected: int
    first_problem: str

    def require_few(self, max_share: float) -> None:
        """Raises `InputError` if the share of rejected rows is over source.max_reject_share."""
        total = self.accepted + self.rejected
        if self.rejected > max_share * total:
            raise InputError(
                f"{self.where}: {self.rejected:,} of the {total:,} rows read are bad, which is over "
                f"source.max_reject_share ({max_share}). First, {self.first_problem}"
            )


def require_few_rejects(parts: Iterable[RejectCount], source: Source) -> None:
    """Checks the share of rejected rows over all the parts of one file, as `RejectCount.require_few` does."""
    # With the SQL step, some of a file's rows may come from `events` instead.
    by_origin = defaultdict[str, list[RejectCount]](list)
    for count in parts:
        by_origin[count.where].append(count)
    for where, counts in by_origin.items():
        _, accepted, rejected, problems = zip(*counts, strict=True)
        total = RejectCount(where, sum(accepted), sum(rejected), next(filter(None, problems), ""))
        total.require_few(source.max_reject_share)


class RejectCounter:
    """Counts the rejected rows of a file or of a `part` of it, and passes each to `on_reject`."""

    def __init__(
        self,
        where: str,
        source: Source,
        on_reject: OnMalformed = ignore_malformed,
        part: FilePart | None = None,
    ) -> None:
        self._where = where
        self._max_share = source.max_reject_share
        self._on_reject = on_reject
        # A later part may hold all of the file's bad rows, so they must be too many for the whole file.
        self._file_rows = part.file_rows if part and part.span.start else 0
        self._first_problem = ""
        self.accepted = 0
        self.rejected = 0

    @property
    def count(self) -> RejectCount:
        return RejectCount(self._where, self.accepted, self.rejected, self._first_problem)

    def __call__(self, text: str, reason: str) -> None:
        self.rejected += 1
        self._first_problem = self._first_problem or f"{reason}, in: {text[:200]!r}"
        self._on_reject(text, reason)

    def accept(self, rows: int) -> None:
        """Counts good rows. A file whose rows are mostly bad fails here, before it is read to its end."""
        self.accepted += rows
        if self.rejected > max(10_000, self.accepted, self._max_share * (self._file_rows + self.rejected)):
            self.check_reject_share()

    def check_reject_share(self) -> None:
        """Raises `InputError` if the share of rejected rows is over source.max_reject_share."""
        self.count.require_few(self._max_share)


class RejectWriter:
    """Writes a log file's rejected rows as data files of `rejects`, and lists those in its stats."""

    def __init__(self, table: Table, stats: FileStats, forgotten: Forgotten) -> None:
        self._table = table
        self._stats = stats
        self._forgotten = forgotten
        self._buffer = list[dict[str, str]]()

    def __call__(self, text: str, reason: str) -> None:
        self._buffer.append({"file": self._stats.name, "text": text, "reason": reason})
        if len(self._buffer) == REJECTS_PER_FILE:
            self.flush()

    def flush(self) -> None:
        """Writes the buffered rows."""
        if self._buffer:
            path = self._table.new_path()
            rows = self._forgotten.without_rows(self._buffer)
            write_parquet(self._table.path / path, pa.Table.from_pylist(rows, REJECT_SCHEMA))
            self._stats.rejects.append(DataFile(path, len(self._buffer)))
            self._buffer.clear()
