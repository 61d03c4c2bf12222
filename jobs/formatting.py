"""Formatting that the command line and the analysis commands share. Nothing here is slow to import."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from math import log
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size

if TYPE_CHECKING:
    from clickcross.features.encoding.automatic import Addition

CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# The day that holds the rows of logs without times.
UNDATED = "1970-01-01"
BLUE = (90, 150, 220)
WHITE = (250, 250, 250)
ORANGE = (235, 110, 70)


def as_json_data(result: Any) -> dict[str, Any]:
    """Returns a result's fields for JSON. `labels` is left out where there are no further labels."""
    return asdict(
        result,
        dict_factory=lambda fields: {name: value for name, value in fields if value or name != "labels"},
    )


def printable(text: str) -> str:
    """Escapes control characters, so that a logged value cannot move the cursor or break a line."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def format_table(rows: Iterable[Iterable[str]]) -> str:
    """Returns the rows in left-aligned columns. Values are made printable, and never wrapped or truncated.

    Rich measures the widths, so wide characters line up. `rich.table.Table` gives the same text but takes about 80
    times as long, which is a second for the 1,000 rows that `sql` prints.
    """
    texts = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths, strict=True)).rstrip() for row in texts)


def format_count(count: int, noun: str) -> str:
    """Returns "1 day", "1,000 days" and so on."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_additions(additions: "Sequence[Addition]") -> str:
    """Says how many crosses a search added, and how many keys it counts."""
    crosses = sum(bool(addition.buckets) for addition in additions)
    counted = sum(bool(addition.counts) for addition in additions)
    parts = [f"{crosses} {'cross' if crosses == 1 else 'crosses'}"] if crosses else []
    if counted:
        parts.append(f"the counts of {format_count(counted, 'key')}")
    return " and ".join(parts)


def format_days(days: Sequence[str]) -> str:
    """Returns the range that the sorted days span."""
    if not days:
        return "no days"
    if len(days) > 1:
        return f"{days[0]} to {days[-1]}"
    return "undated" if days[0] == UNDATED else days[0]


def format_duration(seconds: Mapping[str, float]) -> str:
    """Returns the total time of some stages."""
    return f"{sum(seconds.values()):.1f} s"


def format_metric(value: float | None) -> str:
    """Returns a metric to four decimal places, or "undefined"."""
    return "undefined" if value is None else f"{value:.4f}"


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    """Returns the AUC, the logloss and, if it was measured, the GAUC."""
    gauc = f"  GAUC {format_metric(metrics['gauc'])}" if "gauc" in metrics else ""
    return f"AUC {format_metric(metrics['auc'])}  logloss {format_metric(metrics['logloss'])}{gauc}"


def format_label(label: Mapping[str, Any]) -> str:
    """Returns a further label's holdout metrics, and the gate's verdict unless it judged and passed it."""
    calibration = "undefined" if label["calibration"] is None else f"{label['calibration']:.2f}"
    text = f"{format_metrics(label)}  calibration {calibration} with {format_count(label['positives'], 'positive')}"
    if not label["judged"]:
        return f"{text}; not judged"
    return text if label["passed"] else f"{text}; refused"


def lift_colour(lift: float) -> tuple[int, ...]:
    """Returns a heat map's RGB colour: fully blue at a lift of 0.5, white at 1, and fully orange at 2."""
    strength = min(abs(log(max(lift, 1e-9))) / log(2), 1)
    extreme = ORANGE if lift > 1 else BLUE
    return tuple(round(start + strength * (end - start)) for start, end in zip(WHITE, extreme, strict=True))
