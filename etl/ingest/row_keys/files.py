"""The files in `events/_keys`, which hold each log file's row keys: writing, sampling and matching them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.common.errors import reading_stored
from clickcross.common.hashing import absorb
from clickcross.common.parquet import parquet_file, parquet_writer, write_parquet
from clickcross.etl.ingest.deliveries import FileStats
from clickcross.etl.ingest.row_keys.keys import RowKeys
from clickcross.etl.ingest.row_keys.overlap import KeySample
from clickcross.etl.spark.tasks import DRIVER_ROWS, run_tasks
from clickcross.etl.storage.table import DataFile

SCHEMA = pa.schema([("row", pa.int64()), ("key", pa.uint64())])
OPTIONS = {"use_dictionary": False, "compression": "none", "column_encoding": {"row": "DELTA_BINARY_PACKED"}}
BATCH_ROWS = 262_144
# How many keys one comparison samples in all, and at least from each key file.
SAMPLE_KEYS = 500_000
MIN_SAMPLE_KEYS = 1024
SHARD_ROWS = 10_000_000

# The key files of each log file, by its name.
KeyFiles = Mapping[str, Sequence[DataFile]]


class KeyWriter:
    """Writes one key file, and sums the signatures of its keys."""

    def __init__(self, file: pq.ParquetWriter, stats: FileStats) -> None:
        self._file = file
        self._stats = stats
        self.rows = 0

    def write(self, row_numbers: np.ndarray, keys: RowKeys) -> None:
        """Appends these rows' keys."""
        self._file.write_table(pa.table([row_numbers, keys.dated], schema=SCHEMA))
        self.rows += len(row_numbers)
        dateless = 0 if keys.dateless is None else _signature(keys.dateless)
        self._stats.add(FileStats(name="", signature=_signature(keys.dated), dateless_signature=dateless))


@contextmanager
def key_writer(folder: Path, stats: FileStats) -> Iterator[KeyWriter]:
    """Yields a writer of a new key file. Once that is complete, adds it and its signatures to `stats`."""
    name = f"{uuid4().hex}.keys"
    written = FileStats(name=stats.name)
    with parquet_writer(folder / name, SCHEMA, **OPTIONS) as file:
        writer = KeyWriter(file, written)
        yield writer
    written.keys = [DataFile(name, writer.rows)]
    stats.add(written)


def keys_of_rows(folder: Path, key_files: Sequence[DataFile], rows: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields the keys of these rows of one log file, in batches."""
    for key_file in key_files:
        for batch in _read_keys(folder / key_file.path):
            yield batch.filter(pl.col("row").is_in(rows))["key"].to_numpy()


def keys_among(folder: Path, keys: FileStats, rows: FileStats) -> FileStats:
    """Returns those of a log file's keys whose row has a key in `rows` too, in a new key file."""
    kept = FileStats(name=keys.name)
    if rows.keys:
        wanted = pl.concat(batch["row"] for file in rows.keys for batch in _read_keys(folder / file.path))
        with key_writer(folder, kept) as writer:
            for batch in (batch for file in keys.keys for batch in _read_keys(folder / file.path)):
                found = batch.filter(pl.col("row").is_in(wanted.implode()))
                writer.write(found["row"].to_numpy(), RowKeys(found["key"].to_numpy()))
    return kept


def sample_keys(folder: Path, files: KeyFiles) -> dict[str, KeySample]:
    """Returns a sample of each log file's keys."""
    owners = [name for name, key_files in files.items() for _ in key_files]
    key_files = [key_file for key_files in files.values() for key_file in key_files]
    total = sum(key_file.rows for key_file in key_files)
    sample_file = partial(_sample_file, folder, SAMPLE_KEYS / max(total, 1))
    if total <= DRIVER_ROWS:
        # A Spark job would take longer than the work.
        samples = list(map(sample_file, key_files))
    else:
        samples = run_tasks("Sampling rows", sample_file, key_files)
    by_name: dict[str, list[KeySample]] = {name: [] for name in files}
    for name, sample in zip(owners, samples, strict=True):
        by_name[name].append(sample)
    return {name: KeySample.union(samples) for name, samples in by_name.items()}


class RowMatches(NamedTuple):
    """Which rows of some old files are in some new ones."""

    # For each old file, the keys of the rows that no new file has.
    unmatched: dict[str, FileStats]
    # For an old file and a new one: files of `row` and `new_row`, for the matched rows whose labels agree too.
    row_maps: dict[tuple[str, str], list[Path]]


def match_rows(folder: Path, old: KeyFiles, new: KeyFiles, scratch: Path) -> RowMatches:
    """Matches rows one to one: a key that the old files have three times and the new twice leaves one unmatched."""
    total = sum(key_file.rows for key_files in [*old.values(), *new.values()] for key_file in key_files)
    shard_count = ceil(total / SHARD_ROWS)
    match_shard = partial(_match_shard, folder, old, new, scratch, shard_count)
    matches = RowMatches({name: FileStats(name=name) for name in old}, {})
    for shard in run_tasks("Matching rows", match_shard, range(shard_count)):
        for name, stats in shard.unmatched.items():
            matches.unmatched[name].add(stats)
        for names, paths in shard.row_maps.items():
            matches.row_maps.setdefault(names, []).extend(paths)
    return matches


def _match_shard(
    folder: Path, old: KeyFiles, new: KeyFiles, scratch: Path, shard_count: int, shard: int
) -> RowMatches:
    old_keys = _shard_keys(folder, old, shard_count, shard)
    new_keys = _shard_keys(folder, new, shard_count, shard)
    joined = old_keys.join(new_keys, ["unlabelled", "occurrence"], "left", suffix="_new").sort("file", "row")
    old_names = list(old)
    new_names = list(new)
    matches = RowMatches({}, {})
    for (index,), rows in joined.filter(pl.col("row_new").is_null()).group_by("file", maintain_order=True):
        name = old_names[index]
        matches.unmatched[name] = FileStats(name=name)
        with key_writer(folder, matches.unmatched[name]) as writer:
            writer.write(rows["row"].to_numpy(), RowKeys(rows["key"].to_numpy()))
    same_label = joined.filter(pl.col("key") == pl.col("key_new"))
    for (index, new_index), rows in same_label.group_by("file", "file_new"):
        path = scratch / uuid4().hex
        write_parquet(path, rows.select("row", new_row="row_new").to_arrow())
        matches.row_maps[old_names[index], new_names[new_index]] = [path]
    return matches


def _shard_keys(folder: Path, files: KeyFiles, shard_count: int, shard: int) -> pl.DataFrame:
    """Returns one shard of the keys, with each file's index, the key without its label, and which occurrence it is."""
    keys = pl.concat(
        batch.filter(pl.col("key") // 2 % shard_count == shard).with_columns(file=index)
        for index, key_files in enumerate(files.values())
        for key_file in key_files
        for batch in [pl.DataFrame(SCHEMA.empty_table()), *_read_keys(folder / key_file.path)]
    )
    keys = keys.sort("key", "file", "row").with_columns(unlabelled=pl.col("key") // 2)
    return keys.with_columns(occurrence=pl.int_range(pl.len()).over("unlabelled"))


def _signature(keys: np.ndarray) -> int:
    """Returns a digest of the keys in any order. They are mixed first, or swapping two labels would not show."""
    mixed = np.zeros(len(keys), np.uint64)
    absorb(mixed, keys)
    return int(mixed.sum())


def _sample_file(folder: Path, share: float, key_file: DataFile) -> KeySample:
    size = max(MIN_SAMPLE_KEYS, ceil(share * key_file.rows))
    return KeySample.of(_read_keys(folder / key_file.path), size)


def _read_keys(path: Path) -> Iterator[pl.DataFrame]:
    with reading_stored(path), parquet_file(path) as file:
        yield from map(pl.DataFrame, file.iter_batches(BATCH_ROWS, use_threads=False))
