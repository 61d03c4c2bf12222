"""Opens the files to score, with the settings by which the model's training logs were read."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from clickcross.common.columns import find_column, match_column, name_key
from clickcross.common.errors import InputError
from clickcross.etl.ingest.load.due_files import merged_columns
from clickcross.etl.ingest.sources.discovery import SourceFile
from clickcross.etl.readers.base import LogFile, OnMalformed
from clickcross.features.encoding.labels import label_columns
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.labels import LabelReader
from clickcross.features.parsing.values import text_type
from clickcross.features.source import Source
from clickcross.serving.preparer import Preparer


def raise_on_malformed(file: Path) -> OnMalformed:
    """Returns a handler that raises `InputError` for a malformed row, since skipping one would shift the rest."""

    def refuse(text: str, reason: str) -> None:
        raise InputError(f"{file} cannot be scored row for row: {reason}, in: {text[:200]!r}")

    return refuse


def open_logs(
    files: Sequence[SourceFile], model: Preparer, source: Source, is_one_file: bool, extra: Sequence[str] = ()
) -> list[LogFile]:
    """Opens the files, with column names matched across them. `extra` names columns to read beside the model's."""
    # Null markers are kept, because values are copied to the output. The encoding handles the markers itself.
    source = source.model_copy(update={"null": []})
    logs = []
    names: dict[str, None] = {}
    expected = [*model.columns, *extra, *source.query_words]
    for file in files:
        if is_one_file:
            # For a single file, keep only the partition folders' columns that the model needs.
            constants = {
                name: value for name, value in file.constants.items() if match_column(name, expected)
            }
            file = file._replace(constants=constants)
        log = file.open(source, expected)
        if log.is_positional and not source.sql:
            log = _named_by_position(log, model, source)
        log = log.with_spellings([*names, *source.query_words], source.sql or "")
        logs.append(log)
        names |= dict.fromkeys(log.columns)
    return logs


def _named_by_position(log: LogFile, model: Preparer, source: Source) -> LogFile:
    """Names the columns of a file with no header. It may lack the labels, which shifts every later column."""
    trained_on = [name for name in model.manifest.columns if re.fullmatch(r"c\d+", name)]
    if len(log.stored) == len(trained_on):
        return log
    label_index = trained_on.index(find_column(source.label, trained_on) or source.label)
    labels = [source.label, *label_columns(model.encoding.spec.labels).values()]
    names = [name for name in trained_on if not find_column(name, labels)]
    if len(log.stored) == len(names):
        first_batch = next(log.batches(raise_on_malformed(log.path)))
        if label_index >= len(log.stored) or not _could_be_labels(first_batch[label_index], source):
            return replace(log, stored=pa.schema([(name, pa.string()) for name in names]))
    raise InputError(
        f"{log.path} has no header and {len(log.stored)} columns, but the model's had {len(trained_on)}, "
        f"and it is not clear which are which. Add a header line: {', '.join(trained_on[:3])}, ..."
    )


def _could_be_labels(column: pa.Array, source: Source) -> bool:
    try:
        labels = LabelReader("", source.positive)(column)
    except InputError:
        return False
    return bool(labels.any() if source.positive else (labels >= 0).all())


def with_absent_columns(log: LogFile, model: Preparer) -> LogFile:
    """Adds null columns for the model's columns that a sparse file, such as JSON, never mentions."""
    missing = [name for name in model.columns if log.columns and not match_column(name, log.columns)]
    for name in missing:
        if not log.is_sparse or len(missing) == len(model.columns):
            if model.manifest.source.sql or name not in model.encoding.spec.columns:
                model.require(name, log.columns, log.where)
            log.require(name)
        model.warn_of_absence(name)
    if not missing:
        return log
    return log.with_constants({**log.constants, **dict.fromkeys(missing, pa.scalar(None))})


def raw_rows(log: LogFile, batch: pa.RecordBatch, model: Preparer) -> RawRows:
    """Returns a batch of a file as the model's encoding takes it."""
    typed_columns = log.typed
    typed = [name for name in model.columns if match_column(name, batch.schema.names) in typed_columns]
    return model.raw(batch)._replace(typed=typed, is_from_files=True)


def shared_schema(logs: Sequence[LogFile]) -> pa.Schema:
    """Returns the union of the files' columns. A column whose type differs between files becomes text."""
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for log in logs for field in log.schema):
        types.setdefault(name_key(field.name), set()).add(field.type)
    fields = []
    for name in merged_columns({}, logs):
        first, *others = types[name_key(name)] - {pa.null()} or [pa.null()]
        fields.append((name, text_type(first) if others else first))
    return pa.schema(fields)
