"""Counts, vocabularies and cells are the same however their work is split. The tasks run in this process."""

from collections import defaultdict

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from support import Project, day, replace_run_tasks

from clickcross import jobs
from clickcross.common.errors import InputError
from clickcross.common.paths import remove
from clickcross.etl.ingest.load import event_files
from clickcross.etl.stages import cross_stats, encode
from clickcross.etl.stages.count import CountStage, files, tasks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.fit import fit, vocabularies
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.stats.profiling import leaks

DAYS = [day(0), day(1)]
FILE_ROWS = 250
FEATURES = {
    "user": {"type": "id"},
    "friend": {"type": "id", "shares": "user"},
    "few_users": {"type": "id", "column": "user", "top_k": 9},
    "clicked_users": {"type": "id", "column": "user", "top_k": 12, "rank_by": "clicks", "min_clicks": 2},
    "hashed": {"type": "id", "column": "friend", "hash_buckets": 50},
    "tags": {"type": "id", "separator": " ", "min_count": 2},
    "order": {"type": "id"},
    "price": {"type": "bucket"},
    "hour": {"type": "time", "part": "hour"},
    "user_ctr": {"type": "history", "of": ["user"]},
}
CROSSES = {"dense": {"of": ["hour", "price"]}, "sparse": {"of": ["user", "tags", "friend"]}}


def random_rows(rng, number, values, unreadable):
    def ids():
        return [f"v{int(values**draw)}" if draw > 0.05 else None for draw in rng.random(FILE_ROWS)]

    clicked = rng.random(FILE_ROWS) < 0.3
    return pl.DataFrame(
        {
            "time": [f"{day(number)} {hour:02}:00:00" for hour in rng.integers(24, size=FILE_ROWS)],
            "clicked": clicked.astype(int),
            "liked": (rng.random(FILE_ROWS) < 0.2).astype(int),
            "user": ids(),
            "friend": ids(),
            "tags": [" ".join(filter(None, pair)) for pair in zip(ids(), ids(), strict=True)],
            # A leak that shows only once its rare values are pooled.
            "order": np.where(clicked, rng.integers(10**9, size=FILE_ROWS), rng.integers(4, size=FILE_ROWS)),
            "price": [
                "soon" if rng.random() < unreadable else f"{price:.2f}"
                for price in rng.lognormal(size=FILE_ROWS)
            ],
        }
    )


class Stages:
    """Two days of logs in `events`, each in several row groups."""

    def __init__(self, folder, monkeypatch, seed, values, unreadable=0.002):
        self.monkeypatch = monkeypatch
        self.tasks = defaultdict(list)
        replace_run_tasks(monkeypatch, self._run_tasks)
        monkeypatch.setattr(encode, "parallelism", lambda: 1)
        monkeypatch.setattr(event_files, "GROUP_ROWS", FILE_ROWS)
        monkeypatch.setattr(leaks, "MANY_VALUES", 100)
        self.project = Project(
            folder, features=FEATURES, crosses=CROSSES, labels={"liked": {}}, cross_stats={"max_cells": 300}
        )
        rng = np.random.default_rng(seed)
        for part in range(8):
            self.project.deliver(f"{part}.csv", random_rows(rng, part % 2, values, unreadable))
        jobs.ingest(self.project.config)
        self.config = jobs.load_config(self.project.config)
        self.warehouse = self.config.open_warehouse()
        self.events = Events(self.warehouse, self.config.source)

    def _run_tasks(self, title, work, items):
        self.tasks[title] += items
        return list(map(work, items))

    def split_finely(self):
        self.tasks.clear()
        limits = [
            (
                tasks,
                {"TASK_ROWS": FILE_ROWS, "TASK_VALUES": 1000, "MIN_GROUP_ROWS": 16, "SHARD_ROWS": 60},
            ),
            (files, {"GROUP_ROWS": 16, "SHARD_ROWS": 60}),
            (cross_stats, {"TASK_ROWS": FILE_ROWS}),
            (vocabularies, {"JOINED_AT_ONCE": 2, "BATCH_ROWS": 1}),
        ]
        for module, values in limits:
            for name, value in values.items():
                self.monkeypatch.setattr(module, name, value)

    def count(self, days=DAYS):
        stage = CountStage(self.warehouse, self.events, self.config.spec)
        stage.update(days, force=True)
        return stage.summaries(DAYS)

    def fit(self):
        # Otherwise it would keep the last encoding.
        remove(self.warehouse.vocabulary.path)
        fitted = fit(self.warehouse, self.events, self.config.spec, DAYS, self.config.holdout)
        return Encoding.load(self.warehouse.encoding_folder(fitted.id)).vocabularies


@pytest.mark.parametrize("seed, values", [(0, 300), (1, 10**9)])
def test_split_work_gives_the_same_counts_summaries_and_vocabularies(tmp_path, monkeypatch, seed, values):
    stages = Stages(tmp_path, monkeypatch, seed, values)
    summaries, counts, fitted = stages.count(), stages.project.table("counts"), stages.fit()
    assert len(stages.tasks["Counting"]) == len(DAYS) and not stages.tasks["Merging counts"]
    assert [name for name, summary in summaries[DAYS[0]].items() if summary.leak] == ["order"]

    stages.split_finely()
    assert stages.count() == summaries
    assert stages.project.table("counts").equals(counts)
    assert stages.fit() == fitted
    assert max(work.rows for work in stages.tasks["Counting"]) == FILE_ROWS
    assert min(len(stages.tasks[title]) for title in ("Merging counts", "Fitting")) > 3 * len(FEATURES)

    assert stages.tasks["Ranking values"]
    # With a long tail, `auto` keeps only the values that are seen several times.
    assert (len(fitted["user"]) < 100) == (values > 300)

    logged = stages.project.table("events").group_by("dt", value="user")
    expected = logged.agg(impressions=pl.len(), clicks=pl.col("_label").cast(pl.Int64).sum())
    found = counts.filter(column="user", counted_as="id").select(expected.columns)
    assert set(found.rows()) == set(expected.rows()) and len(found) == len(expected)


def test_counts_that_are_not_laid_out_by_hash_join_those_that_are(tmp_path, monkeypatch):
    stages = Stages(tmp_path, monkeypatch, 2, 1000)
    stages.count()
    fitted = stages.fit()
    (path,) = stages.warehouse.counts.snapshot().paths(DAYS)[DAYS[0]]
    older = pq.ParquetFile(path)
    groups = list(map(older.read_row_group, range(older.num_row_groups)))
    schema = files.FILE_SCHEMA.with_metadata({files.SUMMARIES: older.metadata.metadata[files.SUMMARIES]})
    with pq.ParquetWriter(path, schema) as writer:
        for group in groups:
            writer.write_table(group.cast(schema))

    stages.split_finely()
    stages.count(DAYS[1:])
    assert stages.fit() == fitted


def test_split_work_gives_the_same_cells(tmp_path, monkeypatch):
    stages = Stages(tmp_path, monkeypatch, 4, 300)
    jobs.backfill(stages.config, first=DAYS[0], last=DAYS[1])
    cells = stages.project.table("cross_stats")

    stages.split_finely()
    jobs.backfill(stages.config, first=DAYS[0], last=DAYS[1], force=True)
    assert stages.project.table("cross_stats").equals(cells)
    assert max(len(task.groups) for task in stages.tasks["Counting crosses"]) == 1


def test_unreadable_numbers_are_refused_when_the_work_is_split(tmp_path, monkeypatch):
    stages = Stages(tmp_path, monkeypatch, 3, 300, unreadable=0.05)
    stages.split_finely()
    stages.count()
    with pytest.raises(InputError, match=r"'price', \d+ of 2,000 values are not numbers, such as 'soon'"):
        stages.fit()
