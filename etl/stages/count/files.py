"""The Parquet files of counts. A row group holds one feature's values in one range of their hashes.

So a task can merge one range of many files, without reading the rest.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.common.dictionaries import ENCODED, repeated
from clickcross.common.errors import reading_stored
from clickcross.common.hashing import hash_texts
from clickcross.common.parquet import map_footers, parquet_file, parquet_writer, single_array
from clickcross.features.parsing.values import flags_of
from clickcross.features.stats.counts import COUNT_SCHEMA
from clickcross.features.stats.day_health import ColumnSummary

KEY_COLUMNS = ["column", "counted_as"]
FILE_SCHEMA = pa.schema([*((name, pa.string()) for name in KEY_COLUMNS), *COUNT_SCHEMA])
# Keys of the footer. With the summaries there, the day checks need not read the counts.
SUMMARIES = b"clickcross.summaries"
HASH_RANGES = b"clickcross.hash_ranges"
# The ranges are of a hash's first bits. Each is an equal part of them all, in a power of two of parts.
PREFIX_BITS = 16
ALL_HASHES = range(1 << PREFIX_BITS)
GROUP_ROWS = 65_536
# A task merges about this many rows of counts, which it can do in memory.
SHARD_ROWS = 1_900_000

_WRITTEN_SCHEMA = pa.schema(
    [
        *(pa.field(name, ENCODED, nullable=False) for name in KEY_COLUMNS),
        *(field.with_nullable(field.name == "value") for field in COUNT_SCHEMA),
    ]
)


class CountKey(NamedTuple):
    """Identifies a feature's counts. Features with the same key share them."""

    column: str
    counted_as: str

    def __str__(self) -> str:
        return f"{self.column}:{self.counted_as}"


class CountGroup(NamedTuple):
    """A row group of a file of counts."""

    path: Path
    position: int
    rows: int
    hashes: range


class HashShard(NamedTuple):
    """The values of some features in one range of hashes, with the row groups that may hold them."""

    hashes: range
    groups: dict[CountKey, list[CountGroup]]

    @property
    def rows(self) -> int:
        """The rows to read."""
        return sum(group.rows for group in chain(*self.groups.values()))

    def read(self, key: CountKey) -> Iterator[pa.Table]:
        """Yields the unmerged counts of one of the features."""
        for path, groups in groupby(self.groups[key], lambda group: group.path):
            with parquet_file(path) as file:
                for group in groups:
                    counts = _read(file, group)
                    if len(group.hashes) > len(self.hashes):
                        prefixes = _prefixes(counts)
                        counts = counts.filter(
                            (prefixes >= self.hashes.start) & (prefixes < self.hashes.stop)
                        )
                    yield counts


class CountWriter:
    """Writes merged counts to a file."""

    def __init__(self, writer: pq.ParquetWriter, group_rows: int) -> None:
        self._writer = writer
        self._group_rows = group_rows
        self.rows = 0
        self.hash_ranges: list[range] = []
        self.summaries: dict[CountKey, ColumnSummary] = {}

    def write(self, key: CountKey, counts: pa.Table, hashes: range = ALL_HASHES) -> None:
        """Writes a feature's counts, whose values all lie in this range of hashes."""
        ranges = _split(hashes, ceil(counts.num_rows / self._group_rows))
        sizes = [counts.num_rows]
        if len(ranges) > 1:
            parts = ((_prefixes(counts) - hashes.start) // len(ranges[0])).astype(np.uint16)
            counts = counts.take(np.argsort(parts, kind="stable"))
            sizes = np.bincount(parts, minlength=len(ranges)).tolist()
        keys = [repeated(text, counts.num_rows) for text in key]
        rows = pa.table([*keys, *counts.columns], schema=_WRITTEN_SCHEMA)
        start = 0
        for part, size in zip(ranges, sizes, strict=True):
            if size:
                self._writer.write_table(rows.slice(start, size), size)
                self.hash_ranges.append(part)
            start += size
        self.rows += counts.num_rows


@contextmanager
def count_writer(path: Path, group_rows: int | None = None) -> Iterator[CountWriter]:
    """Opens a writer of a new file, with row groups of up to about `group_rows`. Its summaries go to the footer."""
    with parquet_writer(
        path,
        _WRITTEN_SCHEMA,
        use_dictionary=KEY_COLUMNS,
        write_statistics=KEY_COLUMNS,
        column_encoding=dict.fromkeys(["impressions", "clicks"], "DELTA_BINARY_PACKED"),
        write_batch_size=GROUP_ROWS,
        store_schema=False,
    ) as parquet:
        writer = CountWriter(parquet, group_rows or GROUP_ROWS)
        yield writer
        parquet.add_key_value_metadata(
            {
                SUMMARIES: json.dumps({str(key): summary for key, summary in writer.summaries.items()}),
                HASH_RANGES: json.dumps([(part.start, part.stop) for part in writer.hash_ranges]),
            }
        )


def read_summaries(paths: Iterable[Path]) -> dict[str, ColumnSummary]:
    """Returns the summaries in these files' footers, by the text of their keys."""
    footers = map_footers(lambda _, footer: json.loads(footer.metadata[SUMMARIES]), paths)
    return {key: ColumnSummary(*summary) for footer in footers for key, summary in footer.items()}


def count_groups(paths: Iterable[Path]) -> dict[CountKey, list[CountGroup]]:
    """Returns the files' row groups by key, and an empty list for any other key."""
    groups = defaultdict[CountKey, list[CountGroup]](list)
    for key, group in chain(*map_footers(_groups_in, paths)):
        groups[key].append(group)
    return groups


def read_key(key: CountKey, paths: Iterable[Path]) -> Iterator[pa.Table]:
    """Yields all counts with this key in these files."""
    for path in paths:
        with parquet_file(path) as file:
            yield from (
                _read(file, group) for found, group in _groups_in(path, file.metadata) if found == key
            )


def hash_shards(groups: Mapping[CountKey, Sequence[CountGroup]]) -> list[HashShard]:
    """Splits the row groups of features that are merged together into shards of about `SHARD_ROWS`.

    No shard is narrower than the narrowest row group, since its task would read no less.
    """
    all_groups = list(chain(*groups.values()))
    narrowest = min((len(group.hashes) for group in all_groups), default=len(ALL_HASHES))
    wanted = ceil(sum(group.rows for group in all_groups) / SHARD_ROWS)
    ranges = _split(ALL_HASHES, min(wanted, len(ALL_HASHES) // narrowest))
    shards = [HashShard(hashes, {key: [] for key in groups}) for hashes in ranges]
    width = len(ranges[0])
    for key, of_key in groups.items():
        for group in of_key:
            for shard in shards[group.hashes.start // width : ceil(group.hashes.stop / width)]:
                shard.groups[key].append(group)
    return shards


def _groups_in(path: Path, footer: pq.FileMetaData) -> Iterator[tuple[CountKey, CountGroup]]:
    # Older files are not laid out by hash.
    ranges = json.loads(footer.metadata.get(HASH_RANGES, "[]"))
    for position in range(footer.num_row_groups):
        group = footer.row_group(position)
        key = CountKey(*(group.column(index).statistics.min for index in range(len(KEY_COLUMNS))))
        yield (
            key,
            CountGroup(path, position, group.num_rows, range(*ranges[position]) if ranges else ALL_HASHES),
        )


def _read(file: pq.ParquetFile, group: CountGroup) -> pa.Table:
    with reading_stored(group.path):
        return file.read_row_group(group.position, COUNT_SCHEMA.names, use_threads=False).cast(COUNT_SCHEMA)


def _split(hashes: range, parts: int) -> list[range]:
    """Returns the range in equal parts: at least this many, if it is that wide."""
    width = max(len(hashes) >> max(parts - 1, 0).bit_length(), 1)
    return [range(start, start + width) for start in hashes[::width]]


def _prefixes(counts: pa.Table) -> np.ndarray:
    """Returns the first bits of each value's hash, and 0 for missing."""
    values = single_array(counts["value"])
    prefixes = (hash_texts(values) >> np.uint64(64 - PREFIX_BITS)).astype(np.int32)
    return prefixes * flags_of(values.is_valid()) if values.null_count else prefixes
