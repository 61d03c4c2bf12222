"""Building features, against `polars_script.py`. The sides take turns, and must keep the same values."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.inputs.criteo_like import IDS
from benchmarks.inputs.projects import set_aside
from benchmarks.peers.polars_script import VOCABULARY_FILE
from benchmarks.speed.lines import Line, timed
from benchmarks.speed.measuring import measure, seconds_of
from clickcross.features.encoding.encoding import Encoding

# Each side's best turn counts.
TURNS = 2
FROM_LOGS = "import sys; from clickcross import jobs; jobs.ingest(sys.argv[1]); jobs.features(sys.argv[1])"


def from_logs(warm_up: Path, config: Path) -> Iterator[Line]:
    """Yields the lines for the project's whole window: in a warm JVM, and in a new process from the raw logs."""
    warm, cold, peer = [], [], []
    for _ in range(TURNS):
        built = measure("speed.ours.features", warm_up, config)
        warm.append(built["seconds"] - built["stages"]["cross_stats"])
        peer.append(sum(_run_peer(config, built["encoding"]).values()))
        measure("speed.ours.delete_warehouse", config)
        cold.append(
            seconds_of(partial(subprocess.run, [sys.executable, "-c", FROM_LOGS, config], check=True))
        )
    yield timed("count, fit and encode, in a warm JVM", min(warm), "Polars", min(peer), 1.2)
    yield timed("raw Parquet to features, with ingest and start-up", min(cold), "Polars", min(peer), 0.4)


def next_day(config: Path, window_days: int) -> Line:
    """Returns the line for the last of the project's days, which comes when the window is full."""
    oldest, *_, newest = sorted(config.with_name("logs").iterdir())
    built = measure("speed.ours.next_day", config, newest, f"train.window={window_days}d")
    with set_aside(oldest):
        peer = _run_peer(config, built["encoding"])
    return timed(
        "the next day's ingest and features for a warm start, in a warm JVM",
        built["seconds"],
        "Polars over the window",
        sum(peer.values()),
        3,
        ("", f", of which {peer['fit']:.1f} s to fit"),
    )


def _run_peer(config: Path, encoding: Path) -> dict[str, float]:
    """Returns the seconds of the script's steps, without its start-up. It must keep the values of this encoding."""
    out = config.with_name("polars")
    arguments = [sys.executable, "-m", "benchmarks.peers.polars_script", config.with_name("logs"), out]
    seconds = json.loads(subprocess.check_output(arguments))
    print("polars_script", config.parent, "->", seconds, file=sys.stderr, flush=True)
    theirs = pl.read_parquet(out / VOCABULARY_FILE)
    shutil.rmtree(out)
    ours = Encoding.load(encoding).vocabularies
    if any(not theirs[name][0].sort().equals(pl.Series(ours[name]).sort()) for name in IDS):
        raise SystemExit("The two sides kept different values, so they did not do the same work.")
    return seconds
