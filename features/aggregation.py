"""Sums impressions and clicks by key, in memory that does not grow with the number of keys."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from clickcross.common.columns import is_count

# Parts are buffered up to this many rows. With more than half as many distinct keys, DuckDB takes over.
MERGE_AFTER_ROWS = 2_000_000
SHARD_ROWS = 500_000
DUCKDB_MEMORY = "256MB"
# DuckDB fails on groups that take some tens of times its memory, so a query takes only this much of the input.
QUERY_BYTES = 2 << 30


def key_columns(counts: pl.DataFrame) -> list[str]:
    """Returns the names of all columns but the counts: impressions, clicks and those of further labels."""
    return [name for name in counts.columns if not is_count(name)]


def sum_by_key(*parts: pl.DataFrame) -> pl.DataFrame:
    """Returns one row for each key of these parts, in no fixed order."""
    return pl.concat(parts, rechunk=True).group_by(key_columns(parts[0])).sum()


def sort_by_impressions(counts: pl.DataFrame) -> pl.DataFrame:
    """Returns the counts with the most shown first. Ties are ordered by key."""
    keys = key_columns(counts)
    return counts.sort("impressions", *keys, descending=[True] + [False] * len(keys))


def split_top_k(counts: pl.DataFrame, k: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the first `k` rows of `sort_by_impressions`, and the other rows. Only candidates are sorted."""
    is_candidate = counts["impressions"] >= (counts["impressions"].top_k(k).min() or 0)
    candidates = sort_by_impressions(counts.filter(is_candidate))
    return candidates.head(k), pl.concat([candidates.slice(k), counts.filter(~is_candidate)])


def sum_in_shards[Part: (pl.DataFrame, pa.Table)](
    parts: Iterable[Part], add: Callable[..., Any] = sum_by_key, of_batch: Callable[..., Any] = pl.DataFrame
) -> Iterator[Part]:
    """Yields the parts' sums by key, in shards of bounded size that share no key.

    All the parts are read before the first shard is yielded.

    Args:
        add: Sums some parts in memory.
        of_batch: Makes a part of an Arrow batch. Parts that are not Polars frames need both.
    """
    parts = iter(parts)
    buffered = list[Part]()
    rows = 0
    for part in parts:
        buffered.append(part)
        rows += len(part)
        if rows > MERGE_AFTER_ROWS:
            buffered = [add(*buffered)]
            rows = len(buffered[0])
            if rows > MERGE_AFTER_ROWS // 2:
                yield from map(of_batch, _sum_on_disk(pl.DataFrame(buffered.pop()), map(pl.DataFrame, parts)))
                return
    if buffered:
        yield add(*buffered)


def _sum_on_disk(part: pl.DataFrame, more: Iterable[pl.DataFrame]) -> Iterator[pa.RecordBatch]:
    """Groups with DuckDB, which spills to a temporary folder."""
    # Imported here because few tasks get this far, and a GPU image may lack it.
    import duckdb

    with (
        tempfile.TemporaryDirectory(prefix="clickcross-counts-") as folder,
        duckdb.connect(
            config={
                "memory_limit": DUCKDB_MEMORY,
                "temp_directory": folder,
                "threads": 1,
                "autoinstall_known_extensions": False,
            }
        ) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        database.from_arrow(part.to_arrow()).create("parts")
        size = part.estimated_size()
        for part in more:
            database.from_arrow(part.to_arrow()).insert_into("parts")
            size += part.estimated_size()
        keys = ", ".join(f'"{name}"' for name in key_columns(part))
        sums = ", ".join(f'sum("{name}")::BIGINT AS "{name}"' for name in part.columns if is_count(name))
        queries = int(size // QUERY_BYTES) + 1
        for index in range(queries):
            query = (
                f"SELECT * REPLACE ({sums}) FROM parts WHERE hash({keys}) % {queries} = {index} GROUP BY ALL"
            )
            yield from database.sql(query).to_arrow_reader(SHARD_ROWS)
