"""What a command costs apart from its rows: starting up, and the warehouse's age."""

import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.inputs import aged_warehouse
from benchmarks.speed.lines import Line, timed
from benchmarks.speed.measuring import COMMAND, measure, seconds_of

TURNS = 3
AGED_FILES = 20_000
AGE_TURNS = 5
ARCHIVE_WAIT_SECONDS = 120
EMPTY_JOB = """
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false").getOrCreate()
spark.sparkContext.parallelize([]).count()
"""


def startup(config: Path) -> Iterator[Line]:
    """Yields the lines for `run` on small logs: with the JVM's class archive, and on a machine that has none yet."""
    cache = config.with_name("cache")
    peer_env = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}

    def run(env: dict[str, str]) -> float:
        shutil.rmtree(config.with_name("warehouse"), ignore_errors=True)
        return seconds_of(partial(_quietly, [COMMAND, "run", "-c", config, "--model", "lr"], env))

    # This compiles the kernels.
    run(dict(os.environ))
    first = run(env := os.environ | {"XDG_CACHE_HOME": str(cache)})
    deadline = time.monotonic() + ARCHIVE_WAIT_SECONDS
    while any(cache.rglob("*.classes")) and time.monotonic() < deadline:
        time.sleep(0.2)
    empty_job = partial(_quietly, [sys.executable, "-c", EMPTY_JOB], peer_env)
    turns = [(run(env), seconds_of(empty_job)) for _ in range(TURNS)]
    ours, peer = map(median, zip(*turns, strict=True))
    yield timed(
        "`run` on 10,000 rows with `lr`", ours, "Spark's start and an empty job", peer, round(1 / 1.5, 2)
    )
    yield timed("the same, before there is a class archive", first, "the same", peer, None)


def age(folder: Path, seed: int) -> Iterator[Line]:
    """Yields the lines for an idle run and for one more day, in an old warehouse against a young one."""
    young = aged_warehouse.write_project(folder / "young", seed, AGE_TURNS)
    _quietly([COMMAND, "run", "-c", young])
    old = Path(shutil.copytree(young.parent, folder / "old", symlinks=True), young.name)
    measure("inputs.aged_warehouse.add_history", old, AGED_FILES)
    listings, idle, next_day = [], [], []
    for day in sorted(young.with_name("next").iterdir()):
        listings.append(measure("inputs.aged_warehouse.listing_seconds", old))
        idle.append((_cpu_seconds(old), _cpu_seconds(young)))
        for config in (old, young):
            shutil.copytree(day, config.with_name("logs") / day.name)
        next_day.append((_cpu_seconds(old), _cpu_seconds(young)))
    listing = median(listings)
    for work, turns in (("an idle `run`", idle), ("one more day", next_day)):
        ours, peer = map(median, zip(*turns, strict=True))
        title = f"{work} after {AGED_FILES:,} files, the driver's CPU time"
        notes = "", f", and {listing:.1f} s to list the files"
        line = timed(title, ours, "after 3 days", peer, 1, notes)
        yield line._replace(ratio=(peer + listing) / ours)


def _cpu_seconds(config: Path) -> float:
    """Returns the CPU time of a `run`'s own process. It does not wait for the JVM, whose work is only the new day's."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _quietly([COMMAND, "run", "-c", config])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _quietly(arguments: list[str | Path], env: dict[str, str] | None = None) -> None:
    # With pipes, this would also wait for a JVM that has inherited them.
    subprocess.run(arguments, env=env, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
