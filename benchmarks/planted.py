"""Whether `crosses suggest` finds four planted crosses among 39 features, and how long it takes."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import yaml

from benchmarks.inputs.criteo_like import COUNTS, IDS, chunks
from benchmarks.inputs.projects import write_tables
from clickcross import jobs

CROSSES = [("C2", "C14"), ("C6", "C17"), ("C22", "I1"), ("C9", "C20", "C23")]


def write_project(folder: Path, rows: int, seed: int, crosses: Sequence[tuple[str, ...]]) -> Path:
    """Writes logs with these crosses planted, and returns a config that has none of them."""
    write_tables(folder / "logs.parquet", chunks(rows, 4, seed, crosses))
    features = {name: {"type": "bucket"} for name in COUNTS} | {name: {"type": "id"} for name in IDS}
    config = {"source": {"path": "logs.parquet", "label": "label", "time": "time_ms"}, "features": features}
    (folder / "clickcross.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "clickcross.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for seed, crosses in [*((seed, CROSSES) for seed in range(options.seeds)), (options.seeds, [])]:
        with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
            config = write_project(Path(scratch), options.rows, 100 + seed, crosses)
            jobs.ingest(config)
            jobs.features(config)
            started = time.perf_counter()
            command = [
                Path(sys.executable).with_name("clickcross"),
                "crosses",
                "suggest",
                "-c",
                config,
                "--json",
            ]
            found = [cross["of"] for cross in json.loads(subprocess.check_output(command))["crosses"]]
            planted_come_first = set(map(frozenset, found[: len(crosses) or None])) == set(
                map(frozenset, crosses)
            )
            result = "right" if planted_come_first else "WRONG"
            print(
                f"{len(crosses)} planted, {time.perf_counter() - started:.1f} s, {result}: {found}",
                flush=True,
            )


if __name__ == "__main__":
    main()
