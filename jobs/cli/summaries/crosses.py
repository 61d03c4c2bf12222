"""The summary of `crosses show`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from clickcross.jobs.formatting import (
    format_days,
    format_table,
    printable,
)

if TYPE_CHECKING:
    from clickcross.jobs.analysis.cross_reader import CrossView

MAX_LISTED_REVERSALS = 3
SORT_TITLES = {
    "impressions": "The most shown",
    "ctr": "The highest click rates",
    "lift": "The highest lifts",
    "change": "The largest changes",
}
# Each column's header, and its template over a cell's fields.
COLUMNS = {
    "impressions": "{impressions:,}",
    "clicks": "{clicks:,}",
    "ctr": "{ctr:.2%}",
    "95% interval": "{ctr_low:.2%} to {ctr_high:.2%}",
    "predicted": "{expected_ctr:.2%}",
    "lift": "{lift:.2f}",
}
VS_HEADERS = ["vs impressions", "vs ctr", "vs lift", "change in points", "95% interval"]


def format_cross(view: CrossView) -> str:
    """Shows a cross's top cells, its heat map, its reversals and its hash collisions."""
    lines = [f"{_heading(view)} {SORT_TITLES[view.sort]}:", "", _cell_table(view)]
    if not view.cells:
        lines.append("No cell has enough impressions; lower --min-support.")
    lines.append(
        "\nLift is ctr / predicted, the rate that the members' separate effects predict. It is not ctr / average."
    )
    if view.heat_map.rows:
        # Imported here, or every command would wait for Rich.
        from clickcross.jobs.cli.summaries.heat_map import format_heat_map

        first, second = map(printable, view.members[:2])
        lines += [f"\nLift by {first} (down) and {second} (across):", format_heat_map(view.heat_map)]
    if view.reversals:
        is_truncated = len(view.reversals) > MAX_LISTED_REVERSALS
        lines.append(
            f"\nSimpson's paradox{f', the {MAX_LISTED_REVERSALS} strongest' if is_truncated else ''}:"
        )
        lines += [f"- {printable(str(reversal))}." for reversal in view.reversals[:MAX_LISTED_REVERSALS]]
    if collisions := view.collisions:
        lines.append(
            f"\nCollisions: {collisions.share:.1%} of the rows share one of the {collisions.buckets:,} buckets "
            f"with another of the {collisions.cells:,} grouped cells. "
            f"{collisions.buckets_needed:,} buckets keep that under 1%."
        )
    if view.written:
        lines.append(f"\nWrote {view.written.rows:,} cells to {view.written.out}.")
    return "\n".join(lines)


def _heading(view: CrossView) -> str:
    days = format_days(view.days)
    if view.vs and view.days[0] < view.vs.days[0] < view.days[-1]:
        days += f" but for {format_days(view.vs.days)}"
    heading = (
        f"{printable(view.name)}, {days}: {view.impressions:,} impressions in {view.distinct_cells:,} cells, "
        f"with a click rate of {view.clicks / view.impressions:.2%}."
    )
    if rates := _label_rates(view):
        heading += f"\n{', '.join(f'{name} is {_percent(rate)}' for name, rate in rates.items())}."
    if vs := view.vs:
        heading += (
            f"\nvs {format_days(vs.days)}: {vs.impressions:,} impressions, {vs.clicks / vs.impressions:.2%}."
        )
    return heading


def _label_rates(view: CrossView) -> dict[str, float | None]:
    return {name: rate for rates in view.labels.values() for name, rate in rates.items()}


def _percent(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate:.2%}"


def _cell_table(view: CrossView) -> str:
    rows = [[*view.members, *COLUMNS, *_label_rates(view), *(VS_HEADERS if view.vs else [])]]
    for cell in view.cells:
        figures = [template.format_map(cell) for template in COLUMNS.values()]
        figures += [_percent(cell[name]) for name in _label_rates(view)]
        rows.append([*cell["values"], *figures, *(_vs_figures(cell) if view.vs else [])])
    return format_table(rows)


def _vs_figures(cell: dict[str, Any]) -> list[str]:
    if cell["change"] is None:
        return ["0" if cell["vs_impressions"] == 0 else "", "", "", "", ""]
    figures = [
        template.format_map(cell) for template in ("{vs_impressions:,}", "{vs_ctr:.2%}", "{vs_lift:.2f}")
    ]
    change, low, high = (f"{100 * cell[name]:+.2f}" for name in ("change", "change_low", "change_high"))
    return [*figures, change, f"{low} to {high}"]
