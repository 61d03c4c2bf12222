"""`embeddings`: a feature's values, with the vectors that a model has learned for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError, suggestion
from clickcross.common.paths import parse_path
from clickcross.features.encoding.encoding import FORGOTTEN
from clickcross.jobs.config.schema import ConfigLike
from clickcross.jobs.scoring.outputs import FILE_SUFFIXES, file_writer_for, is_delimited
from clickcross.jobs.scoring.rows import find_bundle
from clickcross.serving.scorer import Scorer
from clickcross.train.nn.tables.embedding import EmbeddingTable

# The file is written in batches of about this many numbers.
BATCH_NUMBERS = 1 << 20


@dataclass(frozen=True)
class EmbeddingsResult:
    """The result of `embeddings`.

    Attributes:
        model_id: The model that the vectors are from.
        feature: The feature.
        rows: The number of values written.
        dim: The length of each vector.
        out: The file.
    """

    model_id: str
    feature: str
    rows: int
    dim: int
    out: Path


def embeddings(
    feature: str, out: str | Path, *, model: str | Path | None = None, config: ConfigLike = "clickcross.yaml"
) -> EmbeddingsResult:
    """Writes a feature's values and their vectors. Forgotten values are left out.

    Args:
        feature: A feature that the model embeds.
        out: A .parquet or .jsonl file, with the columns `value` and `vector`; or a .csv or .tsv file, with `value`,
            `dim_0`, `dim_1` and so on. It is written atomically.
        model: A model id or a bundle's folder; by default the champion.
        config: The config or its path. A bundle's folder needs none.

    Returns:
        The model, the file, and its shape.

    Raises:
        InputError: If there is no such model or feature, the feature's values have no vectors, or `out` is not a
            valid output.
    """
    out = parse_path(out)
    if (writer := file_writer_for(out)) is None or out.is_dir():
        raise InputError(f"--out must be a file that ends in {FILE_SUFFIXES}; not {out.name!r}.")
    scorer = Scorer(find_bundle(model, config), snapshot=False)
    table = _table_of(scorer, feature)
    size = scorer.encoding.sizes[feature]
    dim = table.weight.shape[1]

    def batch_of(start: int, stop: int) -> pa.RecordBatch:
        values = scorer.encoding.names(feature, pa.array(np.arange(start, stop, dtype=np.int32)))
        part = table.embeddings_of(table.owners[feature], slice(start, stop)).numpy()
        if is_delimited(out):
            columns = {f"dim_{index}": part[:, index] for index in range(dim)}
        else:
            columns = {"vector": pa.FixedSizeListArray.from_arrays(part.ravel(), dim)}
        batch = pa.record_batch({"value": values, **columns})
        return batch.filter(pc.invert(pc.starts_with(values, FORGOTTEN)))

    rows = 0
    step = BATCH_NUMBERS // dim + 1
    with writer(batch_of(0, 1).schema) as write:
        for start in range(0, size, step):
            write(batch := batch_of(start, min(start + step, size)))
            rows += len(batch)
    return EmbeddingsResult(scorer.manifest.id, feature, rows, dim, out)


def _table_of(scorer: Scorer, name: str) -> EmbeddingTable:
    """Returns the table that embeds the feature's ids. Raises `InputError` if they stand for no values."""
    spec = scorer.encoding.spec
    table = scorer.predictor.network.deep
    if not table.names:
        raise InputError(
            f"{scorer.manifest.id} has no embeddings, as its model is {scorer.manifest.model.name}. "
            "Train another, such as fm or wide_deep."
        )
    if name not in spec.fields:
        raise InputError(f"The model has no feature {name!r}. {suggestion(name, table.names)}")
    if name in spec.crosses or getattr(spec.features[name], "hash_buckets", None):
        raise InputError(f"{name!r} is hashed, so the model keeps no list of its values.")
    if (shape := spec.shapes[name]) in ("number", "vector"):
        raise InputError(f"{name!r} is a {shape}, so its values have no vectors of their own.")
    if name not in table.names:
        raise InputError(f"The model does not embed {name!r}. {suggestion(name, table.names)}")
    return table
