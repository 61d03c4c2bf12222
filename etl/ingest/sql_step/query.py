"""Runs the user's query in Spark, on Parquet copies of the due files. Ingest then reads its result.

Every row carries its id through the query, so that each is accounted for and none can be doubled. Tasks
read and write the files with Arrow, so the JVM needs no access of its own to the warehouse.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import find_column, first_repeat
from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.parquet import parquet_file, read_footer
from clickcross.etl.ingest.load.corrupt_files import CorruptFile, CorruptFilesError
from clickcross.etl.ingest.load.due_files import DueFile
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.sources.table_copies import write_spark_rows
from clickcross.etl.ingest.sql_step.inputs import (
    QueryInput,
    QueryInputWriter,
    WrittenInput,
    log_inputs,
    side_table_ids,
    write_side_tables,
)
from clickcross.etl.ingest.sql_step.schemas import FRAGMENT_INDEX, ROW_BITS, ROW_ID
from clickcross.etl.readers.base import FilePart, LogFile, NumberedBatches, OnMalformed
from clickcross.etl.readers.columnar import Parquet
from clickcross.etl.spark.session import session
from clickcross.etl.spark.tasks import map_in_arrow, spark_job_group
from clickcross.features.source import LOGS_VIEW

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# A side table whose copy is smaller than this is sent whole to every executor.
BROADCAST_BYTES = 16 << 20
ONE_ROW_EACH = f"Each row of its result must be one row of `{LOGS_VIEW}`"
# The SQL standard's classes for faults of the system, such as a full disk, rather than of the query.
SYSTEM_SQL_STATES = ("08", "53", "58", "XX")

# A Parquet file for each fragment, by its index.
FragmentFiles = dict[int, Path]


class QueryValueError(InputError):
    """The query is valid, but failed on a value of some row."""


@dataclass(frozen=True)
class QueryResult(Parquet):
    """A reader of what the query made of one fragment of `origin`, in the order of its rows."""

    origin: LogFile

    @classmethod
    def of(cls, origin: LogFile, path: Path) -> QueryResult:
        """Opens a result file."""
        schema = Parquet.open(path).stored
        return cls(origin, path=path, stored=schema.remove(schema.get_field_index(ROW_ID)))

    @property
    def where(self) -> str:
        return f"the result of source.sql on {self.origin.path}"

    @property
    def typed(self) -> list[str]:
        # JSON's numbers pass through the query as text, but are still numbers.
        passed_through = (find_column(name, self.stored.names) for name in self.origin.typed)
        return list({*super().typed, *filter(None, passed_through)})

    def numbered(self, on_malformed: OnMalformed, part: FilePart | None = None) -> NumberedBatches:
        last = -1
        for batch in self._raw_batches(part):
            row_numbers = batch[ROW_ID].to_numpy() & ((1 << ROW_BITS) - 1)
            repeated = row_numbers[np.diff(row_numbers, prepend=last) <= 0]
            if len(repeated):
                raise InputError(
                    f"source.sql gives row {repeated[0] + 1:,} of {self.origin.path} more than once, so it would "
                    "count twice. Make the side table's key unique, as with GROUP BY in a subquery."
                )
            last = row_numbers[-1]
            yield batch.drop_columns([ROW_ID]), row_numbers


def run_sql_step(
    due: Sequence[DueFile],
    logs: LogConfig,
    input_writer: QueryInputWriter,
    trained_schema: pa.Schema | None = None,
) -> list[DueFile]:
    """Runs source.sql, and returns the due files with fragments that read its result.

    Args:
        trained_schema: For rows to score, the types in which the query saw the model's logs.

    Raises:
        CorruptFilesError: Some files or their side tables cannot be read, or the query fails on a value of theirs.
        InputError: The query itself is at fault.
    """
    if not due:
        return []
    inputs = log_inputs(due, trained_schema)
    side_tables = write_side_tables(due, logs, input_writer)
    written = input_writer.run(inputs)

    # Files of the same types, with the same versions of the side tables, share a query.
    table_ids = {due_file.name: tuple(side_table_ids(due_file, logs).items()) for due_file in due}
    groups: dict[tuple[tuple[tuple[str, str], ...], str], dict[str, FragmentFiles]] = defaultdict(dict)
    for index, query_input in enumerate(inputs):
        name = query_input.fragment.name
        group = groups[table_ids[name], str(query_input.schema.types)]
        group.setdefault(name, {})[index] = written[index].path

    spark = session().newSession()
    spark.conf.set("spark.sql.session.timeZone", logs.source.timezone)
    results: FragmentFiles = {}
    for (tables, _), files in groups.items():
        views = {name: side_tables[table_id] for name, table_id in tables}
        results |= _run_or_bisect(
            partial(_run_query, spark, str(logs.source.sql), views, input_writer.scratch), files
        )
    return _with_results(due, inputs, written, results)


def _with_results(
    due: Sequence[DueFile],
    inputs: Sequence[QueryInput],
    written: Sequence[WrittenInput],
    results: FragmentFiles,
) -> list[DueFile]:
    """Returns copies of the due files that read the results, and that count the missing rows as filtered."""
    by_name = {
        due_file.name: due_file._replace(delivery=due_file.delivery.model_copy(deep=True), fragments=[])
        for due_file in due
    }
    for index, (query_input, copy) in enumerate(zip(inputs, written, strict=True)):
        fragment = query_input.fragment
        due_file = by_name[fragment.name]
        result = results.get(index)
        copy.stats.filtered = copy.rejects.accepted - (read_footer(result).num_rows if result else 0)
        due_file.delivery.add(copy.stats)
        if result:
            due_file.fragments.append(fragment._replace(log=QueryResult.of(fragment.log, result), part=None))
    return list(by_name.values())


def _run_or_bisect(
    run: Callable[[FragmentFiles], FragmentFiles], files: Mapping[str, FragmentFiles]
) -> FragmentFiles:
    """Runs the query on these log files. If it fails on a value, bisects them to name a file that has it."""
    try:
        return run({index: path for fragments in files.values() for index, path in fragments.items()})
    except QueryValueError as error:
        if len(files) == 1:
            raise CorruptFilesError([CorruptFile(next(iter(files)), str(error))]) from None
    entries = list(files.items())
    return _run_or_bisect(run, dict(entries[::2])) | _run_or_bisect(run, dict(entries[1::2]))


def _run_query(
    spark: SparkSession, sql: str, side_tables: dict[str, list[Path]], folder: Path, logs: FragmentFiles
) -> FragmentFiles:
    """Runs the query once, and returns a result file in `folder` for each fragment that has rows left."""
    from pyspark.sql import functions

    with _explain_query_errors(), spark_job_group("Running source.sql"):
        _data_frame(spark, list(logs.values())).createOrReplaceTempView(LOGS_VIEW)
        for name, paths in side_tables.items():
            is_small = sum(path.stat().st_size for path in paths) < BROADCAST_BYTES
            table = _data_frame(spark, paths)
            (table.hint("broadcast") if is_small else table).createOrReplaceTempView(name)
        result = _with_row_ids(spark.sql(sql))
        if repeated := first_repeat([*result.columns, FRAGMENT_INDEX]):
            raise InputError(
                f"source.sql gives more than one column named {repeated!r}. Join with USING, or rename."
            )
        result = result.withColumn(FRAGMENT_INDEX, functions.shiftright(ROW_ID, ROW_BITS))
        result = result.repartition(len(logs), FRAGMENT_INDEX).sortWithinPartitions(FRAGMENT_INDEX, ROW_ID)
        files = map_in_arrow(result, partial(_write_result, folder), "fragment long, name string")
        written = {index: folder / name for index, name in files.collect()}
    if written.keys() - logs.keys():
        raise InputError(f"source.sql gives rows that come from no log row. {ONE_ROW_EACH}.")
    return written


@contextmanager
def _explain_query_errors() -> Iterator[None]:
    """Turns the Spark errors that the query or its data caused into an `InputError` of one line."""
    from pyspark.errors import AnalysisException, PySparkException, PythonException
    from pyspark.logger import PySparkLogger

    # It would print the error before we do, with its Java stack.
    PySparkLogger.getLogger("SQLQueryContextLogger").disabled = True
    try:
        yield
    except (PySparkException, ClickcrossError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, PythonException):
            if not re.search("ArrowNotImplemented|UNSUPPORTED_DATA_TYPE|KeyError", str(cause)):
                raise
            raise InputError(
                "source.sql gives a column of a type that cannot be stored, such as an interval. Cast it to a string."
            ) from None
        if not isinstance(cause, PySparkException) or not cause.getCondition():
            raise
        if (cause.getSqlState() or "").startswith(SYSTEM_SQL_STATES):
            raise
        message = str(cause).strip().splitlines()[0].partition(" SQLSTATE")[0]
        if "CAST" in message:
            message += " A text file's columns are text: cast them, as in double(price)."
        error_class = InputError if isinstance(cause, AnalysisException) else QueryValueError
        raise error_class(f"source.sql failed: {message}") from None


def _data_frame(spark: SparkSession, paths: list[Path]) -> DataFrame:
    """Returns the rows of these Parquet files, each read by Arrow in a task of its own."""
    from pyspark.sql.pandas.types import from_arrow_schema

    schema = from_arrow_schema(read_footer(paths[0]).schema.to_arrow_schema(), prefer_timestamp_ntz=True)
    return spark.range(len(paths), numPartitions=len(paths)).mapInArrow(partial(_read_files, paths), schema)


def _read_files(paths: list[Path], index_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for index in [index for batch in index_batches for index in batch[0].tolist()]:
        with parquet_file(paths[index]) as file:
            yield from file.iter_batches(use_threads=False)


def _write_result(folder: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Writes a file for each fragment, under a name that no other attempt takes. Rows come sorted by fragment."""
    for index, parts in groupby(_split_by_fragment(batches), itemgetter(0)):
        name = uuid4().hex
        write_spark_rows(folder / name, (batch for _, batch in parts))
        yield pa.record_batch({"fragment": [index], "name": [name]})


def _split_by_fragment(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in batches:
        # An outer join gives rows that come from no fragment.
        indices = batch[FRAGMENT_INDEX].fill_null(-1)
        for index in indices.unique().tolist():
            yield index, batch.filter(pc.equal(indices, index)).drop_columns([FRAGMENT_INDEX])


def _with_row_ids(result: DataFrame) -> DataFrame:
    """Adds the row id to a query that does not select it. Spark has no public call for that."""
    from pyspark.errors import AnalysisException

    if ROW_ID in result.columns:
        return result
    try:
        # To resolve this filter, Spark adds the column to the query's SELECT, and drops it again on top.
        widened = result.where(f"{ROW_ID} IS NULL")._jdf.queryExecution().analyzed().child().child()
    except AnalysisException:
        raise InputError(
            f"source.sql loses track of the rows. {ONE_ROW_EACH}: select its column {ROW_ID} too."
        ) from None
    spark = result.sparkSession
    dataset = spark._jvm.org.apache.spark.sql.classic.Dataset  # type: ignore[union-attr]
    return type(result)(dataset.ofRows(spark._jsparkSession, widened), spark)
