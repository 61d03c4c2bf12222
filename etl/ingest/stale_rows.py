"""Stale rows that cannot be rebuilt, because their file is gone or a new join would leak the future."""

from collections.abc import Iterable

from clickcross.common.errors import InputError
from clickcross.etl.ingest.commit import commit_events, finish_commit
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.plan import (
    ARCHIVED,
    UNCOVERED,
    DateRange,
    PlannedFile,
    delivery_of,
    list_files,
    plan_files,
)
from clickcross.etl.storage.warehouse import Warehouse


def require_none_blocked(planned: Iterable[PlannedFile]) -> None:
    """Raises `InputError`, with the user's choices, if a file's stale rows cannot be rebuilt."""
    blocked = [entry for entry in planned if entry.is_blocked]
    if not blocked:
        return
    first = blocked[0]
    more = f" (and {len(blocked) - 1:,} more)" if len(blocked) > 1 else ""
    if first.freshness == ARCHIVED:
        remedy = "Bring the file back"
    else:
        remedy = (
            "`clickcross backfill --force` on its days joins it with today's table, which may leak the future"
        )
    raise InputError(
        f"The rows of {first.file.name}{more} are stale: {first.freshness.why}. {remedy}. Or undo the change, or keep "
        "the rows as they are with `clickcross ingest --keep-old-rows`."
    )


def keep_old_rows(warehouse: Warehouse, logs: LogConfig) -> list[str]:
    """Marks the stale rows that cannot be rebuilt as up to date. Returns the names of their files."""
    before = finish_commit(warehouse)
    after = before.draft()
    planned = plan_files(before, logs, list_files(logs, warehouse.path), DateRange())
    blocked = [entry for entry in planned if entry.is_blocked]
    for file, freshness, _ in blocked:
        delivery = after.editable(file.name)
        current = delivery_of(file, logs.source)
        delivery.query = current.query
        delivery.reading = current.reading
        delivery.adopted |= freshness == UNCOVERED
        for name, table in logs.tables.on(file.day).items():
            if table.is_dated or name not in delivery.tables:
                delivery.tables[name] = table.version
    if blocked:
        commit_events(warehouse, before, after)
    return [entry.file.name for entry in blocked]
