"""Fragments, the units in which tasks read log files."""

from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.parquet import read_parquet
from clickcross.common.row_order import NEWEST
from clickcross.etl.ingest.deliveries import Delivery
from clickcross.etl.ingest.load.event_parser import EventParser
from clickcross.etl.ingest.load.rejected_rows import RejectCounter
from clickcross.etl.ingest.load.stored_rows import StoredRows
from clickcross.etl.readers.base import FilePart, LogFile, OnMalformed, ignore_malformed
from clickcross.features.source import Source


class Fragment(NamedTuple):
    """What one task reads of a log file: all of it, or a part."""

    # The log file's name.
    name: str
    log: LogFile
    day: date | None
    size: int
    part: FilePart | None
    # Files that list the numbers of its rows whose id is a duplicate.
    duplicate_lists: Sequence[Path] = ()

    def reject_counter(self, source: Source, on_reject: OnMalformed = ignore_malformed) -> RejectCounter:
        """Returns a new counter of its bad rows."""
        return RejectCounter(self.log.where, source, on_reject, self.part)

    def parser(self, source: Source) -> EventParser:
        """Returns a new parser of its file."""
        return EventParser(self.log, source, self.name, self.day)

    def events(self, source: Source) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Yields batches of its good rows, as `EventParser.events` does, and keeps no record of the bad ones."""
        return self.parser(source).events(self.reject_counter(source), self.part)


def stored_fragment(rows: StoredRows, delivery: Delivery) -> Fragment:
    """Returns a fragment that gives stored rows to this delivery."""
    return Fragment(delivery.name, rows, delivery.path_date, delivery.size, None)


class RowNumbers:
    """A set of row numbers, read from one column of some Parquet files."""

    def __init__(self, paths: Sequence[Path], column: str) -> None:
        # The last is above every row, so that a search never runs off the end.
        self._sorted = np.sort(np.concatenate([*(read_parquet(path)[column] for path in paths), [NEWEST]]))

    def contains(self, row_numbers: np.ndarray) -> np.ndarray:
        """Returns a mask of the rows that are in the set."""
        return np.asarray(self._sorted[np.searchsorted(self._sorted, row_numbers)] == row_numbers)
