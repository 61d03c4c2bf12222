"""The delivery lists: JSON files that say what each log file of a day or a month gave to `events`.

A list is named by its period and its content, and never changes. So a commit writes only the lists that it touches,
and the record of `events` names the current ones. The lists' summaries are stored in the same way.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypedDict

from clickcross.common.errors import ClickcrossError, DamagedFile, reading_stored
from clickcross.common.paths import children, write_text
from clickcross.etl.storage.records import EventsRecord
from clickcross.etl.storage.table import Snapshot, Table

FOLDER = "_deliveries"
# On S3 each read is a wait.
READS_AT_ONCE = 16


class DumpedList(TypedDict):
    """Dumped deliveries, by the name of their log file."""

    files: dict[str, dict[str, Any]]
    retracted: dict[str, dict[str, Any]]


def read_deliveries(events: Snapshot[EventsRecord]) -> DumpedList:
    """Returns the deliveries of all days.

    Raises:
        DamagedFile: A list is missing or unreadable.
    """
    record: Mapping[str, Any] = events.record
    if isinstance(record["files"], dict):
        return {"files": record["files"], "retracted": record.get("retracted", {})}
    lists = list(map(json.loads, read_lists(events.table, record["files"])))
    return {
        "files": dict(sorted(entry for day in lists for entry in day["files"].items())),
        "retracted": dict(sorted(entry for day in lists for entry in day["retracted"].items())),
    }


def read_lists(events: Table[EventsRecord], names: Sequence[str]) -> list[bytes]:
    """Returns the JSON of these lists or summaries.

    Raises:
        DamagedFile: One is missing or unreadable.
        ClickcrossError: Later commits have replaced and removed one.
    """
    paths = [events.path / FOLDER / name for name in names]
    try:
        with ThreadPoolExecutor(READS_AT_ONCE) as threads:
            return list(threads.map(partial(_read_list, events.remedy), paths))
    except DamagedFile as error:
        if error.path.name in _names_in(events.snapshot().record):
            raise
        raise ClickcrossError("`events` changed while this command ran. Run it again.") from None


def period_of(list_name: str) -> str:
    """Returns the day or the month that a list covers."""
    return list_name.rpartition("_")[0]


def files_lacking(column: int, present: Mapping[str, int]) -> list[str]:
    """Returns the log files that lack the source column at this position, from each file's `Delivery.present`."""
    # Format 1 does not say which columns a file has.
    return [name for name, mask in present.items() if mask and not mask >> column & 1]


def write_list(events: Snapshot[EventsRecord], title: str, content: Mapping[str, Any]) -> str:
    """Writes a dumped summary, or a dumped list unless this version has it already, and returns its name."""
    text = json.dumps(content)
    name = f"{title}_{_digest(text.encode())}.json"
    if name not in events.record["files"]:
        write_text(events.table.path / FOLDER / name, text)
    return name


def unlisted_delivery_lists(events: Table[EventsRecord], records: Collection[EventsRecord]) -> list[Path]:
    """Returns the stored lists and summaries that none of these records names."""
    listed = {name for record in records for name in _names_in(record)}
    return [path for path in children(events.path / FOLDER) if path.name not in listed]


def _names_in(record: EventsRecord) -> set[str]:
    return {*record["files"], *record.get("summaries", {}).values()}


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
