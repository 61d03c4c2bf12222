"""What the tests share: small projects, readers of tables, and the command line."""

import os
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from datetime import date, timedelta
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import yaml
from deltalake import DeltaTable

from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.python_values import column_of
from clickcross.features.stats.counts import UnreadableTexts, count_feature, merged_shards
from clickcross.jobs.onboarding.demo_logs import AdNetwork

CHECKOUT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
FIRST_DAY = date(2026, 3, 2)
NETWORK = AdNetwork()
# On logs this small, a JVM would spend more on optimizing and verifying Spark's classes than on running them.
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"

CONFIG = {
    "source": {"path": "logs", "label": "clicked", "time": "time"},
    "features": {
        "user_id": {"type": "id", "min_count": 3},
        "ad_id": {"type": "id", "top_k": 100},
        **{name: {"type": "id"} for name in ("age", "category", "device", "slot")},
        "price": {"type": "bucket", "buckets": 8},
    },
    "crosses": {
        "age_x_category": {"of": ["age", "category"], "buckets": 1024},
        "device_x_slot": {"of": ["device", "slot"], "buckets": 1024},
        "ad_x_price_x_age": {"of": ["ad_id", "price", "age"], "buckets": 1000},
    },
    "model": {"name": "lr", "hidden": [16, 8], "embedding_dim": 4},
    "train": {"epochs": 2},
}
# So many linear weights that ranks shard them.
SHARDED_CROSSES = CONFIG["crosses"] | {"device_x_slot": {"of": ["device", "slot"], "buckets": 300_000}}


def day(number):
    return str(FIRST_DAY + timedelta(number))


def logs_of(number, rows=2000):
    return NETWORK.day(FIRST_DAY + timedelta(number), rows)[0]


class Project:
    def __init__(self, folder, **sections):
        self.folder, self.config = folder, folder / "clickcross.yaml"
        self.warehouse = folder / "warehouse"
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self.configure(**sections)

    def configure(self, **sections):
        self.config.write_text(yaml.safe_dump(CONFIG | sections, sort_keys=False), encoding="utf-8")

    def deliver(self, name, rows):
        path = self.folder / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(rows, str):
            path.write_text(rows, encoding="utf-8")
        elif name.endswith(".parquet"):
            rows.write_parquet(path)
        else:
            rows.write_csv(path)
        return path

    def deliver_days(self, numbers, rows=2000):
        for number in numbers:
            self.deliver(f"{day(number)}.csv", logs_of(number, rows))
        return self

    def table(self, name):
        rows = pl.DataFrame(DeltaTable(self.warehouse / name).to_pyarrow_table(engine="datafusion"))
        return rows.sort("_file", "_row") if "_row" in rows.columns else rows.sort(rows.columns)

    def files(self):
        """Every file in the warehouse, with the time that it was written."""
        paths = (
            path for path in self.warehouse.rglob("*") if path.is_file() and not path.name.endswith("_lease")
        )
        return {path: path.stat().st_mtime_ns for path in paths}


def released_project(folder, release):
    """A project as that release stored it. Its logs are archived."""
    project = Project(folder)
    with tarfile.open(CHECKOUT / f"tests/releases/{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return project


def code_blocks(page):
    """The language and the text of each code block in a page of the docs."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (CHECKOUT / page).read_text(), re.DOTALL | re.MULTILINE)


def raw_of(columns, times=None):
    return RawRows({name: column_of(values) for name, values in columns.items()}, times and pa.array(times))


def fitted(spec, columns, labels=None, times=None):
    """An encoding fitted in memory."""
    spec, raw = Spec.model_validate(spec), raw_of(columns, times)
    clicks = np.zeros(raw.rows, np.int8) if labels is None else np.array(labels, np.int8)

    def counts_of(name):
        unreadable = UnreadableTexts()
        yield from map(unreadable.drop_from, merged_shards(count_feature(spec, name, raw, clicks)))
        unreadable.require_few(spec.features[name].expected, raw.rows, name)

    def vocabulary_of(name):
        sharing = spec.sharing(name)
        return spec.features[sharing[0]].fit(merged_shards(chain(*map(counts_of, sharing))))

    return Encoding(spec, {name: vocabulary_of(name) for name in spec.features})


def encoded(encoding, columns, times=None):
    """Each field as a list. A bag's row is a list of (id, weight)."""
    fields = replace(encoding.encode(raw_of(columns, times)), unweighted=()).to_arrow()
    return {
        name: [
            [tuple(item.values()) for item in row] if isinstance(row, list) else row for row in field.tolist()
        ]
        for name, field in fields.items()
    }


def replace_run_tasks(monkeypatch, replacement):
    """In every module that starts Spark tasks."""
    for name, module in list(sys.modules.items()):
        if name.startswith("clickcross.") and "run_tasks" in vars(module):
            monkeypatch.setattr(module, "run_tasks", replacement)


def clickcross(*arguments, cwd, env=None, program=BIN / "clickcross"):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True)


def listening_addresses(process):
    """Where a process and its descendants accept connections right now."""
    found = set()
    for member in [process, *process.children(recursive=True)]:
        try:
            sockets = member.net_connections("inet")
        except psutil.Error:
            continue
        found |= {
            connection.laddr.ip.removeprefix("::ffff:") for connection in sockets if not connection.raddr
        }
    return found
