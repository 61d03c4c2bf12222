"""Compacting and vacuuming the tables. The caller holds the lease, so no file is in flight."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime, timedelta
from math import ceil
from pathlib import Path

from deltalake.exceptions import DeltaError

from clickcross.etl.event_files import rewritten
from clickcross.etl.fit import VOCABULARY_TABLE_SCHEMA
from clickcross.etl.table import Table, open_delta
from clickcross.etl.warehouse import Warehouse
from clickcross.features.files import files_under, remove

SMALL_FILE_BYTES, COMPACTED_BYTES = 8 << 20, 256 << 20
# Fewer small files than this in a day are not worth starting Spark for.
COMPACT_FROM_FILES = 4


def compact(events: Table) -> list[str]:
    """Returns the days. Only `events` gathers small files, one for each delivery."""
    snapshot, bunches = events.snapshot(), list[list[str]]()
    for paths in snapshot.files().values():
        small = [path for path in paths if snapshot.sizes[path] < SMALL_FILE_BYTES]
        if len(small) >= COMPACT_FROM_FILES:
            count = ceil(sum(snapshot.sizes[path] for path in small) / COMPACTED_BYTES)
            bunches += [small[at::count] for at in range(count)]
    if bunches:
        events.commit(snapshot.schema, *rewritten(events, snapshot.schema, bunches), changes_rows=False)
    return sorted({events.partition_of(bunch[0]) for bunch in bunches})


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
            remove(warehouse.encoding_folder(one))


def dead_files(table: Table, retention: timedelta, pinned: Iterable[int]) -> list[Path]:
    """Replaced files and killed tasks' files past the retention, less those of the pinned versions."""
    if table.snapshot().version < 0:
        return []
    listed = open_delta(table.path).vacuum(
        retention // timedelta(hours=1),
        dry_run=True,
        enforce_retention_duration=False,
        full=True,
        keep_versions=[version for version in pinned if _still_in_log(table, version)] or None,
    )
    return [path for path in (table.path / name for name in listed) if path.is_file()]


def _still_in_log(table: Table, version: int) -> bool:
    try:
        open_delta(table.path, version)
    except DeltaError:
        return False
    return True


def is_older(path: Path, age: timedelta) -> bool:
    newest = max((file.stat().st_mtime for file in files_under(path)), default=0)
    return datetime.fromtimestamp(newest, UTC) <= datetime.now(UTC) - age
