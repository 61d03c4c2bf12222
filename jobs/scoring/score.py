"""`score`: copies the rows of some files or a table, in order, with a column of click probabilities."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from clickcross.common import progress
from clickcross.common.paths import parse_path
from clickcross.common.threads import prefetched, write_behind
from clickcross.etl.readers.base import LogFile
from clickcross.jobs.config.schema import ConfigLike
from clickcross.jobs.scoring.file_drift import FileDrift
from clickcross.jobs.scoring.inputs import raise_on_malformed, with_absent_columns
from clickcross.jobs.scoring.outputs import cast_to_schema, require_no_outputs, writer_for
from clickcross.jobs.scoring.rows import load_if_needed, open_rows, open_scorer, report_problems
from clickcross.serving.drift.report import DriftReport
from clickcross.serving.outputs import CLICK_OUTPUT
from clickcross.serving.preparer import Problems
from clickcross.serving.scorer import Scorer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoreResult:
    """The result of `score`.

    Attributes:
        model_id: The model that scored the rows.
        rows: The number of rows written, including filtered ones.
        out: The file or Delta table.
        filtered: The number of rows that the SQL step left out, which have no score.
        unreadable: For each feature, how many values could not be read and counted as missing.
        seconds: The time taken, by stage.
        drift: How the scored rows compare with those in training.
    """

    model_id: str
    rows: int
    out: Path
    filtered: int
    unreadable: dict[str, int]
    seconds: dict[str, float]
    drift: DriftReport


def score(
    file: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    config: ConfigLike = "clickcross.yaml",
    table: bool = False,
    sql: bool | None = None,
    spark: "SparkSession | None" = None,
) -> ScoreResult:
    """Copies rows, in order, with a `p_click` column of click probabilities, and `p_NAME` for each further label.

    Args:
        file: A file, folder, glob or Delta table; or, with `table`, the name of a table in Spark's catalog.
        out: A .csv, .tsv, .jsonl or .parquet file, or a folder for a Delta table. It is written atomically.
        model: A model id, or the folder of a bundle or an export; by default the champion.
        config: The config or its path. A bundle's folder needs none, unless the SQL step reads side tables.
        table: Whether `file` names a table in Spark's catalog.
        sql: Whether to run the model's SQL step first. By default it runs if the rows lack a column of the model.
        spark: The session to use if Spark is needed; by default one is started.

    Returns:
        The model, the output, the counts of rows, and how they compare with those in training.

    Raises:
        InputError: If there is no such model, the input lacks a column or has a malformed row, or `out` is not a
            valid output. Nothing is written.
    """
    out = parse_path(out)
    seconds: dict[str, float] = {}
    writer = writer_for(out)
    config = load_if_needed(config, model)
    with progress.timed(seconds, "score"), ExitStack() as stack:
        scorer = stack.enter_context(open_scorer(model, config))
        rows = stack.enter_context(open_rows(file, scorer, config, table, sql, spark, out=out))
        schema = rows.schema
        require_no_outputs(scorer.outputs, schema.names, str(file))

        file_scorer = _FileScorer(scorer)
        if (results := rows.query_results(sql)) is not None:
            scored_files = map(file_scorer.score_query_result, rows.logs, results, strict=True)
        else:
            scored_files = map(file_scorer.score_directly, rows.logs)
        for name in scorer.outputs:
            schema = schema.append(pa.field(name, pa.float32()))
        with writer(schema) as write_now, write_behind(write_now) as write:
            for batch, scores in chain.from_iterable(scored_files):
                columns = [pa.array(column, from_pandas=True) for column in scores.T]
                write(pa.record_batch([*cast_to_schema(batch, rows.schema).columns, *columns], schema=schema))
            file_scorer.problems.require_readable(str(file))
    return file_scorer.finish(out, seconds)


class _FileScorer:
    """Scores files batch by batch, and counts the problems that it meets."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._drift = FileDrift(scorer)
        self._filtered = 0
        self.problems = Problems()

    def score_directly(self, log: LogFile) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yields each batch of a file with its scores [rows, labels]."""
        completed = with_absent_columns(log, self._scorer)
        for batch in prefetched(completed.batches(raise_on_malformed(log.path))):
            yield batch, self._scores(completed, batch)

    def score_query_result(
        self, log: LogFile, results: list[LogFile]
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yields each batch of a raw file with the scores of its rows in `results`; NaN for a filtered row."""
        row_numbers = [np.empty(0, int)]
        labels = len(self._scorer.outputs)
        scores = [np.empty((0, labels), np.float32)]
        for result in (with_absent_columns(result, self._scorer) for result in results):
            for batch, rows in result.numbered(raise_on_malformed(log.path)):
                row_numbers.append(rows)
                scores.append(self._scores(result, batch))
        kept = np.concatenate(row_numbers)
        # The extra NaN at the end stands for every row after the last one that the query kept.
        by_row = np.full((kept.max(initial=0) + 2, labels), np.nan, np.float32)
        by_row[kept] = np.concatenate(scores)
        for batch, rows in log.numbered(raise_on_malformed(log.path)):
            batch_scores = by_row.take(rows, axis=0, mode="clip")
            self._filtered += int(np.isnan(batch_scores[:, 0]).sum())
            yield batch, batch_scores

    def finish(self, out: Path, seconds: dict[str, float]) -> ScoreResult:
        """Logs the warnings, and returns the result."""
        unreadable = report_problems(self.problems)
        if self._filtered:
            logger.warning(
                "source.sql leaves out %s rows, whose %s is empty.", f"{self._filtered:,}", CLICK_OUTPUT
            )
        progress.report("Scoring", 1, 1)
        rows = self.problems.rows + self._filtered
        drift = self._drift.report()
        return ScoreResult(self._scorer.manifest.id, rows, out, self._filtered, unreadable, seconds, drift)

    def _scores(self, log: LogFile, batch: pa.RecordBatch) -> np.ndarray:
        scores = self._scorer.label_probabilities(self._drift.raw_rows(log, batch), self.problems)
        progress.report("Scoring", self.problems.rows, 0)
        return np.stack(list(scores.values()), axis=1)
