"""The Polars script that a strong engineer would write for one machine: logs to features, Parquet to Parquet.

It makes no checks, and keeps no table of events or of counts. Run it with the folder of logs and one for its output.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.inputs.criteo_like import BUCKETS, COUNTS, CROSS_BUCKETS, CROSSES, IDS, MIN_COUNT

VOCABULARY_FILE = "vocabulary.parquet"


def fit(logs: pl.LazyFrame) -> tuple[dict[str, pl.Series], dict[str, pl.Series]]:
    """Returns each number's bucket boundaries, and each id's kept values with the most shown first."""
    counts = {name: logs.select(value=name).drop_nulls().group_by("value").len() for name in COUNTS + IDS}
    queries = [counts[name].sort("value") for name in COUNTS] + [
        counts[name].filter(pl.col("len") >= MIN_COUNT).sort("len", descending=True) for name in IDS
    ]
    found = dict(zip(counts, pl.collect_all(queries, engine="streaming"), strict=True))
    boundaries = {}
    for name in COUNTS:
        rows_up_to = found[name]["len"].cum_sum().to_numpy()
        quantiles = np.searchsorted(rows_up_to, rows_up_to[-1] * np.arange(1, BUCKETS) / BUCKETS)
        boundaries[name] = found[name]["value"].gather(np.unique(quantiles))
    return boundaries, {name: found[name]["value"] for name in IDS}


def encode(
    files: list[Path], out: Path, boundaries: dict[str, pl.Series], vocabularies: dict[str, pl.Series]
) -> None:
    """Writes a file of labels and ids for each file of the logs."""
    buckets = [pl.lit(edges).search_sorted(pl.col(name)).alias(name) for name, edges in boundaries.items()]
    ids = [
        pl.col(name).cast(pl.Enum(kept), strict=False).to_physical().cast(pl.Int32).fill_null(len(kept))
        for name, kept in vocabularies.items()
    ]
    crosses = [(pl.struct(members).hash() % CROSS_BUCKETS).alias("_x_".join(members)) for members in CROSSES]
    for file in files:
        rows = pl.read_parquet(file).select("label", *buckets, *ids).with_columns(crosses)
        rows.cast(pl.Int32).write_parquet(out / file.name, compression="snappy")


def main() -> None:
    """Prints the seconds that fitting and encoding took, as JSON."""
    logs, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True)
    files = sorted(logs.glob("*.parquet"))
    started = time.perf_counter()
    boundaries, vocabularies = fit(pl.scan_parquet(files))
    pl.DataFrame({name: kept.implode() for name, kept in vocabularies.items()}).write_parquet(
        out / VOCABULARY_FILE, compression="uncompressed"
    )
    fitted = time.perf_counter()
    encode(files, out, boundaries, vocabularies)
    print(json.dumps({"fit": fitted - started, "encode": time.perf_counter() - fitted}))


if __name__ == "__main__":
    main()
