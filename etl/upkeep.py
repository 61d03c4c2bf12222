"""Compacting and vacuuming the tables. The caller holds the lease, so no file is in flight."""

import shutil
from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from clickcross.etl import spark
from clickcross.etl.fit import VOCABULARY_TABLE_SCHEMA
from clickcross.etl.table import Table
from clickcross.etl.warehouse import Warehouse

SMALL_FILE_BYTES = 32 << 20
# Fewer small files than this in a day are not worth starting Spark for.
COMPACT_FROM_FILES = 4


def days_to_compact(events: Table) -> list[str]:
    """Only `events` gathers small files, one for each delivery; the other tables are written a day at a time."""
    return [
        day
        for day, paths in events.snapshot().files().items()
        if sum((events.path / path).stat().st_size < SMALL_FILE_BYTES for path in paths) >= COMPACT_FROM_FILES
    ]


def compact(events: Table, days: list[str]) -> None:
    if days:
        from delta import DeltaTable as SparkTable

        session = spark.session()
        session.conf.set("spark.databricks.delta.optimize.minFileSize", SMALL_FILE_BYTES)
        table = SparkTable.forPath(session, str(events.path))
        with spark.reporting("Compacting"):
            table.optimize().where(f"dt IN ({', '.join(map(repr, days))})").executeCompaction()


def unused_encodings(warehouse: Warehouse, needed: Collection[str], retention: timedelta) -> list[str]:
    """Those that no kept bundle, no `features` row and no next run needs."""
    vocabulary, features = warehouse.vocabulary.snapshot(), warehouse.features.snapshot()
    used = {
        *needed,
        vocabulary.record.get("current"),
        *(day["encoding"] for day in features.record.get("days", {}).values()),
    }
    return [
        one
        for one in vocabulary.files()
        if one not in used and is_older(warehouse.encoding_folder(one), retention)
    ]


def drop_encodings(warehouse: Warehouse, encodings: list[str]) -> None:
    if encodings:
        files = warehouse.vocabulary.snapshot().files()
        warehouse.vocabulary.commit(
            VOCABULARY_TABLE_SCHEMA, [], [path for one in encodings for path in files[one]]
        )
        for one in encodings:
            shutil.rmtree(warehouse.encoding_folder(one))


def dead_files(table: Table, retention: timedelta, pinned: Iterable[int]) -> list[Path]:
    """Replaced files and killed tasks' files past the retention, less those of the pinned versions."""
    if table.snapshot().version < 0:
        return []
    # Listed here and deleted by the caller, so that `events` gets no commit from a second kind of writer.
    listed = DeltaTable(table.path).vacuum(
        retention // timedelta(hours=1),
        dry_run=True,
        enforce_retention_duration=False,
        full=True,
        keep_versions=[version for version in pinned if _still_in_log(table, version)] or None,
    )
    return [path for path in (table.path / name for name in listed) if path.is_file()]


def _still_in_log(table: Table, version: int) -> bool:
    try:
        DeltaTable(table.path, version=version)
    except DeltaError:
        return False
    return True


def is_older(path: Path, age: timedelta) -> bool:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC) <= datetime.now(UTC) - age
