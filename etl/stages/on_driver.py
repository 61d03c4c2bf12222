"""Spares the commands beside the pipeline the start of Spark, where the warehouse is small."""

from contextlib import AbstractContextManager, nullcontext

from clickcross.etl.spark.session import is_running
from clickcross.etl.spark.tasks import without_spark
from clickcross.etl.stages.events import Events

# The driver takes this many rows through the stages in about the time that Spark and its workers need to start.
MAX_ROWS = 500_000


def on_driver_if_small(events: Events) -> AbstractContextManager[None]:
    """Returns a context in which tasks run on the driver, unless `events` has many rows or Spark runs already."""
    is_small = sum(day.rows for day in events.days.values()) <= MAX_ROWS
    return without_spark() if is_small and not is_running() else nullcontext()
