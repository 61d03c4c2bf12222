"""Looks up each row's sequence by its key and its cut-off. A call's cost does not grow with the table."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.hashing import HashIndex, hash_text
from clickcross.common.kernels import kernel
from clickcross.common.parquet import read_parquet, single_array
from clickcross.common.row_order import NEWEST
from clickcross.features import ragged
from clickcross.features.encoding.log_sequences.passed_items import TimeReader, read_passed_items
from clickcross.features.encoding.log_sequences.table import KNOWN_UNTIL, LIST_PREFIX, hashes_of
from clickcross.features.encoding.rows import RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.times import micros_of
from clickcross.features.parsing.values import Values

MILLISECOND = timedelta(milliseconds=1)


class _Spans(NamedTuple):
    """Row i takes `lengths[i]` items, which end just before the position `stops[i]`."""

    stops: np.ndarray
    lengths: np.ndarray


class SequenceLookup:
    """The table of one main list and its side lists, in memory.

    Args:
        read_times: Given when scoring. With a short lag, rows then come with their newest items.
    """

    def __init__(self, spec: Spec, name: str, table: pa.Table, read_times: TimeReader | None = None) -> None:
        self._members = {member: spec.log_sequences[member] for member in (name, *spec.sequences[name])}
        self._sequence = spec.log_sequences[name]
        self._key = spec.features[str(self._sequence.by)]
        self._key_columns = spec.columns_of(name)
        self._short_lag = self._sequence.short_lag
        self._read_times = None if self._short_lag is None else read_times
        self._known_until = int(table.schema.metadata[KNOWN_UNTIL])
        keys = table["key"].to_numpy()
        starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
        self._index = HashIndex(keys[starts])
        # Unknown keys get an extra last range, which is empty.
        self._offsets = np.append(starts, [len(keys), len(keys)])
        self._times = np.empty(0, np.int64) if self._short_lag is None else table["time"].to_numpy().copy()
        self._lists = {
            column.removeprefix(LIST_PREFIX): _values_of(single_array(table[column]))
            for column in table.column_names
            if column.startswith(LIST_PREFIX)
        }

    def values(self, reader: RowReader) -> dict[str, Values]:
        """Returns the main list and each side list of the reader's rows.

        Raises:
            InputError: The items that a caller passed are misaligned, or their times are unreadable.
        """
        last = self._sequence.last
        keys = self._key_hashes(reader)
        positions = self._index.find(keys)
        starts = self._offsets[positions]
        stops = self._offsets[positions + 1]
        if self._short_lag is None:
            return self._gather(_Spans(stops, np.minimum(stops - starts, last)))
        cutoffs = micros_of(reader.raw.times) // 1000 - self._short_lag // MILLISECOND
        oldest = cutoffs - timedelta(self._sequence.days) // MILLISECOND
        stored = _Spans(*_newest_between(self._times, starts, stops, oldest, cutoffs, last))
        if self._read_times is None:
            return self._gather(stored)
        offsets, times, lists = read_passed_items(self._members, reader, keys, self._read_times)
        # The table decides all that is before `known_until`. A row without a key has no sequence.
        oldest = np.where(keys == hash_text(""), NEWEST, np.maximum(oldest, self._known_until))
        passed = _Spans(*_newest_between(times, offsets[:-1], offsets[1:], oldest, cutoffs, last))
        stored = stored._replace(lengths=np.minimum(stored.lengths, last - passed.lengths))
        return self._gather(stored, passed, lists)

    def _key_hashes(self, reader: RowReader) -> np.ndarray:
        columns = reader.raw.columns
        plain = None
        if type(columns) is ListColumns and not reader.null:
            plain = self._key.read_plain(columns, self._key_columns)
        return hashes_of(reader.values(str(self._sequence.by))) if plain is None else plain.distinct

    def _gather(
        self, stored: _Spans, passed: _Spans | None = None, passed_lists: list[Values] | None = None
    ) -> dict[str, Values]:
        """Returns each row's stored items, followed by its passed ones. A row with neither gets a missing one."""
        lengths = stored.lengths + passed.lengths if passed else stored.lengths
        offsets = ragged.offsets_of(np.maximum(lengths, 1))
        no_weights = np.broadcast_to(np.nan, offsets[-1])
        found = {}
        for position, (name, (distinct, stored_codes, *_)) in enumerate(self._lists.items()):
            codes = np.full(offsets[-1], len(distinct) - 1)
            _copy_spans(stored_codes, *stored, codes, offsets[:-1])
            if len(codes) < len(distinct):
                # Whoever gets the values goes through all of `distinct`.
                distinct = distinct.take(codes)
                codes = np.arange(len(codes))
            if passed and passed_lists:
                newer = passed_lists[position]
                newer_codes = (newer.codes + len(distinct)).astype(np.int32)
                _copy_spans(newer_codes, *passed, codes, offsets[:-1] + stored.lengths)
                distinct = pa.concat_arrays([distinct, newer.distinct])
            found[name] = Values(distinct, codes, offsets, no_weights)
        return found


def load_sequences(
    spec: Spec, paths: Mapping[str, Path], read_times: TimeReader | None = None
) -> dict[str, SequenceLookup]:
    """Returns the lookup in each main list's table. Raises `DamagedFile` if one is missing or unreadable."""
    return {name: SequenceLookup(spec, name, read_parquet(path), read_times) for name, path in paths.items()}


def _values_of(column: pa.DictionaryArray) -> Values:
    values = Values.of(column)
    # Numba would compile again for a read-only array.
    return values._replace(codes=values.codes.copy())


@kernel
def _newest_between(
    times: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    oldest: np.ndarray,
    cutoffs: np.ndarray,
    last: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns as `_Spans` the newest items of each range whose times are from `oldest` on and before the cut-off."""
    ends = np.empty(len(starts), np.int64)
    lengths = np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        ends[row] = starts[row] + np.searchsorted(times[starts[row] : stops[row]], cutoffs[row])
        newest = times[max(starts[row], ends[row] - last) : ends[row]]
        lengths[row] = len(newest) - np.searchsorted(newest, oldest[row])
    return ends, lengths


@kernel
def _copy_spans(
    source: np.ndarray, stops: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    for row in range(len(stops)):
        items = source[stops[row] - lengths[row] : stops[row]]
        place = target[places[row] :]
        for item in range(len(items)):
            place[item] = items[item]
