"""The Spark task of ingest: it reads log files, and writes their rows as files for `events`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickcross.etl.deliveries import Receipt, Tally
from clickcross.etl.event_files import aligned, day_writer
from clickcross.etl.table import DataFile, Table
from clickcross.features.arrow_files import read_parquet, write_parquet
from clickcross.features.columns import DAY, LABEL, ORDER, ROW, TIME, WEIGHT, stored_name
from clickcross.features.files import children
from clickcross.features.fingerprint import row_digests
from clickcross.features.formats.base import LogFile, Part
from clickcross.features.hashing import absorb
from clickcross.features.order import DRAW_BITS, NEWEST, UNDATED
from clickcross.features.source import Source
from clickcross.features.stamping import STAMP_SCHEMA, Rejections, Stamper
from clickcross.features.threads import ahead

REJECT_SCHEMA = pa.schema([("file", pa.string()), ("text", pa.string()), ("reason", pa.string())])
REJECTS_A_FILE = 100_000


class Piece(NamedTuple):
    """A whole file, or some row groups of a Parquet file."""

    name: str
    log: LogFile
    day: date | None
    size: int
    part: Part | None
    # A folder of files of the numbers of its duplicate rows.
    skips: Path | None = None


class RejectWriter:
    """Writes files for the `rejects` table, and lists them in the receipt."""

    def __init__(self, table: Table, receipt: Receipt) -> None:
        self._table, self._receipt, self._waiting = table, receipt, list[dict[str, str]]()

    def __call__(self, text: str, reason: str) -> None:
        self._waiting.append({"file": self._receipt.name, "text": text, "reason": reason})
        if len(self._waiting) == REJECTS_A_FILE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            path = self._table.new_path()
            write_parquet(self._table.path / path, pa.Table.from_pylist(self._waiting, REJECT_SCHEMA))
            self._receipt.rejects.append(DataFile(path, len(self._waiting)))
            self._waiting.clear()


def events_schema(columns: pa.Schema) -> pa.Schema:
    return pa.schema([*(field.with_name(stored_name(field.name)) for field in columns), *STAMP_SCHEMA])


@dataclass(frozen=True)
class IngestJob:
    source: Source
    # The source columns that the job writes, under their unescaped names.
    columns: pa.Schema
    events: Table
    rejects: Table

    def __call__(self, pieces: Sequence[Piece]) -> tuple[list[Receipt], list[DataFile]]:
        receipts = [Receipt(name=piece.name) for piece in pieces]
        with day_writer(self.events, events_schema(self.columns)) as writer:
            for piece, receipt in zip(pieces, receipts, strict=True):
                for batch in ahead(self._read(piece, receipt)):
                    writer.write(batch)
        return receipts, writer.files

    def _read(self, piece: Piece, receipt: Receipt) -> Iterator[pa.RecordBatch]:
        writer, schema = RejectWriter(self.rejects, receipt), events_schema(self.columns)
        reject = Rejections(piece.log.where, self.source, writer)
        skips = [read_parquet(path)[ROW] for path in children(piece.skips, "*.skips")] if piece.skips else []
        skipped = np.sort(np.concatenate([*skips, [NEWEST]]))
        for batch, stamps in Stamper(piece.log, self.source, piece.name, piece.day).events(
            reject, piece.part
        ):
            rows, millis = stamps[ROW].to_numpy(), stamps[ORDER].to_numpy() >> DRAW_BITS
            digests = row_digests(
                batch, [stamps[LABEL].to_numpy(), stamps[WEIGHT].to_numpy().view(np.uint32), millis]
            )
            content = 0 if self.source.sql else content_of(digests, rows)
            if (repeats := skipped[np.searchsorted(skipped, rows)] == rows).any():
                receipt.duplicates.update(stamps[DAY].filter(repeats).cast(pa.string()).tolist())
                batch, stamps, digests = batch.filter(~repeats), stamps.filter(~repeats), digests[~repeats]
            receipt.add(
                Receipt(
                    name=piece.name, days=_tallies(digests, stamps, self.source.timezone), content=content
                )
            )
            yield pa.record_batch([*aligned(batch, self.columns), *stamps.columns], schema=schema)
        reject.require_few()
        writer.flush()


def content_of(digests: np.ndarray, rows: np.ndarray) -> int:
    absorb(placed := digests.copy(), rows.astype(np.uint64))
    return int(placed.sum())


def _tallies(digests: np.ndarray, stamps: pa.RecordBatch, timezone: str) -> dict[str, Tally]:
    labels, weights, orders = (stamps[name].to_numpy() for name in (LABEL, WEIGHT, ORDER))
    days, which = np.unique(stamps[DAY].cast(pa.int32()).to_numpy(), return_inverse=True)
    hours = pl.Series(stamps[TIME]).dt.convert_time_zone(timezone).dt.hour().fill_null(0).to_numpy()

    def by_day(values: np.ndarray, combine: np.ufunc = np.add, hourly: bool = False) -> list[Any]:
        combined = np.zeros((len(days), 24) if hourly else len(days), values.dtype)
        combine.at(combined.reshape(-1), which * 24 + hours if hourly else which, values)
        return list(combined.tolist())

    ones = np.ones(len(labels), np.int64)
    parts = {
        "rows": by_day(ones),
        "clicks": by_day(ones * labels),
        "weight": by_day(weights.astype(np.float64)),
        "clicked_weight": by_day(weights.astype(np.float64) * labels),
        "newest_order": by_day(orders, np.maximum),
        "hours": by_day(ones, hourly=True),
        "contents": by_day(digests, hourly=True),
    }
    absorb(digests, stamps[ROW].to_numpy().astype(np.uint64))
    parts["digest"] = by_day(digests)
    return {
        str(UNDATED + timedelta(day)): Tally(**{name: part[at] for name, part in parts.items()})
        for at, day in enumerate(days.tolist())
    }
