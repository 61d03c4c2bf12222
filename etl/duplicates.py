"""Finding the due rows whose id their day has already: in `events`, in an earlier file, or in an earlier row."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import date
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.etl import spark
from clickcross.etl.ingest_plan import DueFile
from clickcross.etl.ingest_task import Piece
from clickcross.etl.table import Table
from clickcross.features.arrow_files import parquet_file, parquet_writer, write_parquet
from clickcross.features.columns import DAY, FILE, ROW, stored_name
from clickcross.features.hashing import hash_texts
from clickcross.features.rowgroups import RowGroup, row_groups
from clickcross.features.source import Source
from clickcross.features.stamping import Rejections, Stamper
from clickcross.features.values import canonical_ids

SHARD_ROWS = 10_000_000
KEY_SCHEMA = pa.schema([(DAY, pa.date32()), ("id", pa.string()), (ROW, pa.int64())])
KEYS_FILE = "keys.parquet"


class Shard(NamedTuple):
    """One day's ids with this hash remainder."""

    day: date
    remainder: int
    shards: int
    held: list[RowGroup]
    # The folders of the pieces with rows in this day.
    folders: list[Path]


def deduplicated(
    due: Sequence[DueFile], source: Source, events: Table, replaced: Collection[str], scratch: Path
) -> list[DueFile]:
    """The due files, each piece with a folder that lists its rows to skip. `replaced` files' rows are going."""
    due = [
        one._replace(
            pieces=[piece._replace(skips=scratch / f"skips-{at}-{n}") for n, piece in enumerate(one.pieces)]
        )
        for at, one in enumerate(due)
    ]
    pieces = [piece for one in due for piece in one.pieces]
    days = spark.run_tasks("Reading ids", partial(_write_keys, source), pieces)
    totals, shards = sum(days, Counter[date]()), []
    for day, paths in events.snapshot().paths(map(str, totals)).items():
        held, own = row_groups(paths), date.fromisoformat(day)
        folders = [
            piece.skips for piece, rows in zip(pieces, days, strict=True) if piece.skips and own in rows
        ]
        count = ceil((totals[own] + sum(group.rows for group in held)) / SHARD_ROWS)
        shards += [Shard(own, remainder, count, held, folders) for remainder in range(count)]
    spark.run_tasks("Finding duplicates", partial(_write_skips, str(source.unique), list(replaced)), shards)
    return due


def _write_keys(source: Source, piece: Piece) -> Counter[date]:
    assert piece.skips
    column, days = piece.log.require(str(source.unique)), Counter[date]()
    reject = Rejections(piece.log.where, source, lambda text, reason: None)
    with parquet_writer(piece.skips / KEYS_FILE, KEY_SCHEMA) as writer:
        for batch, stamps in Stamper(piece.log, source, piece.name, piece.day).events(reject, piece.part):
            keys = pa.table([stamps[DAY], canonical_ids(batch[column]), stamps[ROW]], schema=KEY_SCHEMA)
            writer.write_table(keys)
            days.update({row["values"]: row["counts"] for row in pc.value_counts(keys[DAY]).tolist()})
    return days


def _write_skips(column: str, replaced: list[str], shard: Shard) -> None:
    def own(ids: pa.Array, rows: pa.Array, folder: int) -> pl.DataFrame:
        mine = hash_texts(ids) % np.uint64(shard.shards) == shard.remainder
        keys = pl.DataFrame({"id": ids, ROW: rows}).filter(mine).drop_nulls("id")
        return keys.with_columns(folder=pl.lit(folder, pl.Int32))

    parts = []
    for group in shard.held:
        read = pa.record_batch(group.read([FILE, ROW, stored_name(column)]))
        read = read.filter(pc.invert(pc.is_in(read[FILE], pa.array(replaced, pa.string()))))
        parts.append(own(canonical_ids(read[stored_name(column)]), read[ROW], -1))
    for at, folder in enumerate(shard.folders):
        with parquet_file(folder / KEYS_FILE) as file:
            for position in range(file.num_row_groups):
                days = file.metadata.row_group(position).column(0).statistics
                if days and days.has_min_max and days.min <= shard.day <= days.max:
                    keys = file.read_row_group(position)
                    keys = keys.filter(pc.equal(keys[DAY], shard.day))
                    parts.append(own(keys["id"].combine_chunks(), keys[ROW], at))
    repeats = pl.concat(parts).filter(~pl.col("id").is_first_distinct(), pl.col("folder") >= 0)
    for (at,), rows in repeats.group_by("folder"):
        write_parquet(shard.folders[at] / f"{shard.day}-{shard.remainder}.skips", rows.select(ROW).to_arrow())
