"""Each command's result in a few lines for a person."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clickcross.jobs.demo_run import DemoResult
    from clickcross.jobs.installing import Installed
    from clickcross.jobs.pipeline import FeaturesResult, IngestResult, RunResult
    from clickcross.jobs.scoring import Scored
    from clickcross.jobs.starter import Initialized


def initialized(result: Initialized) -> str:
    lines = [f"Wrote {result.config} from a sample of {result.rows_sampled:,} rows."]
    for kind in dict.fromkeys(result.features.values()):
        lines.append(f"  {kind}: {', '.join(name for name, own in result.features.items() if own == kind)}")
    lines += [f"  left out: {name} ({why})" for name, why in result.left_out.items()]
    option = "" if str(result.config) == "clickcross.yaml" else f" -c {shlex.quote(str(result.config))}"
    return "\n".join(
        [*lines, f"Check that each feature is known before the impression, then: clickcross run{option}"]
    )


def ingested(result: IngestResult) -> str:
    if result.retracted:
        return f"ingest    retracted the rows of {', '.join(result.retracted)}"
    if not result.files:
        return "ingest    up to date"
    read = f"{result.rows:,} rows from {_some(result.files, 'file')}, {result.rejected:,} rejected"
    return f"ingest    {read}, {_days(result.days)} ({_took(result.seconds)})"


def built(result: FeaturesResult) -> str:
    if not result.counted and not result.encoded:
        return f"features  up to date, encoding {result.encoding}"
    work = f"counted {_some(len(result.counted), 'day')}, encoded {_some(len(result.encoded), 'day')}"
    return f"features  {work}, encoding {result.encoding} ({_took(result.seconds)})"


def ran(result: RunResult) -> str:
    lines = [*([ingested(result.ingest)] if result.ingest else []), built(result.features)]
    if result.trained:
        ranks = f", {result.workers} workers over {result.transport}" if result.workers > 1 else ""
        lines.append(
            f"train     {result.model}, {_some(result.epochs, 'epoch')} of {result.rows['train']:,} rows, "
            f"{result.device} {result.precision}{ranks}, "
            f"{result.rows_per_second:,} rows/s ({result.seconds['train']:.1f} s)"
        )
    else:
        lines.append("train     up to date")
    lines.append(f"holdout   {_metrics(result.metrics)} on {result.rows['holdout']:,} {result.holdout} rows")
    lines.append(f"model     {result.model_id}, {'the champion' if result.promoted else 'not promoted'}")
    return "\n".join(lines)


def scored(result: Scored) -> str:
    return f"Scored {_some(result.rows, 'row')} with {result.model_id} into {result.out} ({_took(result.seconds)})."


def demonstrated(result: DemoResult) -> str:
    return "\n".join(
        [
            f"Trained on {result.rows:,} generated impressions ({_took(result.seconds)}). On the next day's:",
            "",
            *(f"  {name:20}{_metrics(metrics)}" for name, metrics in result.next_day.items()),
            "",
            f"The champion is {result.champion}. Try it:",
            f"  cd {shlex.quote(str(result.folder))} && clickcross score next_day.csv --out scored.csv",
        ]
    )


def installed(result: Installed) -> str:
    return "\n".join(f"Ready: {path}" for path in result.files)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _days(days: Sequence[str]) -> str:
    if not days or list(days) == ["1970-01-01"]:
        return "undated" if days else "no days"
    return days[0] if len(days) == 1 else f"{days[0]} to {days[-1]}"


def _took(seconds: Mapping[str, float]) -> str:
    return f"{sum(seconds.values()):.1f} s"


def _metrics(metrics: Mapping[str, float | None]) -> str:
    shown = {"AUC": metrics["auc"], "logloss": metrics["logloss"]}
    return "  ".join(
        f"{name} {'undefined' if value is None else f'{value:.4f}'}" for name, value in shown.items()
    )
