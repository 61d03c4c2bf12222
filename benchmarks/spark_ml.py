"""The peer of `clickcross features`: the same grouping, buckets and crosses in Spark ML, Delta to Delta."""

import os
import time
from pathlib import Path

from pyspark.ml import PipelineModel
from pyspark.ml.feature import QuantileDiscretizer, StringIndexerModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as f

from benchmarks.criteo_like import BUCKETS, COUNTS, CROSS_BUCKETS, CROSSES, IDS, MIN_COUNT
from clickcross.etl.jars import delta_jars


def features(warm_up: Path, events: Path, out: Path) -> dict[str, float]:
    spark = _session()
    _build(spark, warm_up, out / "warm-up")
    started = time.perf_counter()
    kept = _build(spark, events, out / "features")
    return {"seconds": time.perf_counter() - started, "kept_values": kept}


def _session() -> SparkSession:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.memory": "10g",
        "spark.driver.maxResultSize": "0",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.driver.extraClassPath": os.pathsep.join(map(str, delta_jars())),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.shuffle.partitions": 2 * (os.cpu_count() or 1),
        "spark.databricks.delta.snapshotPartitions": 1,
        "spark.databricks.delta.stats.collect": False,
        "spark.sql.maxConcurrentOutputFileWriters": 32,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "ERROR",
    }
    return SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()


def _build(spark: SparkSession, events: Path, out: Path) -> int:
    rows = spark.read.format("delta").load(str(events))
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
    encoded = encoded.select("dt", "_label", "_time", *ids).withColumns(crosses)
    encoded.write.format("delta").partitionBy("dt").mode("overwrite").save(str(out))
    return sum(map(len, vocabularies))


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
