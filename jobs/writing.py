"""What every command that writes holds while it works."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clickcross.etl.spark_session import using
from clickcross.etl.warehouse import Warehouse
from clickcross.jobs.config import Config
from clickcross.train.registry import Registry

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@contextmanager
def leased(config: Config, spark: "SparkSession | None" = None, settle: bool = True) -> Iterator[Warehouse]:
    warehouse = config.open_warehouse()
    with using(spark or config.spark), warehouse.lease():
        if settle:
            Registry(warehouse.models).settle()
        yield warehouse
