"""A Delta table, and the record of what it was built from.

A record is written first, under a new sequence number. The commit then names that number in a Delta app
transaction, which outlives log cleanup and compaction. So the table and its record change as one.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import uuid4

import pyarrow as pa
from deltalake import DeltaTable, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, CommitProperties, RemoveAction, Transaction

from clickcross.common.columns import find_column
from clickcross.common.errors import ClickcrossError, DamagedFile, InputError, reading_stored
from clickcross.common.parquet import read_footer, read_parquet, write_parquet
from clickcross.common.paths import check_can_write, children, is_remote, remove, sync, write_text
from clickcross.etl.storage.s3 import require_plain_url, storage_options

APP_ID = "clickcross"
# Each opening of a table reads every commit since the last checkpoint, which deltalake writes only every 100.
CHECKPOINT_COMMITS = 10
# Either would make a Parquet file, read directly, differ from the table.
UNSUPPORTED = {"deletionVectors": "deletion vectors", "columnMapping": "column mapping"}


class DataFile(NamedTuple):
    """A Parquet file of a table."""

    # Relative to the table.
    path: str
    rows: int


def open_delta(path: Path, version: int | None = None) -> DeltaTable:
    """Opens a Delta table on a disk or on S3."""
    require_plain_url(path)
    return DeltaTable(str(path), version, storage_options(path))


class Table[Record = Any]:
    """A Delta table that only clickcross writes.

    Args:
        partition: The partition column, if there is one.
        empty_record: The record before the first commit. It also fills in keys that older formats lack.
        remedy: What a user should do when one of the table's files is damaged.
    """

    def __init__(
        self, path: Path, partition: str | None, empty_record: Record, remedy: str | None = None
    ) -> None:
        self.path = path
        self.partition = partition
        self.empty_record = empty_record
        self.remedy = remedy or f"Delete the folder {path}: `run` and `backfill` build the table again."
        self.log_path = path / "_delta_log"

    def exists(self) -> bool:
        """Whether the table has a commit."""
        return bool(children(self.log_path, "[0-9]*.json"))

    def snapshot(self) -> Snapshot[Record]:
        """Opens the latest version."""
        return Snapshot(self)

    def new_path(self, partition_value: str | None = None) -> str:
        """Returns an unused name for a data file, relative to the table."""
        folder = f"{self.partition}={partition_value}/" if self.partition else ""
        return f"{folder}part-{uuid4().hex}.parquet"

    def record_path(self, sequence: int) -> Path:
        """Returns the path of the record with this sequence number."""
        return self.path / "_records" / f"{sequence}.json"

    def commit(
        self,
        schema: pa.Schema,
        add: Sequence[DataFile],
        drop: Iterable[str],
        record: Record | None = None,
        changes_rows: bool = True,
    ) -> None:
        """Adds and drops data files in one Delta commit, creating the table if need be.

        Args:
            record: The new record; None keeps the current one.
            changes_rows: False for a compaction, which readers of the change feed may skip.
        """
        check_can_write()
        partitions = [self.partition] if self.partition else []
        delta = DeltaTable.create(
            str(self.path),
            schema,
            mode="ignore",
            partition_by=partitions,
            storage_options=storage_options(self.path),
        )
        opened_at = delta.version()
        known = [field.name for field in delta.schema().fields]
        # The schema only grows: other days still hold the columns of features since removed.
        if new := [field for field in Schema.from_arrow(schema).fields if not find_column(field.name, known)]:
            delta.alter.add_columns(new)
        earlier = {int(path.stem) for path in children(self.path / "_records", "[0-9]*.json")}
        properties = None
        current = delta.transaction_version(APP_ID)
        # Never a number that a killed writer took: its commit might still land.
        sequence = max(earlier, default=0) + 1
        if record is not None:
            write_text(self.record_path(sequence), json.dumps(record))
            properties = CommitProperties(app_transactions=[Transaction(APP_ID, sequence)])
        now = time.time_ns() // 1_000_000
        actions: list[AddAction | RemoveAction] = [
            RemoveAction(
                path=path,
                data_change=changes_rows,
                deletion_timestamp=now,
                partition_values=self._partition_values(path),
            )
            for path in drop
        ]
        for file in add:
            size = (self.path / file.path).stat().st_size
            stats = json.dumps({"numRecords": file.rows})
            actions.append(
                AddAction(file.path, size, self._partition_values(file.path), now, changes_rows, stats)
            )
        written = [self.path / file.path for file in add]
        sync({*written, *(path.parent for path in written), self.path, self.path.parent})
        check_can_write()
        delta.create_write_transaction(
            actions, "append", delta.schema(), partitions, commit_properties=properties
        )
        # `delta` is still at the version before this commit.
        if (delta.version() + 1) // CHECKPOINT_COMMITS > opened_at // CHECKPOINT_COMMITS:
            delta.update_incremental()
            delta.create_checkpoint()
        self.sync_log(since=opened_at)
        # The previous record stays, for a reader that opened the table just before the commit.
        for old in earlier - {current} if record is not None else ():
            remove(self.record_path(old))

    def sync_log(self, since: int) -> None:
        """Flushes the Delta log from this version on, which deltalake does not do."""
        if not is_remote(self.path):
            entries = children(self.log_path)
            sync([*(path for path in entries if path.name >= f"{since:020}"), self.log_path])

    def replace(self, rows: pa.Table, record: Record) -> None:
        """Rewrites a small table without partitions."""
        path = self.new_path()
        write_parquet(self.path / path, rows)
        self.commit(rows.schema, [DataFile(path, rows.num_rows)], self.snapshot().files()[""], record)

    def partition_of(self, path: str) -> str:
        """Returns the partition value in a data file's path."""
        return path.split("/")[0].partition("=")[2] if self.partition else ""

    def _partition_values(self, path: str) -> dict[str, str | None]:
        return {self.partition: self.partition_of(path)} if self.partition else {}


def drop_days(table: Table, is_dropped: Callable[[str], bool]) -> list[str]:
    """Drops days from a table that is derived from `events`, and returns them."""
    snapshot = table.snapshot()
    built = snapshot.record["days"]
    if days := sorted(filter(is_dropped, built)):
        files = snapshot.files()
        kept = {day: entry for day, entry in built.items() if day not in days}
        table.commit(
            snapshot.schema,
            [],
            [path for day in days for path in files[day]],
            snapshot.record | {"days": kept},
        )
    return days


def read_commit(table: Table, path: Path) -> list[dict[str, Any]]:
    """Returns the actions of one commit in the table's Delta log."""
    with reading_stored(path, table.remedy):
        return list(map(json.loads, path.read_bytes().splitlines()))


def _require_intact_log(table: Table) -> None:
    """Raises `DamagedFile` for a broken log file. deltalake's own error names no file, and looks like an outage."""
    for path in sorted(children(table.log_path, "[0-9]*"), reverse=True):
        if path.suffix == ".json":
            read_commit(table, path)
        elif path.suffix == ".parquet":
            try:
                read_footer(path)
            except DamagedFile:
                raise DamagedFile(path, table.remedy) from None


class Snapshot[Record = Any]:
    """One version of a table, with its record. A table that does not exist yet reads as empty.

    Raises:
        DamagedFile: The Delta log or the record is unreadable.
    """

    def __init__(self, table: Table[Record]) -> None:
        self.table = table
        try:
            self._delta = open_delta(table.path) if table.exists() else None
            sequence = self._delta.transaction_version(APP_ID) if self._delta else None
        except DeltaError as error:
            _require_intact_log(table)
            raise ClickcrossError(f"The table {table.path} cannot be read: {error}") from None
        self.version = self._delta.version() if self._delta else -1
        # The number of its record; 0 for none.
        self.sequence = sequence or 0
        self.record = deepcopy(table.empty_record)
        if sequence:
            with reading_stored(path := table.record_path(sequence), table.remedy):
                self.record |= json.loads(path.read_bytes())

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._delta.schema().to_arrow() if self._delta else [])

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size in bytes of each data file."""
        if self._delta is None:
            return {}
        self._require_plain_files(self._delta)
        added = self._delta.get_add_actions()
        return dict(
            sorted(zip(map(unquote, added["path"].to_pylist()), added["size_bytes"].to_pylist(), strict=True))
        )

    def files(self) -> dict[str, list[str]]:
        """Returns the data files, relative to the table, by partition value ("" where there are no partitions)."""
        by_partition: dict[str, list[str]] = defaultdict(list)
        for path in self.sizes:
            by_partition[self.table.partition_of(path)].append(path)
        return by_partition

    def paths(self, partitions: Iterable[str]) -> dict[str, list[Path]]:
        """Returns the absolute paths of these partitions' files."""
        files = self.files()
        return {value: [self.table.path / path for path in files[value]] for value in partitions}

    def rows(self) -> list[dict[str, Any]]:
        """Returns all rows of a small table without partitions."""
        return [row for path in self.paths([""])[""] for row in read_parquet(path).to_pylist()]

    def _require_plain_files(self, delta: DeltaTable) -> None:
        features = set(delta.protocol().reader_features or [])
        if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        for feature in features & UNSUPPORTED.keys():
            raise InputError(
                f"The table {self.table.path} has {UNSUPPORTED[feature]} turned on. clickcross reads its "
                f"Parquet files directly, so drop that: ALTER TABLE ... DROP FEATURE {feature}."
            )
