"""The Spark task of ingest: it reads log files into Arrow batches, for delta-spark to write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl.deliveries import Receipt, Tally
from clickcross.etl.table import DataFile, Table
from clickcross.features.columns import DAY, LABEL, ORDER, ROW, TIME, name_key, stored_name
from clickcross.features.errors import InputError
from clickcross.features.files import write_text
from clickcross.features.fingerprint import row_digests
from clickcross.features.logfile import LogFile
from clickcross.features.order import DRAW_BITS, UNDATED
from clickcross.features.source import Source
from clickcross.features.stamping import STAMP_SCHEMA, Stamper

REJECT_SCHEMA = pa.schema([("file", pa.string()), ("text", pa.string()), ("reason", pa.string())])
REJECTS_A_FILE = 100_000


class Piece(NamedTuple):
    """A whole file, or some row groups of a Parquet file."""

    name: str
    log: LogFile
    day: date | None
    size: int
    row_groups: range | None = None
    first_row: int = 0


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
        rejected: list[dict[str, str]] = []

        def reject(text: str, reason: str) -> None:
            rejected.append({"file": piece.name, "text": text, "reason": reason})
            if len(rejected) == REJECTS_A_FILE:
                self._store(rejected, receipt)

        stamper = Stamper(piece.log, self.source, piece.name, piece.day)
        for batch, stamps in stamper.events(reject, piece.row_groups, piece.first_row):
            receipt.add(Receipt(name=piece.name, days=_tallies(batch, stamps, self.source.timezone)))
            own = dict(zip(map(name_key, batch.schema.names), batch.columns, strict=True))
            columns = [
                own.get(name_key(field.name)) or pa.nulls(len(batch), field.type) for field in self.columns
            ]
            yield pa.record_batch([*columns, *stamps.columns], schema=schema)
        stamper.require_few_rejects()
        self._store(rejected, receipt)
        write_text(self.receipts / f"{number}.json", receipt.model_dump_json())

    def _store(self, rejected: list[dict[str, str]], receipt: Receipt) -> None:
        if rejected:
            path = self.rejects.new_path()
            pq.write_table(pa.Table.from_pylist(rejected, REJECT_SCHEMA), self.rejects.path / path)
            receipt.rejects.append(DataFile(path, len(rejected)))
            rejected.clear()


def _tallies(batch: pa.RecordBatch, stamps: pa.RecordBatch, timezone: str) -> dict[str, Tally]:
    labels, days = stamps[LABEL].to_numpy(), stamps[DAY].cast(pa.int32()).to_numpy()
    hours = pl.Series(stamps[TIME]).dt.convert_time_zone(timezone).dt.hour().fill_null(0).to_numpy()
    digests = row_digests(batch, [labels, stamps[ROW].to_numpy(), stamps[ORDER].to_numpy() >> DRAW_BITS])
    distinct, which = np.unique(days, return_inverse=True)
    sums = np.zeros(len(distinct), np.uint64)
    np.add.at(sums, which, digests)
    by_hour = np.bincount(which * 24 + hours, minlength=24 * len(distinct)).reshape(-1, 24)
    tallied = zip(distinct.tolist(), by_hour.tolist(), np.bincount(which, labels), sums.tolist(), strict=True)
    return {
        str(UNDATED + timedelta(day)): Tally(
            rows=sum(hourly), clicks=int(clicks), hours=hourly, digest=digest
        )
        for day, hourly, clicks, digest in tallied
    }
