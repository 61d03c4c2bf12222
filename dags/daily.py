"""The daily Airflow DAG: ingest, features, train. docs/airflow.md says how to deploy it."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, CronTriggerTimetable, task
from airflow.sdk.exceptions import AirflowFailException

CONFIG = os.environ.get("CLICKCROSS_CONFIG", "clickcross.yaml")
COMMAND = os.environ.get("CLICKCROSS_COMMAND", str(Path(sys.executable).with_name("clickcross")))
SCHEDULE = os.environ.get("CLICKCROSS_SCHEDULE", "0 2 * * *")


def run_stage(stage: str) -> dict[str, Any]:
    done = subprocess.run([COMMAND, stage, "--config", CONFIG, "--json"], stdout=subprocess.PIPE, text=True)
    if done.returncode in (2, 3):
        # Bad input, or a stop that needs a person: a retry would only repeat it.
        raise AirflowFailException(f"clickcross {stage}: {done.stdout.strip()}")
    done.check_returncode()
    return json.loads(done.stdout)


with DAG(
    "clickcross_daily",
    schedule=CronTriggerTimetable(SCHEDULE, timezone="UTC"),
    start_date=datetime(2020, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
) as dag:
    ingest, features, train = (
        task(task_id=stage)(run_stage)(stage) for stage in ("ingest", "features", "train")
    )
    ingest >> features >> train
