"""The inputs of the SQL step: Parquet copies of the logs and the side tables, typed as Spark should see them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa

from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.common.parquet import parquet_writer
from clickcross.common.row_order import UNDATED
from clickcross.etl.ingest.deliveries import FileStats
from clickcross.etl.ingest.load.corrupt_files import (
    CorruptFile,
    CorruptFilesError,
    catch_corrupt_file,
    require_no_corrupt_files,
)
from clickcross.etl.ingest.load.due_files import DueFile, fragments_in, fragments_of
from clickcross.etl.ingest.load.fragments import Fragment, RowNumbers
from clickcross.etl.ingest.load.rejected_rows import RejectCount, RejectWriter, require_few_rejects
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.row_keys.digests import content_digest, row_digests, value_hashes
from clickcross.etl.ingest.row_keys.files import key_writer
from clickcross.etl.ingest.row_keys.keys import RowKeys, row_keys
from clickcross.etl.ingest.sources.side_tables import SideTableVersion
from clickcross.etl.ingest.sources.table_copies import copy_table_files
from clickcross.etl.ingest.sql_step.schemas import (
    ROW_BITS,
    ROW_ID,
    cast_columns,
    common_schema,
    with_file_types,
    with_text_columns_of,
)
from clickcross.etl.readers.hive_folders import folder_values
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.storage.forgotten import NOTHING, Forgotten
from clickcross.etl.storage.table import Table
from clickcross.features.parsing.labels import LabelReader
from clickcross.features.parsing.values import as_text
from clickcross.features.source import Source

WRITE_OPTIONS = {"use_dictionary": False, "write_statistics": False}


class QueryInput(NamedTuple):
    """A fragment of a log or of a side table, and the schema in which the query sees it."""

    fragment: Fragment
    schema: pa.Schema
    # Its position among the logs' fragments. None for a side table.
    fragment_index: int | None
    # Files that list, as `new_row`, the rows that the query must not see.
    withheld: Sequence[Path] = ()


class WrittenInput(NamedTuple):
    """The Parquet copy of a `QueryInput`."""

    path: Path
    stats: FileStats
    # Its good rows include those that the copy leaves out.
    rejects: RejectCount


@dataclass(frozen=True)
class QueryInputWriter:
    """Writes the query's inputs to `scratch`, and the logs' rejected rows and row keys as it reads them."""

    source: Source
    rejects: Table
    key_folder: Path
    scratch: Path
    forgotten: Forgotten = NOTHING

    def run(self, inputs: Sequence[QueryInput]) -> list[WrittenInput]:
        """Writes the inputs in Spark tasks. Raises `CorruptFilesError` for those that cannot be read."""
        written = require_no_corrupt_files(run_tasks("Reading", self, inputs))
        counts = defaultdict[str, list[RejectCount]](list)
        for copy in written:
            counts[copy.stats.name].append(copy.rejects)
        require_no_corrupt_files(
            catch_corrupt_file(name, partial(require_few_rejects, parts, self.source))
            for name, parts in counts.items()
        )
        return written

    def __call__(self, query_input: QueryInput) -> WrittenInput | CorruptFile:
        fragment, schema, index, withheld = query_input
        if index is None:
            return catch_corrupt_file(fragment.name, partial(self._write_side_table, fragment, schema))
        return catch_corrupt_file(fragment.name, partial(self._write_log, fragment, schema, index, withheld))

    def _write_side_table(self, fragment: Fragment, schema: pa.Schema) -> WrittenInput:
        def refuse(text: str, reason: str) -> None:
            raise InputError(
                f"The side table {fragment.log.path} has a bad row: {reason}, in: {text[:200]!r}"
            )

        path = self.scratch / uuid4().hex
        rows = 0
        with parquet_writer(path, schema, **WRITE_OPTIONS) as writer:
            for batch, _ in fragment.log.numbered(refuse, fragment.part):
                writer.write_batch(pa.record_batch(list(cast_columns(batch, schema, [])), schema=schema))
                rows += batch.num_rows
        return WrittenInput(path, FileStats(name=fragment.name), RejectCount(fragment.log.where, rows, 0, ""))

    def _write_log(
        self, fragment: Fragment, schema: pa.Schema, index: int, withheld_lists: Sequence[Path]
    ) -> WrittenInput:
        path = self.scratch / uuid4().hex
        stats = FileStats(name=fragment.name)
        reject_writer = RejectWriter(self.rejects, stats, self.forgotten)
        reject = fragment.reject_counter(self.source, reject_writer)
        schema_with_id = schema.append(pa.field(ROW_ID, pa.int64()))
        withheld = RowNumbers(withheld_lists, "new_row")
        with (
            parquet_writer(path, schema_with_id, **WRITE_OPTIONS) as writer,
            key_writer(self.key_folder, stats) as key_file,
        ):
            for batch, row_numbers in fragment.log.numbered(reject, fragment.part):
                columns = [*cast_columns(batch, schema, self.source.null), row_numbers + (index << ROW_BITS)]
                typed = pa.record_batch(columns, schema=schema_with_id)
                reject.accept(batch.num_rows)
                keys, content = self._keys_and_content(fragment, batch, row_numbers)
                key_file.write(row_numbers, keys)
                stats.add(FileStats(name=fragment.name, content=content))
                left_out = withheld.contains(row_numbers)
                left_out |= self.forgotten.holds_row_keys(keys.dated) | self.forgotten.in_logs.rows_in(batch)
                writer.write_batch(typed.filter(~left_out) if left_out.any() else typed)
        reject_writer.flush()
        return WrittenInput(path, stats, reject.count)

    def _keys_and_content(
        self, fragment: Fragment, batch: pa.RecordBatch, row_numbers: np.ndarray
    ) -> tuple[RowKeys, int]:
        """Identifies the rows before the query, so that they are recognised however the side tables change."""
        source = self.source
        texts = pa.record_batch(list(map(as_text, batch.columns)), batch.schema.names)
        hashes = value_hashes(texts)
        days = np.full(len(row_numbers), (fragment.day or UNDATED).toordinal())
        labels = np.zeros(len(row_numbers))
        if label := match_column(source.label, texts.schema.names):
            # The query may make the label from a column of the same name that is not binary yet.
            with suppress(InputError):
                labels = LabelReader(fragment.log.where, source.positive)(texts[label])
        ignored = [source.label, *folder_values(fragment.name)]
        # A time column is not parsed yet, and counts as any other value.
        moments = np.zeros_like(days) if source.time else days
        keys = row_keys(texts, hashes, ignored, moments, labels, has_time=bool(source.time))
        return keys, content_digest(row_digests(hashes, [days]), row_numbers)


def log_inputs(due: Sequence[DueFile], trained_schema: pa.Schema | None = None) -> list[QueryInput]:
    """Returns an input for each fragment of the due files.

    Args:
        trained_schema: For rows to score, the types in which the query saw the model's logs.
    """
    common = common_schema([fragment.log for fragment in fragments_in(due)])
    inputs: list[QueryInput] = []
    for due_file in due:
        for fragment in due_file.fragments:
            schema = with_file_types(common, fragment.log)
            if trained_schema:
                schema = with_text_columns_of(schema, trained_schema)
            inputs.append(QueryInput(fragment, schema, len(inputs), due_file.withheld))
    return inputs


def side_table_ids(due_file: DueFile, logs: LogConfig) -> dict[str, str]:
    """Returns, for each side table, an id of the version that the file is joined with."""
    return {name: f"{name} {version}" for name, version in logs.tables.versions_on(due_file.file.day).items()}


def write_side_tables(
    due: Sequence[DueFile], logs: LogConfig, input_writer: QueryInputWriter
) -> dict[str, list[Path]]:
    """Writes the side tables that the due files need, and returns their files by `side_table_ids`.

    Raises:
        CorruptFilesError: Names the log files that need a side table which cannot be read.
    """
    openers = {}
    for due_file in due:
        for name, table_id in side_table_ids(due_file, logs).items():
            table = logs.tables.on(due_file.file.day)[name]
            openers[table_id] = partial(_side_table_inputs, table_id, name, table, logs, input_writer.scratch)
    try:
        inputs = require_no_corrupt_files(
            catch_corrupt_file(table_id, open_table) for table_id, open_table in openers.items()
        )
        written = input_writer.run(list(chain.from_iterable(inputs)))
    except CorruptFilesError as error:
        problems = {table.name: table.why for table in error.files}
        affected = [
            CorruptFile(due_file.name, problems[table_id])
            for due_file in due
            for table_id in side_table_ids(due_file, logs).values()
            if table_id in problems
        ]
        raise CorruptFilesError(affected) from None
    return {table_id: [copy.path for copy in written if copy.stats.name == table_id] for table_id in openers}


def _side_table_inputs(
    table_id: str, name: str, table: SideTableVersion, logs: LogConfig, scratch: Path
) -> list[QueryInput]:
    source = logs.source.for_table(name)
    fragments = []
    for file in copy_table_files(table.files, scratch, source.timezone):
        fragments += fragments_of(file, file.open(source, logs.expected_columns))
    if not fragments:
        raise InputError(f"The table {name!r} is empty: {table.files[0].path} has no columns.")
    schema = common_schema([fragment.log for fragment in fragments])
    return [QueryInput(fragment._replace(name=table_id), schema, None) for fragment in fragments]
