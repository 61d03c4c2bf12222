"""The Spark task of ingest: it reads fragments of log files, and writes their rows as data files of `events`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import DAY, ROW, stored_name
from clickcross.common.dictionaries import ENCODED, without_unused
from clickcross.common.threads import prefetched
from clickcross.etl.ingest.deliveries import FileStats
from clickcross.etl.ingest.load.corrupt_files import CorruptFile, catch_corrupt_file
from clickcross.etl.ingest.load.event_files import DayWriter, align_columns, day_writer
from clickcross.etl.ingest.load.event_parser import METADATA_SCHEMA
from clickcross.etl.ingest.load.event_stats import event_digests, event_keys, stats_by_day
from clickcross.etl.ingest.load.fragments import Fragment, RowNumbers
from clickcross.etl.ingest.load.rejected_rows import RejectCount, RejectCounter, RejectWriter
from clickcross.etl.ingest.load.stored_rows import StoredRows
from clickcross.etl.ingest.row_keys.digests import content_digest, value_hashes
from clickcross.etl.ingest.row_keys.files import KeyWriter, key_writer
from clickcross.etl.storage.forgotten import Forgotten
from clickcross.etl.storage.table import DataFile, Table
from clickcross.features.parsing.column_types import TEXT, value_types
from clickcross.features.source import Source


def events_schema(columns: pa.Schema) -> pa.Schema:
    """Returns the schema of `events` for these source columns."""
    return pa.schema([*(field.with_name(stored_name(field.name)) for field in columns), *METADATA_SCHEMA])


class FragmentOutput(NamedTuple):
    """What a task made of one fragment, as far as it could be read."""

    stats: FileStats
    rejects: RejectCount
    # How its labels are spelled, or why it could not be read to its end.
    outcome: set[str] | CorruptFile


class TaskOutput(NamedTuple):
    """The output of each fragment of a task, and the data files that it wrote."""

    fragments: list[FragmentOutput]
    files: list[DataFile]


@dataclass(frozen=True)
class IngestTask:
    """Reads some fragments, and writes their events, rejected rows and row keys."""

    source: Source
    # The source columns to write, under their unescaped names.
    columns: pa.Schema
    events: Table
    rejects: Table
    key_folder: Path
    forgotten: Forgotten
    # Earlier days are past the retention.
    first_day: date

    def __call__(self, fragments: Sequence[Fragment]) -> TaskOutput:
        results = []
        with day_writer(self.events, events_schema(self.columns)) as writer:
            for fragment in fragments:
                stats = FileStats(name=fragment.name)
                reject_writer = RejectWriter(self.rejects, stats, self.forgotten)
                reject = fragment.reject_counter(self.source, reject_writer)
                outcome = catch_corrupt_file(
                    fragment.name, partial(self._write, fragment, stats, reject, writer)
                )
                if not isinstance(outcome, CorruptFile):
                    reject_writer.flush()
                results.append(FragmentOutput(stats, reject.count, outcome))
        return TaskOutput(results, writer.files)

    def _write(
        self, fragment: Fragment, stats: FileStats, reject: RejectCounter, writer: DayWriter
    ) -> set[str]:
        """Returns how the fragment's labels are spelled."""
        parser = fragment.parser(self.source)
        events = parser.events(reject, fragment.part, encoded=True)
        # The SQL step keys the rows before its query, and stored rows have their keys already.
        has_keys = self.source.sql or isinstance(fragment.log, StoredRows)
        with nullcontext() if has_keys else key_writer(self.key_folder, stats) as keys:
            for batch in prefetched(self._read(fragment, events, stats, keys)):
                writer.write(batch)
        return parser.label_spellings

    def _read(
        self,
        fragment: Fragment,
        events: Iterable[tuple[pa.RecordBatch, pa.RecordBatch]],
        stats: FileStats,
        keys: KeyWriter | None,
    ) -> Iterator[pa.RecordBatch]:
        """Yields the fragment's rows as `events` stores them, and accounts for every row in `stats`."""
        schema = events_schema(self.columns)
        duplicates = RowNumbers(fragment.duplicate_lists, ROW)
        for batch, metadata in events:
            row_numbers = metadata[ROW].to_numpy()
            digests, content = self._digest(fragment, batch, metadata, keys)
            kept = self._rows_to_keep(batch, metadata, duplicates.contains(row_numbers), stats)
            if not kept.all():
                batch = batch.filter(kept)
                metadata = metadata.filter(kept)
                digests = digests[kept]
            days = stats_by_day(digests, metadata, self.source.timezone)
            stats.add(FileStats(name=fragment.name, days=days, content=content))
            columns = list(align_columns(batch, self.columns))
            for name, column in zip(self.columns.names, columns, strict=True):
                if not (known := stats.cell_types.get(name, 0)) & TEXT:
                    texts = without_unused(column).dictionary if column.type == ENCODED else column
                    stats.cell_types[name] = value_types(texts, known)
            yield pa.record_batch([*columns, *metadata.columns], schema.names)

    def _digest(
        self, fragment: Fragment, batch: pa.RecordBatch, metadata: pa.RecordBatch, keys: KeyWriter | None
    ) -> tuple[np.ndarray, int]:
        """Returns each row's digest. With `keys`, it also writes theirs, and returns the batch's content digest."""
        hashes = value_hashes(batch)
        digests = event_digests(hashes, metadata)
        if not keys:
            return digests, 0
        row_numbers = metadata[ROW].to_numpy()
        keys.write(row_numbers, event_keys(self.source, fragment.name, batch, hashes, metadata))
        return digests, content_digest(digests, row_numbers)

    def _rows_to_keep(
        self, batch: pa.RecordBatch, metadata: pa.RecordBatch, is_duplicate: np.ndarray, stats: FileStats
    ) -> np.ndarray:
        """Returns a mask of the rows that go into `events`, and counts each other row once in `stats`."""
        is_expired = np.asarray(pc.less(metadata[DAY], self.first_day)) & ~is_duplicate
        for counts, mask in ((stats.duplicates, is_duplicate), (stats.expired, is_expired)):
            if mask.any():
                counts.update(metadata[DAY].filter(mask).cast(pa.string()).tolist())
        is_forgotten = self.forgotten.rows_in(batch) & ~(is_duplicate | is_expired)
        stats.filtered += int(is_forgotten.sum())
        return np.asarray(~(is_duplicate | is_expired | is_forgotten))
