"""The Spark sessions that read users' tables: one with their catalog, and one with delta-spark."""

from functools import cache
from typing import TYPE_CHECKING

from clickcross.etl.spark.jars import delta_library, s3_library
from clickcross.etl.spark.s3_settings import s3_endpoint
from clickcross.etl.spark.session import require_library, session, started_by_clickcross

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

DELTA_SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",
}
HIVE_SETTINGS = {"spark.sql.catalogImplementation": "hive"}


def catalog_session(location: str = "") -> SparkSession:
    """Returns a session that sees the user's catalog and can read files at `location`.

    This is the caller's session if there is one, and otherwise one on the metastore in Spark's settings.
    """
    _enable_s3(location)
    spark = session()
    return (
        _sibling_session(spark.sparkContext, *HIVE_SETTINGS.items())
        if started_by_clickcross(spark)
        else spark
    )


def delta_session(location: str = "") -> SparkSession:
    """Returns a session with delta-spark that can read files at `location`."""
    _enable_s3(location)
    require_library(delta_library())
    return _sibling_session(session().sparkContext, *DELTA_SETTINGS.items())


def _enable_s3(location: str) -> None:
    """Sets up Hadoop's S3 client if `location` is on S3."""
    if location.startswith(("s3://", "s3a://")):
        require_library(s3_library())
        hadoop = session().sparkContext._jsc.hadoopConfiguration()
        hadoop.setIfUnset("fs.s3.impl", s3_library().java_class)
        if endpoint := s3_endpoint():
            hadoop.setIfUnset("fs.s3a.endpoint", endpoint)
            hadoop.setBoolean("fs.s3a.path.style.access", True)


@cache
def _sibling_session(context: SparkContext, *settings: tuple[str, str]) -> SparkSession:
    """Returns another session on the same context, with different static settings.

    A session reads its catalog and extensions from the context once, when it is created. So the settings are
    applied only for that moment, and other sessions do not get them.
    """
    from pyspark.sql import SparkSession

    conf = context._jsc.sc().conf()
    jvm = context._jvm
    assert jvm
    previous = {name: conf.get(name, None) for name, _ in settings}
    try:
        for name, value in settings:
            conf.set(name, value)
        sibling = jvm.org.apache.spark.sql.classic.SparkSession(context._jsc.sc())
        sibling.sessionState()
    finally:
        for name, value in previous.items():
            if value is None:
                conf.remove(name)
            else:
                conf.set(name, value)
    return SparkSession(context, sibling)
