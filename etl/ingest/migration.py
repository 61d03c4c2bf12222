"""Bringing the `events` table of a warehouse of format 1 up to date."""

from collections.abc import Sequence
from functools import partial

from clickcross.etl.ingest.commit import commit_events, finish_commit
from clickcross.etl.ingest.dedup.indexing import index_files
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, IngestedFiles
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.rejoin_policy import has_current_query
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.spark.tasks import map_row_groups
from clickcross.etl.storage.column_types import scan_value_types
from clickcross.etl.storage.warehouse import Warehouse


def format_1_files_to_index(
    record: Deliveries, logs: LogConfig, listed: Sequence[SourceFile]
) -> list[tuple[SourceFile, Delivery]]:
    """Returns the files of format 1 whose row keys must be made while the files still exist.

    `events` cannot supply those: it has no retracted rows, nor the rows from before the SQL step.
    """
    known = record.retracted
    if logs.source.sql:
        known = (
            record.files.candidates(lambda summary: not all(group.query for group in summary.groups)) | known
        )
    return [
        (file, delivery)
        for file in listed
        if (delivery := known.get(file.name))
        and not delivery.query
        and delivery.version == file.version
        and has_current_query(delivery, logs.source)
    ]


def index_format_1_files(
    warehouse: Warehouse, record: Deliveries, logs: LogConfig, listed: Sequence[SourceFile]
) -> None:
    """Writes the row keys of `format_1_files_to_index`, and updates their entries in the draft `record`."""
    files = [
        (file, record.editable(file.name, is_retracted=file.name in record.retracted))
        for file, _ in format_1_files_to_index(record, logs, listed)
    ]
    index_files(warehouse, logs, files)
    for _, delivery in files:
        delivery.query = logs.source.query()


def migrate_events(warehouse: Warehouse) -> None:
    """Adds the column types that format 1 lacks, and drops any file that it ingested as a copy of another.

    The next ingest holds such a copy.
    """
    record = finish_commit(warehouse)
    if not (record.files or record.retracted):
        return
    first_with_content: dict[int | str, str] = {}
    for name, delivery in sorted(record.files.items(), key=lambda entry: entry[1].sequence):
        first_with_content.setdefault(delivery.content or name, name)
    files = IngestedFiles({name: record.files[name] for name in first_with_content.values()})
    types = scan_value_types(warehouse.events.snapshot(), partial(map_row_groups, "Finding types"))
    commit_events(warehouse, record, record.model_copy(update={"files": files, "cell_types": types}))
