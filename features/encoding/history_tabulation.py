"""Makes the tables that `history_table.py` looks keys up in. Scoring does not need this module, nor Polars."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import COUNTS
from clickcross.common.hashing import absorb
from clickcross.common.parquet import write_parquet
from clickcross.common.paths import atomically
from clickcross.features.aggregation import split_top_k, sum_in_shards
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import (
    FOLD_TOTALS,
    TOTALS,
    fold_of,
    in_folds,
    key_hashes,
    per_item,
)
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.kinds.encoders import KEY_SEPARATOR
from clickcross.features.parsing.python_values import column_of


def hashed_counts(encoding: Encoding, name: str, counts: pa.Table) -> pl.DataFrame:
    """Returns a part of a history feature's counts, with each key's hash in place of its text."""
    parts = pc.split_pattern(column_of(counts["value"]), KEY_SEPARATOR)
    hashes = np.zeros(len(parts), np.uint64)
    for position, member in enumerate(encoding.spec.members_of(name)):
        feature = encoding.spec.features[member]
        absorb(hashes, feature.key_hashes(pc.list_element(parts, position), encoding.encoders[member]))
    return pl.DataFrame(counts.select(COUNTS)).select(pl.Series("key", hashes), *COUNTS)


def tabulate(encoding: Encoding, name: str, keyed: Iterable[pl.DataFrame]) -> pa.Table:
    """Returns a table of the `top_k` most shown keys in parts from `hashed_counts`, with the totals of all keys."""
    kept = pl.DataFrame(schema={"key": pl.UInt64} | dict.fromkeys(COUNTS, pl.Int64))
    totals = np.zeros(2, int)
    for shard in sum_in_shards(keyed):
        kept, _ = split_top_k(pl.concat([kept, shard]), encoding.spec.histories[name].top_k)
        totals += shard.select(COUNTS).sum().row(0)
    return kept.to_arrow().replace_schema_metadata({TOTALS: json.dumps(totals.tolist())})


def tabulate_folds(
    encoding: Encoding, name: str, read: Callable[[], Iterable[tuple[RawRows, np.ndarray]]]
) -> pa.Table:
    """Returns a table like `tabulate`'s that also has each fold's share of each key, for its rows to subtract.

    Args:
        read: Yields raw rows with their orders, and their labels. It is called twice.
    """
    fold_count = encoding.spec.histories[name].folds
    assert fold_count

    def items() -> Iterator[pl.DataFrame]:
        for raw, labels in read():
            for rows in encoding.spec.slices(len(labels)):
                reader = RowReader(encoding.spec, raw.sliced(rows))
                assert reader.raw.orders is not None
                (hashes,), offsets = key_hashes(encoding, name, reader)[:2]
                folds = per_item(fold_of(reader.raw.orders, fold_count), offsets)
                clicks = per_item(labels[rows].astype(np.int64), offsets)
                yield pl.DataFrame(
                    {"key": hashes, "fold": folds, "impressions": np.ones_like(clicks), "clicks": clicks}
                )

    table = tabulate(encoding, name, (part.drop("fold") for part in items()))
    parts = [whole := pl.DataFrame(table)]
    totals = np.zeros((fold_count, 2), int)
    for shard in sum_in_shards(items()):
        np.add.at(totals, shard["fold"].to_numpy(), shard.select(COUNTS).to_numpy())
        kept = shard.join(whole, "key", "semi")
        keys = in_folds(kept["key"].to_numpy(), kept["fold"].to_numpy())
        parts.append(kept.select(pl.Series("key", keys), *COUNTS))
    footer = table.schema.metadata | {FOLD_TOTALS: json.dumps(totals.tolist())}
    return pl.concat(parts).sort("key").to_arrow().replace_schema_metadata(footer)


def write_history_table(table: pa.Table, path: Path) -> None:
    """Writes a table from `tabulate`, atomically."""
    with atomically(path) as draft:
        write_parquet(draft, table, use_dictionary=COUNTS)
