"""The tables in which history features look up their rows: impressions and clicks by key, over some days."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.columns import COUNTS
from clickcross.common.hashing import HashIndex, absorb, mix
from clickcross.common.kernels import kernel
from clickcross.common.parquet import read_parquet
from clickcross.features import ragged
from clickcross.features.encoding.cross_hash import Tokens
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.log_sequences.lookup import SequenceLookup, load_sequences
from clickcross.features.encoding.log_sequences.passed_items import TimeReader
from clickcross.features.encoding.rows import RowReader
from clickcross.features.kinds.reader import PastCounts
from clickcross.features.parsing.values import Values

# In a table's footer: the impressions and clicks of all keys, and in a table by folds those of each fold.
TOTALS = b"clickcross.totals"
FOLD_TOTALS = b"clickcross.fold_totals"


class _Query(NamedTuple):
    """How to look up some features at once."""

    tables: tuple[int, ...]
    members: tuple[str, ...]
    # [features, most members]: each one's members as positions in `members`, and then -1.
    positions: np.ndarray


class HistoryLookup:
    """Looks up the keys of history features. All their tables lie in one index, so that one call serves many."""

    def __init__(self, encoding: Encoding, tables: list[pa.Table], table_of: Mapping[str, int]) -> None:
        """`table_of` has each feature's position among the tables, which `history_tabulation.py` makes."""
        self._encoding = encoding
        self._table_of = table_of
        self._index = HashIndex(*(table["key"].to_numpy() for table in tables))
        # Each table has an extra last row, which is that of unknown keys.
        self._counts = np.concatenate(
            [np.stack([np.append(table[column], 0) for column in COUNTS], axis=1) for table in tables]
        )
        self._starts = self._index.starts[:-1] + np.arange(len(tables))
        footers = [table.schema.metadata for table in tables]
        self._totals = np.array([json.loads(footer[TOTALS]) for footer in footers])
        self._fold_totals = {
            table: np.array(json.loads(footer[FOLD_TOTALS]))
            for table, footer in enumerate(footers)
            if FOLD_TOTALS in footer
        }
        self._queries: dict[tuple[str, ...], _Query] = {}

    def counts(self, features: tuple[str, ...], reader: RowReader) -> PastCounts:
        """Returns what these features know of the reader's rows. One that has a list among its members comes alone."""
        if features not in self._queries:
            tables = tuple(self._table_of[name] for name in features)
            self._queries[features] = _query(self._encoding, features, tables)
        query = self._queries[features]
        # The statistics of one key share a lookup.
        if query[:2] not in reader.past:
            reader.past[query[:2]] = self._look_up(query, reader)
        return reader.past[query[:2]]

    def _look_up(self, query: _Query, reader: RowReader) -> PastCounts:
        hashes, offsets = _key_hashes(self._encoding, query, reader)[:2]
        tables = np.array(query.tables)
        counts = self._find(hashes, tables)
        totals = self._totals[tables, None]
        if folded := [index for index, table in enumerate(query.tables) if table in self._fold_totals]:
            assert reader.raw.orders is not None
            totals = np.repeat(totals, len(reader.raw.orders), axis=1)
            for index in folded:
                fold_totals = self._fold_totals[query.tables[index]]
                folds = fold_of(reader.raw.orders, len(fold_totals))
                totals[index] -= fold_totals[folds]
                in_fold = in_folds(hashes[index], per_item(folds, offsets))
                counts[index] -= self._find(in_fold[None], tables[index : index + 1])[0]
        if offsets is not None and counts.size:
            counts = np.add.reduceat(counts, offsets[:-1], axis=1)
        return PastCounts(counts, totals)

    def _find(self, hashes: np.ndarray, tables: np.ndarray) -> np.ndarray:
        positions = self._index.find(hashes.ravel(), tables).reshape(hashes.shape)
        return self._counts.take(positions + self._starts[tables, None], axis=0)


def fold_of(orders: np.ndarray, folds: int) -> np.ndarray:
    """Returns the fold of each row, from the random last bits of its order."""
    return orders % folds


class PastTables(NamedTuple):
    """All that is known of the time before some rows. It implements `rows.PastLookup`."""

    histories: HistoryLookup | None
    # By main list.
    sequences: Mapping[str, SequenceLookup]

    def counts(self, features: tuple[str, ...], reader: RowReader) -> PastCounts:
        assert self.histories
        return self.histories.counts(features, reader)

    def sequence(self, main: str, reader: RowReader) -> Mapping[str, Values]:
        return self.sequences[main].values(reader)


def load_history_tables(
    encoding: Encoding, paths: Mapping[str, Path], read_times: TimeReader | None = None
) -> PastTables | None:
    """Returns the lookup in the tables of history features and sequences, or None if there are none.

    Args:
        encoding: The encoding of the rows to look up.
        paths: Each feature's table. History features may share a file.
        read_times: Given when scoring, where a caller passes the newest items of sequences with a short lag.
    """
    sequences = {name: paths[name] for name in encoding.spec.log_sequences if name in paths}
    counted = {name: path for name, path in paths.items() if name not in sequences}
    files = list(dict.fromkeys(counted.values()))
    table_of = {name: files.index(path) for name, path in counted.items()}
    histories = HistoryLookup(encoding, list(map(read_parquet, files)), table_of) if files else None
    return PastTables(histories, load_sequences(encoding.spec, sequences, read_times)) if paths else None


def key_hashes(encoding: Encoding, name: str, reader: RowReader) -> Tokens:
    """Returns the hashes [1, items] of one history feature's keys in the reader's rows."""
    return _key_hashes(encoding, _query(encoding, (name,), ()), reader)


def _query(encoding: Encoding, features: tuple[str, ...], tables: tuple[int, ...]) -> _Query:
    of = list(map(encoding.spec.members_of, features))
    # A list that a key names twice takes part twice, with every pair of its items.
    members = list(of[0]) if len(of) == 1 else list(dict.fromkeys(name for names in of for name in names))
    positions = np.full((len(of), max(map(len, of))), -1)
    for row, names in zip(positions, of, strict=True):
        row[: len(names)] = range(len(names)) if len(of) == 1 else list(map(members.index, names))
    return _Query(tables, tuple(members), positions)


def _key_hashes(encoding: Encoding, query: _Query, reader: RowReader) -> Tokens:
    """Returns the hashes [features, items] of the rows' keys."""
    members = [reader.key_hashes_of(name, encoding.encoders[name]) for name in query.members]
    offsets, picks = ragged.combinations([member.offsets for member in members])
    columns = np.concatenate([member.hashes[pick] for member, pick in zip(members, picks, strict=True)])
    return Tokens(
        _absorb_members(columns.reshape(len(members), len(columns) // len(members)), query.positions), offsets
    )


@kernel
def _absorb_members(members: np.ndarray, positions: np.ndarray) -> np.ndarray:
    hashes = np.zeros((len(positions), members.shape[1]), np.uint64)
    for feature in range(len(positions)):
        for position in positions[feature]:
            if position >= 0:
                absorb(hashes[feature], members[position])
    return hashes


@kernel
def in_folds(hashes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Returns the key under which a table has each key's share of a fold."""
    keys = np.empty(len(hashes), np.uint64)
    for item in range(len(keys)):
        keys[item] = mix(hashes[item] + np.uint64(1 + folds[item]))
    return keys


def per_item(values: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
    """Returns each row's value once for each of its items."""
    return values if offsets is None else np.repeat(values, np.diff(offsets))
