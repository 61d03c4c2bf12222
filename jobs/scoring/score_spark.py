"""`score_spark`: scores a Spark DataFrame."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from clickcross.common.paths import children
from clickcross.etl.spark.tasks import map_in_arrow
from clickcross.jobs.config.schema import ConfigLike
from clickcross.jobs.scoring.outputs import require_no_outputs
from clickcross.jobs.scoring.rows import find_bundle
from clickcross.serving.outputs import output_names
from clickcross.serving.preparer import Preparer, Problems
from clickcross.serving.scorer import Scorer

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def score_spark(
    frame: "DataFrame", *, model: str | Path | None = None, config: ConfigLike = "clickcross.yaml"
) -> "DataFrame":
    """Adds a `p_click` column of click probabilities to a Spark DataFrame, in the frame's own session.

    The executors need clickcross installed, and access to the bundle.

    Args:
        frame: Rows with the columns in `Scorer.columns`.
        model: A model id or a bundle's folder; by default the champion.
        config: The config or its path. A bundle's folder needs none.

    Returns:
        The frame with the new column, and one named `p_NAME` for each further label; evaluated lazily.

    Raises:
        InputError: If there is no such model, or the frame lacks a column or already has `p_click`.
    """
    from pyspark.sql.types import FloatType, StructField, StructType

    bundle = Preparer(find_bundle(model, config))
    outputs = output_names(bundle.encoding.spec.labels)
    require_no_outputs(outputs, frame.columns, "The data frame")
    for column in bundle.columns:
        bundle.require(column, frame.columns, "the data frame")
    # A bundle's history tables are refreshed daily, so this keeps a worker from reusing a stale scorer.
    version = max(path.stat().st_mtime for path in children(bundle.folder, "*.json"))
    schema = StructType([*frame.schema, *(StructField(name, FloatType()) for name in outputs)])
    return map_in_arrow(frame, partial(_score_partition, bundle.folder, version), schema)


@lru_cache(maxsize=1)
def _cached_scorer(bundle: Path, version: float) -> Scorer:
    return Scorer(bundle, snapshot=False)


def _score_partition(
    bundle: Path, version: float, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    scorer = _cached_scorer(bundle, version)
    problems = Problems()
    for batch in batches:
        for name, probabilities in scorer.label_probabilities(scorer.raw(batch), problems).items():
            batch = batch.append_column(name, pa.array(probabilities))
        yield batch
    problems.require_readable("the data frame")
