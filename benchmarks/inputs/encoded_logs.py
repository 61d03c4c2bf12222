"""A training job on generated logs, encoded in this process, for machines that have no Spark and no Polars."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.inputs.criteo_like import MIN_COUNT, chunks
from clickcross.common.columns import FILE, LABEL, ORDER, ROW
from clickcross.common.row_groups import row_groups
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.engine.job import TrainJob
from clickcross.train.settings import ModelSettings, TrainSettings

# As in the `features` table.
ROW_GROUP_ROWS = 32_768


def encoded_job(folder: Path, rows: int, sections: Mapping[str, Any], seed: int = 0) -> TrainJob:
    """Returns a job with default settings. The last two twentieths of the rows are for validation and the holdout."""
    spec = Spec.model_validate({key: sections[key] for key in ("features", "crosses")})
    logs = pa.concat_tables(chunks(rows, 1, seed)).combine_chunks()
    raw = RawRows({name: logs[name].chunk(0) for name in logs.column_names})
    clicks = logs["label"].to_numpy().astype(np.int8)

    def fit(name: str) -> pa.Array:
        feature = spec.features[name]
        values = logs[name].drop_null()
        if separator := getattr(feature, "separator", None):
            values = pc.list_flatten(pc.split_pattern(values, separator))
        distinct, impressions = values.value_counts().flatten()
        if feature.type == "id":
            return distinct.filter(pc.greater_equal(impressions, MIN_COUNT))
        return feature.fit([pa.table({"value": distinct.cast(pa.string()), "impressions": impressions})])

    def write(part: slice) -> Path:
        orders = np.arange(rows)[part]
        path = folder / f"{part.start}.parquet"
        metadata = {FILE: pa.repeat("logs", len(orders)), ROW: orders, ORDER: orders, LABEL: clicks[part]}
        table = pa.table(metadata | encoding.encode(raw.sliced(part)).to_arrow())
        packed = {field.name: "DELTA_BINARY_PACKED" for field in table.schema if field.type == pa.int32()}
        pq.write_table(
            table, path, ROW_GROUP_ROWS, use_dictionary=[FILE], column_encoding=packed, compression="none"
        )
        return path

    with ThreadPoolExecutor() as threads:
        encoding = Encoding(spec, dict(zip(spec.features, threads.map(fit, spec.features), strict=True)))
        files = (
            slice(start, min(start + 8 * ROW_GROUP_ROWS, rows))
            for start in range(0, rows, 8 * ROW_GROUP_ROWS)
        )
        groups = row_groups(list(threads.map(write, files)))
    edges = [0, rows * 18 // 20, rows * 19 // 20, rows]
    train, validation, holdout = (Selection.of(groups, start, stop) for start, stop in pairwise(edges))
    click_share = float(clicks[: holdout.start].mean())
    return TrainJob(
        model=ModelSettings(),
        settings=TrainSettings(),
        fields=Fields.of(encoding),
        columns={name: name for name in encoding.sizes},
        train=train,
        validation=validation,
        holdout=holdout,
        epoch_rows=rows,
        base_rate=click_share,
        click_share=click_share,
        mean_weight=None,
        warm_start=None,
        out=folder,
    )
