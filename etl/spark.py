"""The embedded Spark session, and running plain functions as its tasks."""

import atexit
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from uuid import uuid4

from clickcross.etl.jars import delta_jars, find_java
from clickcross.features import progress
from clickcross.features.errors import ClickcrossError, InputError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Item = TypeVar("Item")
Result = TypeVar("Result")

SETTINGS = {
    "spark.app.name": "clickcross",
    "spark.master": "local[*]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.catalogImplementation": "in-memory",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "8",
    "spark.databricks.delta.snapshotPartitions": "1",
    # The default, INT96, reaches pyarrow as nanoseconds with no zone.
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    # Row groups are the unit of work downstream, so they must be many.
    "spark.hadoop.parquet.block.row.count.limit": "262144",
    "spark.hadoop.parquet.block.size": str(64 << 20),
    # Writes each day's file as its rows arrive, in place of sorting them all by day first.
    "spark.sql.maxConcurrentOutputFileWriters": "32",
    "spark.python.daemon.module": "clickcross.etl.spark_daemon",
    # Spark runs a task per core already.
    "spark.executorEnv.OMP_NUM_THREADS": "1",
    "spark.executorEnv.POLARS_MAX_THREADS": "1",
    # Keeps the working folder, with whatever modules it holds, off the tasks' import path.
    "spark.executorEnv.PYTHONSAFEPATH": "1",
}


@cache
def session() -> "SparkSession":
    """One session for the process: starting it and its first Delta commits take seconds."""
    from pyspark import SparkConf, SparkContext
    from pyspark.errors import PySparkRuntimeError
    from pyspark.java_gateway import launch_gateway
    from pyspark.sql import SparkSession

    if SparkContext._active_spark_context is not None:
        raise InputError("This process runs a Spark session already, and clickcross needs to start its own.")
    find_java()
    jars = delta_jars()
    progress.report("Starting Spark", 0, 1)
    scratch = Path(tempfile.mkdtemp(prefix="clickcross-spark-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    conf = SparkConf(loadDefaults=False).setAll(list(SETTINGS.items()))
    conf.set("spark.driver.extraClassPath", os.pathsep.join(map(str, jars)))
    conf.set("spark.driver.memory", f"{1 + (os.cpu_count() or 1)}g")
    conf.set("spark.driver.extraJavaOptions", "-XX:+UseParallelGC")
    conf.set("spark.local.dir", str(scratch))
    conf.set("spark.sql.warehouse.dir", str(scratch / "catalog"))
    # The JVM's log would bury ours. Its errors still arrive, as exceptions.
    with (scratch / "jvm.log").open("wb") as log:
        try:
            gateway = launch_gateway(conf, {"stdout": log, "stderr": log})
        except PySparkRuntimeError:
            said = (scratch / "jvm.log").read_text(errors="replace")[-1500:]
            raise ClickcrossError(f"Spark, which needs Java 17 or later, did not start:\n{said}") from None
    spark = SparkSession(SparkContext(conf=conf, gateway=gateway))
    progress.report("Starting Spark", 1, 1)
    return spark


def parallelism() -> int:
    return session().sparkContext.defaultParallelism


def run_tasks(title: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, in one Spark job. Only the results, which must be small, reach the driver."""
    if not items:
        return []
    context = session().sparkContext
    tasks = context.parallelize(items, min(len(items), 4 * parallelism()))
    with reporting(title):
        results = tasks.map(partial(_result_or_error, work)).collect()
    for result in results:
        if isinstance(result, ClickcrossError | OSError):
            raise result
    return results  # type: ignore[return-value]


def _result_or_error(work: Callable[[Item], Result], item: Item) -> Result | Exception:
    """Spark would wrap a raised error in pages of traceback."""
    try:
        return work(item)
    except (ClickcrossError, OSError) as error:
        return error


@contextmanager
def reporting(title: str) -> Iterator[None]:
    """Reports the share of tasks done in the block's Spark jobs, and a failure by its first cause."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    context, group, finished = session().sparkContext, uuid4().hex, threading.Event()
    tracker = context.statusTracker()

    def watch() -> None:
        while not finished.wait(0.5):
            jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(group)))
            stages = [stage for job in jobs for stage in map(tracker.getStageInfo, job.stageIds) if stage]
            done, total = (
                sum(stage.numCompletedTasks for stage in stages),
                sum(stage.numTasks for stage in stages),
            )
            progress.report(title, done, total + 1)

    context.setJobGroup(group, title)
    progress.report(title, 0, 1)
    watcher = threading.Thread(target=copy_context().run, args=(watch,), daemon=True)
    watcher.start()
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        causes = re.findall(r"^(?:Caused by: |: )?([\w.$]+(?:Error|Exception): .*)", str(error), re.MULTILINE)
        raise ClickcrossError(f"{title} failed in Spark: {causes[-1] if causes else error}") from error
    finally:
        finished.set()
        watcher.join()
    progress.report(title, 1, 1)
