"""Runs the SQL step on raw logs that are to be scored."""

import re
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from pathlib import Path

import pyarrow as pa

from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.common.parquet import schema_of_text
from clickcross.etl.ingest.load.corrupt_files import CorruptFilesError
from clickcross.etl.ingest.load.due_files import DueFile, fragments_of
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.plan import delivery_of
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.sources.side_tables import SideTables, SideTableVersion
from clickcross.etl.ingest.sql_step.inputs import QueryInputWriter
from clickcross.etl.ingest.sql_step.query import run_sql_step
from clickcross.etl.readers.base import LogFile
from clickcross.etl.storage.table import Table
from clickcross.features.source import Source


class _ScoringSideTables(SideTables):
    """Side tables that do not wait for a table with `days_after`, whose outcomes come after the impression."""

    def _find(self, name: str, day: date | None) -> SideTableVersion:
        if self._tables[name].days_after:
            # The query needs only its columns, so any day will do.
            known = {file.day for file in self._listed(name) if file.day}
            day = day if day in known else max(known, default=day)
        if day is None and self.paths[name].is_dated:
            raise InputError(
                f"The table {name!r} has a part for each date, so the rows to score need theirs in the name of "
                "their file or folder, as in 2026-03-02.csv."
            )
        return super()._find(name, day)


def needs_query(logs: Sequence[LogFile], columns: Sequence[str], source: Source) -> bool:
    """Returns whether the files are raw logs rather than the query's result, from which the model reads `columns`.

    Raises:
        InputError: If the query rewrites one of `columns`, so that the two cannot be told apart.
    """
    if not source.sql:
        return False
    present = [name for log in logs for name in log.columns]
    if not all(match_column(name, present) for name in columns):
        return True
    for name in map(re.escape, columns):
        # An alias follows AS, or directly the end of its expression.
        uses = re.findall(rf"(?i)(\bAS\s+|\bEND\s+|[)\d]\s+)?(?<![\w'])`?({name})`?(?![\w'])", source.sql)
        if any(is_alias for is_alias, _ in uses) and not all(is_alias for is_alias, _ in uses):
            raise InputError(
                f"source.sql rewrites the column {uses[0][1]!r}, so it is not clear whether these rows are from "
                "before or after it. Pass --sql to run the query on them, or --no-sql to score them as they are."
            )
    return False


def query_results(
    files: Sequence[SourceFile],
    opened: Sequence[LogFile],
    logs: LogConfig,
    scratch: Path,
    query_schema: str | None,
    is_labelled: bool = False,
    further_labels: Collection[str] = (),
) -> Iterator[list[LogFile]]:
    """Runs the query, and yields each file's result. Result rows keep the row numbers of the input.

    With `is_labelled`, the labels are needed, so nothing stands in for them or for a table of outcomes.
    `further_labels` has the columns of those beside the click.
    """
    source = logs.source.model_copy(update={"max_reject_share": 0})
    schema = schema_of_text(query_schema) if query_schema else None
    # Rows to score have no labels yet, but the query may refer to those that the logs had.
    labels = [name for name in further_labels if schema and match_column(name, schema.names)]
    if not re.search(rf"(?i)\bAS\s+`?{re.escape(source.label)}\b", str(source.sql)):
        labels.append(source.label)
    due = []
    if not is_labelled:
        logs = logs._replace(tables=_ScoringSideTables(source, logs.path.base))
    for file, log in zip(files, opened, strict=True):
        file = file._replace(day=file.likely_day)
        for name, side in logs.tables.on(file.day).items():
            if not side.files:
                raise InputError(
                    f"{file.name} cannot be scored: the table {name!r} has no file for {file.day}."
                )
        if not is_labelled:
            log = log.with_constants({**log.constants, **dict.fromkeys(labels, pa.scalar(None, pa.string()))})
        due.append(DueFile(file, delivery_of(file, source), fragments_of(file, log)))
    job = QueryInputWriter(source, Table(scratch / "rejects", None, None), scratch, scratch)
    try:
        results = run_sql_step(due, logs, job, schema)
    except CorruptFilesError as error:
        raise InputError(str(error)) from None
    return ([piece.log for piece in result.fragments] for result in results)
