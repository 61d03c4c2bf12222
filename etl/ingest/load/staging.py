"""Staging: the Spark job that writes the due files' rows as data files of `events`, without committing them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from clickcross.common.columns import find_column
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, FileStats
from clickcross.etl.ingest.load.corrupt_files import CorruptFile, catch_corrupt_file, require_no_corrupt_files
from clickcross.etl.ingest.load.due_files import DueFile, fragments_in, merged_columns, opened_logs
from clickcross.etl.ingest.load.fragments import Fragment
from clickcross.etl.ingest.load.rejected_rows import require_few_rejects
from clickcross.etl.ingest.load.task import FragmentOutput, IngestTask, events_schema
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.storage.table import DataFile
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.parsing.labels import require_one_negative
from clickcross.features.parsing.values import text_type
from clickcross.features.source import Source

# Small files share a task, so that they make few Delta files. These are sizes as stored.
TARGET_TASKS = 16
MIN_TASK_BYTES = 2 << 20
MAX_TASK_BYTES = 256 << 20


class StagedEvents(NamedTuple):
    """Data files that tasks have written for `events`, and that no commit names yet."""

    deliveries: dict[str, Delivery]
    files: list[DataFile]
    # All source columns, once these are committed.
    columns: dict[str, str]
    # The schema of these data files.
    schema: pa.Schema


def stage_events(
    warehouse: Warehouse, logs: LogConfig, record: Deliveries, due: Sequence[DueFile]
) -> StagedEvents:
    """Writes the due files' rows, rejected rows and row keys.

    Raises:
        CorruptFilesError: Some files cannot be read to their end.
    """
    after = Deliveries(columns=merged_columns(record.columns, opened_logs(due)))
    task = IngestTask(
        source=logs.source,
        columns=_written_columns(after.columns, due),
        events=warehouse.events,
        rejects=warehouse.rejects,
        key_folder=warehouse.row_keys,
        forgotten=warehouse.forgotten(),
        first_day=record.first_retained_day(logs.retention),
    )
    results = run_tasks("Ingesting", task, _group_into_tasks(fragments_in(due)))
    deliveries = {}
    for due_file in due:
        opened = opened_logs([due_file])
        delivery = due_file.delivery.model_copy(deep=True)
        delivery.present = after.column_mask(name for log in opened for name in log.columns)
        delivery.typed = after.column_mask(name for log in opened for name in log.typed)
        deliveries[due_file.name] = delivery
    by_file = defaultdict[str, list[FragmentOutput]](list)
    for output in (output for result in results for output in result.fragments):
        by_file[output.stats.name].append(output)
    for stats in require_no_corrupt_files(_file_stats(outputs, logs.source) for outputs in by_file.values()):
        deliveries[stats.name].add(stats)
    files = [file for result in results for file in result.files]
    return StagedEvents(deliveries, files, after.columns, events_schema(task.columns))


def _file_stats(outputs: Sequence[FragmentOutput], source: Source) -> FileStats | CorruptFile:
    """Sums up the fragments of one file. Its first fault ends it, as it would end a read of the whole file."""
    stats = FileStats(name=outputs[0].stats.name)
    spellings = set[str]()
    for output in outputs:
        stats.add(output.stats)
        if isinstance(output.outcome, CorruptFile):
            return output.outcome._replace(days=stats.main_days)
        spellings |= output.outcome

    def check_as_a_whole() -> None:
        require_one_negative(spellings, f"column {source.label!r} of {outputs[0].rejects.where}")
        require_few_rejects((output.rejects for output in outputs), source)

    corrupt = catch_corrupt_file(stats.name, check_as_a_whole)
    return corrupt._replace(days=stats.main_days) if corrupt else stats


def _written_columns(columns: dict[str, str], due: Sequence[DueFile]) -> pa.Schema:
    """Returns the source columns that the due files have, with the spellings and types of `columns`."""
    types = {}
    for log in opened_logs(due):
        for field in log.schema:
            name = find_column(field.name, columns) or field.name
            stored_type = text_type(field.type)
            if str(stored_type) == columns[name]:
                types[name] = stored_type
    return pa.schema(types)


def _group_into_tasks(fragments: list[Fragment]) -> list[list[Fragment]]:
    """Groups consecutive fragments by size alone, so that the row groups do not depend on the cluster's size."""
    total_bytes = sum(fragment.size for fragment in fragments)
    task_bytes = min(max(total_bytes / TARGET_TASKS, MIN_TASK_BYTES), MAX_TASK_BYTES)
    tasks: list[list[Fragment]] = []
    size = 0
    for fragment in fragments:
        if not tasks or size + fragment.size > task_bytes:
            tasks.append([])
            size = 0
        tasks[-1].append(fragment)
        size += fragment.size
    return tasks
