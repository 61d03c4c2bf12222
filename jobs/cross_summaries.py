"""The results of `crosses show` and `crosses suggest`, for a person."""

from __future__ import annotations

import sys
from math import log
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from clickcross.jobs.summaries import days_of, printable, table

if TYPE_CHECKING:
    from clickcross.jobs.cross_showing import CrossView
    from clickcross.jobs.cross_suggesting import Suggested

LABEL_WIDTH = 14
BELOW, EVEN, ABOVE = (90, 150, 220), (250, 250, 250), (235, 110, 70)


def lift_colour(lift: float) -> tuple[int, ...]:
    """Fully blue at half the predicted rate, and fully orange at twice."""
    strength = min(abs(log(max(lift, 1e-9))) / log(2), 1)
    return tuple(
        round(even + strength * (end - even))
        for even, end in zip(EVEN, ABOVE if lift > 1 else BELOW, strict=True)
    )


def shown(view: CrossView) -> str:
    rows = [
        [*map(printable, view.members), "impressions", "clicks", "ctr", "95% interval", "predicted", "lift"]
    ]
    for cell in view.cells:
        counts = (f"{cell[name]:,}" for name in ("impressions", "clicks"))
        rates = (
            f"{cell['ctr']:.2%}",
            f"{cell['ctr_low']:.2%} to {cell['ctr_high']:.2%}",
            f"{cell['expected_ctr']:.2%}",
        )
        rows.append([*map(printable, cell["values"]), *counts, *rates, f"{cell['lift']:.2f}"])
    lines = [
        f"{printable(view.name)}, {days_of(view.days)}: "
        f"{view.impressions:,} impressions in {view.distinct_cells:,} cells. The most shown:",
        "",
        *table(rows),
        "",
        "Lift: the click rate over what the members predict alone.",
        *_heat_map(view),
        *(f"\nSimpson's paradox: {reversal}." for reversal in view.reversals),
    ]
    if found := view.collisions:
        lines.append(
            f"\nCollisions: {found.share:.1%} of the rows share one of the {found.buckets:,} buckets "
            f"with another of the {found.cells:,} grouped cells. "
            f"{found.buckets_needed:,} buckets keep that under 1%."
        )
    return "\n".join(lines)


def _heat_map(view: CrossView) -> list[str]:
    def label(value: str) -> str:
        text = printable(value)
        return text if cell_len(text) <= LABEL_WIDTH else set_cell_size(text, LABEL_WIDTH - 1) + "…"

    rows, columns, cells = view.heat_map
    margin, width = (max(cell_len(label(value)) for value in own) + 1 for own in (rows, [*columns, "0.00 "]))
    lines = [" " * margin + "".join(set_cell_size(label(value), width) for value in columns).rstrip()]
    for value, own in zip(rows, cells, strict=True):
        line = set_cell_size(label(value), margin)
        for cell in own:
            text = (f"{cell['lift']:.2f}" if cell else "·").ljust(width)
            coloured = (
                cell and sys.stdout.isatty() and "\x1b[30;48;2;{};{};{}m".format(*lift_colour(cell["lift"]))
            )
            line += f"{coloured}{text}\x1b[0m" if coloured else text
        lines.append(line.rstrip())
    return lines


def suggested(result: Suggested) -> str:
    searched = f"Tried {result.tried:,} crosses on {result.rows:,} rows"
    searched += (
        f", and skipped {len(result.determined):,} pairs where one member determines the other"
        * bool(result.determined)
    )
    if not result.crosses:
        return f"{searched}. None lowers the logloss beyond chance."
    rows = [["cross", "logloss gain", "95% interval", "cells", "buckets"]]
    for one in result.crosses:
        interval = f"{one.gain - one.margin:.5f} to {one.gain + one.margin:.5f}"
        rows.append(
            [printable(", ".join(one.of)), f"{one.gain:.5f}", interval, f"{one.cells:,}", f"{one.buckets:,}"]
        )
    outcome = (
        f"Added them to {result.written_to}." if result.written_to else "--write adds them to the config."
    )
    note = f"Gains are on the newest rows, over a linear model (logloss {result.logloss:.4f}) and the crosses above."
    return "\n".join([f"{searched}.", "", *table(rows), "", note, outcome])
