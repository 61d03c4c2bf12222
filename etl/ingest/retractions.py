"""Retractions: taking a log file's rows out of `events` for good, and restoring them."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from clickcross.common.errors import InputError, suggestion
from clickcross.common.paths import parse_path
from clickcross.etl.ingest.commit import commit_events, finish_commit
from clickcross.etl.ingest.dedup.indexing import index_files
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.plan import delivery_of, list_files
from clickcross.etl.storage.warehouse import Warehouse


def retract(warehouse: Warehouse, logs: LogConfig, patterns: Sequence[str]) -> list[str]:
    """Removes the rows of the files that match these paths or globs, and keeps them out under any name.

    Returns:
        The names of the files.
    """
    before = finish_commit(warehouse)
    after = before.draft()
    listed = {file.name: file for file in list_files(logs, warehouse.path)}
    names = _matching_names(patterns, {*before.files, *listed}, logs)
    unkeyed = []
    for name in names:
        delivery = after.files.pop(name, None) or after.retracted.get(name)
        file = listed.get(name)
        if file and not (delivery and delivery.version == file.version and delivery.keys):
            # What stays out is the file's current content, whose keys are not known yet.
            delivery = delivery_of(file, logs.source)
            unkeyed.append((file, delivery))
        assert delivery
        after.retracted[name] = delivery
    index_files(warehouse, logs, unkeyed)
    remaining_signatures = {delivery.signature for delivery in after.files.values() if delivery.keys}
    for name in names:
        hold = after.holds.pop(name, None)
        is_held_as_copy = bool(hold and hold.overlaps.keys() & after.files.keys())
        after.editable(name, is_retracted=True).is_copy = (
            after.retracted[name].signature in remaining_signatures or is_held_as_copy
        )
    commit_events(warehouse, before, after)
    return names


def restore(warehouse: Warehouse, logs: LogConfig, patterns: Sequence[str]) -> list[str]:
    """Undoes the retraction of the matching files, so that the next ingest reads them. Returns their names."""
    before = finish_commit(warehouse)
    names = _matching_names(patterns, before.retracted.keys(), logs, "retracted")
    restored = [before.retracted[name] for name in names]
    still_retracted = {}
    for name, delivery in before.retracted.items():
        is_former_name = not delivery.is_copy and any(other.has_rows_of(delivery) for other in restored)
        if name not in names and not is_former_name:
            still_retracted[name] = delivery
    commit_events(warehouse, before, before.model_copy(update={"retracted": still_retracted}))
    return names


def _matching_names(
    patterns: Sequence[str], known: Collection[str], logs: LogConfig, kind: str = "log"
) -> list[str]:
    names = set()
    for pattern in patterns:
        path = parse_path(pattern).resolve()
        matches = {
            name
            for name in known
            if name == pattern or fnmatchcase(name, pattern) or (logs.path.base / name).resolve() == path
        }
        if not matches:
            raise InputError(f"No {kind} file is named {pattern}. {suggestion(pattern, known)}")
        names |= matches
    return sorted(names)
