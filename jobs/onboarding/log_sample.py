"""Reads the sample of the logs that `init` profiles, and detects the source's settings from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import find_column
from clickcross.common.errors import InputError
from clickcross.etl.ingest.load.due_files import merged_columns
from clickcross.etl.ingest.load.event_parser import EventParser
from clickcross.etl.ingest.load.rejected_rows import RejectCounter
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.ingest.sources.table_copies import copy_table_files
from clickcross.etl.readers.base import LogFile
from clickcross.etl.readers.delimited import Delimited
from clickcross.etl.readers.sparse import IMPORTANCE, LIST_OPTIONS, Sparse
from clickcross.features.parsing.numbers import plain_numbers
from clickcross.features.parsing.times import EPOCH_UNITS
from clickcross.features.parsing.values import nulled
from clickcross.features.source import Source

SAMPLE_ROWS = 300_000
SAMPLE_FILES = 20
# Rows with long vectors reach this first.
SAMPLE_BYTES = 512 << 20
HIVE_NULL = "\\N"
NULL_MARKERS = (HIVE_NULL, "NULL", "null", "(null)", "<NA>", "#N/A", "NaN", "nan")
# These can be real values (NA is Namibia), so they count as markers only in columns of numbers.
NUMBER_NULL_MARKERS = ("NA", "N/A", "None")


class Sample(NamedTuple):
    """A sample of the logs, and what was detected from it."""

    rows: pa.Table
    # The parsed label, time and day of each row.
    metadata: pa.Table
    # Includes the detected settings.
    source: Source
    # The features that the file format itself defines, by column.
    features: dict[str, dict[str, Any]]


def sample_logs(files: Sequence[SourceFile], source: Source, scratch: Path) -> Sample:
    """Reads the first rows of evenly spaced files, just as ingest will read them."""
    chosen = copy_table_files(files[:: -max(1, len(files) // SAMPLE_FILES)], scratch, source.timezone)
    opened: list[tuple[SourceFile, LogFile]] = []
    spellings: dict[str, str] = {}
    for file in chosen:
        if (log := file.open(source, source.roles).with_spellings(list(spellings))).columns:
            opened.append((file, log))
            spellings = merged_columns(spellings, [log])
    parts = [pa.schema([(name, pa.null()) for name in spellings]).empty_table()]
    metadata = []
    time_formats = set()
    for file, log in opened:
        names = [find_column(name, spellings) for name in log.columns]
        parser = EventParser(log, source, file.name, file.day)
        rejections = RejectCounter(log.where, source)
        size = 0
        for batch, batch_metadata in parser.events(rejections):
            filled = pa.table(batch.columns, names)
            parts.append(
                filled.drop_columns([name for name in names if filled[name].null_count == len(filled)])
            )
            metadata.append(batch_metadata)
            size += batch.nbytes
            if rejections.accepted >= SAMPLE_ROWS / len(chosen) or size >= SAMPLE_BYTES / len(chosen):
                break
        rejections.check_reject_share()
        time_formats.add(parser.time_format)
    if not sum(map(len, metadata)):
        raise InputError(f"{files[0].path} holds no rows.")

    rows = pa.concat_tables(parts, promote_options="default").combine_chunks()
    logs = [log for _, log in opened]
    detected: dict[str, Any] = _shared_dialect(logs)
    # ISO and epoch times are unambiguous, so they are left for each file to detect.
    if len(time_formats - {None}) == 1 and not time_formats & {"iso", *EPOCH_UNITS}:
        detected["time_format"] = (time_formats - {None}).pop()
    if not source.null and any(isinstance(log, Delimited) for log in logs):
        detected["null"] = _null_markers(rows, is_hive=detected.get("separator") == "\x01")
    is_sparse = all(isinstance(log, Sparse) for log in logs)
    if is_sparse and IMPORTANCE in rows.column_names:
        detected["weight"] = IMPORTANCE
    source = source.model_copy(update=detected)
    for index, column in enumerate(rows.columns):
        if column.type == pa.string():
            rows = rows.set_column(index, rows.field(index), nulled(column, source.null))
    return Sample(rows, pa.Table.from_batches(metadata), source, _sparse_features(rows) if is_sparse else {})


def _shared_dialect(logs: Sequence[LogFile]) -> dict[str, str]:
    """Returns the dialect settings on which the delimited files agree. The rest is detected for each file."""
    dialects = [vars(log.dialect()) for log in logs if isinstance(log, Delimited)]
    seen = {key: {dialect[key] for dialect in dialects} - {None} for key in ("separator", "quote", "escape")}
    if len(seen["separator"]) != 1:
        return {}
    return {key: values.pop() for key, values in seen.items() if len(values) == 1}


def _null_markers(rows: pa.Table, is_hive: bool) -> list[str]:
    candidates = [*NULL_MARKERS, *NUMBER_NULL_MARKERS]
    seen = {HIVE_NULL} if is_hive else set()
    seen_among_words = set()
    for column in (column for column in rows.columns if column.type == pa.string()):
        is_marker = pc.is_in(column, pa.array(candidates))
        if markers := set(column.filter(is_marker).unique().tolist()):
            seen |= markers
            if plain_numbers(column.filter(pc.invert(is_marker))) is None:
                seen_among_words |= markers
    real_values = seen_among_words & set(NUMBER_NULL_MARKERS)
    return [marker for marker in candidates if marker in seen - real_values]


def _sparse_features(rows: pa.Table) -> dict[str, dict[str, Any]]:
    """Returns an id feature for each field of a sparse format, even if its items look like quantities."""
    features: dict[str, dict[str, Any]] = {}
    for name in (name for name in rows.column_names if rows[name].type == pa.string()):
        is_list = pc.any(pc.match_substring_regex(rows[name], "[ :]")).as_py()
        longest = pc.max(pc.count_substring(rows[name], " ")).as_py() + 1
        options: dict[str, Any] = LIST_OPTIONS | {"pooling": "sum"}
        if longest > 32:
            options["max_length"] = min(2 * longest, 4096)
        features[name] = {"type": "id", **(options if is_list else {})}
    return features
