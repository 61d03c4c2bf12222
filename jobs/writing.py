"""What every command that writes holds while it works."""

from collections.abc import Iterator
from contextlib import contextmanager

from clickcross.etl.warehouse import Warehouse
from clickcross.jobs.config import Config
from clickcross.train.registry import Registry


@contextmanager
def leased(config: Config) -> Iterator[Warehouse]:
    warehouse = config.open_warehouse()
    with warehouse.lease():
        Registry(warehouse.models).settle()
        yield warehouse
