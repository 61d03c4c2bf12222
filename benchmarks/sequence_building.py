"""Each row's 50 previous items: all of `clickcross features`, against a Spark SQL window with `collect_list`."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks.inputs.criteo_like import FIRST_DAY
from benchmarks.peers.spark_ml import TUNED, spark_session
from benchmarks.speed.measuring import measure
from clickcross import jobs
from clickcross.features import ragged
from clickcross.features.encoding.encoding import Encoding

DAYS = 7
ROWS_PER_USER = 200
ITEMS = 100_000
LAST = 50
WARM_UP_ROWS = 200_000
CONFIG = {
    "source": {"path": "logs", "label": "label", "time": "time_ms"},
    "features": {
        "user": {"type": "id"},
        "item": {"type": "id", "min_count": 1},
        "seen": {
            "type": "sequence",
            "of": "item",
            "by": "user",
            "events": "impressions",
            "lag": "0s",
            "last": LAST,
        },
    },
}
QUERY = f"""
    SELECT label, time_ms, user, item,
        collect_list(item) OVER (PARTITION BY user ORDER BY time_ms ROWS BETWEEN {LAST} PRECEDING AND 1 PRECEDING) seen
    FROM logs
"""


def write_project(folder: Path, rows: int, busiest_share: float) -> Path:
    """Writes a config and its logs. Their ids are integers, which suits Spark, and no two rows share a time."""
    rng = np.random.default_rng(0)
    users = rng.integers(1, 1 + rows // ROWS_PER_USER, rows, dtype=np.int32)
    logs = pa.table(
        {
            "label": (rng.random(rows) < 0.2).astype(np.int8),
            "time_ms": int(FIRST_DAY.timestamp() * 1000) + np.arange(rows) * (DAYS * 86_400_000) // rows,
            "user": np.where(rng.random(rows) < busiest_share, 0, users),
            # A log-uniform rank is Zipf's law with exponent 1.
            "item": (ITEMS ** rng.random(rows)).astype(np.int32),
        }
    )
    (folder / "logs").mkdir(parents=True)
    day_rows = -(-rows // DAYS)
    for day in range(DAYS):
        pq.write_table(logs.slice(day * day_rows, day_rows), folder / f"logs/{day}.parquet")
    (folder / "clickcross.yaml").write_text(yaml.safe_dump(CONFIG))
    return folder


def ours(*projects: Path) -> dict[str, object]:
    """Returns the seconds of `features` on the last project: counting, fitting, the tables and encoding."""
    for project in projects:
        jobs.ingest(project / "clickcross.yaml")
        started = time.perf_counter()
        built = jobs.features(project / "clickcross.yaml")
    return {"seconds": time.perf_counter() - started, "stages": built.seconds, "encoding": built.encoding}


def window(*projects: Path) -> float:
    """Returns the seconds to read the last project's logs, and write each row with its sequence to Parquet."""
    spark = spark_session(TUNED)
    for project in projects:
        started = time.perf_counter()
        spark.read.parquet(str(project / "logs")).createOrReplaceTempView("logs")
        spark.sql(QUERY).write.parquet(str(project / "window"))
    return time.perf_counter() - started


def checksums(folder: Path, time_column: str, vocabulary: np.ndarray | None = None) -> np.ndarray:
    """Returns a checksum of each row's items and their order, by time. `vocabulary` has the item of each id."""
    factors = np.random.default_rng(0).integers(1, 2**62, LAST)
    times = []
    sums = []
    for path in folder.rglob("[!_.]*.parquet"):
        for batch in pq.ParquetFile(path).iter_batches(columns=[time_column, "seen"]):
            offsets = ragged.offsets_in(batch["seen"])
            items = batch["seen"].flatten()
            items = items.to_numpy() if vocabulary is None else vocabulary[items.to_numpy()]
            sums.append(np.diff(ragged.offsets_of(items * factors[ragged.positions_of(offsets)])[offsets]))
            times.append(batch[time_column].cast(pa.int64()).to_numpy())
    return np.concatenate(sums)[np.argsort(np.concatenate(times))]


def require_agreement(project: Path, encoding_id: str, rows: int) -> None:
    """Stops the benchmark unless both sides gave every row the same sequence."""
    encoding = Encoding.load(project / f"warehouse/vocabulary/encoding={encoding_id}")
    # The tail and missing follow the kept values. Missing stands for an empty sequence, and so adds nothing.
    vocabulary = np.append(encoding.vocabularies["seen"].cast(pa.int64()), [-1, 0])
    built = checksums(project / "warehouse/features", "_time", vocabulary)
    if len(built) != rows or not np.array_equal(built, checksums(project / "window", "time_ms")):
        raise SystemExit("The two sides' sequences differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument(
        "--busiest-share", type=float, nargs="+", default=[0, 0.1], help="of one user in the rows"
    )
    options = parser.parse_args()
    for share in options.busiest_share:
        with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
            warm_up = write_project(Path(scratch, "warm-up"), WARM_UP_ROWS, share)
            project = write_project(Path(scratch, "timed"), options.rows, share)
            built = measure("sequence_building.ours", warm_up, project)
            seconds = measure("sequence_building.window", warm_up, project)
            require_agreement(project, built["encoding"], options.rows)
        print(
            f"one user in {share:.0%} of the rows: ours {built['seconds']:.1f} s, the window {seconds:.1f} s, "
            f"{seconds / built['seconds']:.1f}x"
        )


if __name__ == "__main__":
    main()
