"""The generated projects that the comparisons share. Each is built when first asked for, and never timed."""

import gzip
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, date, datetime
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq
import yaml

from benchmarks.inputs.criteo_like import (
    BUCKETS,
    CARDINALITIES,
    COUNTS,
    CROSS_BUCKETS,
    CROSSES,
    IDS,
    MIN_COUNT,
    chunks,
)

WARM_UP_ROWS = 20_000
HUGE_IDS = [name for name, values in zip(IDS, CARDINALITIES, strict=True) if values > 1_000_000]


def sections(crosses: bool = True, **id_options: int) -> dict[str, Any]:
    """Returns the config of the Criteo-like logs."""
    return {
        "source": {"path": "logs", "label": "label", "time": "time_ms"},
        "features": {name: {"type": "bucket", "buckets": BUCKETS} for name in COUNTS}
        | {name: {"type": "id", "min_count": MIN_COUNT, **id_options} for name in IDS},
        "crosses": {f"{a}_x_{b}": {"of": [a, b], "buckets": CROSS_BUCKETS} for a, b in CROSSES if crosses},
        "train": {"epochs": 1, "batch_size": 4096, "device": "cpu"},
    }


def with_table_of(rows: int) -> dict[str, Any]:
    """Returns a config that hashes the five huge ids, so that the embedding table has about this many rows."""
    config = sections()
    hashed = {"type": "id", "hash_buckets": (rows - 100_000) // len(HUGE_IDS)}
    return config | {"features": config["features"] | dict.fromkeys(HUGE_IDS, hashed)}


def write_project(
    folder: Path,
    rows: int,
    seed: int,
    config: dict[str, Any] | None = None,
    days: int = 4,
    suffix: str = "parquet",
) -> Path:
    """Writes a log file for each day and a config, unless they exist. Returns the config's path."""
    path = folder / "clickcross.yaml"
    if not path.exists():
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        for day, of_day in groupby(chunks(rows, days, seed), _day_of):
            write_tables(folder / "logs" / f"{day}.{suffix}", of_day)
        path.write_text(yaml.safe_dump(config or sections(), sort_keys=False))
    return path


def write_tables(path: Path, tables: Iterator[pa.Table]) -> None:
    """Writes the tables to one file: Parquet, or else gzipped CSV."""
    first = next(tables)
    with ExitStack() as stack:
        if path.suffix == ".parquet":
            writer = pq.ParquetWriter(path, first.schema)
        else:
            file = stack.enter_context(gzip.open(path, "wb", compresslevel=3))
            writer = csv.CSVWriter(file, first.schema, write_options=csv.WriteOptions(quoting_style="none"))
        stack.enter_context(writer)
        for table in chain([first], tables):
            writer.write_table(table)


@contextmanager
def set_aside(log: Path) -> Iterator[None]:
    """Keeps a log file out of its project within the block."""
    aside = log.rename(log.parents[1] / log.name)
    yield
    aside.rename(log)


def _day_of(chunk: pa.Table) -> date:
    return datetime.fromtimestamp(chunk["time_ms"][0].as_py() / 1000, UTC).date()
