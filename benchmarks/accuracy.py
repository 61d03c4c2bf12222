"""`init` and `run` with no edit, beside untuned CatBoost, on real logs. Prints a Markdown table."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.inputs.real_sets import SETS, RealSet
from clickcross import jobs
from clickcross.etl.spark.session import session


class Measured(NamedTuple):
    """One model's metrics on the test rows, and the time that it took to make."""

    auc: float
    logloss: float
    seconds: float

    @classmethod
    def of(cls, logs: RealSet, predicted: np.ndarray, seconds: float) -> "Measured":
        labels = logs.test[logs.label].cast(pl.Int8)
        return cls(roc_auc_score(labels, predicted), log_loss(labels, predicted), seconds)

    def __str__(self) -> str:
        return f"{self.auc:.4f} / {self.logloss:.4f} | {self.seconds:.0f} s"


def ours(logs: RealSet, config: Path, overrides: list[str]) -> Measured:
    """Times a whole `run` on an empty warehouse, and scores the test rows with its champion."""
    started = time.perf_counter()
    result = jobs.run(jobs.load_config(config, [*overrides, f"warehouse=warehouse-{time.time_ns()}"]))
    seconds = time.perf_counter() - started
    measured = Measured.of(logs, jobs.Scorer(result.path).predict(logs.test), seconds)
    stages = ", ".join(f"{stage} {spent:.0f}" for stage, spent in result.seconds.items())
    print(
        f"<!-- {measured}; {len(result.automatic)} additions, {result.epochs} epochs; {stages} -->",
        flush=True,
    )
    return measured


def catboost(logs: RealSet) -> Measured:
    """Times the fit alone: at most 600 trees at a rate of 0.12, with the last tenth for early stopping."""
    from catboost import CatBoostClassifier, Pool

    names = [name for name in logs.train.columns if name not in (logs.label, logs.time)]
    categories = [name for name in names if name not in logs.numbers]

    def pool(rows: pl.DataFrame) -> Pool:
        typed = rows.select(
            pl.col(name).fill_null("") if name in categories else pl.col(name).cast(pl.Float64)
            for name in names
        )
        return Pool(typed.to_pandas(), rows[logs.label].cast(pl.Int8).to_numpy(), cat_features=categories)

    fitted_rows = len(logs.train) * 9 // 10
    fitted, stopping = pool(logs.train[:fitted_rows]), pool(logs.train[fitted_rows:])
    model = CatBoostClassifier(600, 0.12, early_stopping_rounds=40, verbose=False, allow_writing_files=False)
    started = time.perf_counter()
    model.fit(fitted, eval_set=stopping)
    seconds = time.perf_counter() - started
    return Measured.of(logs, model.predict_proba(pool(logs.test))[:, 1], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of real logs that docs/development.md describes")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="Overrides the config"
    )
    parser.add_argument(
        "--validation", action="store_true", help="Scores the last training rows, not the test rows"
    )
    parser.add_argument("--alone", action="store_true", help="Leaves out CatBoost")
    options = parser.parse_args()
    # The JVM's start is not timed.
    session()
    print("| logs | clickcross | time | CatBoost | time | ratio of times |\n" + "|---" * 6 + "|")
    for name in options.only:
        logs = SETS[name](options.data)
        logs = logs.for_validation() if options.validation else logs
        with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
            config = logs.write_project(Path(scratch))
            runs = [ours(logs, config, [*options.set, f"train.seed={seed}"]) for seed in range(options.seeds)]
        mean = Measured(*np.mean(runs, axis=0))
        rival = None if options.alone else catboost(logs)
        print(
            f"| {name} | {mean} |",
            f"{rival} | {mean.seconds / rival.seconds:.2f} |" if rival else "",
            flush=True,
        )


if __name__ == "__main__":
    main()
