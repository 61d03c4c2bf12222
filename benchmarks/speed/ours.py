"""Our side of each comparison, through the Python API."""

import os
import shutil
import time
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.inputs.criteo_like import IDS
from benchmarks.inputs.projects import set_aside
from benchmarks.speed.measuring import peak_memory, seconds_of
from clickcross import jobs
from clickcross.features.encoding.encoding import Encoding


def delete_warehouse(config: Path) -> None:
    """Deletes the project's warehouse, so that the next command starts from the logs."""
    shutil.rmtree(config.with_name("warehouse"), ignore_errors=True)


def prepare(config: Path) -> None:
    """Builds the tables that training reads."""
    jobs.ingest(config)
    jobs.features(config)


def ingest(warm_up: Path, config: Path) -> float:
    """Returns the seconds that `ingest` takes, after a run on the warm-up project."""
    for project in (warm_up, config):
        delete_warehouse(project)
        seconds = seconds_of(lambda: jobs.ingest(project))  # noqa: B023
    return seconds


def features(warm_up: Path, config: Path) -> dict[str, Any]:
    """Returns the seconds that `features` takes, after a run on the warm-up project, and the values that it kept."""
    for project in (warm_up, config):
        delete_warehouse(project)
        jobs.ingest(project)
        started = time.perf_counter()
        built = jobs.features(project)
    seconds = time.perf_counter() - started
    folder = _encoding_folder(config, built.encoding)
    encoding = Encoding.load(folder)
    return {
        "seconds": seconds,
        "stages": built.seconds,
        "encoding": folder,
        "kept_values": sum(len(encoding.vocabularies[name]) for name in IDS),
    }


def next_day(config: Path, newest_log: Path, *overrides: str) -> dict[str, Any]:
    """Returns the seconds of `ingest` and `features` for the newest day, after a `run` on the days before it."""
    loaded = jobs.load_config(config, ["retrain.mode=warm", "model.name=lr", *overrides])
    delete_warehouse(config)
    with set_aside(newest_log):
        jobs.run(loaded)
    started = time.perf_counter()
    ingested = jobs.ingest(loaded)
    built = jobs.features(loaded)
    return {
        "seconds": time.perf_counter() - started,
        "stages": ingested.seconds | built.seconds,
        "encoded": built.encoded,
        "encoding": _encoding_folder(config, built.encoding),
    }


def _encoding_folder(config: Path, encoding_id: str) -> Path:
    return jobs.load_config(config).open_warehouse().encoding_folder(encoding_id)


def train(config: Path, model: str, *overrides: str) -> dict[str, Any]:
    """Trains a model. Its rows a second include Petastorm, and its AUC is of the holdout before that is learned."""
    started = time.perf_counter()
    result = jobs.train(jobs.load_config(config, overrides), model=model, promote=False)
    return {
        "rows_per_second": result.rows_per_second,
        "seconds": time.perf_counter() - started,
        "auc": result.metrics["auc"],
        "precision": result.precision,
        "bundle": result.path,
    }


def train_on_one_thread_each(config: Path, workers: int, *overrides: str) -> dict[str, Any]:
    """Trains on as many cores as workers, so that a rank's reading thread has no core of its own."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:workers])
    os.environ["OMP_NUM_THREADS"] = str(workers)
    return train(config, "wide_deep", f"train.workers={workers}", *overrides)


def stages(config: Path, *overrides: str) -> dict[str, tuple[float, int]]:
    """Returns each command's seconds and peak bytes, with the JVM already started."""
    from clickcross.etl.spark.tasks import run_tasks

    run_tasks("Starting", abs, [0, 1])
    loaded = jobs.load_config(config, overrides)
    measured = {}
    for command in (jobs.ingest, jobs.features, jobs.train):
        with peak_memory() as peak:
            seconds = seconds_of(lambda: command(loaded))  # noqa: B023
        measured[command.__name__] = seconds, peak[0]
    return measured


def stream(config: Path, batch_size: int) -> float:
    """Returns the rows a second of the shuffled stream alone."""
    from clickcross.common.row_groups import row_groups
    from clickcross.train.backends import CPU
    from clickcross.train.data.fields import Fields
    from clickcross.train.data.selection import Selection
    from clickcross.train.data.stream import Stream, StreamOptions

    loaded = jobs.load_config(config)
    table = loaded.open_warehouse().features.snapshot()
    rows = Selection.of(row_groups(chain(*table.paths(table.files()).values())))
    # The stream does not use the fields' sizes.
    fields = Fields(dict.fromkeys(loaded.fields, 0), loaded.spec.shapes)
    batches = Stream(rows, StreamOptions(fields, {name: name for name in loaded.fields}, batch_size), [0])
    CPU.prepare_for_training()
    next(iter(batches))
    return rows.rows / seconds_of(lambda: sum(map(len, batches)))
