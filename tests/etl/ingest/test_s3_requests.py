"""What ingest asks of S3 as the warehouse ages, and the settings with which tasks reach it."""

import json
import os

import pytest
from clusters import s3_server
from support import CONFIG, Project, day, logs_of, replace_run_tasks

from clickcross import jobs
from clickcross.common.paths import parse_path, write_text
from clickcross.etl.spark.s3_settings import s3_variables
from clickcross.etl.storage import delivery_lists
from clickcross.etl.storage.table import CHECKPOINT_COMMITS


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with s3_server(tmp_path, "aging") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield parse_path("s3://aging")


@pytest.mark.slow
def test_the_requests_of_a_day_and_of_an_idle_ingest_do_not_grow_with_age(bucket, tmp_path, monkeypatch):
    replace_run_tasks(monkeypatch, lambda title, work, items: list(map(work, items)))
    source = CONFIG["source"] | {"path": f"{bucket}/logs/{{date}}"}
    project = Project(
        tmp_path, source=source, warehouse=f"{bucket}/warehouse", arrival={"marker": "_SUCCESS"}
    )

    def requests_to_ingest(numbers):
        for number in numbers:
            write_text(bucket / f"logs/{day(number)}/a.csv", logs_of(number, 5).write_csv())
            write_text(bucket / f"logs/{day(number)}/_SUCCESS", "")
        # As in a new process.
        delivery_lists._read_list.cache_clear()
        before = (tmp_path / "s3.log").read_text().count("\n")
        assert jobs.ingest(project.config).files == len(numbers)
        return (tmp_path / "s3.log").read_text().splitlines()[before:]

    requests_to_ingest([0])
    young = [requests_to_ingest([1]), requests_to_ingest([])]
    requests_to_ingest(range(-59, -1, 3))
    table = jobs.load_config(project.config).open_warehouse().events
    snapshot = table.snapshot()
    # Up to the same distance from a checkpoint as before.
    for _ in range(CHECKPOINT_COMMITS - 2):
        table.commit(snapshot.schema, [], [], snapshot.record)
    old = [requests_to_ingest([2]), requests_to_ingest([])]
    for young_requests, old_requests in zip(young, old, strict=True):
        assert count(old_requests, "_SUCCESS") == count(young_requests, "_SUCCESS") <= 1
        # Two earlier months and one more day, each with a HEAD and a GET.
        assert count(old_requests, "_deliveries/") <= count(young_requests, "_deliveries/") + 6
        assert len(old_requests) <= len(young_requests) + 6 + count(old_requests, "checkpoint.parquet")


def count(requests, text):
    return sum(text in request for request in requests)


def test_tasks_get_the_drivers_s3_settings_but_none_of_its_machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "config").write_text(
        "[profile work]\nregion = eu-west-3\nmax_attempts = 7\nendpoint_url = http://127.0.0.1:1\n"
        "aws_access_key_id = own\naws_secret_access_key = own\ns3 =\n  addressing_style = virtual\n"
    )
    local = {
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_PROFILE": "work",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
        "AWS_BEARER_TOKEN_BEDROCK": "another service's secret",
    }
    for name, value in (local | {"AWS_MAX_ATTEMPTS": "2", "AWS_USE_FIPS_ENDPOINT": "false"}).items():
        monkeypatch.setenv(name, value)
    variables = s3_variables()
    assert json.loads(variables.pop("FSSPEC_S3")) == {
        "config_kwargs": {"s3": {"addressing_style": "virtual"}}
    }
    assert variables == {
        "AWS_DEFAULT_REGION": "eu-west-3",
        "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1",
        "AWS_MAX_ATTEMPTS": "2",
        "AWS_USE_FIPS_ENDPOINT": "false",
    }
