"""Writes row keys apart from ingesting a file: for retracted files, for format 1, and on fewer columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from operator import and_
from pathlib import Path

import pyarrow as pa

from clickcross.common.columns import ROW, match_column
from clickcross.etl.ingest.deliveries import Deliveries, Delivery, FileStats
from clickcross.etl.ingest.load.corrupt_files import (
    CorruptFile,
    CorruptFilesError,
    catch_corrupt_file,
    require_no_corrupt_files,
)
from clickcross.etl.ingest.load.due_files import fragments_in, open_due_files
from clickcross.etl.ingest.load.event_stats import event_keys
from clickcross.etl.ingest.load.fragments import Fragment, stored_fragment
from clickcross.etl.ingest.load.staging import StagedEvents
from clickcross.etl.ingest.load.stored_rows import StoredRows
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.row_keys.digests import value_hashes
from clickcross.etl.ingest.row_keys.files import key_writer
from clickcross.etl.ingest.row_keys.keys import normalize_numbers
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.sources.table_copies import copy_table_files
from clickcross.etl.ingest.sql_step.inputs import QueryInputWriter, log_inputs
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.source import Source


def index_files(warehouse: Warehouse, logs: LogConfig, files: Sequence[tuple[SourceFile, Delivery]]) -> None:
    """Gives each delivery the row keys of its file. One whose file cannot be read is left as it is."""
    source = logs.source
    try:
        with warehouse.scratch() as scratch:
            due = open_due_files(
                copy_table_files([file for file, _ in files], scratch, source.timezone), logs
            )
            if source.sql:
                input_writer = QueryInputWriter(
                    source, warehouse.rejects, warehouse.row_keys, scratch, warehouse.forgotten()
                )
                keyed = [written.stats for written in input_writer.run(log_inputs(due))]
            else:
                keyed = _write_keys(warehouse, source, fragments_in(due))
    except CorruptFilesError as error:
        corrupt = {file.name for file in error.files}
        readable = [(file, delivery) for file, delivery in files if file.name not in corrupt]
        return index_files(warehouse, logs, readable)
    _replace_keys({file.name: delivery for file, delivery in files}, keyed)


def index_stored_rows(warehouse: Warehouse, source: Source, record: Deliveries, names: Sequence[str]) -> None:
    """Gives these deliveries the keys of their rows in `events`. That is right only without an SQL step."""
    events = warehouse.events.snapshot()
    deliveries = {name: record.files[name] for name in names}
    fragments = [
        stored_fragment(StoredRows.of(events, record, name), delivery)
        for name, delivery in deliveries.items()
    ]
    _replace_keys(deliveries, _write_keys(warehouse, source, fragments))


def index_on_shared_columns(
    warehouse: Warehouse,
    source: Source,
    record: Deliveries,
    staged: StagedEvents,
    old_names: Sequence[str],
    new_names: Sequence[str],
    ignored: Collection[str] = (),
    only: Mapping[str, FileStats] | None = None,
) -> dict[str, Delivery]:
    """Returns copies of some ingested and staged deliveries, with keys that survive a change of format.

    These keys cover only the columns that all the files have, and take numbers by their value.

    Args:
        ignored: Columns that the keys leave out too.
        only: For each file, the keys of the only rows to index.
    """
    table = warehouse.events
    events = table.snapshot()
    deliveries = {name: record.files[name] for name in old_names}
    deliveries |= {name: staged.deliveries[name] for name in new_names}
    # Format 1 does not say which columns a file has.
    masks = (delivery.present or record.column_mask(record.columns) for delivery in deliveries.values())
    shared_columns = Deliveries(columns=staged.columns).columns_in(reduce(and_, masks))
    left_out = {match_column(column, shared_columns) for column in ignored}
    shared_columns = [column for column in shared_columns if column not in left_out]
    fragments = []
    for name, delivery in deliveries.items():
        if name in new_names:
            schema = staged.schema
            paths = [
                table.path / file.path
                for file in staged.files
                if table.partition_of(file.path) in delivery.days
            ]
        else:
            schema = events.schema
            paths = list(chain.from_iterable(events.paths(delivery.days).values()))
        rows = StoredRows.in_files(paths, schema, name, shared_columns)
        if only:
            rows = replace(
                rows, selection=[warehouse.row_keys / key_file.path for key_file in only[name].keys]
            )
        fragments.append(stored_fragment(rows, delivery))
    copies = {name: delivery.model_copy() for name, delivery in deliveries.items()}
    _replace_keys(copies, _write_keys(warehouse, source, fragments, numbers_by_value=True))
    return copies


def _replace_keys(deliveries: dict[str, Delivery], keyed: list[FileStats]) -> None:
    for delivery in deliveries.values():
        delivery.keys = []
        delivery.signature = delivery.dateless_signature = 0
    for stats in keyed:
        keys_only = stats.model_dump(include={"name", "keys", "signature", "dateless_signature"})
        deliveries[stats.name].add(FileStats(**keys_only))


def _write_keys(
    warehouse: Warehouse, source: Source, fragments: list[Fragment], numbers_by_value: bool = False
) -> list[FileStats]:
    write = partial(_write_fragment_keys, source, warehouse.row_keys, numbers_by_value)

    def task(fragment: Fragment) -> FileStats | CorruptFile:
        return catch_corrupt_file(fragment.name, partial(write, fragment))

    return require_no_corrupt_files(run_tasks("Indexing rows", task, fragments))


def _write_fragment_keys(
    source: Source, folder: Path, numbers_by_value: bool, fragment: Fragment
) -> FileStats:
    stats = FileStats(name=fragment.name)
    with key_writer(folder, stats) as writer:
        for batch, metadata in fragment.events(source):
            if numbers_by_value:
                batch = pa.record_batch(list(map(normalize_numbers, batch.columns)), batch.schema.names)
            keys = event_keys(source, fragment.name, batch, value_hashes(batch), metadata)
            writer.write(metadata[ROW].to_numpy(), keys)
    return stats
