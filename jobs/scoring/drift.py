"""`drift`: whether some rows look like those that a model was trained on. They need no labels."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from clickcross.common import progress
from clickcross.common.errors import InputError
from clickcross.common.threads import prefetched
from clickcross.jobs.config.schema import ConfigLike
from clickcross.jobs.scoring.file_drift import FileDrift
from clickcross.jobs.scoring.inputs import raise_on_malformed, with_absent_columns
from clickcross.jobs.scoring.rows import find_bundle, open_rows
from clickcross.serving.drift.report import DEFAULT_THRESHOLD, DriftReport
from clickcross.serving.preparer import Preparer, Problems

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class DriftResult(DriftReport):
    """The result of `drift`.

    Attributes:
        model_id: The model that the rows were compared with.
        threshold: The distance past which a feature is flagged.
        seconds: The time taken, by stage.
    """

    model_id: str
    threshold: float
    seconds: dict[str, float]


def drift(
    file: str | Path,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    model: str | Path | None = None,
    config: ConfigLike = "clickcross.yaml",
    table: bool = False,
    sql: bool | None = None,
    spark: "SparkSession | None" = None,
) -> DriftResult:
    """Compares each feature's values in some rows with those in training. It reads the rows as `score` does.

    Args:
        file: A file, folder, glob or Delta table; or, with `table`, the name of a table in Spark's catalog.
        threshold: The distance past which a feature is flagged, between 0 and 1.
        model: A model id, or the folder of a bundle or an export; by default the champion.
        config: The config or its path. A folder needs none, unless the SQL step reads side tables.
        table: Whether `file` names a table in Spark's catalog.
        sql: Whether to run the model's SQL step first. By default it runs if the rows lack a column of the model.
        spark: The session to use if Spark is needed; by default one is started.

    Returns:
        Each feature's shares and distance. `flagged` names those that are past the threshold.

    Raises:
        InputError: If there is no such model, or the input has no rows, lacks a column or has a malformed row.
    """
    if not 0 < threshold < 1:
        raise InputError(f"The threshold must be between 0 and 1, and is {threshold}.")
    seconds: dict[str, float] = {}
    with progress.timed(seconds, "drift"):
        preparer = Preparer(find_bundle(model, config))
        file_drift = FileDrift(preparer, threshold)
        problems = Problems()
        with open_rows(file, preparer, config, table, sql, spark) as rows:
            results = rows.query_results(sql)
            for log in rows.logs if results is None else chain.from_iterable(results):
                completed = with_absent_columns(log, preparer)
                for batch, _ in prefetched(completed.numbered(raise_on_malformed(log.path))):
                    for _ in preparer.checked(file_drift.raw_rows(completed, batch), problems):
                        progress.report("Reading", problems.rows, 0)
        progress.report("Reading", 1, 1)
        if not problems.rows:
            raise InputError(f"{file} has no rows to compare.")
        report = file_drift.report(warn_of_features=False)
    return DriftResult(**vars(report), model_id=preparer.manifest.id, threshold=threshold, seconds=seconds)
