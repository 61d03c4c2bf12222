"""The heat map in the summary of `crosses show`."""

import sys

from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from clickcross.features.stats.lift import HeatMap
from clickcross.jobs.formatting import lift_colour, printable

MAX_LABEL_WIDTH = 20
# Wider than any heat map, so that Rich never shrinks one to fit.
CONSOLE_WIDTH = 10_000


def format_heat_map(heat_map: HeatMap) -> str:
    """Returns the grid of lifts, coloured if stdout is a terminal."""
    columns = (Column(_label(value), min_width=len("00.00")) for value in heat_map.columns)
    table = Table("", *columns, box=None, padding=(0, 1, 0, 0), header_style=None)
    for value, cells in zip(heat_map.rows, heat_map.cells, strict=True):
        table.add_row(_label(value), *(_coloured_lift(cell["lift"]) if cell else "·" for cell in cells))
    console = Console(width=CONSOLE_WIDTH, color_system="truecolor" if sys.stdout.isatty() else None)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _label(value: str) -> Text:
    # Rich looks for markup and emoji codes in a str, but not in a Text.
    label = Text(printable(value))
    label.truncate(MAX_LABEL_WIDTH, overflow="ellipsis")
    return label


def _coloured_lift(lift: float) -> Text:
    return Text(f"{lift:.2f}", Style(color="black", bgcolor=Color.from_rgb(*lift_colour(lift))))
