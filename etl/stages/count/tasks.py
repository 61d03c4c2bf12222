"""The Spark tasks that count.

A task counts some features in a run of a day's rows. If that is the whole day, its counts are final. Otherwise they are
partial, and a second job merges them, with a task for each range of the values' hashes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import pyarrow as pa

from clickcross.common.batching import batches_of
from clickcross.common.paths import start_sync
from clickcross.common.row_groups import RowGroup, even_runs
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.stages.count.features import CountedFeature
from clickcross.etl.stages.count.files import (
    ALL_HASHES,
    SHARD_ROWS,
    CountKey,
    CountWriter,
    HashShard,
    count_groups,
    count_writer,
    hash_shards,
)
from clickcross.etl.storage.table import DataFile, Table
from clickcross.features.kinds import History
from clickcross.features.stats.count_summary import ShardSummary, summarize
from clickcross.features.stats.counts import merged_shards, without_clicks

# A task counts at most about this many rows, so that it can merge a column of them in memory.
TASK_ROWS = 2_000_000
# And as many features as hold this many values in those rows.
TASK_VALUES = 20_000_000
# The smallest row groups of partial counts. Many runs need small ones, since a task merges one or more of each run.
MIN_GROUP_ROWS = 8_192


class CountWork(NamedTuple):
    """Some features, to count in some row groups of a day."""

    day: str
    groups: Sequence[RowGroup]
    features: Sequence[CountedFeature]
    # The number of runs that the rows were split into, of which this is one.
    runs: int = 1

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)

    def split(self) -> Iterator[CountWork]:
        """Yields a part for each task."""
        runs = even_runs(self.groups, TASK_ROWS)
        for groups in runs:
            run = self._replace(groups=groups, runs=len(runs))
            parts = min(len(self.features), ceil(run.rows * len(self.features) / TASK_VALUES))
            yield from (run._replace(features=self.features[part::parts]) for part in range(parts))


class _MergeTask(NamedTuple):
    """Some shards of one day's partial counts, which become one file."""

    day: str
    shards: list[tuple[CountedFeature, HashShard]]


def count_days(table: Table, scratch: Path, days: Sequence[CountWork]) -> list[DataFile]:
    """Counts whole days, and returns the new files of the table. Partial counts go to the `scratch` folder."""
    tasks = [task for day in days for task in day.split()]
    files = []
    partial_counts = defaultdict[str, list[Path]](list)
    results = run_tasks("Counting", partial(_count_task, table, scratch), tasks)
    for task, result in zip(tasks, results, strict=True):
        if isinstance(result, DataFile):
            files.append(result)
        else:
            partial_counts[task.day].append(result)
    merges = [
        task for day in days if day.day in partial_counts for task in _merges(day, partial_counts[day.day])
    ]
    return files + _merge(table, merges)


def count_clicks_to_remove(scratch: Path, work: CountWork, from_order: int) -> list[Path]:
    """Returns files of partial counts that, when merged, remove the clicks of the rows from this order on."""

    def removals(counted: CountedFeature, groups: Sequence[RowGroup]) -> Iterator[pa.Table]:
        return map(without_clicks, counted.count_in(groups, from_order))

    return run_tasks("Counting the holdout", partial(_write_partial, scratch, removals), list(work.split()))


def _merges(day: CountWork, paths: list[Path]) -> Iterator[_MergeTask]:
    groups = count_groups(paths)
    shards = [
        (counted, shard)
        for counted in day.features
        for shard in hash_shards({counted.key: groups[counted.key]})
    ]
    for batch in batches_of(shards, lambda pair: pair[1].rows, SHARD_ROWS // 2):
        yield _MergeTask(day.day, batch)


def _merge(table: Table, tasks: list[_MergeTask]) -> list[DataFile]:
    """Runs the tasks. None sees all of a feature's values, so each day's summaries get a file with no rows."""
    files = []
    summaries = defaultdict[str, dict[CountKey, list[ShardSummary]]](lambda: defaultdict(list))
    results = run_tasks("Merging counts", partial(_merge_task, table), tasks)
    for task, (file, of_shards) in zip(tasks, results, strict=True):
        files.append(file)
        for (counted, _), parts in zip(task.shards, of_shards, strict=True):
            summaries[task.day][counted.key] += parts
    for day, by_key in summaries.items():
        files.append(file := DataFile(table.new_path(day), 0))
        with count_writer(table.path / file.path) as writer:
            writer.summaries = {key: summarize(parts) for key, parts in by_key.items() if parts}
    return files


def _count_task(table: Table, scratch: Path, work: CountWork) -> DataFile | Path:
    """Returns a file of the table if the task has the whole day, and otherwise one of partial counts."""
    if work.runs > 1:
        return _write_partial(scratch, CountedFeature.count_in, work)
    path = table.new_path(work.day)
    with count_writer(table.path / path) as writer:
        for counted in work.features:
            if parts := _write_final(writer, counted, counted.count_in(work.groups), ALL_HASHES):
                writer.summaries[counted.key] = summarize(parts)
    start_sync(table.path / path)
    return DataFile(path, writer.rows)


def _merge_task(table: Table, task: _MergeTask) -> tuple[DataFile, list[list[ShardSummary]]]:
    path = table.new_path(task.day)
    with count_writer(table.path / path) as writer:
        summaries = [
            _write_final(writer, counted, shard.read(counted.key), shard.hashes)
            for counted, shard in task.shards
        ]
    start_sync(table.path / path)
    return DataFile(path, writer.rows), summaries


def _write_partial(
    scratch: Path, count: Callable[[CountedFeature, Sequence[RowGroup]], Iterable[pa.Table]], work: CountWork
) -> Path:
    path = scratch / uuid4().hex
    with count_writer(path, max(SHARD_ROWS // (2 * work.runs), MIN_GROUP_ROWS)) as writer:
        for counted in work.features:
            for counts in merged_shards(count(counted, work.groups)):
                writer.write(counted.key, counts)
    return path


def _write_final(
    writer: CountWriter, counted: CountedFeature, parts: Iterable[pa.Table], hashes: range
) -> list[ShardSummary]:
    """Merges and writes all of a day's counts in a range of hashes. Returns their summaries; a history has none."""
    summaries = []
    for counts in merged_shards(parts):
        writer.write(counted.key, counts, hashes)
        if not isinstance(counted.feature, History):
            summaries.append(ShardSummary.of(counted.feature, counts))
    return summaries
