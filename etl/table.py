"""A Delta table, and the record of what it was built from.

A record is written first, under a new sequence number. The commit then names that number in a Delta app
transaction, which outlives log cleanup and compaction. So the table and its record change as one.
"""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, Schema
from deltalake.transaction import AddAction, CommitProperties, RemoveAction, Transaction

from clickcross.features.columns import find_column
from clickcross.features.errors import InputError
from clickcross.features.files import write_text

APP_ID = "clickcross"
# Either would make a Parquet file, read directly, differ from the table.
UNSUPPORTED = {"deletionVectors": "deletion vectors", "columnMapping": "column mapping"}

Record = dict[str, Any]


class DataFile(NamedTuple):
    # Relative to the table.
    path: str
    rows: int


class Table:
    def __init__(self, path: Path, partition: str | None) -> None:
        self.path, self.partition = path, partition

    def exists(self) -> bool:
        return any(self.path.glob("_delta_log/[0-9]*.json"))

    def snapshot(self) -> "Snapshot":
        return Snapshot(self)

    def new_path(self, partition_value: str | None = None) -> str:
        """A fresh name for a data file, whose folder now exists."""
        folder = f"{self.partition}={partition_value}/" if self.partition else ""
        (self.path / folder).mkdir(parents=True, exist_ok=True)
        return f"{folder}part-{uuid4().hex}.parquet"

    def record_path(self, sequence: int) -> Path:
        return self.path / "_records" / f"{sequence}.json"

    def write_record(self, sequence: int, record: Record) -> None:
        write_text(self.record_path(sequence), json.dumps(record))

    def next_sequence(self) -> int:
        """Never one that a killed writer took: its commit might still land."""
        return 1 + max((int(path.stem) for path in self.path.glob("_records/[0-9]*.json")), default=0)

    def forget_records_before(self, sequence: int) -> None:
        """Keeps the one before too, for a reader that opened the table just before the commit."""
        earlier = sorted(int(path.stem) for path in self.path.glob("_records/[0-9]*.json"))
        for old in [number for number in earlier if number < sequence][:-1]:
            shutil.rmtree(self.record_path(old).with_suffix(""), ignore_errors=True)
            self.record_path(old).unlink()

    def commit(
        self, schema: pa.Schema, add: Sequence[DataFile], remove: Iterable[str], record: Record | None = None
    ) -> None:
        """Swaps files that tasks wrote for old ones, in one Delta commit."""
        partitions = [self.partition] if self.partition else []
        delta = DeltaTable.create(self.path, schema, mode="ignore", partition_by=partitions)
        known = [field.name for field in delta.schema().fields]
        # The schema only grows: other days still hold the columns of features since removed.
        if new := [field for field in Schema.from_arrow(schema).fields if not find_column(field.name, known)]:
            delta.alter.add_columns(new)
        properties, sequence = None, self.next_sequence()
        if record is not None:
            self.write_record(sequence, record)
            properties = CommitProperties(app_transactions=[Transaction(APP_ID, sequence)])
        now = time.time_ns() // 1_000_000
        actions: list[AddAction | RemoveAction] = [
            RemoveAction(
                path=path, data_change=True, deletion_timestamp=now, partition_values=self._values(path)
            )
            for path in remove
        ]
        for file in add:
            size, stats = (self.path / file.path).stat().st_size, json.dumps({"numRecords": file.rows})
            actions.append(AddAction(file.path, size, self._values(file.path), now, True, stats))
        delta.create_write_transaction(
            actions, "append", delta.schema(), partitions, commit_properties=properties
        )
        if record is not None:
            self.forget_records_before(sequence)

    def replace(self, rows: pa.Table, record: Record) -> None:
        """Rewrites a small table without partitions."""
        path = self.new_path()
        pq.write_table(rows, self.path / path)
        self.commit(rows.schema, [DataFile(path, rows.num_rows)], self.snapshot().files()[""], record)

    def partition_of(self, path: str) -> str:
        return path.split("/")[0].partition("=")[2] if self.partition else ""

    def _values(self, path: str) -> dict[str, str | None]:
        return {self.partition: self.partition_of(path)} if self.partition else {}


class Snapshot:
    """One version of a table. A table that does not exist yet reads as empty."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._delta = DeltaTable(table.path) if table.exists() else None
        self.version = self._delta.version() if self._delta else -1
        self.sequence = (self._delta and self._delta.transaction_version(APP_ID)) or 0
        self.record: Record = (
            json.loads(table.record_path(self.sequence).read_bytes()) if self.sequence else {}
        )

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._delta.schema().to_arrow() if self._delta else [])

    def files(self) -> dict[str, list[str]]:
        """The data files, relative to the table, by partition value ("" where there are no partitions)."""
        by_partition: dict[str, list[str]] = defaultdict(list)
        if self._delta is not None:
            self._require_plain_files(self._delta)
            for added in sorted(self._delta.get_add_actions()["path"].to_pylist()):
                path = unquote(added)
                by_partition[self.table.partition_of(path)].append(path)
        return by_partition

    def paths(self, partitions: Iterable[str]) -> dict[str, list[str]]:
        """The absolute paths of these partitions' files."""
        files = self.files()
        return {value: [str(self.table.path / path) for path in files[value]] for value in partitions}

    def rows(self) -> list[dict[str, Any]]:
        """All of a small table without partitions."""
        return [row for path in self.paths([""])[""] for row in pq.ParquetFile(path).read().to_pylist()]

    def _require_plain_files(self, delta: DeltaTable) -> None:
        features = set(delta.protocol().reader_features or [])
        if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        for feature in features & UNSUPPORTED.keys():
            raise InputError(
                f"The table {self.table.path} has {UNSUPPORTED[feature]} turned on. clickcross reads its "
                f"Parquet files directly, so drop that: ALTER TABLE ... DROP FEATURE {feature}."
            )
