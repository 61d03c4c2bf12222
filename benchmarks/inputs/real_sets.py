"""The real logs as training rows and test rows, each with its `init` config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import polars as pl

from clickcross import jobs

# 2022-05-08 begins in Asia/Shanghai.
KUAIRAND_TEST_FROM = 1651939200000
DAY_MS = 86_400_000
CRITEO_TEST_FROM = 55_000
# The share of the training rows that stands in for the test rows while defaults are chosen.
VALIDATION_SHARE = 0.15


class RealSet(NamedTuple):
    """One data set. All its columns are text."""

    train: pl.DataFrame
    test: pl.DataFrame
    label: str
    # What a user would tell `init`, and the columns that a user would tell another tool are numbers.
    init_options: Mapping[str, Any] = MappingProxyType({})
    numbers: tuple[str, ...] = ()

    @property
    def time(self) -> str | None:
        return self.init_options.get("time")

    def for_validation(self) -> "RealSet":
        """Returns the set with its test rows dropped, and its last training rows in their place."""
        if self.time:
            is_last = self.train[self.time].cast(pl.Int64) >= KUAIRAND_TEST_FROM - DAY_MS
        else:
            is_last = pl.int_range(len(self.train), eager=True) >= (1 - VALIDATION_SHARE) * len(self.train)
        return self._replace(train=self.train.filter(~is_last), test=self.train.filter(is_last))

    def write_project(self, folder: Path) -> Path:
        """Writes the training rows and the config that `init` makes of them, and returns the config's path."""
        (folder / "logs").mkdir(parents=True)
        self.train.write_csv(folder / "logs/2014-01-01.csv")
        logs = folder / ("logs" if self.time else "logs/{date}.csv")
        return jobs.init(logs, self.label, config=folder / "clickcross.yaml", **self.init_options).config


def _read(path: Path, **options: Any) -> pl.DataFrame:
    return pl.read_csv(path, infer_schema=False, **options)


def frappe(data: Path) -> RealSet:
    return RealSet(_read(data / "frappe/train.csv.gz"), _read(data / "frappe/test.csv.gz"), "label")


def criteo(data: Path) -> RealSet:
    names = [f"c{index}" for index in range(40)]
    rows = _read(data / "criteo/criteo_all.tsv.gz", separator="\t", has_header=False, new_columns=names)
    return RealSet(rows[:CRITEO_TEST_FROM], rows[CRITEO_TEST_FROM:], "c0", numbers=tuple(names[1:14]))


def kuairand(data: Path) -> RealSet:
    # `date` disagrees with the time on some rows.
    rows = (
        _read(data / "kuairand/joined.csv.gz")
        .drop("date")
        .sort(pl.col("time_ms").cast(pl.Int64), maintain_order=True)
    )
    is_test = rows["time_ms"].cast(pl.Int64) >= KUAIRAND_TEST_FROM
    numbers = [
        name for name in rows.columns if name.endswith(("_num", "_days", "_duration", "_width", "_height"))
    ]
    options = {"time": "time_ms", "timezone": "Asia/Shanghai"}
    return RealSet(
        rows.filter(~is_test), rows.filter(is_test), "is_click", options, (*numbers, "duration_ms")
    )


def movielens(data: Path) -> RealSet:
    # The split is shuffled, so a rating's time would point to its neighbours among the training rows.
    train, test = (_read(data / f"movielens/{part}.csv").drop("timestamp") for part in ("train", "test"))
    return RealSet(train, test, "label")


SETS: dict[str, Callable[[Path], RealSet]] = {
    load.__name__: load for load in (frappe, criteo, kuairand, movielens)
}
