"""Turns a log file's rows into events: each gains its label, time, day and place, or is rejected."""

import json
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.columns import DAY, FILE, LABEL, ORDER, ROW, TIME
from clickcross.features.errors import InputError
from clickcross.features.labels import NOT_BINARY, LabelReader
from clickcross.features.logfile import LogFile, OnMalformed
from clickcross.features.order import UNDATED, row_order
from clickcross.features.source import Source
from clickcross.features.times import EARLIEST, detect_time_format, is_plausible, parse_times
from clickcross.features.values import as_text

STAMP_SCHEMA = pa.schema(
    [
        (LABEL, pa.int8()),
        (TIME, pa.timestamp("us", "UTC")),
        (FILE, pa.string()),
        (ROW, pa.int64()),
        (ORDER, pa.int64()),
        (DAY, pa.date32()),
    ]
)
BAD_TIME = f"the time does not read as a date between {EARLIEST.year} and now"
MILLIS_A_DAY = 86_400_000


class Stamper:
    """Reads one file, or part of one, and keeps the tally of its good and rejected rows."""

    def __init__(self, log: LogFile, source: Source, name: str, day: date | None = None) -> None:
        self._log, self._source, self._name, self._day = log, source, name, day or UNDATED
        self._label = log.require(source.label)
        self._time = log.require(source.time) if source.time else None
        self._read_labels = LabelReader(f"column {self._label!r} of {log.path}")
        self.time_format = source.time_format
        self.accepted = self.rejected = 0
        self._first_problem = ""

    def events(
        self, on_reject: OnMalformed, row_groups: range | None = None, first_row: int = 0
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Yields the good rows as text, beside their stamps."""

        def reject(text: str, reason: str) -> None:
            self.rejected += 1
            self._first_problem = self._first_problem or f"{reason}, in: {text[:200]!r}"
            on_reject(text, reason)

        for raw in self._log.batches(reject, row_groups):
            raw = _without_empty_rows(raw) if self._log.layout else raw
            if raw.num_rows:
                batch = pa.record_batch([as_text(column) for column in raw.columns], raw.schema.names)
                yield self._stamp(batch, first_row, reject)
                first_row += raw.num_rows
                if self.rejected > 10_000 and self.rejected > self.accepted:
                    self.require_few_rejects()

    def require_few_rejects(self) -> None:
        lines = self.accepted + self.rejected
        if self.rejected > self._source.max_reject_share * lines:
            raise InputError(
                f"{self._log.path}: {self.rejected:,} of the {lines:,} rows read are bad, which is over "
                f"source.max_reject_share ({self._source.max_reject_share}). First, {self._first_problem}"
            )

    def _stamp(
        self, batch: pa.RecordBatch, first_row: int, reject: OnMalformed
    ) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        count = batch.num_rows
        labels = self._read_labels(batch[self._label])
        times, days, millis, timely = self._times(batch)
        rows = np.arange(first_row, first_row + count)
        order = row_order(millis, Path(self._name).name, rows)
        stamps = pa.record_batch(
            [labels, times, pa.repeat(self._name, count), rows, order, days], schema=STAMP_SCHEMA
        )
        good = (labels >= 0) & timely
        self.accepted += int(good.sum())
        if good.all():
            return batch, stamps
        spell = self._row_speller()
        for row, label in zip(batch.filter(~good).to_pylist(), labels[~good], strict=True):
            problem, column = (NOT_BINARY, self._label) if label < 0 else (BAD_TIME, self._time)
            reject(spell(row), f"{problem}: column {column!r} is {row[column] or ''!r}")
        return batch.filter(good), stamps.filter(good)

    def _times(self, batch: pa.RecordBatch) -> tuple[pa.Array, pa.Array, np.ndarray, np.ndarray]:
        count, zone = batch.num_rows, self._source.timezone
        if self._time is None:
            millis = np.full(count, (self._day - UNDATED).days * MILLIS_A_DAY)
            return pa.nulls(count), pa.repeat(self._day, count), millis, np.ones(count, bool)
        texts = batch[self._time]
        where = f"column {self._time!r} of {self._log.path}"
        self.time_format = self.time_format or detect_time_format(texts, zone, where)
        times = parse_times(texts, self.time_format, zone)
        plausible = is_plausible(times)
        times = times.set(~plausible, None)
        days = times.dt.convert_time_zone(zone).dt.date()
        return (
            times.to_arrow(),
            days.to_arrow(),
            times.dt.epoch("ms").fill_null(0).to_numpy(),
            plausible.to_numpy(),
        )

    def _row_speller(self) -> Callable[[dict[str, str | None]], str]:
        if self._log.layout is None:
            return lambda row: json.dumps(row, ensure_ascii=False)
        separator = self._log.layout.separator

        def quoted(cell: str) -> str:
            return '"' + cell.replace('"', '""') + '"' if set(cell) & {separator, '"', "\n", "\r"} else cell

        return lambda row: separator.join(quoted(cell or "") for cell in row.values())


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spreadsheets save an empty row as a line of separators."""
    if any(column.null_count == 0 for column in batch.columns):
        return batch
    filled = batch.column(0).is_valid()
    for column in batch.columns[1:]:
        filled = pc.or_(filled, column.is_valid())
    return batch.filter(filled)
