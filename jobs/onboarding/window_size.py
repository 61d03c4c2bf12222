"""Chooses the training window that `init` writes: the default, or a longer one if the logs are sparse."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from itertools import chain
from pathlib import Path

import pyarrow.compute as pc

from clickcross.common.batching import batches_of
from clickcross.common.columns import DAY
from clickcross.common.errors import InputError
from clickcross.etl.ingest.load.event_parser import EventParser
from clickcross.etl.ingest.load.rejected_rows import RejectCounter
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.sources.table_copies import copy_table_files
from clickcross.features.source import Source
from clickcross.train.settings import RetrainSettings, TrainSettings

DEFAULT_DAYS = TrainSettings().window_days
MAX_DAYS = 9999
# A window of this many rows is still retrained in full every day.
ENOUGH_ROWS = RetrainSettings().cheap_rows
# Up to this share of the rows is assumed to have wrong times, if it lies far before the rest.
OUTLIER_SHARE = 0.001
# A table that only Spark can read is copied this many bytes at a time.
COPY_BYTES = 128 << 20


def size_window(files: Sequence[SourceFile], source: Source, scratch: Path) -> tuple[int, str]:
    """Returns the window in days, and a clause that explains it. Reads at most the newest `ENOUGH_ROWS` rows."""
    dates = sorted({file.day for file in files if file.day})
    is_short = all(file.day for file in files) and (dates[-1] - dates[0]).days < DEFAULT_DAYS
    if is_short or not (source.time or dates):
        return DEFAULT_DAYS, "which holds all of these logs"
    rows = Counter[date]()
    for counts in _rows_by_day(files, source, scratch):
        rows.update(counts)
        if rows.total() >= ENOUGH_ROWS:
            break
    covered = 0
    newest = max(rows)
    for oldest in sorted(rows, reverse=True):
        covered += rows[oldest]
        if covered >= (1 - OUTLIER_SHARE) * rows.total():
            break
    if newest - min(rows) <= 2 * (newest - oldest):
        oldest = min(rows)
        covered = rows.total()
    days = min(max((newest - oldest).days + 1, DEFAULT_DAYS), MAX_DAYS)
    if rows.total() >= ENOUGH_ROWS:
        return days, f"which holds {ENOUGH_ROWS:,} rows or more; older days are not learned"
    return days, f"which holds the {covered:,} rows from {oldest} to {newest}"


def _rows_by_day(files: Sequence[SourceFile], source: Source, scratch: Path) -> Iterator[dict[date, int]]:
    newest_first = sorted(
        files, key=lambda file: (file.likely_day or date.min, file.modified_ns), reverse=True
    )
    batches = batches_of(newest_first, lambda file: file.size, COPY_BYTES)
    for file in chain.from_iterable(copy_table_files(batch, scratch, source.timezone) for batch in batches):
        # A bad file is skipped here, because ingest will report and hold it.
        with suppress(InputError):
            if (log := file.open(source, source.roles)).columns:
                rejections = RejectCounter(log.where, source)
                for _, metadata in EventParser(log, source, file.name, file.day).events(rejections):
                    yield {row["values"]: row["counts"] for row in pc.value_counts(metadata[DAY]).tolist()}
