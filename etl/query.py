"""The SQL step: Spark runs the user's query on a Parquet copy of the due files, and ingest reads its result.

Every row carries its place through the query, so that each is accounted for and none can be doubled. Tasks
read and write the files with Arrow, so that the JVM needs no way of its own to reach the warehouse.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.etl import spark
from clickcross.etl.deliveries import Receipt
from clickcross.etl.discovery import SourceFile
from clickcross.etl.event_files import aligned
from clickcross.etl.ingest_plan import DueFile, Logs, merged_columns, pieces_of
from clickcross.etl.ingest_task import Piece, RejectWriter, content_of
from clickcross.etl.table import Table
from clickcross.features.arrow_files import parquet_file, parquet_writer, read_footer
from clickcross.features.columns import find_column, first_repeat, name_key
from clickcross.features.errors import ClickcrossError, InputError
from clickcross.features.fingerprint import row_digests
from clickcross.features.formats.base import LogFile, Numbered, OnMalformed, Part
from clickcross.features.formats.columnar import Parquet
from clickcross.features.order import UNDATED
from clickcross.features.source import LOGS_VIEW, Source
from clickcross.features.stamping import Rejections
from clickcross.features.values import as_text, text_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# The number of the row's piece, above that of the row in its file.
PLACE, PIECE, ROW_BITS = "_log_row", "_piece", 40
# A side table whose copy is smaller than this is sent whole to every executor.
BROADCAST_BYTES = 16 << 20
ONE_ROW_EACH = f"Each row of its result must be one row of `{LOGS_VIEW}`"


class Copy(NamedTuple):
    piece: Piece
    schema: pa.Schema
    out: Path
    # None for a side table.
    number: int | None


def queried(due: Sequence[DueFile], logs: Logs, rejects: Table, scratch: Path) -> list[DueFile]:
    """The due files, each reading what the query made of its rows."""
    pieces = [(one, piece) for one in due for piece in one.pieces]
    schema = _common_schema([piece.log for _, piece in pieces])
    copies = [
        Copy(piece, _as_alone(schema, piece.log), scratch / f"{at}.parquet", at)
        for at, (_, piece) in enumerate(pieces)
    ]
    # Files of the same types that meet the same side tables share a query.
    runs, sides = defaultdict(list), dict[tuple[str, str], list[Copy]]()
    for (one, _), copy in zip(pieces, copies, strict=True):
        runs[tuple(one.delivery.tables.items()), str(copy.schema.types)].append(copy)
        for name, side in logs.tables.on(one.file.day).items():
            if (name, side.version) not in sides:
                sides[name, side.version] = _side_copies(name, side.files, logs, scratch)
    everything = [*copies, *(copy for own in sides.values() for copy in own)]
    copied = spark.run_tasks("Reading", partial(_copy, logs.source, rejects), everything)

    session = spark.session().newSession()
    session.conf.set("spark.sql.session.timeZone", logs.source.timezone)
    results: dict[int, Path] = {}
    for number, ((tables, _), own) in enumerate(runs.items()):
        views = {LOGS_VIEW: own} | {name: sides[name, version] for name, version in tables}
        results |= _run(session, str(logs.source.sql), views, scratch / f"result-{number}")

    after = {one.file.name: DueFile(one.file, one.delivery.model_copy(deep=True), []) for one in due}
    for at, ((_, piece), (receipt, rows)) in enumerate(zip(pieces, copied, strict=False)):
        receipt.filtered = rows - (read_footer(results[at]).num_rows if at in results else 0)
        after[piece.name].delivery.add(receipt)
        if at in results:
            stored = Parquet.open(results[at]).stored
            stored = stored.remove(stored.get_field_index(PLACE))
            after[piece.name].pieces.append(
                piece._replace(log=Result(piece.log, path=results[at], stored=stored), part=None)
            )
    return list(after.values())


def _side_copies(name: str, files: list[SourceFile], logs: Logs, scratch: Path) -> list[Copy]:
    source = logs.source.model_copy(update={"header": logs.source.tables[name].header, "separator": None})
    pieces = [piece for file in files for piece in pieces_of(file, file.open(source, logs.names))]
    if not pieces:
        raise InputError(f"The table {name!r} is empty: {files[0].path} has no columns.")
    schema = _common_schema([piece.log for piece in pieces])
    return [Copy(piece, schema, scratch / f"{uuid4().hex}.parquet", None) for piece in pieces]


@dataclass(frozen=True)
class Result(Parquet):
    """What the query made of one piece, in the order of its rows."""

    origin: LogFile

    @property
    def where(self) -> str:
        return f"the result of source.sql on {self.origin.path}"

    @property
    def typed(self) -> list[str]:
        """JSON's numbers pass through the query as text."""
        passed = (find_column(name, self.stored.names) for name in self.origin.typed)
        return list({*super().typed, *filter(None, passed)})

    def numbered(self, on_malformed: OnMalformed, part: Part | None = None) -> Numbered:
        last = -1
        for batch in self._raw_batches(part):
            rows = batch[PLACE].to_numpy() & ((1 << ROW_BITS) - 1)
            if len(again := rows[np.diff(rows, prepend=last) <= 0]):
                raise InputError(
                    f"source.sql gives row {again[0] + 1:,} of {self.origin.path} more than once, so it would count "
                    "twice. Make the side table's key unique, as with GROUP BY in a subquery."
                )
            last = rows[-1]
            yield batch.drop_columns([PLACE]), rows


def _common_schema(logs: Sequence[LogFile]) -> pa.Schema:
    """A column keeps its type where all the files agree on it and Spark has it. Otherwise it is text."""
    names, types = merged_columns({}, logs), defaultdict(set)
    if find_column(PLACE, names) or find_column(PIECE, names):
        raise InputError(f"With source.sql, no column may be named {PLACE} or {PIECE}.")
    for field in (field for log in logs for field in log.schema):
        name = find_column(field.name, names) or field.name
        if not pa.types.is_null(field.type):
            types[name].add(_spark_type(field.type))
    # pandas writes a column of integers as floats wherever it has a null.
    types |= {name: {pa.float64()} for name, own in types.items() if own == {pa.int64(), pa.float64()}}
    return pa.schema({name: types[name].pop() if len(types[name]) == 1 else pa.string() for name in names})


def _as_alone(common: pa.Schema, log: LogFile) -> pa.Schema:
    """With the file's own types, so that what is read beside it cannot change what a comparison means."""
    own = {
        name_key(field.name): _spark_type(field.type)
        for field in log.schema
        if not pa.types.is_null(field.type)
    }
    return pa.schema([(field.name, own.get(name_key(field.name), field.type)) for field in common])


def _spark_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return pa.int64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    is_same = kind in (pa.bool_(), pa.float32(), pa.float64(), pa.date32()) or pa.types.is_decimal128(kind)
    return kind if is_same else text_type(kind)


def _copy(source: Source, rejects: Table, copy: Copy) -> tuple[Receipt, int]:
    piece, receipt = copy.piece, Receipt(name=copy.piece.name)

    def refuse(text: str, reason: str) -> None:
        raise InputError(f"The side table {piece.log.path} has a bad row: {reason}, in: {text[:200]!r}")

    writer = RejectWriter(rejects, receipt)
    reject = Rejections(piece.log.where, source, refuse if copy.number is None else writer)
    schema = copy.schema if copy.number is None else copy.schema.append(pa.field(PLACE, pa.int64()))
    with parquet_writer(copy.out, schema, use_dictionary=False, write_statistics=False) as out:
        for batch, rows in piece.log.numbered(reject, piece.part):
            places = [] if copy.number is None else [rows + (copy.number << ROW_BITS)]
            out.write_batch(pa.record_batch([*_conformed(batch, copy.schema), *places], schema=schema))
            reject.accept(batch.num_rows)
            if copy.number is not None:
                # By this a renamed file is known again, whatever the side tables have become.
                texts = pa.record_batch(list(map(as_text, batch.columns)), batch.schema.names)
                digests = row_digests(texts, [np.full(len(rows), (piece.day or UNDATED).toordinal())])
                receipt.add(Receipt(name=piece.name, content=content_of(digests, rows)))
    reject.require_few()
    writer.flush()
    return receipt, reject.accepted


def _conformed(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.Array]:
    for column, kind in zip(aligned(batch, schema), schema.types, strict=True):
        if kind == pa.string():
            # So that the id 7.0, from a column with nulls, joins the id 7.
            texts = pc.replace_substring_regex(
                pc.utf8_trim_whitespace(as_text(column)), r"^(-?\d+)\.0$", r"\1"
            )
            yield pc.if_else(pc.equal(texts, ""), None, texts)
        else:
            yield as_text(column) if pa.types.is_nested(kind) else column.cast(kind, safe=False)


def _run(session: "SparkSession", sql: str, views: dict[str, list[Copy]], out: Path) -> dict[int, Path]:
    """The file of each piece that has rows left."""
    from pyspark.errors import PySparkException, PythonException
    from pyspark.logger import PySparkLogger
    from pyspark.sql import functions

    # It would print the error before we do, with its Java stack.
    PySparkLogger.getLogger("SQLQueryContextLogger").disabled = True

    try:
        with spark.reporting("Running source.sql"):
            for name, copies in views.items():
                _view(session, copies).createOrReplaceTempView(name)
            result = _with_places(session.sql(sql))
            if repeated := first_repeat([*result.columns, PIECE]):
                raise InputError(
                    f"source.sql gives more than one column named {repeated!r}. Join with USING, or rename."
                )
            result = result.withColumn(PIECE, functions.shiftright(PLACE, ROW_BITS))
            result = result.repartition(len(views[LOGS_VIEW]), PIECE).sortWithinPartitions(PIECE, PLACE)
            files = spark.map_in_arrow(result, partial(_write_result, out), "piece long")
            written = [row[0] for row in files.collect()]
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
        said = str(cause).strip().splitlines()[0].partition(" SQLSTATE")[0]
        hint = " A text file's columns are text: cast them, as in double(price)." * ("CAST" in said)
        raise InputError(f"source.sql failed: {said}{hint}") from None
    if set(written) - {copy.number for copy in views[LOGS_VIEW]}:
        raise InputError(f"source.sql gives rows that come from no log row. {ONE_ROW_EACH}.")
    return {number: out / str(number) for number in written}


def _view(session: "SparkSession", copies: list[Copy]) -> "DataFrame":
    from pyspark.sql.pandas.types import from_arrow_schema

    paths = [copy.out for copy in copies]
    schema = from_arrow_schema(read_footer(paths[0]).schema.to_arrow_schema(), prefer_timestamp_ntz=True)
    view = session.range(len(paths), numPartitions=len(paths)).mapInArrow(
        partial(_read_copies, paths), schema
    )
    is_small = copies[0].number is None and sum(path.stat().st_size for path in paths) < BROADCAST_BYTES
    return view.hint("broadcast") if is_small else view


def _read_copies(paths: list[Path], numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for number in [number for batch in numbers for number in batch[0].tolist()]:
        with parquet_file(paths[number]) as file:
            yield from file.iter_batches(use_threads=False)


def _write_result(out: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A file for each piece. The rows come in order of piece."""
    parts = (
        (number, batch.filter(pc.equal(pieces, number)).drop_columns([PIECE]))
        for batch in batches
        for pieces in [batch[PIECE].fill_null(-1)]
        for number in pieces.unique().tolist()
    )
    for number, own in groupby(parts, lambda part: part[0]):
        _, first = next(own)
        # Spark names the session's zone, and the same instant must be the same text under any.
        schema = pa.schema(
            field.with_type(_spark_type(field.type)) if pa.types.is_timestamp(field.type) else field
            for field in first.schema
        )
        with parquet_writer(
            out / str(number), schema, use_dictionary=False, write_statistics=False
        ) as writer:
            for _, batch in chain([(number, first)], own):
                writer.write_batch(batch.cast(schema))
        yield pa.record_batch({"piece": [number]})


def _with_places(result: "DataFrame") -> "DataFrame":
    from pyspark.errors import AnalysisException

    if PLACE in result.columns:
        return result
    try:
        # To resolve this filter, Spark adds the column to the query's SELECT, and drops it again on top.
        widened = result.where(f"{PLACE} IS NULL")._jdf.queryExecution().analyzed().child().child()
    except AnalysisException:
        raise InputError(
            f"source.sql loses track of the rows. {ONE_ROW_EACH}: select its column {PLACE} too."
        ) from None
    session = result.sparkSession
    dataset = session._jvm.org.apache.spark.sql.classic.Dataset  # type: ignore[union-attr]
    return type(result)(dataset.ofRows(session._jsparkSession, widened), session)
