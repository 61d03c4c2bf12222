"""A warehouse with years of hourly log files behind it, made by copying one ingested day to earlier dates."""

import time
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from benchmarks.inputs.criteo_like import FIRST_DAY, chunks
from benchmarks.inputs.projects import sections
from clickcross import jobs
from clickcross.etl.ingest.deliveries import Deliveries
from clickcross.etl.ingest.plan import delivery_of, list_files
from clickcross.etl.storage.table import DataFile

FILES_A_DAY = 24
ROWS_A_FILE = 200
WINDOW_DAYS = 3


def write_project(folder: Path, seed: int, next_days: int) -> Path:
    """Writes a config and the window's logs, and the next days in the folder `next`. Returns the config's path."""
    days = WINDOW_DAYS + next_days
    for number, rows in enumerate(chunks(days * FILES_A_DAY * ROWS_A_FILE, days, seed)):
        day = (
            folder / ("logs" if number < WINDOW_DAYS else "next") / str(FIRST_DAY.date() + timedelta(number))
        )
        day.mkdir(parents=True)
        for hour in range(FILES_A_DAY):
            pq.write_table(rows.slice(hour * ROWS_A_FILE, ROWS_A_FILE), day / f"{hour:02}.parquet")
        (day / "_SUCCESS").touch()
    config = sections() | {"arrival": {"marker": "_SUCCESS"}, "model": {"name": "lr"}}
    config["source"]["path"] = "logs/{date}"
    config["train"]["window"] = f"{WINDOW_DAYS}d"
    (path := folder / "clickcross.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def add_history(path: Path, files: int) -> None:
    """Links the first day's logs and events to earlier dates, and records them as ingested.

    Ingesting them would take many minutes. Their rows keep the first day's times, so they must lie before the window.
    """
    config = jobs.load_config(path)
    warehouse = config.open_warehouse()
    events = warehouse.events.snapshot()
    record = Deliveries.of(events).model_copy(deep=True)
    first = str(FIRST_DAY.date())
    stored = [
        (file, pq.read_metadata(warehouse.events.path / file).num_rows) for file in events.files()[first]
    ]
    added = []
    for age in range(1, files // FILES_A_DAY + 1):
        day = str(FIRST_DAY.date() - timedelta(age))
        links = [
            (log, path.parent / "logs" / day / log.name) for log in (path.parent / "logs" / first).iterdir()
        ]
        for file, rows in stored:
            added.append(DataFile(file.replace(first, day), rows))
            links.append((warehouse.events.path / file, warehouse.events.path / added[-1].path))
        for source, target in links:
            target.parent.mkdir(exist_ok=True)
            target.hardlink_to(source)
    for file in list_files(config.logs, warehouse.path):
        if file.name not in record.files:
            original = record.files[file.name.replace(str(file.day), first)]
            identity = delivery_of(file, config.source).model_dump(exclude_unset=True)
            record.files[file.name] = original.model_copy(
                update=identity | {"days": {str(file.day): original.days[first]}}
            )
    record.commit(events, events.schema, added, [])


def listing_seconds(path: Path) -> float:
    """Returns the CPU time that it takes to list a project's logs."""
    config = jobs.load_config(path)
    started = time.process_time()
    list_files(config.logs, config.open_warehouse().path)
    return time.process_time() - started
