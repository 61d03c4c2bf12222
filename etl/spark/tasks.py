"""Runs plain functions as Spark tasks."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from clickcross.common import progress
from clickcross.common.errors import ClickcrossError
from clickcross.common.row_groups import RowGroup
from clickcross.etl.spark.daemon import ARROW_ONLY
from clickcross.etl.spark.s3_settings import s3_variables, with_certificates
from clickcross.etl.spark.session import explain_spark_errors, spark_context

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


TASK_ENVIRONMENT = {
    # Spark already runs one task per core.
    "OMP_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    # Keeps the working folder, with whatever modules it holds, off the tasks' import path.
    "PYTHONSAFEPATH": "1",
    ARROW_ONLY: "1",
    # By default glibc and Arrow hand each freed array back to the system, and the next batch faults it in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MIMALLOC_PURGE_DELAY": "5000",
}
JOB_PROPERTIES = ("spark.jobGroup.id", "spark.job.description", "spark.job.interruptOnCancel")
CLUSTER_TASKS = 2000
RETRY_SECONDS = 0.5
# Up to this many rows are read on the driver, which saves a Spark job.
DRIVER_ROWS = 8_000_000

_is_spark_off = ContextVar("is_spark_off", default=False)


def parallelism() -> int:
    """Returns the most tasks to split a job into. It is fixed on a cluster, whose executors may still be starting."""
    if _is_spark_off.get():
        return 1
    context = spark_context()
    return 8 * context.defaultParallelism if str(context.master).startswith("local") else CLUSTER_TASKS


def run_tasks[Item, Result](
    title: str, work: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Calls `work` on each item in one Spark job, and returns the results in order.

    The results go to the driver, so they must be small. A task may run twice, even concurrently, so `work` must
    write to unique file names and return them.

    Raises:
        ClickcrossError: The first one that `work` raised, or one that names the cause of a failure in Spark.
    """
    if not items or _is_spark_off.get():
        return list(map(work, items))
    context = spark_context()
    errors = context.accumulator(list[Exception](), _ListAccumulator())  # type: ignore[arg-type]
    try:
        with spark_job_group(title, has_failed=lambda: bool(errors.value)):
            tasks = context.parallelize(items, min(len(items), parallelism()))
            results = tasks.mapPartitions(with_certificates(partial(_run_partition, work, errors))).collect()
    except ClickcrossError:
        if not errors.value:
            raise
    if errors.value:
        raise errors.value[0]
    if len(results) != len(items):
        raise ClickcrossError(f"{title} failed in Spark: {len(results)} of {len(items)} tasks came back.")
    return results


def map_row_groups[Result](
    title: str, work: Callable[[RowGroup], Result], groups: Sequence[RowGroup]
) -> list[Result]:
    """Calls `work` on each row group: on the driver if the groups hold few rows, and otherwise in Spark tasks."""
    return list(map(work, groups)) if fit_on_driver(groups) else run_tasks(title, work, groups)


def fit_on_driver(groups: Iterable[RowGroup]) -> bool:
    """Returns whether the row groups are small enough to read on the driver."""
    return _is_spark_off.get() or sum(group.rows for group in groups) <= DRIVER_ROWS


@contextmanager
def without_spark() -> Iterator[None]:
    """Within it, tasks run on the driver, one at a time, however many rows they have."""
    token = _is_spark_off.set(True)
    try:
        yield
    finally:
        _is_spark_off.reset(token)


def map_in_arrow(frame: DataFrame, work: Callable[[Iterable[Any]], Iterator[Any]], schema: Any) -> DataFrame:
    """Calls `DataFrame.mapInArrow`, which by itself reads a dot in a column name as a nested field."""
    names = frame.columns
    numbered = frame.toDF(*(f"c{index}" for index in range(len(names))))
    work = with_certificates(work)
    with _task_variables(s3_variables()):
        return numbered.mapInArrow(
            lambda batches: work(batch.rename_columns(names) for batch in batches), schema
        )


@contextmanager
def _task_variables(variables: dict[str, str]) -> Iterator[None]:
    """Gives environment variables to the tasks that the block defines. Those in Spark's settings win."""
    from pyspark import SparkContext

    # A session of Spark Connect has no context.
    if (context := SparkContext._active_spark_context) is None:
        yield
        return
    environment = context.environment
    context.environment = variables | environment
    try:
        yield
    finally:
        context.environment = environment


class _ListAccumulator:
    """An `AccumulatorParam` that concatenates lists."""

    def zero(self, _: list[Exception]) -> list[Exception]:
        return []

    def addInPlace(self, errors: list[Exception], more: list[Exception]) -> list[Exception]:
        return errors + more


def _run_partition[Item, Result](
    work: Callable[[Item], Result], errors: Any, items: Iterable[Item]
) -> Iterator[Result]:
    """Yields each item's result. A `ClickcrossError` would recur, so it goes to the driver with no retry."""
    from pyspark import TaskContext

    # Spark retries immediately, so back off in case the object store is throttling.
    if (task := TaskContext.get()) and task.attemptNumber():
        time.sleep(RETRY_SECONDS * task.attemptNumber())
    try:
        yield from map(work, items)
    except ClickcrossError as error:
        errors.add([error])


@contextmanager
def spark_job_group(title: str, has_failed: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Runs the block's Spark jobs as one job group, and reports their progress.

    Tasks get `TASK_ENVIRONMENT`. The context's environment and job properties are restored afterwards.

    Args:
        title: The name of the work, for the progress bar and for errors.
        has_failed: Polled while the jobs run; they are cancelled once it returns true.
    """
    context = spark_context()
    group = uuid4().hex
    finished = threading.Event()
    tracker = context.statusTracker()

    def watch() -> None:
        while not finished.wait(0.5):
            if has_failed():
                context.cancelJobGroup(group)
            jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(group)))
            stages = [stage for job in jobs for stage in map(tracker.getStageInfo, job.stageIds) if stage]
            done = sum(stage.numCompletedTasks for stage in stages)
            total = sum(stage.numTasks for stage in stages)
            progress.report(title, done, total + 1)

    properties = {name: context.getLocalProperty(name) for name in JOB_PROPERTIES}
    context.setJobGroup(group, title)
    progress.report(title, 0, 1)
    watcher = threading.Thread(target=copy_context().run, args=(watch,), daemon=True)
    watcher.start()
    try:
        with explain_spark_errors(title), _task_variables(TASK_ENVIRONMENT | s3_variables()):
            yield
    finally:
        finished.set()
        watcher.join()
        for name, value in properties.items():
            context.setLocalProperty(name, value)  # type: ignore[arg-type]
    progress.report(title, 1, 1)
