"""The same config on a Spark cluster and on S3."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import polars as pl
import psutil
import pyarrow as pa
import pytest
import s3fs
import yaml
from clusters import s3_server, spark_cluster, wait_until
from deltalake import write_deltalake
from support import BIN, CONFIG, Project, clickcross, day, logs_of, replace_run_tasks

from clickcross import jobs
from clickcross.common.errors import InputError
from clickcross.common.paths import files_under, parse_path, store_of, write_text
from clickcross.etl.ingest.sql_step import query
from clickcross.etl.spark.session import session
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.storage import write_lock
from clickcross.etl.storage.s3 import storage_options
from clickcross.etl.storage.table import open_delta

pytestmark = pytest.mark.slow

ON_LOOPBACK = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": False,
}
# Any task that is still running when a core falls free gets a second attempt. The daemon sees that one is.
SPECULATION = {
    "spark.python.daemon.module": "straggler_daemon",
    "spark.speculation": True,
    "spark.speculation.interval": "10ms",
    "spark.speculation.quantile": 0.01,
    "spark.speculation.multiplier": 0,
    "spark.speculation.minTaskRuntime": "1ms",
    "spark.speculation.efficiency.enabled": False,
}
FEATURES = CONFIG["features"] | {"ad_rate": {"type": "history", "of": "ad_id"}, "maker": {"type": "id"}}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    return tmp_path_factory.mktemp("servers")


@pytest.fixture(scope="module")
def bucket(servers):
    with s3_server(servers, "clicks") as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield parse_path("s3://clicks")


@pytest.fixture(scope="module")
def master(servers):
    with spark_cluster(servers) as url:
        yield url


def joined_project(folder, root, **sections):
    """With every stage that has tasks: the SQL step, duplicates, rejects and history."""
    for number in range(3):
        rows = logs_of(number).with_row_index("id")
        write_text(root / f"logs/{day(number)}/a.csv", pl.concat([rows, rows[:5]]).write_csv() + "junk\n")
    write_text(root / f"logs/{day(0)}/_SUCCESS", "")
    write_text(root / "ads.csv", "ad_id,maker\n" + "".join(f"ad{ad},m{ad % 7}\n" for ad in range(2000)))
    source = CONFIG["source"] | {
        "path": f"{root}/logs/{{date}}/*",
        "unique": "id",
        "tables": {"ads": f"{root}/ads.csv"},
        "sql": "SELECT * FROM logs LEFT JOIN ads USING (ad_id)",
    }
    return Project(folder, source=source, features=FEATURES, warehouse=f"{root}/warehouse", **sections)


@pytest.fixture(scope="module")
def scaled_out(bucket, master, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    logged = {
        "spark.eventLog.enabled": True,
        "spark.eventLog.dir": str(folder),
        "spark.eventLog.compress": False,
        "spark.executorEnv.SECOND_ATTEMPTS": str(folder),
    }
    sections = {"spark": {"master": master, "settings": ON_LOOPBACK | SPECULATION | logged}}
    project = joined_project(folder, bucket / "one", **sections)
    done = clickcross("run", "--json", cwd=project.folder, env={"SPARK_LOCAL_IP": "127.0.0.1"})
    assert done.returncode == 0, done.stderr
    return project, json.loads(done.stdout)


def test_the_cluster_ran_second_attempts_and_its_settings_stay_out_of_the_bundle(scaled_out):
    project, result = scaled_out
    (log,) = project.folder.glob("eventlog*/events_*")
    assert log.read_text().count('"Speculative":true') > 10
    assert "spark." not in (parse_path(result["path"]) / "model.json").read_text()


def test_a_second_attempt_touches_no_file_of_the_first(tmp_path, monkeypatch):
    project = joined_project(tmp_path, tmp_path)

    def twice(run):
        results, written = run(), project.files()
        run()
        assert project.files().items() >= written.items()
        return results

    replace_run_tasks(monkeypatch, lambda *job: twice(lambda: run_tasks(*job)))
    project.configure(**yaml.safe_load(project.config.read_text()) | {"features": CONFIG["features"]})
    assert jobs.run(project.config).ingest.rows == 6000
    rows = pa.record_batch({"_piece": [0], "_log_row": [0]})
    twice(lambda: list(query._write_result(project.warehouse, [rows])))


def test_a_cluster_and_s3_give_the_model_that_one_machine_gives(scaled_out, servers, tmp_path):
    project, result = scaled_out
    alone = jobs.run(joined_project(tmp_path, tmp_path).config)
    assert [result["ingest"][name] for name in ("rows", "rejected", "duplicates")] == [6000, 3, 15]
    assert (result["promoted"], result["rows"], result["metrics"]) == (True, alone.rows, alone.metrics)
    served = jobs.Scorer("s3://clicks/one/warehouse/models/champion")
    rows = logs_of(3).with_columns(maker=pl.lit("m1"))
    assert (served.predict(rows) == jobs.Scorer(alone.path).predict(rows)).all()
    # Either may finish none: while its Python starts, the other's second attempts can win every race.
    for worker in "ab":
        assert any("Running task" in log.read_text() for log in (servers / worker).glob("*/*/stderr"))
    assert not project.warehouse.exists()


def test_every_reader_works_on_s3_and_no_secret_is_stored(scaled_out, bucket, tmp_path):
    project, result = scaled_out
    again = jobs.run(project.config)
    assert (again.trained, again.ingest.files, jobs.status(project.config).champion) == (
        False,
        0,
        result["model_id"],
    )
    counted = jobs.sql(
        "SELECT count(*) n FROM features_decoded JOIN events USING (_file, _row)",
        warehouse=f"{bucket}/one/warehouse",
    )
    assert counted["n"].to_pylist() == [6000]
    assert jobs.show_cross("age_x_category", project.config).impressions == 6000
    write_text(bucket / "new.csv", logs_of(3, 50).with_columns(maker=pl.lit("m1")).write_csv())
    assert jobs.score("s3://clicks/new.csv", "s3://clicks/scored.csv", config=project.config).rows == 50
    assert len((bucket / "scored.csv").read_text().splitlines()) == 51
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in file.read_bytes() for file in files_under(bucket / "one/warehouse/models"))


def test_an_aws_profile_leads_to_the_tables_too(scaled_out, servers, tmp_path):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    profile = "region=us-east-1\naws_access_key_id=own\naws_secret_access_key=own\n"
    (tmp_path / "aws").write_text(f"[profile work]\n{profile}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= {
        "AWS_CONFIG_FILE": str(tmp_path / "aws"),
        "AWS_PROFILE": "work",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    # The server also plays an instance's metadata service, so its log shows a client that looks for a role.
    env |= {"AWS_METADATA_ENDPOINT": endpoint, "AWS_ENDPOINT_URL": endpoint}
    done = subprocess.run(
        [BIN / "clickcross", "status", "--json"], cwd=scaled_out[0].folder, env=env, capture_output=True
    )
    assert json.loads(done.stdout)["champion"] == scaled_out[1]["model_id"]
    assert "security-credentials" not in (servers / "s3.log").read_text()


def test_the_next_days_on_s3_with_a_delta_source(bucket, tmp_path):
    table = bucket / "two/table"
    sections = {"retention": "0s", "retrain": {"mode": "warm"}, "warehouse": f"{bucket}/two/warehouse"}
    project = Project(tmp_path, source=CONFIG["source"] | {"path": str(table)}, **sections)

    def deliver_and_run(numbers):
        for number in numbers:
            write_deltalake(
                str(table), logs_of(number).to_arrow(), mode="append", storage_options=storage_options(table)
            )
        return jobs.run(project.config)

    results = [deliver_and_run(numbers) for numbers in ([0, 1], [2], [3])]
    assert [(result.mode, result.promoted) for result in results] == [
        ("full", True),
        ("warm", True),
        ("warm", True),
    ]
    assert jobs.gc(project.config).models == [results[0].model_id]
    assert not files_under(results[0].path)
    assert jobs.rollback(project.config).champion == results[1].model_id
    assert jobs.Scorer(f"{bucket}/two/warehouse/models/champion").manifest.id == results[1].model_id
    assert open_delta(bucket / "two/warehouse/events").count() == 8000
    assert "device" in jobs.init(str(table), "clicked", time="time", config=tmp_path / "new.yaml").features


def test_spark_submit_and_a_callers_own_session(master, tmp_path):
    project = Project(tmp_path).deliver_days([0], 300)
    (tmp_path / "driver.py").write_text("""
from pyspark import SparkContext
from pyspark.sql import SparkSession
from clickcross import jobs

print(jobs.ingest().rows, SparkContext._active_spark_context.master)
SparkSession.active().stop()
own = SparkSession.builder.master("local[1]").appName("theirs").getOrCreate()
own.sparkContext.setJobGroup("their group", "")
before = dict(own.sparkContext.environment)
print(len(jobs.features(spark=own).encoded), SparkContext._active_spark_context.appName)
print(own.sparkContext.getLocalProperty("spark.jobGroup.id"), own.sparkContext.environment == before)
""")
    settings = [part for name, value in ON_LOOPBACK.items() for part in ("--conf", f"{name}={value}")]
    env = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    done = clickcross(
        "--master", master, *settings, "driver.py", cwd=tmp_path, env=env, program=BIN / "spark-submit"
    )
    said = [line for line in done.stdout.splitlines() if " INFO " not in line and " WARN " not in line]
    assert said == [f"300 {master}", "1 theirs", "their group True"], done.stderr[-3000:]
    assert len(project.table("features")) == 300


def test_executors_reach_a_store_with_its_own_certificate_and_no_log_shows_a_key(master, servers, tmp_path):
    logged = {
        "spark.eventLog.enabled": True,
        "spark.eventLog.dir": str(tmp_path),
        "spark.eventLog.compress": False,
    }
    spark = {"master": master, "settings": ON_LOOPBACK | logged}
    project = Project(tmp_path, warehouse="s3://secure/warehouse", spark=spark).deliver_days([0], 300)
    with s3_server(tmp_path, "secure", https=True) as variables:
        # The driver's path means nothing in an executor's folder. Nothing listens at the general endpoint.
        variables |= {"AWS_CA_BUNDLE": "s3.pem", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        done = clickcross(
            "ingest", "--json", cwd=project.folder, env=variables | {"SPARK_LOCAL_IP": "127.0.0.1"}
        )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] == 300
    logs = [*tmp_path.glob("eventlog*/events_*"), *servers.glob("[ab]/*/*/stderr")]
    assert len(logs) > 1 and not any(variables["AWS_SECRET_ACCESS_KEY"] in log.read_text() for log in logs)


def test_a_config_cannot_move_a_running_session(project):
    session()
    config = jobs.load_config(
        project.deliver_days([0], 50).config, ["spark.settings.spark.task.maxFailures=2"]
    )
    assert config.spark.settings == {"spark.task.maxFailures": "2"}
    with pytest.raises(InputError, match="another `spark` section"):
        jobs.ingest(config)


@pytest.fixture
def brief(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(write_lock, "TERM", timedelta(seconds=3))
    return bucket / tmp_path.name / "_lease"


def test_the_lease_on_s3_has_one_holder_at_a_time_and_outlasts_its_term(brief):
    inside, seen = [], []

    def hold(seconds):
        with write_lock.lock(brief):
            inside.append(1)
            time.sleep(seconds)
            seen.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=hold, args=(seconds,)) for seconds in (4.5, 0.1, 0.1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (seen, files_under(brief)) == ([1, 1, 1], [])


def test_a_frozen_holder_loses_the_lease_and_writes_nothing_more(brief):
    script = f"""
import os, signal
from datetime import timedelta
from clickcross.etl.storage import write_lock
from clickcross.common.paths import parse_path, write_text
write_lock.TERM = timedelta(seconds=3)
with write_lock.lock(parse_path("{brief}")):
    os.kill(os.getpid(), signal.SIGSTOP)
    write_text(parse_path("{brief.parent}/late"), "")
"""

    def claimed_at():
        (claim,) = store_of(brief).ls(str(brief), detail=True)
        return claim["LastModified"]

    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as holder:
        wait_until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
        frozen_at = claimed_at()
        with write_lock.lock(brief):
            waited = claimed_at() - frozen_at
            holder.send_signal(signal.SIGCONT)
            assert "could not be renewed in time" in holder.stderr.read()
    assert waited > write_lock.TERM
    assert not (brief.parent / "late").exists()


@pytest.mark.parametrize(
    ("warehouse", "message"),
    [
        ("gs://clicks/w", "neither a local path nor one on S3"),
        ("s3://absent/w", "no bucket s3://absent"),
        ("s3://a b/w", "no bucket s3://a b"),
        ("s3://clicks/w#1", "holds a #"),
        ("s3://clicks/w[1]", "holds a \\["),
    ],
)
def test_a_wrong_url_is_explained(bucket, project, warehouse, message):
    project.deliver_days([0], 50).configure(warehouse=warehouse)
    with pytest.raises(InputError, match=message):
        jobs.ingest(project.config)


def test_a_listing_that_fails_is_an_error_and_never_an_empty_folder(scaled_out, monkeypatch):
    project, result = scaled_out
    warehouse, listing = jobs.load_config(project.config).open_warehouse(), s3fs.S3FileSystem._lsdir

    async def failing(store, path, *arguments, **options):
        if "_delta_log" in path or "models" in path:
            raise OSError("the store is unwell")
        return await listing(store, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_lsdir", failing)
        for command in (jobs.ingest, jobs.gc):
            with pytest.raises(OSError, match="unwell"):
                command(project.config)
    assert (open_delta(warehouse.events.path).count(), jobs.models(project.config).champion) == (
        6000,
        result["model_id"],
    )
    assert jobs.Scorer(result["path"]).manifest.id == result["model_id"]
