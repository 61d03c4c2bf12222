"""Times the documented commands on small and large generated logs, through the command line and in Python.

The command line's time includes its start. Python's is that of a second call in one process, for the commands that only
read. `serve` has a benchmark of its own. `install` and `crosses pin` are left out, since they do not read the logs.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from benchmarks.inputs.criteo_like import FIRST_DAY, chunks
from benchmarks.inputs.projects import sections, write_project, write_tables
from benchmarks.serving.models import CLICKCROSS
from benchmarks.speed.measuring import seconds_of
from clickcross import jobs
from clickcross.serving.bundle import Manifest

DAY = str(FIRST_DAY.date())
CROSS = "C6_x_C17"
QUERY = "SELECT C6, avg(label) FROM events GROUP BY 1"
CHAMPION = Path("warehouse/models/champion")
ROWS_FILE = "rows.parquet"
# `explain` takes some fifty passes through the network.
EXPLAINED_SHARE = 0.01
# A small network, so that the commands that train leave time for the others.
MODEL = {"name": "wide_deep", "hidden": [64, 32]}


class Command(NamedTuple):
    """A command's arguments, and the same work in Python. Either may be absent."""

    arguments: str | None
    call: Callable[[], object] | None = None


def _explain() -> object:
    rows = pq.read_table(ROWS_FILE)
    return jobs.Scorer(CHAMPION).explain(rows[: int(len(rows) * EXPLAINED_SHARE)])


def _export() -> object:
    shutil.rmtree("export", ignore_errors=True)
    return jobs.export("export")


# These build the warehouse that the others need, so they always run.
PIPELINE = {"ingest": Command("ingest"), "features": Command("features"), "train": Command("train")}
COMMANDS = {
    "init": Command(
        "init logs --label label --time time_ms -c new.yaml --force",
        lambda: jobs.init("logs", "label", time="time_ms", config="new.yaml", force=True),
    ),
    "run": Command("run", lambda: jobs.run()),
    "status": Command("status", lambda: jobs.status()),
    "models": Command("models", lambda: jobs.models()),
    "days-arrived": Command(f"days arrived {DAY}", lambda: jobs.day_arrived(day=DAY)),
    "days-check": Command("days check", lambda: jobs.check_days()),
    "score": Command(f"score {ROWS_FILE} --out out.parquet", lambda: jobs.score(ROWS_FILE, "out.parquet")),
    "score-csv": Command("score rows.csv.gz --out out.csv", lambda: jobs.score("rows.csv.gz", "out.csv")),
    "evaluate": Command(f"evaluate {ROWS_FILE} --by C6", lambda: jobs.evaluate(ROWS_FILE, by="C6")),
    "drift": Command(f"drift {ROWS_FILE}", lambda: jobs.drift(ROWS_FILE)),
    "explain": Command(None, _explain),
    "embeddings": Command("embeddings C3 --out out.parquet", lambda: jobs.embeddings("C3", "out.parquet")),
    "export": Command("export --out export", _export),
    "sql": Command(f"sql '{QUERY}'", lambda: jobs.sql(QUERY)),
    "crosses-show": Command(f"crosses show {CROSS}", lambda: jobs.show_cross(CROSS)),
    "report": Command("report", lambda: jobs.report()),
    "crosses-suggest": Command("crosses suggest --most 2"),
    "importance": Command("importance"),
    "compare": Command("compare lr fm"),
    "tune": Command("tune --trials 2"),
    "backfill": Command(f"backfill --from {DAY} --to {DAY} --force"),
    "promote": Command("promote {other_model}"),
    "rollback": Command("rollback"),
    "days-skip": Command(f"days skip {DAY}"),
    "days-accept": Command(f"days accept {DAY}"),
    "forget": Command("forget C3 {common_id}"),
    "gc": Command("gc"),
    "demo": Command("demo demo"),
}


def measure_commands(folder: Path, rows: int, seed: int, names: list[str]) -> Iterator[str]:
    """Yields a line of the table for the pipeline's commands and then the chosen ones, on logs of this many rows."""
    write_project(folder, rows, seed, sections() | {"model": MODEL})
    for file in (ROWS_FILE, "rows.csv.gz"):
        write_tables(folder / file, chunks(rows, 1, seed + 1))
    common_id = next(chunks(1000, 1, seed))["C3"].drop_null()[0].as_py()
    with chdir(folder):
        for name, (arguments, call) in (PIPELINE | {name: COMMANDS[name] for name in names}).items():
            other_model = _copy_champion() if name == "promote" else None
            in_shell = (
                _run(arguments.format(common_id=common_id, other_model=other_model)) if arguments else "|"
            )
            in_python = _second_call(call) if call else ""
            yield f"| `{name}` | {rows:,} | {in_shell} | {in_python} |"


def _copy_champion() -> str:
    """Stores the champion again under another id, and returns that."""
    manifest = Manifest.load(CHAMPION)
    manifest.id += "-copy"
    manifest.save(shutil.copytree(CHAMPION, CHAMPION.with_name(manifest.id)))
    return manifest.id


def _run(arguments: str) -> str:
    """Returns the cells of a command's seconds, and of its exit code."""
    started = time.perf_counter()
    done = subprocess.run([*CLICKCROSS, *shlex.split(arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        print(f"{arguments}: {done.stderr[-1000:]}", file=sys.stderr)
    return f"{seconds:.2f} s | {done.returncode}"


def _second_call(call: Callable[[], object]) -> str:
    call()
    return f"{seconds_of(call):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 300_000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=list(COMMANDS), default=list(COMMANDS))
    options = parser.parse_args()
    print("| command | rows | command line | exit code | Python |\n|---|---|---|---|---|")
    for rows in options.rows:
        # The demo makes its own logs.
        names = [name for name in options.only if name != "demo" or rows == options.rows[0]]
        with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
            for line in measure_commands(Path(scratch), rows, options.seed, names):
                print(line, flush=True)


if __name__ == "__main__":
    main()
