"""Parses a log file's rows into events: each gets a label, weight, time and day, or is rejected."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.columns import DAY, FILE, LABEL, ORDER, ROW, TIME, WEIGHT
from clickcross.common.dictionaries import ENCODED, encode_texts, has_repeats
from clickcross.common.row_order import UNDATED, row_order
from clickcross.etl.ingest.load.rejected_rows import RejectCounter
from clickcross.etl.readers.base import BATCH_ROWS, FilePart, LogFile, OnMalformed, ignore_malformed
from clickcross.features.parsing.labels import NOT_BINARY, LabelReader
from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.times import (
    EARLIEST,
    as_timestamps,
    detect_time_format,
    is_plausible,
    local_days,
    read_times,
)
from clickcross.features.parsing.values import as_text
from clickcross.features.parsing.zones import MISSING
from clickcross.features.source import Source

# The metadata columns, which `events` has beside the source's columns.
METADATA_SCHEMA = pa.schema(
    [
        (LABEL, pa.int8()),
        (WEIGHT, pa.float32()),
        (TIME, pa.timestamp("us", "UTC")),
        (FILE, pa.string()),
        (ROW, pa.int64()),
        (ORDER, pa.int64()),
        (DAY, pa.date32()),
    ]
)
PARSED_SCHEMA = METADATA_SCHEMA.set(METADATA_SCHEMA.get_field_index(FILE), pa.field(FILE, ENCODED))
BAD_TIME = f"the time does not read as a date between {EARLIEST.year} and now"
MAX_WEIGHT = 1e12
BAD_WEIGHT = f"the weight is not a number from 0 to {MAX_WEIGHT:g}"
MILLIS_PER_DAY = 86_400_000
# The dictionaries of a row group's batches must be merged, which costs more than shorter ones save.
MIN_ENCODED_TEXTS = 2 * BATCH_ROWS
MIN_ENCODED_NUMBERS = BATCH_ROWS // 4


class _ParsedTimes(NamedTuple):
    times: pa.Array
    days: pa.Array
    millis: np.ndarray
    is_valid: np.ndarray


def as_encoded_text(column: pa.Array) -> pa.Array:
    """Returns what `as_text` does, but dictionary-encoded where that saves time."""
    if pa.types.is_integer(column.type) and len(column) >= MIN_ENCODED_NUMBERS and has_repeats(column):
        column = column.dictionary_encode()
    if pa.types.is_dictionary(column.type):
        entries = as_text(column.dictionary)
        if entries.type == pa.string() and not entries.null_count:
            return pa.DictionaryArray.from_arrays(column.indices.cast(pa.int32()), entries, safe=False)
    texts = as_text(column)
    is_long = texts.type == pa.string() and len(texts) >= MIN_ENCODED_TEXTS
    return encode_texts(texts) if is_long and has_repeats(texts) else texts


class EventParser:
    """Parses the rows of one log file. `day` is the day of all its rows, if the source has no time column."""

    def __init__(self, log: LogFile, source: Source, name: str, day: date | None = None) -> None:
        self._log = log
        self._source = source
        self._name = name
        self._day = day or UNDATED
        self._label = log.require_scalar(source.label)
        self._time = source.time and log.require_scalar(source.time)
        self._weight = source.weight and log.require_scalar(source.weight)
        self._parse_labels = LabelReader(f"column {self._label!r} of {log.where}", source.positive)
        self.time_format = source.time_format

    @property
    def label_spellings(self) -> set[str]:
        """How the labels of the rows so far are spelled."""
        return self._parse_labels.spellings

    def events(
        self, reject: RejectCounter, part: FilePart | None = None, encoded: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Yields batches of the good rows: their source columns as text, and their metadata columns.

        Args:
            encoded: Whether texts that repeat are dictionary-encoded.
        """
        if part and part.span.start and self._log.is_text:
            self._parse_first_rows()
        log = self._log.with_dictionaries() if encoded else self._log
        for raw, row_numbers in log.numbered(reject, part):
            if raw.num_rows:
                batch = pa.record_batch(
                    list(map(as_encoded_text if encoded else as_text, raw.columns)), raw.schema.names
                )
                batch, metadata = self._parse(batch, row_numbers, reject)
                reject.accept(batch.num_rows)
                yield batch, metadata

    def _parse_first_rows(self) -> None:
        """Learns the time format and the labels' spellings from the file's first batch, as a whole read would."""
        for batch, row_numbers in self._log.numbered(ignore_malformed):
            if batch.num_rows:
                self._parse(batch, row_numbers, ignore_malformed)
                return

    def _parse(
        self, batch: pa.RecordBatch, row_numbers: np.ndarray, reject: OnMalformed
    ) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        labels = self._parse_labels(batch[self._label])
        weights = self._parse_weights(batch)
        times, days, millis, has_valid_time = self._parse_times(batch)
        order = row_order(millis, Path(self._name).name, row_numbers)
        files = pa.DictionaryArray.from_arrays(np.zeros(batch.num_rows, np.int32), [self._name], safe=False)
        metadata = pa.record_batch(
            [labels, weights, times, files, row_numbers, order, days], schema=PARSED_SCHEMA
        )
        checks = [
            (labels >= 0, NOT_BINARY, self._label),
            (has_valid_time, BAD_TIME, self._time),
            (~np.isnan(weights), BAD_WEIGHT, self._weight),
        ]
        good = np.all([passed for passed, _, _ in checks], axis=0)
        if good.all():
            return batch, metadata
        for row, index in zip(batch.filter(~good).to_pylist(), np.flatnonzero(~good), strict=True):
            _, problem, column = next(check for check in checks if not check[0][index])
            reject(self._log.format_row(row), f"{problem}: column {column!r} is {row[column] or ''!r}")
        return batch.filter(good), metadata.filter(good)

    def _parse_weights(self, batch: pa.RecordBatch) -> np.ndarray:
        """Returns the rows' weights, with NaN for an invalid one."""
        if not self._weight:
            return np.ones(batch.num_rows, np.float32)
        weights, _ = parse_numbers(as_text(batch[self._weight]))
        return np.where((weights >= 0) & (weights <= MAX_WEIGHT), weights, np.nan).astype(np.float32)

    def _parse_times(self, batch: pa.RecordBatch) -> _ParsedTimes:
        rows = batch.num_rows
        if not self._time:
            millis = np.full(rows, (self._day - UNDATED).days * MILLIS_PER_DAY)
            return _ParsedTimes(pa.nulls(rows), pa.repeat(self._day, rows), millis, np.ones(rows, bool))
        zone = self._source.timezone
        texts = as_text(batch[self._time])
        where = f"column {self._time!r} of {self._log.where}"
        self.time_format = self.time_format or detect_time_format(texts[:BATCH_ROWS], zone, where)
        times = read_times(texts, self.time_format, zone)
        plausible = is_plausible(times)
        times[~plausible] = MISSING
        return _ParsedTimes(
            times=as_timestamps(times),
            days=local_days(times, zone),
            millis=np.where(plausible, times // 1000, 0),
            is_valid=plausible,
        )
