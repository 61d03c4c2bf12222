"""`evaluate`: a model's metrics, with intervals, on labelled rows of the user's own."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from clickcross.common import progress
from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.common.labels import CLICK
from clickcross.common.row_order import time_of
from clickcross.common.threads import prefetched
from clickcross.etl.ingest.load.event_parser import BAD_WEIGHT, MAX_WEIGHT
from clickcross.etl.readers.base import LogFile
from clickcross.features.encoding.labels import label_columns, read_labels
from clickcross.features.parsing.labels import NOT_BINARY, LabelReader
from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.times import as_timestamps
from clickcross.features.parsing.values import as_text, nulled
from clickcross.jobs.config.schema import ConfigLike
from clickcross.jobs.pipeline.holdout_scores import as_ids
from clickcross.jobs.scoring.file_drift import FileDrift
from clickcross.jobs.scoring.inputs import raise_on_malformed, with_absent_columns
from clickcross.jobs.scoring.rows import (
    config_section,
    load_if_needed,
    open_rows,
    open_scorer,
    report_problems,
)
from clickcross.serving.preparer import Problems
from clickcross.serving.row_times import times_of
from clickcross.serving.scorer import Scorer
from clickcross.train.evaluation.breakdowns import Scores
from clickcross.train.evaluation.intervals import Estimates, ScoreTable
from clickcross.train.evaluation.labels import scores_by_label
from clickcross.train.settings import MetricSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation(Estimates):
    """The result of `evaluate`.

    Attributes:
        model_id: The model that scored the rows.
        user: The column by which one user's rows counted as one observation, if any.
        segments: The metrics by column and value, for each column's commonest values.
        rejected: The number of rows that were left out for their label or weight.
        unreadable: For each feature, how many values could not be read and counted as missing.
        seconds: The time taken, by stage.
        labels: The metrics of each further label, on the rows that have it. Its `clicks` are its positives.
    """

    model_id: str
    user: str | None
    segments: dict[str, dict[str, Estimates]]
    rejected: int
    unreadable: dict[str, int]
    seconds: dict[str, float]
    labels: dict[str, Estimates]


def evaluate(
    file: str | Path,
    *,
    by: str | Sequence[str] | None = None,
    model: str | Path | None = None,
    config: ConfigLike = "clickcross.yaml",
    table: bool = False,
    sql: bool | None = None,
    spark: "SparkSession | None" = None,
) -> Evaluation:
    """Returns a model's metrics, with 95% intervals, on labelled rows. It reads them as `score` does.

    Args:
        file: A file, folder, glob or Delta table; or, with `table`, the name of a table in Spark's catalog.
        by: The columns to break the metrics down by; by default those of `metrics.by` that the rows have.
        model: A model id, or the folder of a bundle or an export; by default the champion.
        config: The config or its path. A bundle's folder needs none, unless the SQL step reads side tables.
        table: Whether `file` names a table in Spark's catalog.
        sql: Whether to run the model's SQL step first. By default it runs if the rows lack a column that is needed.
        spark: The session to use if Spark is needed; by default one is started.

    Returns:
        The metrics of all rows, and of each segment.

    Raises:
        InputError: If there is no such model, a column or the label is absent, a row is malformed, too many labels
            are unreadable, or all are of one class.
    """
    config = load_if_needed(config, model)
    seconds: dict[str, float] = {}
    with progress.timed(seconds, "evaluate"), open_scorer(model, config) as scorer:
        source = scorer.manifest.source
        asked = [by] if isinstance(by, str) else list(dict.fromkeys(by or ()))
        configured = MetricSettings.model_validate(config_section("metrics", scorer, config))
        needed = [source.label, *filter(None, [source.weight]), *asked]
        # Where the query makes a column of `metrics` or a further label, raw logs lack it.
        optional = [*configured.columns, *label_columns(scorer.encoding.spec.labels).values()]
        made = [name for name in optional if match_column(name, source.query_words)]
        with open_rows(file, scorer, config, table, sql, spark, extra=[*needed, *optional]) as rows:
            results = rows.query_results(sql, [*needed, *made], is_labelled=True)
            logs = [log for log in (rows.logs if results is None else chain(*results)) if log.columns]
            settings = _usable_settings(configured, None if by is None else asked, logs)
            labelled = _LabelledFiles(scorer, settings)
            with ExitStack() as stack:
                tables = {
                    name: stack.enter_context(ScoreTable.open(settings))
                    for name in (CLICK, *scorer.encoding.spec.labels)
                }
                for log in logs:
                    labelled.score(log, tables)
                scores = tables.pop(CLICK)
                labelled.require_usable(str(file), scores.rows)
                overall = scores.overall()
                _require_both_classes(overall, source.label, str(file))
                segments = {column: scores.segments(column) for column in settings.by}
                labels = _label_estimates(tables, str(file))
    return Evaluation(
        **vars(overall),
        model_id=scorer.manifest.id,
        user=settings.user,
        segments=segments,
        rejected=labelled.rejected,
        unreadable=report_problems(labelled.problems),
        seconds=seconds,
        labels=labels,
    )


def _label_estimates(tables: dict[str, ScoreTable], where: str) -> dict[str, Estimates]:
    for name, scores in tables.items():
        if not scores.rows:
            logger.warning("No row of %s has the label %r, so it has no metrics.", where, name)
    return {name: scores.overall() for name, scores in tables.items() if scores.rows}


def _usable_settings(configured: MetricSettings, by: list[str] | None, logs: list[LogFile]) -> MetricSettings:
    """Leaves out the configured columns that no file has. Raises `InputError` if that is so of one in `by`."""
    present = list(dict.fromkeys(name for log in logs for name in log.columns))
    for name in by or ():
        if logs and not match_column(name, present):
            logs[0].require(name)
    user = configured.user
    if user and logs and not match_column(user, present):
        logger.warning("There is no column %r, so the intervals take the rows as independent.", user)
        user = None
    if by is None:
        by = [name for name in dict.fromkeys(configured.by) if match_column(name, present)]
    return MetricSettings(user=user, by=by)


def _require_both_classes(overall: Estimates, label: str, where: str) -> None:
    if overall.clicks in (0, overall.rows):
        raise InputError(
            f"The label {label!r} is {int(overall.clicks > 0)} in all {overall.rows:,} rows of {where}; the metrics "
            "need rows with a click and rows without one."
        )
    if overall.metrics["auc"] is None:
        raise InputError(f"In {where}, all the rows of one class have a weight of 0.")


class _LabelledFiles:
    """Scores labelled files, and leaves out the rows that ingest would reject for their label or weight."""

    def __init__(self, scorer: Scorer, settings: MetricSettings) -> None:
        self._scorer = scorer
        self._source = scorer.manifest.source
        self._settings = settings
        self._first_problem = ""
        self._learned = 0
        self._without_parent = Counter[str]()
        self._drift = FileDrift(scorer)
        self.rejected = 0
        self.problems = Problems()

    def score(self, log: LogFile, tables: dict[str, ScoreTable]) -> None:
        """Adds a file's rows to each label's table."""
        source = self._source
        try:
            label = log.require_scalar(source.label)
        except InputError as error:
            raise InputError(f"`evaluate` needs each row's label. {error}") from None
        weight = source.weight and log.require_scalar(source.weight)
        read_clicks = LabelReader(f"column {label!r} of {log.where}", source.positive)
        spec = self._scorer.encoding.spec
        further = [name for name in label_columns(spec.labels).values() if match_column(name, log.columns)]
        log = with_absent_columns(log, self._scorer)
        for batch, _ in prefetched(log.numbered(raise_on_malformed(log.path))):
            labels = read_clicks(self._texts(batch, label))
            weights = parse_numbers(self._texts(batch, weight))[0] if weight else np.ones(len(batch))
            is_good = self._check(labels >= 0, NOT_BINARY, batch, label)
            if weight:
                is_good &= self._check((weights >= 0) & (weights <= MAX_WEIGHT), BAD_WEIGHT, batch, weight)
            self.rejected += int((~is_good).sum())
            if not is_good.any():
                continue
            if not is_good.all():
                batch = batch.filter(is_good)
            self._count_learned(batch)
            raw = self._drift.raw_rows(log, batch)
            logits = torch.from_numpy(self._scorer.label_logits(raw, self.problems))
            ids = {name: as_ids(name, self._texts(batch, name)) for name in self._settings.columns}
            clicks = Scores(logits[:, 0], torch.tensor(labels[is_good]), torch.tensor(weights[is_good]), ids)
            values = read_labels(
                spec.labels, {name: self._texts(batch, name) for name in further}, labels[is_good]
            )
            self._without_parent.update(values.without_parent)
            for name, scores in ({CLICK: clicks} | scores_by_label(clicks, logits, values.values)).items():
                tables[name].add(scores)
            progress.report("Scoring", self.problems.rows, 0)

    def require_usable(self, where: str, rows: int) -> None:
        """Raises `InputError` if no row was scored, or if too many were rejected or hold text for a number."""
        progress.report("Scoring", 1, 1)
        if self.rejected:
            summary = f"{self.rejected:,} of the {self.rejected + rows:,} rows of {where}"
            if not rows or self.rejected > self._source.max_reject_share * (self.rejected + rows):
                raise InputError(f"In {summary}, which is too many, {self._first_problem}.")
            logger.warning("%s are left out: %s.", summary, self._first_problem)
        if not rows:
            raise InputError(f"{where} has no rows to evaluate.")
        self.problems.require_readable(where)
        self._drift.report()
        for name, count in (+self._without_parent).items():
            logger.warning(
                "%s: %s rows are positive without the label that it follows, and count as 0.",
                name,
                f"{count:,}",
            )
        if self._learned:
            logger.warning(
                "%s of the rows are no newer than the model's. If it has learned them, the metrics are too good.",
                f"{self._learned:,}",
            )

    def _count_learned(self, batch: pa.RecordBatch) -> None:
        """The rows need no time, so one that cannot be read is no error."""
        if time := self._source.time:
            with suppress(InputError):
                times = times_of(self._texts(batch, time), self._source, time)
                last = time_of(self._scorer.manifest.split["end"] - 1)
                self._learned += pc.less_equal(as_timestamps(times), last).true_count

    def _check(self, is_good: np.ndarray, problem: str, batch: pa.RecordBatch, column: str) -> np.ndarray:
        if not self._first_problem and not is_good.all():
            value = batch[column][int(is_good.argmin())].as_py()
            self._first_problem = f"{problem}: column {column!r} is {'' if value is None else value!r}"
        return is_good

    def _texts(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """Returns a column as `events` would hold it. One that this file lacks is missing in every row."""
        column = match_column(name, batch.schema.names)
        if column is None:
            return pa.nulls(len(batch), pa.string())
        texts = as_text(batch[column])
        return nulled(texts, self._source.null) if batch[column].type == pa.string() else texts
