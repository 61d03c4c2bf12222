"""Our side of each comparison, through the Python API."""

import time
from pathlib import Path

import yaml

from benchmarks.criteo_like import BUCKETS, COUNTS, CROSS_BUCKETS, CROSSES, IDS, MIN_COUNT, write_logs
from clickcross import jobs
from clickcross.features.encoding import Encoding


def prepare(folder: Path, rows: int, seed: int, crosses: bool = True) -> dict[str, float]:
    """Generates logs and ingests them."""
    folder.mkdir(parents=True)
    write_logs(folder / "logs.parquet", rows, seed=seed)
    config = {
        "source": {"path": "logs.parquet", "label": "label", "time": "time_ms"},
        "features": {name: {"type": "bucket", "buckets": BUCKETS} for name in COUNTS}
        | {name: {"type": "id", "min_count": MIN_COUNT} for name in IDS},
        "crosses": {f"{a}_x_{b}": {"of": [a, b], "buckets": CROSS_BUCKETS} for a, b in CROSSES if crosses},
        "train": {"epochs": 1, "batch_size": 4096, "device": "cpu"},
    }
    (folder / "clickcross.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return jobs.ingest(folder / "clickcross.yaml").seconds


def features(warm_up: Path, folder: Path) -> dict[str, object]:
    jobs.features(warm_up / "clickcross.yaml")
    started = time.perf_counter()
    built = jobs.features(folder / "clickcross.yaml")
    seconds = time.perf_counter() - started
    encoding = Encoding.load(folder / "warehouse" / "vocabulary" / f"encoding={built.encoding}")
    kept = sum(len(encoding.vocabularies[name]) for name in IDS)
    return {"seconds": seconds, "stages": built.seconds, "kept_values": kept}


def wide_deep(folder: Path) -> dict[str, object]:
    """Timed over the whole call: the cut, Petastorm, training, evaluation and writing the bundle."""
    import torch  # noqa: F401  (the peer is not timed for importing it either)

    started = time.perf_counter()
    result = jobs.train(folder / "clickcross.yaml", model="wide_deep")
    return {
        "rows_per_second": sum(result.rows.values()) / (time.perf_counter() - started),
        "auc": result.metrics["auc"],
        "precision": result.precision,
        "bundle": result.path,
    }


def one_pass(folder: Path, model: str, *overrides: str) -> dict[str, object]:
    """The AUC is of the holdout, before the model learns it."""
    result = jobs.train(jobs.load_config(folder / "clickcross.yaml", overrides), model=model, promote=False)
    return {"auc": result.metrics["auc"], "rows_per_second": result.rows_per_second, "bundle": result.path}
