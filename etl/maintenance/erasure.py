"""Finding the rows of forgotten values in `events`, and rewriting it and `rejects` without them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import DAY, FILE, ROW, find_column, stored_name
from clickcross.common.parquet import parquet_file, read_parquet, write_parquet
from clickcross.common.row_groups import RowGroup
from clickcross.etl.ingest.commit import finish_commit
from clickcross.etl.ingest.deliveries import Deliveries, RowStats
from clickcross.etl.ingest.load.event_files import align_columns, day_writer
from clickcross.etl.ingest.load.event_stats import event_digests, stats_by_day
from clickcross.etl.ingest.load.rejected_rows import REJECT_SCHEMA
from clickcross.etl.ingest.row_keys.digests import value_hashes
from clickcross.etl.ingest.row_keys.files import keys_of_rows
from clickcross.etl.spark.tasks import map_row_groups, run_tasks
from clickcross.etl.stages.count import CountedFeature
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events, read_raw
from clickcross.etl.storage.forgotten import Forgotten
from clickcross.etl.storage.table import DataFile, Table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.rows import RowReader
from clickcross.features.parsing.values import NO_TEXTS


class Search(NamedTuple):
    """Searches `events` for the rows that have one of the forgotten values in a column."""

    forgotten: Forgotten
    column: str

    def rows_of(self, group: RowGroup) -> np.ndarray:
        """Returns a mask of the matching rows."""
        stored = stored_name(self.column)
        return self.forgotten.holds(self.column, group.read([], [stored])[stored])

    def places_in(self, group: RowGroup) -> pl.DataFrame:
        """Returns the source file and the row number of each matching row."""
        return pl.DataFrame(pa.table(group.read([FILE, ROW]))).filter(self.rows_of(group))

    def groups_in(self, groups: Sequence[RowGroup]) -> list[RowGroup]:
        """Returns the row groups that have a matching row."""
        found = map_row_groups("Searching events", self._is_in, groups)
        return [group for group, is_in in zip(groups, found, strict=True) if is_in]

    def exclusive_values(
        self, features: Mapping[str, CountedFeature], found: Sequence[RowGroup], groups: Sequence[RowGroup]
    ) -> dict[str, pa.Array]:
        """Returns each feature's values that only the matching rows have, such as a user's device.

        Args:
            found: The row groups with matching rows.
            groups: All row groups.
        """
        matching = self._values(features, found, None)
        shared = self._values(features, groups if found else [], matching)
        return {
            key: values.filter(pc.invert(pc.is_in(values, shared[key]))) for key, values in matching.items()
        }

    def _is_in(self, group: RowGroup) -> bool:
        return bool(self.rows_of(group).any())

    def _values(
        self,
        features: Mapping[str, CountedFeature],
        groups: Sequence[RowGroup],
        among: Mapping[str, pa.Array] | None,
    ) -> dict[str, pa.Array]:
        """Returns the values of the matching rows; or, with `among`, those of these values that other rows have."""
        parts = map_row_groups("Reading values", partial(self._values_in, features, among), groups)
        return {
            key: pa.concat_arrays([NO_TEXTS, *(part[key] for part in parts)]).unique() for key in features
        }

    def _values_in(
        self, features: Mapping[str, CountedFeature], among: Mapping[str, pa.Array] | None, group: RowGroup
    ) -> dict[str, pa.Array]:
        is_match = self.rows_of(group)
        chosen = np.flatnonzero(is_match if among is None else ~is_match)
        found = {}
        for key, counted in features.items():
            raw = read_raw(group, counted.columns, with_time=False)[0].sliced(chosen)
            values = RowReader(counted.spec, raw).values(counted.name)
            used = values.distinct.take(np.flatnonzero(np.bincount(values.codes))).drop_null()
            found[key] = used if among is None else used.filter(pc.is_in(used, among[key]))
        return found


class Erased(NamedTuple):
    """The number of rows erased from `events`, their days, and the number of rejected rows blanked."""

    rows: int
    days: list[str]
    rejects: int


def remember_rows(warehouse: Warehouse, events: Events, search: Search, found: Sequence[RowGroup]) -> None:
    """Stores the matching rows' keys, so that they stay out when their files are read again.

    The value alone would not do: the SQL step may no longer give it, as when a side table has dropped the user.
    """
    places = map_row_groups("Finding the rows' keys", search.places_in, found)
    keys = [
        batch
        for (name,), rows in (pl.concat(places).group_by(FILE) if places else ())
        for batch in keys_of_rows(warehouse.row_keys, events.deliveries.files[name].keys, rows[ROW].to_list())
    ]
    if keys:
        Forgotten.of_row_keys(np.concatenate(keys)).add_to(warehouse.forgotten_path)


def erase_rows(warehouse: Warehouse, events: Events, search: Search, found: Sequence[RowGroup]) -> Erased:
    """Erases the matching rows in one commit. They then count as filtered, and their days' checks stay."""
    table = warehouse.events
    snapshot = table.snapshot()
    after = events.deliveries.draft()
    rows = 0
    paths = sorted({group.path.relative_to(table.path).as_posix() for group in found})
    columns = {
        name: after.columns_in(delivery.present) or list(after.columns)
        for name, delivery in after.files.items()
    }
    rewrite = _Rewrite(table, snapshot.schema, search, columns, after.timezone)
    results = run_tasks("Erasing rows", rewrite, paths) if paths else []
    for path, (_, erased) in zip(paths, results, strict=True):
        for name, tally in erased.items():
            after.editable(name).remove_erased_rows(table.partition_of(path), tally)
            rows += tally.rows
    rejects = _blank_rejects(warehouse.rejects, after, search.forgotten)
    for hold in after.holds.values():
        hold.why = search.forgotten.without_quote(hold.why)

    days = sorted(set(map(table.partition_of, paths)))
    if after != events.deliveries:
        DayChecks(warehouse, events).carry_over(
            {name: day for name, day in after.days().items() if name in days}
        )
        after.commit(snapshot, snapshot.schema, list(chain(*(files for files, _ in results))), paths)
    finish_commit(warehouse)
    return Erased(rows, days, rejects)


@dataclass(frozen=True)
class _Rewrite:
    """The Spark task that copies a data file of `events` without the matching rows."""

    table: Table
    schema: pa.Schema
    search: Search
    # The columns of each source file.
    columns: Mapping[str, list[str]]
    timezone: str

    def __call__(self, path: str) -> tuple[list[DataFile], dict[str, RowStats]]:
        """Returns the copy, and the totals that each source file loses."""
        day = date.fromisoformat(self.table.partition_of(path))
        erased = defaultdict[str, RowStats](RowStats)
        forgotten, column = self.search
        with day_writer(self.table, self.schema) as writer, parquet_file(self.table.path / path) as file:
            for stored in file.iter_batches(use_threads=False):
                stored = stored.append_column(DAY, pa.repeat(day, len(stored)))
                batch = pa.record_batch(list(align_columns(stored, self.schema)), schema=self.schema)
                is_match = forgotten.holds(column, self._column(batch, column))
                writer.write(batch.filter(~is_match))
                batch = batch.filter(is_match)
                for name in batch[FILE].unique().tolist():
                    erased[name].add(
                        self._tally(batch.filter(pc.equal(batch[FILE], name)), self.columns[name])
                    )
        return writer.files, dict(erased)

    def _column(self, batch: pa.RecordBatch, column: str) -> pa.Array:
        return batch[find_column(stored_name(column), self.schema.names)]

    def _tally(self, rows: pa.RecordBatch, columns: list[str]) -> RowStats:
        """Returns the totals of these rows, as ingest counted them."""
        cells = value_hashes(pa.record_batch([self._column(rows, column) for column in columns], columns))
        (tally,) = stats_by_day(event_digests(cells, rows), rows, self.timezone).values()
        return tally


def _blank_rejects(table: Table, record: Deliveries, forgotten: Forgotten) -> int:
    """Rewrites the files of `rejects` that mention a value, in the draft `record` too. Returns the rows blanked."""
    count = 0
    for name, delivery in record.files.items():
        for index, file in enumerate(delivery.rejects):
            before = read_parquet(table.path / file.path).to_pylist()
            if (after := forgotten.without_rows(before)) != before:
                record.editable(name).rejects[index] = copy = DataFile(table.new_path(), file.rows)
                write_parquet(table.path / copy.path, pa.Table.from_pylist(after, REJECT_SCHEMA))
                count += sum(old != new for old, new in zip(before, after, strict=True))
    return count
