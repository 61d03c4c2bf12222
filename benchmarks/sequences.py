"""What sequences gain on real logs that are split by time, beside DeepCTR-Torch's DIN. Prints Markdown tables."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from benchmarks.inputs import real_sets
from benchmarks.inputs.real_sets import RealSet
from benchmarks.peers import deepctr_din
from benchmarks.speed.lines import HEADER, rated
from clickcross import jobs
from clickcross.jobs.config.schema import Config

SEQUENCE = "clicked"
HOLDOUT_SHARE = 0.1
# MovieLens has 1,040 days, most with a few hundred rows. Its clock runs this many times as fast, which keeps the order.
MOVIELENS_SPEEDUP = 30
# Enough for all the days of both sets.
DAYS = 40
SPEED_TARGET = 3
SETTINGS = {
    # Counts are a user's history too, and the peer would not get them.
    "auto": {"crosses": 0, "counts": 0},
    "holdout": {"clicks": 10**9, "max_share": HOLDOUT_SHARE},
    "train.window": f"{DAYS}d",
    # Volumes vary a hundredfold, and no day may be left out.
    "checks": {
        "min_hours_share": 0,
        "max_volume_ratio": 1e9,
        "max_click_rate_ratio": 1e9,
        "max_missing_rise": 1,
    },
}


class Logs(NamedTuple):
    """A data set whose `train` has all its rows in order of time; and the candidate's ids, which the sequence lists."""

    rows: RealSet
    item: str
    side: str


def movielens(data: Path) -> Logs:
    rows = pl.concat(
        pl.read_csv(data / f"movielens/{part}.csv", infer_schema=False) for part in ("train", "test")
    )
    milliseconds = pl.col("timestamp").cast(pl.Int64) * 1000
    start = milliseconds.min() // real_sets.DAY_MS * real_sets.DAY_MS
    rows = rows.with_columns(timestamp=start + (milliseconds - start) // MOVIELENS_SPEEDUP)
    rows = rows.sort("timestamp", maintain_order=True)
    return Logs(RealSet(rows, rows.clear(), "label", {"time": "timestamp"}), "movie_id", "genres")


def kuairand(data: Path) -> Logs:
    parts = real_sets.kuairand(data)
    return Logs(
        parts._replace(train=pl.concat([parts.train, parts.test]), test=parts.test.clear()), "video_id", "tag"
    )


SETS: dict[str, Callable[[Path], Logs]] = {load.__name__: load for load in (movielens, kuairand)}


def with_sequences(config: Config, logs: Logs, **options: object) -> Config:
    """Returns the config with the user's last 50 clicks, and a side list."""
    main = {"type": "sequence", "of": logs.item, "by": "user_id", "last": 50, "days": DAYS, **options}
    side = {"type": "sequence", "of": logs.side, "beside": SEQUENCE}
    return config.with_values({f"features.{SEQUENCE}": main, f"features.{SEQUENCE}_{logs.side}": side})


def report(name: str, result: Mapping[str, Any], baseline: float) -> None:
    """Prints a model's line of the table."""
    metrics = f"{result['auc']:.4f} | {result['auc'] - baseline:+.4f} | {result['logloss']:.4f}"
    print(f"| {name} | {metrics} | {result['epochs']} | {result['rows_per_second']:,.0f} |", flush=True)


def compare(name: str, logs: Logs, folder: Path, options: argparse.Namespace) -> None:
    """Runs `init`'s config without sequences and with them, and then the peer on the last run's tables."""
    # A side list's items are single ids, so each combination of genres or tags is one value.
    settings = SETTINGS | {f"features.{logs.side}": {"type": "id"}}
    plain = jobs.load_config(
        jobs.load_config(logs.rows.write_project(folder)).with_values(settings), options.set
    )
    immediate = with_sequences(plain, logs, lag="0s")
    configs = {
        "no sequences": plain,
        "earlier days": with_sequences(plain, logs),
        "`lag: 0s`": immediate,
        "`lag: 0s`, `din`": immediate.with_values({"model.name": "din"}),
    }
    print(f"\n| {name} | AUC | gain | logloss | epochs | rows/s |\n" + "|---" * 6 + "|")
    results = {}
    for title, config in configs.items():
        run = jobs.run(config, promote=False)
        results[title] = run.metrics | {"epochs": run.epochs, "rows_per_second": run.rows_per_second}
        report(title, results[title], results["no sequences"]["auc"])
    split = ", ".join(f"{part} {rows:,}" for part, rows in run.rows.items())
    note = f"\nOf {len(logs.rows.train):,} rows: {split}."
    if options.alone:
        print(note)
        return
    with redirect_stdout(sys.stderr):
        peer = deepctr_din.train(immediate, SEQUENCE)
    report("`lag: 0s`, DeepCTR-Torch's DIN", peer, results["no sequences"]["auc"])
    print(f"{note} Before it learned the validation rows, the peer had {peer['stopped_auc']:.4f}.")
    print("\n" + HEADER)
    for title in list(configs)[-2:]:
        rates = results[title]["rows_per_second"], "DeepCTR-Torch's DIN", peer["rows_per_second"]
        print(rated(f"Training on {name}, {title}", *rates, SPEED_TARGET), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of real logs that docs/development.md describes")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="Overrides the config"
    )
    parser.add_argument("--validation", action="store_true", help="Leaves out the rows of the usual holdout")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="Keeps every Nth user")
    parser.add_argument("--alone", action="store_true", help="Leaves out DeepCTR-Torch")
    options = parser.parse_args()
    for name in options.only:
        logs = SETS[name](options.data)
        rows = logs.rows.train
        rows = rows[: int(len(rows) * (1 - HOLDOUT_SHARE))] if options.validation else rows
        rows = rows.filter(pl.col("user_id").cast(pl.Int64) % options.one_in == 0)
        with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
            compare(name, logs._replace(rows=logs.rows._replace(train=rows)), Path(scratch), options)


if __name__ == "__main__":
    main()
