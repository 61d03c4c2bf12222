"""Summaries of `run` and its stages. Each line begins with a label ten characters wide."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from clickcross.jobs.formatting import (
    format_additions,
    format_count,
    format_days,
    format_duration,
    format_label,
    format_metrics,
    printable,
)

if TYPE_CHECKING:
    from clickcross.jobs.operations.backfill import BackfillResult
    from clickcross.jobs.pipeline.check_days import CheckResult
    from clickcross.jobs.pipeline.commands import IngestResult, RunResult
    from clickcross.jobs.pipeline.results import FeaturesResult

MAX_LISTED_DAYS = 10


def format_ingest(result: IngestResult) -> str:
    """Shows the rows that were read, and the files that are waiting or held."""
    if result.retracted:
        return f"ingest    retracted the rows of {', '.join(result.retracted)}"
    lines = []
    if result.kept:
        lines.append(f"ingest    kept the old rows of {format_count(len(result.kept), 'file')}")
    if result.files:
        counts = (
            f"{result.rows:,} rows from {format_count(result.files, 'file')}, {result.rejected:,} rejected"
        )
        if result.filtered:
            counts += f", {result.filtered:,} filtered out"
        if result.duplicates:
            counts += f", {format_count(result.duplicates, 'duplicate')}"
        lines.append(f"ingest    {counts}, {format_days(result.days)} ({format_duration(result.seconds)})")
    else:
        lines.append("ingest    up to date")
    lines += [f"waiting   {name}: {reason}" for name, reason in result.waiting.items()]
    lines += [f"held      {name}" for name in result.held]
    return "\n".join(lines)


def format_features(result: FeaturesResult) -> str:
    """Shows the days that were left out, and the days that were built."""
    return "\n".join([*left_out_lines(result), feature_work_line(result, result.seconds)])


def format_run(result: RunResult) -> str:
    """Shows each stage of a run, the holdout metrics, and the gate's decision."""
    lines = [format_ingest(result.ingest)] if result.ingest else []
    lines += [
        format_features(result.features),
        *_training_lines(result),
        *_holdout_lines(result),
        f"gate      {'passed' if result.passed else 'refused'}: {result.gate}",
        f"model     {result.model_id}, {'the champion' if result.promoted else 'not promoted'}",
    ]
    return "\n".join(lines)


def left_out_lines(result: CheckResult | FeaturesResult) -> list[str]:
    """Returns the lines about rows and days that training does not use."""
    days = [f"          {day}, {reason}" for day, reason in result.left_out.items()]
    lines = []
    if result.rows_too_old:
        lines.append(f"left out  {format_count(result.rows_too_old, 'row')} older than train.window")
    if days:
        lines.append(
            f"left out  {format_count(result.rows_left_out, 'row')} of {format_count(len(days), 'day')}"
        )
    if len(days) > MAX_LISTED_DAYS:
        lines.append(f"          the newest {MAX_LISTED_DAYS}:")
    return lines + days[-MAX_LISTED_DAYS:]


def feature_work_line(result: FeaturesResult | BackfillResult, seconds: Mapping[str, float]) -> str:
    """Returns the line that says how many days each feature stage built."""
    if not (result.counted or result.encoded or result.crossed):
        return f"features  up to date, encoding {result.encoding}"
    work = f"counted {format_count(len(result.counted), 'day')}"
    work += f", encoded {format_count(len(result.encoded), 'day')}"
    if result.crossed:
        work += f", cross_stats of {format_count(len(result.crossed), 'day')}"
    return f"features  {work}, encoding {result.encoding} ({format_duration(seconds)})"


def _training_lines(result: RunResult) -> list[str]:
    if not result.trained:
        return [
            f"train     up to date: {result.why if result.mode == 'none' else 'this model exists already'}"
        ]
    workers = f", {result.workers} workers over {result.transport}" if result.workers > 1 else ""
    return [
        f"retrain   {'in full, as' if result.mode == 'full' else 'warm,'} {result.why}",
        *_automatic_lines(result),
        f"train     {result.model}, {format_count(result.epochs, 'epoch')} of {result.rows['train']:,} rows, "
        f"{result.device} {result.precision}{workers}, "
        f"{result.rows_per_second:,} rows/s ({result.seconds['train']:.1f} s)",
    ]


def _automatic_lines(result: RunResult) -> list[str]:
    if result.mode != "full" or not (result.automatic or "search" in result.seconds):
        return []
    if not result.automatic:
        return ["search    no cross or count pays"]
    lines = [f"search    added {format_additions(result.automatic)}, with these gains in logloss:"]
    for addition in result.automatic:
        counted = ", counted" if addition.counts else ""
        lines.append(
            f"          {addition.gain:.5f} ± {addition.margin:.5f}  {printable(addition.name)}{counted}"
        )
    return lines


def _holdout_lines(result: RunResult) -> list[str]:
    interval = "; AUC {:.3f} to {:.3f} at 95%".format(*result.auc_interval) if result.auc_interval else ""
    lines = [
        f"holdout   {format_metrics(result.metrics)} on {result.rows['holdout']:,} {result.holdout} rows "
        f"with {format_count(result.holdout_clicks, 'click')}{interval}"
    ]
    for column, segments in result.segments.items():
        lines += [
            f"          {column}={printable(value)}: {format_metrics(metrics)} on {metrics['rows']:,}"
            for value, metrics in segments.items()
        ]
    return lines + [f"label     {name}: {format_label(label)}" for name, label in result.labels.items()]
