"""The Spark task of ingest: it reads log files into Arrow batches, for delta-spark to write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl.deliveries import Receipt, Tally
from clickcross.etl.table import DataFile, Table
from clickcross.features.columns import DAY, LABEL, ORDER, ROW, TIME, WEIGHT, name_key, stored_name
from clickcross.features.errors import InputError
from clickcross.features.files import write_text
from clickcross.features.fingerprint import row_digests
from clickcross.features.formats.base import LogFile, Part
from clickcross.features.hashing import absorb
from clickcross.features.order import DRAW_BITS, NEWEST, UNDATED
from clickcross.features.source import Source
from clickcross.features.stamping import STAMP_SCHEMA, Rejections, Stamper

REJECT_SCHEMA = pa.schema([("file", pa.string()), ("text", pa.string()), ("reason", pa.string())])
REJECTS_A_FILE = 100_000


class Piece(NamedTuple):
    """A whole file, or some row groups of a Parquet file."""

    name: str
    log: LogFile
    day: date | None
    size: int
    part: Part | None
    # A folder of arrays of the numbers of its duplicate rows.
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
            pq.write_table(pa.Table.from_pylist(self._waiting, REJECT_SCHEMA), self._table.path / path)
            self._receipt.rejects.append(DataFile(path, len(self._waiting)))
            self._waiting.clear()


@dataclass(frozen=True)
class IngestJob:
    source: Source
    pieces: list[Piece]
    # The piece numbers of each task.
    tasks: list[range]
    # The source columns that the job writes, under their unescaped names.
    columns: pa.Schema
    receipts: Path
    rejects: Table

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            [*(field.with_name(stored_name(field.name)) for field in self.columns), *STAMP_SCHEMA]
        )

    def __call__(self, task_numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            for task in [number for batch in task_numbers for number in batch[0].tolist()]:
                for number in self.tasks[task]:
                    yield from self._read(number)
        except InputError as error:
            # Failing the job is what stops the commit; this is how the message gets past Spark intact.
            write_text(self.receipts / "error.txt", str(error))
            raise

    def raise_input_error(self) -> None:
        if (self.receipts / "error.txt").exists():
            raise InputError((self.receipts / "error.txt").read_text(encoding="utf-8")) from None

    def _read(self, number: int) -> Iterator[pa.RecordBatch]:
        piece, schema = self.pieces[number], self.schema
        receipt = Receipt(name=piece.name)
        writer = RejectWriter(self.rejects, receipt)
        reject = Rejections(piece.log.where, self.source, writer)
        skips = [np.load(path) for path in piece.skips.glob("*.npy")] if piece.skips else []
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
        write_text(self.receipts / f"{number}.json", receipt.model_dump_json())


def aligned(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.Array]:
    """The batch's columns in the schema's order; nulls for those that it lacks."""
    own = dict(zip(map(name_key, batch.schema.names), batch.columns, strict=True))
    for field in schema:
        column = own.get(name_key(field.name))
        yield (
            pa.nulls(len(batch), field.type) if column is None or column.null_count == len(batch) else column
        )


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
