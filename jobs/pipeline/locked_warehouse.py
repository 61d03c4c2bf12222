"""Opening the warehouse for a command that writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from clickcross.common.errors import DamagedFile
from clickcross.etl.ingest.migration import migrate_events
from clickcross.etl.spark.session import use_spark
from clickcross.etl.storage.encodings import mend_encodings
from clickcross.etl.storage.warehouse import FORMAT, Warehouse
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.automatic.encoding import current_spec
from clickcross.serving.model_registry import Registry

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@contextmanager
def locked_warehouse(
    config: Config, spark: "SparkSession | None" = None, wait: bool = True
) -> Iterator[Warehouse]:
    """Yields the warehouse under its write lock, after migrating its format and finishing what a kill left undone.

    Raises:
        LockHeld: Another command is writing, and `wait` is false.
    """
    warehouse = config.open_warehouse()
    registry = Registry(warehouse.models)
    with use_spark(spark or config.spark), warehouse.write_lock(wait):
        try:
            if warehouse.format < FORMAT:
                _migrate(warehouse, registry)
            if not registry.is_link_current():
                with warehouse.champion_lock():
                    registry.sync_link()
            mend_encodings(warehouse, partial(current_spec, config, warehouse))
            yield warehouse
        except DamagedFile as error:
            raise warehouse.with_remedy(error) from None


def _migrate(warehouse: Warehouse, registry: Registry) -> None:
    """Later formats need no work. The next commit to `events` stores its delivery lists as they are today."""
    if warehouse.format == 1:
        # Its manifests hold Spark's settings, and loading one drops them.
        for manifest in registry.manifests():
            manifest.save(registry.path / manifest.id)
        migrate_events(warehouse)
    warehouse.mark_format()
