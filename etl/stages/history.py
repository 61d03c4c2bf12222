"""The history stage: sums `counts` over earlier days into the tables that history features look up."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import date
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from clickcross.common.fingerprint import fingerprint
from clickcross.common.row_groups import RowGroup
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.stages.count import CountedFeature, CountStage, counted_features
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events, read_raw
from clickcross.etl.stages.sequences import SequenceTables, plan_table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_tabulation import (
    hashed_counts,
    tabulate,
    tabulate_folds,
    write_history_table,
)
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import History

# A task keeps up to this many rows of hashed counts, since the tables of neighbouring days share most of their days.
CACHED_ROWS = 4_000_000
TABLES_PER_TASK = 16


class SumTask(NamedTuple):
    """Some tables of one key, which one Spark task sums from `counts`."""

    counted: CountedFeature
    # The days of each table to write, and the files of each of those days.
    tables: dict[Path, list[str]]
    count_files: dict[str, list[Path]]


class FoldTask(NamedTuple):
    """One table by folds, which one Spark task counts from a day of `events`."""

    counted: CountedFeature
    groups: list[RowGroup]
    out: Path


def source_days(day_checks: DayChecks, history: History, day: str) -> dict[str, str]:
    """Returns the earlier days that a history feature counts for a row of this day, with their fingerprints."""
    days = map(str, history.days_for(date.fromisoformat(day)))
    return {past: day_checks.events.days[past].fingerprint for past in days if day_checks.is_usable(past)}


def history_fingerprint(day_checks: DayChecks, spec: Spec, day: str) -> str:
    """Returns a digest that changes whenever the day's history features or sequences from the logs may."""
    # Automatic ones all count the same days.
    repeats = set(spec.automatic[1:])
    histories = [history for name, history in spec.histories.items() if name not in repeats]
    sequences = [
        plan_table(day_checks, spec, name, date.fromisoformat(day)).file
        for name in spec.tables_of(spec.log_sequences)
    ]
    return fingerprint([source_days(day_checks, history, day) for history in histories], *sequences)


class HistoryTables:
    """Builds history tables on demand. They are cached in the warehouse, under a digest of their inputs."""

    def __init__(self, warehouse: Warehouse, events: Events, day_checks: DayChecks, spec: Spec) -> None:
        self._warehouse = warehouse
        self._events = events
        self._day_checks = day_checks
        self._spec = spec

    def files(
        self, encoding_folder: Path, days: Iterable[str], only: Collection[str] | None = None
    ) -> dict[str, dict[str, Path]]:
        """Returns all the spec's tables or `only` some, by day and feature. It builds missing ones.

        Those of sequences from the logs are among them, under the names of their main lists.
        """
        sequences = [
            name for name in self._spec.tables_of(self._spec.log_sequences) if only is None or name in only
        ]
        files = SequenceTables(self._warehouse, self._day_checks, self._spec).files(days, sequences)
        histories = {
            name: history for name, history in self._spec.histories.items() if only is None or name in only
        }
        if not histories:
            return files
        encoding = Encoding.load(encoding_folder)
        counted = counted_features(self._events, self._spec, histories)
        sums = defaultdict[str, dict[Path, list[str]]](dict)
        folds = []
        # Features that differ only in their statistic share a table.
        first_of_key: dict[object, str] = {}
        for name, history in histories.items():
            members = self._spec.members_of(name)
            key = str(counted[name].key)
            first = first_of_key.setdefault(
                (*members, history.top_k, history.days, history.lag, history.folds), name
            )
            boundaries = [
                encoding.vocabularies[member].tolist()
                for member in members
                if self._spec.features[member].has_boundaries
            ]
            for day, paths in files.items():
                if first != name:
                    paths[name] = paths[first]
                    continue
                sources = source_days(self._day_checks, history, day)
                by_folds = history.folds and not sources and day in self._events.days
                inputs = (
                    (self._events.days[day].fingerprint, history.folds, encoding.folds_end)
                    if by_folds
                    else sources
                )
                paths[name] = path = (
                    self._warehouse.history / f"{fingerprint(key, history.top_k, boundaries, inputs)}.parquet"
                )
                if path.exists():
                    continue
                if by_folds:
                    folds.append(FoldTask(counted[name], self._events.row_groups([day])[day], path))
                else:
                    sums[name][path] = list(sources)
        tasks = [*folds, *self._sum_tasks(counted, sums)]
        run_tasks("Summing history", partial(_history_task, encoding_folder), tasks)
        return files

    def _sum_tasks(
        self, counted: dict[str, CountedFeature], sums: dict[str, dict[Path, list[str]]]
    ) -> Iterator[SumTask]:
        """Counts what is missing. `sums` has for each feature the source days of each file to write."""
        if not sums:
            return
        needed = {day for tables in sums.values() for days in tables.values() for day in days}
        CountStage(self._warehouse, self._events, self._spec, only=sums).update(needed)
        count_files = self._warehouse.counts.snapshot().paths(needed)
        for name, tables in sums.items():
            for some in map(dict, batched(tables.items(), TABLES_PER_TASK, strict=False)):
                yield SumTask(
                    counted[name], some, {day: count_files[day] for days in some.values() for day in days}
                )


def _history_task(encoding_folder: Path, task: SumTask | FoldTask) -> None:
    encoding = Encoding.load_cached(encoding_folder)
    if isinstance(task, FoldTask):
        table = tabulate_folds(encoding, task.counted.name, partial(_counted_rows, task, encoding))
        write_history_table(table, task.out)
        return
    cache: dict[str, list[pl.DataFrame]] = {}

    def counts_of(day: str) -> Iterator[pl.DataFrame]:
        if day in cache:
            yield from cache[day]
            return
        room = CACHED_ROWS - sum(len(part) for parts in cache.values() for part in parts)
        kept = []
        for counts in task.counted.read_counts(task.count_files[day]):
            yield (part := hashed_counts(encoding, task.counted.name, counts))
            if (room := room - len(part)) >= 0:
                kept.append(part)
        if room >= 0:
            cache[day] = kept

    for out, days in task.tables.items():
        write_history_table(
            tabulate(encoding, task.counted.name, chain.from_iterable(map(counts_of, days))), out
        )


def _counted_rows(task: FoldTask, encoding: Encoding) -> Iterator[tuple[RawRows, np.ndarray]]:
    assert encoding.folds_end is not None
    for group in task.groups:
        yield read_raw(group, task.counted.columns, True, range(encoding.folds_end))
