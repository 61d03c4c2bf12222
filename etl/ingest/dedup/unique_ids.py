"""source.unique: finds the due rows whose id their day has already, in `events` or in an earlier due row."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import DAY, FILE, ROW, stored_name
from clickcross.common.hashing import hash_texts
from clickcross.common.parquet import parquet_file, parquet_writer, write_parquet
from clickcross.common.row_groups import RowGroup, row_groups
from clickcross.etl.ingest.load.corrupt_files import CorruptFile, catch_corrupt_file, require_no_corrupt_files
from clickcross.etl.ingest.load.due_files import DueFile, fragments_in
from clickcross.etl.ingest.load.fragments import Fragment
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.storage.table import Table
from clickcross.features.parsing.values import canonical_ids
from clickcross.features.source import Source

SHARD_ROWS = 10_000_000
ID_SCHEMA = pa.schema([(DAY, pa.date32()), ("id", pa.string()), (ROW, pa.int64())])
# In place of the index of an id file, for ids from `events`.
STORED = -1


class _IdFile(NamedTuple):
    """A scratch file of one fragment's ids."""

    path: Path
    rows_by_day: Counter[date]


class _IdShard(NamedTuple):
    """One day's ids whose hash leaves this remainder."""

    day: date
    remainder: int
    shard_count: int
    stored_groups: list[RowGroup]
    id_files: list[Path]


def skip_duplicate_ids(
    due: Sequence[DueFile], source: Source, events: Table, replaced: Collection[str], scratch: Path
) -> list[DueFile]:
    """Returns the due files, with each fragment's `duplicate_lists` filled in.

    Args:
        replaced: The log files whose stored rows this commit removes, and which so do not count.
    """
    read_ids = partial(_read_ids_task, source, scratch)
    id_files = require_no_corrupt_files(run_tasks("Reading ids", read_ids, fragments_in(due)))
    find_duplicates = partial(_write_duplicate_lists, str(source.unique), list(replaced), scratch)
    results = run_tasks("Finding duplicates", find_duplicates, _plan_shards(id_files, events))
    # In the order of the fragments.
    lists = ([result[file.path] for result in results if file.path in result] for file in id_files)
    return [
        due_file._replace(
            fragments=[fragment._replace(duplicate_lists=next(lists)) for fragment in due_file.fragments]
        )
        for due_file in due
    ]


def _read_ids_task(source: Source, scratch: Path, fragment: Fragment) -> _IdFile | CorruptFile:
    return catch_corrupt_file(fragment.name, partial(_write_ids, source, scratch / uuid4().hex, fragment))


def _write_ids(source: Source, path: Path, fragment: Fragment) -> _IdFile:
    column = fragment.log.require(str(source.unique))
    rows_by_day = Counter[date]()
    with parquet_writer(path, ID_SCHEMA) as writer:
        for batch, metadata in fragment.events(source):
            ids = pa.table([metadata[DAY], canonical_ids(batch[column]), metadata[ROW]], schema=ID_SCHEMA)
            writer.write_table(ids)
            rows_by_day.update({row["values"]: row["counts"] for row in pc.value_counts(ids[DAY]).tolist()})
    return _IdFile(path, rows_by_day)


def _plan_shards(id_files: Sequence[_IdFile], events: Table) -> list[_IdShard]:
    due_rows = sum((file.rows_by_day for file in id_files), Counter[date]())
    shards = []
    for partition, paths in events.snapshot().paths(map(str, due_rows)).items():
        day = date.fromisoformat(partition)
        groups = row_groups(paths)
        id_paths = [file.path for file in id_files if day in file.rows_by_day]
        count = ceil((due_rows[day] + sum(group.rows for group in groups)) / SHARD_ROWS)
        shards += [_IdShard(day, remainder, count, groups, id_paths) for remainder in range(count)]
    return shards


def _write_duplicate_lists(
    column: str, replaced: list[str], scratch: Path, shard: _IdShard
) -> dict[Path, Path]:
    """Returns, for each id file that has duplicates in this shard, a file of their row numbers."""
    ids = pl.concat([*_stored_ids(shard, stored_name(column), replaced), *_due_ids(shard)])
    duplicates = ids.filter(~pl.col("id").is_first_distinct(), pl.col("id_file") != STORED)
    lists = {}
    for (index,), rows in duplicates.group_by("id_file"):
        path = scratch / uuid4().hex
        write_parquet(path, rows.select(ROW).to_arrow())
        lists[shard.id_files[index]] = path
    return lists


def _stored_ids(shard: _IdShard, column: str, replaced: list[str]) -> Iterator[pl.DataFrame]:
    for group in shard.stored_groups:
        batch = pa.record_batch(group.read([FILE, ROW, column]))
        batch = batch.filter(pc.invert(pc.is_in(batch[FILE], pa.array(replaced, pa.string()))))
        yield _ids_in_shard(shard, canonical_ids(batch[column]), batch[ROW], STORED)


def _due_ids(shard: _IdShard) -> Iterator[pl.DataFrame]:
    for index, path in enumerate(shard.id_files):
        with parquet_file(path) as file:
            for position in range(file.num_row_groups):
                days = file.metadata.row_group(position).column(0).statistics
                if days and days.has_min_max and days.min <= shard.day <= days.max:
                    rows = file.read_row_group(position)
                    rows = rows.filter(pc.equal(rows[DAY], shard.day))
                    yield _ids_in_shard(shard, rows["id"].combine_chunks(), rows[ROW], index)


def _ids_in_shard(shard: _IdShard, ids: pa.Array, row_numbers: pa.Array, id_file: int) -> pl.DataFrame:
    in_shard = hash_texts(ids) % np.uint64(shard.shard_count) == shard.remainder
    rows = pl.DataFrame({"id": ids, ROW: row_numbers}).filter(in_shard).drop_nulls("id")
    return rows.with_columns(id_file=pl.lit(id_file, pl.Int32))
