"""`init`: profiles the logs and writes a first config."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from clickcross.common.columns import LABEL, match_column, require_column
from clickcross.common.errors import InputError
from clickcross.common.paths import is_url, parse_path, write_text
from clickcross.etl.ingest.sources.discovery import SourcePath
from clickcross.etl.spark.session import use_spark
from clickcross.features.parsing.numbers import MARKS
from clickcross.features.source import Source
from clickcross.features.stats.profiling import ColumnDecision, profile_columns
from clickcross.jobs.config.file import yaml_scalar
from clickcross.jobs.config.schema import FORMAT, explain
from clickcross.jobs.onboarding.label_options import label_entries
from clickcross.jobs.onboarding.log_sample import SAMPLE_BYTES, SAMPLE_FILES, sample_logs
from clickcross.jobs.onboarding.window_size import size_window

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

SMALL_LOGS_ROWS = 150_000

TEMPLATE = """\
# Relative paths are relative to this file.
format: {format}
warehouse: ./warehouse

source:
{source}
{labels}
# Decided from a sample of {rows:,} rows. Not every leak can be seen in the data, so check that each
# of these columns is known before the impression is shown.
features:
{features}{hour_example}

# A cross has one weight for each combination of its features, hashed into `buckets`.
crosses:
  # {cross_example}

# A full retrain adds up to this many crosses, and counts up to this many ids and crosses, where they pay.
# `clickcross crosses pin` writes its choice into this file.
auto:
  crosses: 20
  counts: 40

model:
  name: deepfm  # `clickcross compare all` shows what the others would gain and cost
  hidden: [128, 64]
  dropout: 0.2
  ranks: true
{small_model}{metrics}
train:
  window: {window}  # how many of the newest days to learn from, {window_why}
{small_train}"""
LABELS = """
# The labels beside the click. One with `after` is 0 wherever that label is 0.
labels:
{}"""
SMALL_MODEL = """\
  # For logs this small. Remove these two, and dense_rate, once they pass a few hundred thousand rows.
  embedding_dim: 8
  ensemble: 3
"""
SMALL_TRAIN = "  dense_rate: 0.002\n"


@dataclass(frozen=True)
class InitResult:
    """The result of `init`.

    Attributes:
        config: The config file that was written.
        rows_sampled: The number of rows that were profiled.
        features: Each feature's entry in the config.
        left_out: For each other column, why it is not a feature.
        window: The value of `train.window`.
        window_why: Which rows that window covers.
        labels: Each further label's entry in the config.
    """

    config: Path
    rows_sampled: int
    features: dict[str, dict[str, Any]]
    left_out: dict[str, str]
    window: str
    window_why: str
    labels: dict[str, dict[str, Any]] = field(default_factory=dict)


def init(
    logs: str | Path,
    label: str,
    *,
    time: str | None = None,
    timezone: str = "UTC",
    labels: Sequence[str] = (),
    exclude: Sequence[str] = (),
    header: bool = True,
    time_format: str | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
    escape: str | None = None,
    null: Sequence[str] = (),
    positive: Sequence[str] = (),
    table: bool = False,
    config: str | Path = "clickcross.yaml",
    force: bool = False,
    spark: "SparkSession | None" = None,
) -> InitResult:
    """Profiles a sample of the logs, and writes a commented config.

    Args:
        logs: A file, folder, glob or Delta table; or, with `table`, the name of a table in Spark's catalog.
        label: The column that says whether there was a click.
        time: The column with the impression's time.
        timezone: The time zone in which days begin.
        labels: The columns of further labels, which the model predicts too.
        exclude: Columns that must not become features.
        header: Whether text files have a header line. Without one the columns are named c0, c1, and so on.
        time_format: The format of the times; needed only if it is ambiguous.
        encoding: The text encoding of the logs.
        decimal: The decimal mark, "." or ","; needed only if it is ambiguous.
        separator: The field separator; detected by default.
        quote: The quote character, or "none"; detected by default.
        escape: The escape character, or "none"; detected by default.
        null: The markers for a missing value; detected by default.
        positive: The label values that mean a click.
        table: Whether `logs` names a table in Spark's catalog.
        config: The file to write.
        force: Whether to replace an existing file.
        spark: The session to use if Spark is needed; by default one is started.

    Returns:
        The features that were chosen, the columns that were left out, and the training window.

    Raises:
        InputError: If the config exists already, the logs cannot be read, or no column can be a feature.
    """
    config = Path(config)
    logs = str(logs if table else parse_path(logs))
    if config.exists() and not force:
        raise InputError(
            f"{config} exists already. Pass --force to replace it, or name another file with -c."
        )
    if decimal not in (None, *MARKS):
        raise InputError(f"--decimal takes '.' or ',', not {decimal!r}.")
    options = {
        "time": time,
        "time_format": time_format,
        "timezone": timezone,
        "header": header,
        "encoding": encoding,
        "separator": separator,
        "quote": quote,
        "escape": escape,
        "null": null,
        "positive": positive,
    }
    try:
        path = logs if is_url(logs) or Path(logs).is_absolute() else os.path.relpath(logs, config.parent)
        source = Source.model_validate(
            {**({"table": logs} if table else {"path": path}), "label": label, **options}
        )
    except ValidationError as error:
        raise InputError(explain(error)) from None
    source_path = SourcePath(logs, Path.cwd(), in_catalog=table)
    with use_spark(spark), tempfile.TemporaryDirectory(prefix="clickcross-") as scratch:
        if not (files := source_path.files(skip=(config.parent / "warehouse").resolve())):
            raise source_path.missing()
        sample, metadata, source, known_features = sample_logs(files, source, Path(scratch))
        days, window_why = size_window(files, source, Path(scratch))

    excluded = [require_column(name, sample.column_names, logs) for name in exclude]
    label_columns = {
        column: sample[column].combine_chunks()
        for column in (require_column(name, sample.column_names, logs) for name in labels)
    }
    roles = [match_column(name, sample.column_names) for name in source.roles]
    columns = [
        (name, sample[name].combine_chunks())
        for name in sample.column_names
        if name not in [*roles, *label_columns, *excluded]
    ]
    decisions = profile_columns(columns, metadata, source.timezone, decimal)
    for name in known_features.keys() & decisions.keys():
        if decisions[name].feature:
            decisions[name] = ColumnDecision(known_features[name], decisions[name].why)
    decisions |= {
        name: ColumnDecision(None, "excluded") for name in excluded if name not in [*roles, *label_columns]
    }
    features = {name: decision.feature for name, decision in decisions.items() if decision.feature}
    left_out = {name: decision.why for name, decision in decisions.items() if not decision.feature}
    if not features:
        reasons = "; ".join(f"{name}: {why}" for name, why in left_out.items())
        raise InputError(f"{logs} has no column that could be a feature. {reasons}".strip())
    further = label_entries(label_columns, metadata[LABEL].to_numpy(), source, list(features))
    result = InitResult(config, len(metadata), features, left_out, f"{days}d", window_why, further)
    # A sample of many files reads only some of them.
    is_small = (
        len(metadata) * max(1, len(files) / SAMPLE_FILES) < SMALL_LOGS_ROWS
        and sample.nbytes < SAMPLE_BYTES / 2
    )
    write_text(config, _render(source, decisions, result, is_small))
    return result


def _render(source: Source, decisions: dict[str, ColumnDecision], result: InitResult, is_small: bool) -> str:
    settings = source.model_dump(exclude_defaults=True)
    if source.time:
        settings["timezone"] = source.timezone
    entries = {
        name: f"{yaml_scalar(name)}: {yaml_scalar(feature)}"
        for name, (feature, _) in decisions.items()
        if feature
    }
    width = min(44, max(map(len, entries.values())))
    lines = [
        f"  {entries[name]:{width}}  # {why}" if feature else f"  # {yaml_scalar(name)} is left out: {why}"
        for name, (feature, why) in decisions.items()
    ]
    users = [name for name in entries if re.fullmatch(r"u(ser)?[_ ]?id|user", name, re.IGNORECASE)]
    labels = "".join(
        f"  {yaml_scalar(name)}: {yaml_scalar(entry)}\n" for name, entry in result.labels.items()
    )
    return TEMPLATE.format(
        format=FORMAT,
        source="\n".join(f"  {key}: {yaml_scalar(value)}" for key, value in settings.items()),
        labels=labels and LABELS.format(labels),
        rows=result.rows_sampled,
        small_model=SMALL_MODEL if is_small else "",
        small_train=SMALL_TRAIN if is_small else "",
        window=result.window,
        window_why=result.window_why,
        features="\n".join(lines),
        metrics=f"\nmetrics:\n  user: {yaml_scalar(users[0])}  # for GAUC\n" if users else "",
        hour_example="\n  # hour_of_day: {type: time, part: hour}" if source.time else "",
        cross_example=f"my_cross: {{of: [{', '.join(map(yaml_scalar, list(entries)[:2]))}], buckets: 100000}}",
    )
