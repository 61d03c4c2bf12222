"""The peers of `ingest` and `features`: Spark's own read and Delta write, and the same features in Spark ML."""

import os
import sys
import time
from pathlib import Path

from pyspark.ml import PipelineModel
from pyspark.ml.feature import QuantileDiscretizer, StringIndexerModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as f

from benchmarks.inputs.criteo_like import BUCKETS, COUNTS, CROSS_BUCKETS, CROSSES, IDS, MIN_COUNT
from clickcross.etl.spark.jars import delta_library
from clickcross.etl.spark.table_sessions import DELTA_SETTINGS

# What makes Spark ML faster than its defaults do.
TUNED = {
    "spark.sql.shuffle.partitions": 2 * (os.cpu_count() or 1),
    "spark.databricks.delta.stats.collect": False,
    "spark.sql.maxConcurrentOutputFileWriters": 32,
}


def ingest(warm_up: Path, logs: Path, out: Path) -> float:
    """Returns the seconds to read the logs and write them to Delta, after a run on the warm-up logs."""
    spark = spark_session({})
    for folder in (warm_up, logs):
        started = time.perf_counter()
        read_logs(spark, folder).write.format("delta").partitionBy("dt").save(str(out / folder.parent.name))
    return time.perf_counter() - started


def features(warm_up: Path, events: Path, out: Path) -> dict[str, float]:
    """Returns the seconds to encode `events` with Spark ML, after a warm-up, and the values that it kept."""
    spark = spark_session(TUNED)
    for folder in (warm_up, events):
        started = time.perf_counter()
        encoded, sizes = _encoded(spark, spark.read.format("delta").load(str(folder)))
        encoded.write.format("delta").partitionBy("dt").mode("overwrite").save(str(out))
    return {"seconds": time.perf_counter() - started, "kept_values": sum(sizes[name] - 1 for name in IDS)}


def features_of_logs(logs: Path, out: Path) -> dict[str, int]:
    """Encodes the logs straight to Parquet for Petastorm. Returns each field's number of ids."""
    spark = spark_session(TUNED | {"spark.hadoop.parquet.block.row.count.limit": 32_768})
    encoded, sizes = _encoded(
        spark, read_logs(spark, logs).withColumnsRenamed({"label": "_label", "time_ms": "_time"})
    )
    encoded.drop("dt").withColumnsRenamed({"_label": "label", "_time": "time_ms"}).write.parquet(str(out))
    return sizes


def read_logs(spark: SparkSession, logs: Path) -> DataFrame:
    """Returns the logs with a column for their day."""
    rows = (
        spark.read.csv(str(logs), header=True) if any(logs.glob("*.csv*")) else spark.read.parquet(str(logs))
    )
    return rows.withColumn("dt", f.to_date(f.timestamp_millis(f.col("time_ms").cast("long"))))


def spark_session(tuning: dict[str, object]) -> SparkSession:
    """Returns a session with delta-spark and ample memory, under these further settings."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = (
        DELTA_SETTINGS
        | tuning
        | {
            "spark.driver.memory": "10g",
            "spark.driver.maxResultSize": "0",
            "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
            "spark.driver.extraClassPath": ":".join(map(str, delta_library().fetch())),
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
            "spark.log.level": "ERROR",
        }
    )
    return SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()


def _encoded(spark: SparkSession, rows: DataFrame) -> tuple[DataFrame, dict[str, int]]:
    rows = rows.withColumns({name: f.col(name).cast("double") for name in COUNTS})
    buckets = QuantileDiscretizer(
        inputCols=COUNTS,
        outputCols=[f"{name}_id" for name in COUNTS],
        numBuckets=BUCKETS,
        handleInvalid="keep",
    ).fit(rows.select(COUNTS))
    vocabularies = _vocabularies(rows)
    indexer = _indexer(spark, vocabularies)
    encoded = PipelineModel([buckets, indexer]).transform(rows)
    ids = [f.coalesce(f"{name}_id", f.lit(BUCKETS)).cast("int").alias(name) for name in COUNTS]
    ids += [f.col(f"{name}_id").cast("int").alias(name) for name in IDS]
    crosses = {f"{a}_x_{b}": f.pmod(f.hash(a, b), f.lit(CROSS_BUCKETS)) for a, b in CROSSES}
    sizes = dict.fromkeys(COUNTS, BUCKETS + 1) | {
        name: len(values) + 1 for name, values in zip(IDS, vocabularies, strict=True)
    }
    return encoded.select("dt", "_label", "_time", *ids).withColumns(crosses), sizes | dict.fromkeys(
        crosses, CROSS_BUCKETS
    )


def _vocabularies(rows: DataFrame) -> list[list[str]]:
    """StringIndexer.fit has no minimum count, so one aggregation over all the columns finds the kept values."""
    counts = rows.select(f.posexplode(f.array(*IDS))).where("col is not null").groupBy("pos", "col").count()
    kept = counts.where(f.col("count") >= MIN_COUNT).toArrow()
    kept = kept.sort_by([("count", "descending"), ("col", "ascending")]).to_pandas()
    return [kept["col"][kept["pos"] == position].tolist() for position in range(len(IDS))]


def _indexer(spark: SparkSession, vocabularies: list[list[str]]) -> StringIndexerModel:
    """`from_arrays_of_labels` would send each label to the JVM in a call of its own, which takes minutes."""
    jvm = spark.sparkContext._jvm
    labels = spark.sparkContext._gateway.new_array(jvm.java.lang.String, len(vocabularies), 0)
    for position, values in enumerate(vocabularies):
        labels[position] = jvm.org.apache.commons.lang3.StringUtils.split(",".join(values), ",")
    model = StringIndexerModel(jvm.org.apache.spark.ml.feature.StringIndexerModel(labels))
    return model.setInputCols(IDS).setOutputCols([f"{name}_id" for name in IDS]).setHandleInvalid("keep")
