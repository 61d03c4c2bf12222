"""Summaries of `init` and `demo`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from clickcross.jobs.formatting import (
    format_duration,
    format_metrics,
    printable,
)

if TYPE_CHECKING:
    from clickcross.jobs.onboarding.demo import DemoResult
    from clickcross.jobs.onboarding.init import InitResult


def format_init(result: InitResult) -> str:
    """Lists the chosen features by kind, the columns left out, and the next command to run."""
    names_by_kind: dict[str, list[str]] = {}
    for name, feature in result.features.items():
        options = "".join(f", {key} {value!r}" for key, value in feature.items() if key != "type")
        names_by_kind.setdefault(feature["type"] + options, []).append(name)
    option = "" if str(result.config) == "clickcross.yaml" else f" -c {shlex.quote(str(result.config))}"
    lines = [
        f"Wrote {result.config} from a sample of {result.rows_sampled:,} rows.",
        *(f"  {kind}: {', '.join(names)}" for kind, names in names_by_kind.items()),
        *(
            f"  label: {name}" + "".join(f", {key}: {value}" for key, value in entry.items())
            for name, entry in result.labels.items()
        ),
        *(f"  left out: {name} ({reason})" for name, reason in result.left_out.items()),
        f"  train.window: {result.window}, {result.window_why}",
        f"Check that each feature is known before the impression, then: clickcross run{option}",
    ]
    return "\n".join(map(printable, lines))


def format_demo(result: DemoResult) -> str:
    """Shows each model's metrics on the next day, and some commands to try."""
    lines = [
        f"Trained on {result.rows:,} generated impressions ({format_duration(result.seconds)}). On the next day's:",
        "",
        *(f"  {name:20}{format_metrics(metrics)}" for name, metrics in result.next_day.items()),
        "",
        f"The report is {result.report}, and the champion {result.champion}. Try:",
        f"  cd {shlex.quote(str(result.folder))} && clickcross score next_day.csv --out scored.csv",
        "  clickcross crosses show age_x_category",
        "  clickcross sql 'SELECT * FROM device_x_slot LIMIT 5'",
    ]
    return "\n".join(lines)
