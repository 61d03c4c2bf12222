"""The delivery lists: one JSON file for each day, which says what each of that day's log files gave to `events`.

A list is named by its content and never changes. So a commit writes only the lists of the days that it touches,
and the record of `events` names the current ones.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypedDict

from clickcross.common.errors import reading_stored
from clickcross.common.paths import children, write_text
from clickcross.etl.storage.records import EventsRecord
from clickcross.etl.storage.table import Snapshot, Table

FOLDER = "_deliveries"
# On S3 each read is a wait.
READS_AT_ONCE = 16


class DeliveryList(TypedDict):
    """Dumped deliveries, by the name of their log file."""

    files: dict[str, dict[str, Any]]
    retracted: dict[str, dict[str, Any]]


def read_deliveries(events: Snapshot[EventsRecord]) -> DeliveryList:
    """Returns the deliveries of all days.

    Raises:
        DamagedFile: A list is missing or unreadable.
    """
    record: Mapping[str, Any] = events.record
    if isinstance(record["files"], dict):
        return {"files": record["files"], "retracted": record.get("retracted", {})}
    paths = [events.table.path / FOLDER / name for name in record["files"]]
    with ThreadPoolExecutor(READS_AT_ONCE) as threads:
        lists = list(map(json.loads, threads.map(partial(_read_list, events.table.remedy), paths)))
    return {
        "files": dict(sorted(entry for day in lists for entry in day["files"].items())),
        "retracted": dict(sorted(entry for day in lists for entry in day["retracted"].items())),
    }


def files_lacking(column: int, present: Mapping[str, int]) -> list[str]:
    """Returns the log files that lack the source column at this position, from each file's `Delivery.present`."""
    # Format 1 does not say which columns a file has.
    return [name for name, mask in present.items() if mask and not mask >> column & 1]


def write_deliveries(events: Table[EventsRecord], by_day: Mapping[str, DeliveryList]) -> list[str]:
    """Writes the lists that are not stored yet, and returns the names of all."""
    stored = {path.name for path in children(events.path / FOLDER)}
    names = []
    for day, deliveries in sorted(by_day.items()):
        text = json.dumps(deliveries)
        names.append(name := f"{day}_{_digest(text.encode())}.json")
        if name not in stored:
            write_text(events.path / FOLDER / name, text)
    return names


def unlisted_delivery_lists(events: Table[EventsRecord], records: Collection[EventsRecord]) -> list[Path]:
    """Returns the stored lists that none of these records names."""
    listed = {name for record in records for name in record["files"]}
    return [path for path in children(events.path / FOLDER) if path.name not in listed]


# A command opens `events` several times.
@lru_cache(maxsize=4096)
def _read_list(remedy: str, path: Path) -> bytes:
    with reading_stored(path, remedy):
        content = path.read_bytes()
        if not path.stem.endswith(_digest(content)):
            raise ValueError("the content does not match the name")
    return content


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
