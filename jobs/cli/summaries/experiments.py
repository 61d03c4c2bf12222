"""Summaries of `compare`, `importance` and `tune`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from clickcross.jobs.formatting import (
    format_count,
    format_days,
    format_duration,
    format_metric,
    format_metrics,
    format_table,
)

if TYPE_CHECKING:
    from clickcross.jobs.analysis.experiments.compare import Comparison
    from clickcross.jobs.analysis.experiments.importance import FieldImportance, ImportanceResult
    from clickcross.jobs.analysis.experiments.tune import TuneResult
    from clickcross.train.evaluation.breakdowns import Difference

SHOWN_FIELDS = 20
SHOWN_TRIALS = 5


def format_comparison(result: Comparison) -> str:
    """Shows each model's metrics, their difference from the first model's, and the model's costs."""
    has_gauc = "gauc" in result.entries[0].metrics
    header = ["", "model", "auc", "against first", "logloss", "against first"]
    if has_gauc:
        header.append("gauc")
    rows = [[*header, "parameters", "flops/row", "train rows/s", "ms for 1, 200 rows"]]
    for index, entry in enumerate(result.entries):
        row = ["*" if entry.unbeaten else "", entry.name]
        row += _against_first(entry.metrics, entry.against_first, is_first=not index)
        if has_gauc:
            row.append(format_metric(entry.metrics["gauc"]))
        row += [f"{count:,}" for count in (entry.parameters, entry.flops_per_row, entry.rows_per_second)]
        row.append(", ".join(f"{latency:.1f}" for latency in entry.latency_ms.values()))
        rows.append(row)
    period = format_days(result.days) if result.days else "the holdout"
    return (
        f"{format_table(rows)}\n\n{_label_table(result)}"
        f"On {result.rows:,} rows of {period}, with 95% intervals. * No other is as good in both logloss and FLOPs."
    )


def _against_first(
    metrics: Mapping[str, float | None], differences: Mapping[str, Difference | None], is_first: bool
) -> Iterator[str]:
    for name, difference in differences.items():
        yield format_metric(metrics[name])
        yield "{:+.4f} ± {:.4f}".format(*difference) if difference and not is_first else ""


def _label_table(result: Comparison) -> str:
    rows = [["", "label", "model", "auc", "against first", "logloss", "against first", "positives"]]
    for label in result.entries[0].labels:
        for index, entry in enumerate(result.entries):
            metrics = entry.labels[label]["metrics"]
            figures = _against_first(metrics, entry.labels[label]["against_first"], is_first=not index)
            rows.append(["", label, entry.name, *figures, f"{metrics['positives']:,}"])
    return f"{format_table(rows)}\n\n" if len(rows) > 1 else ""


def format_importance(result: ImportanceResult) -> str:
    """Lists the most important source features, and then the most important fields that are derived from them."""
    sources = [field for field in result.fields if field.kind == "source"]
    derived = [field for field in result.fields if field.kind != "source"]
    blocks = [
        f"{result.model} on {result.rows:,} rows of the holdout: {format_metrics(result.metrics)}",
        _importance_table("feature, with what is derived from it", sources),
        *([_importance_table("cross or derived feature, alone", derived)] if derived else []),
        "What the model loses when a field is shuffled among the rows, with 95% intervals. * Beyond chance.",
    ]
    return "\n\n".join(blocks)


def _importance_table(title: str, fields: list[FieldImportance]) -> str:
    def is_clear(field: FieldImportance) -> bool:
        return field.logloss_rise.value > field.logloss_rise.margin

    rows = [["", title, "logloss rise", "AUC drop", "parameters"]]
    for field in fields[:SHOWN_FIELDS]:
        rows.append(
            [
                "*" if is_clear(field) else "",
                f"{field.name} (+{len(field.includes)})" if field.includes else field.name,
                "{:+.5f} ± {:.5f}".format(*field.logloss_rise),
                "{:+.4f} ± {:.4f}".format(*field.auc_drop) if field.auc_drop else "undefined",
                f"{field.parameters_with_derived:,}",
            ]
        )
    if not (rest := fields[SHOWN_FIELDS:]):
        return format_table(rows)
    clear = sum(map(is_clear, rest))
    return f"{format_table(rows)}\n... and {len(rest):,} more, {clear:,} of them with a *. --json lists all."


def format_tuning(result: TuneResult) -> str:
    """Shows the config as it is beside the best trials, and says what to change."""
    from clickcross.jobs.config.file import yaml_scalar

    current, *others = result.trials
    trained = sorted(
        (trial for trial in others if trial.metrics), key=lambda trial: (trial.metrics or {})["logloss"] or 0
    )
    rows = [["logloss", "auc", "parameters", "changes"]]
    for trial in [current, *trained[:SHOWN_TRIALS]]:
        metrics = trial.metrics or {}
        changes = " ".join(f"{key}={yaml_scalar(value)}" for key, value in trial.changes.items())
        figures = [f"{metrics['logloss']:.5f}", format_metric(metrics["auc"]), f"{trial.parameters:,}"]
        rows.append([*figures, changes or "(the config as it is)"])
    failed = f", of which {len(others) - len(trained):,} failed" if len(trained) < len(others) else ""
    gain = " The logloss falls by {:.5f} ± {:.5f}.".format(*result.gain) if result.gain else ""
    lines = [
        f"Ran {format_count(len(result.trials), 'trial')} on {result.rows:,} validation rows{failed} "
        f"({format_duration(result.seconds)}).",
        "",
        format_table(rows),
        "",
    ]
    if not result.changes:
        return "\n".join([*lines, f"Keep the config as it is: {result.reason}."])
    lines += [
        f"These settings are recommended: {result.reason}.{gain}",
        *(f"  {key}: {yaml_scalar(value)}" for key, value in result.changes.items()),
        f"Wrote them to {result.written_to}." if result.written_to else "--write puts them in the config.",
    ]
    return "\n".join(lines)
