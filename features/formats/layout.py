"""Finding the separator and the header in the first lines of a delimited file."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from clickcross.features.columns import name_key
from clickcross.features.source import Source

# Least likely inside a value first, which settles ties.
SEPARATORS = ("\t", "\x01", ";", ",", "|")
LINES_SEARCHED = 100


@dataclass(frozen=True)
class Layout:
    separator: str
    columns: list[str]
    # Bytes before the first row: a title, blank lines and the header.
    skip: int


def detect_layout(head: bytes, source: Source, expected: Sequence[str]) -> Layout:
    """The header is the line that names most of the `expected` columns."""
    raw_lines = head.splitlines(keepends=True)[:LINES_SEARCHED]
    lines = [line.decode("utf-8-sig", errors="replace") for line in raw_lines]
    separators = [source.separator] if source.separator else SEPARATORS
    splits = {separator: [_cells(line, separator) for line in lines] for separator in separators}
    separator = max(splits, key=lambda candidate: _regularity(splits[candidate]))
    width = _usual_width(splits[separator])
    wanted = {name_key(name) for name in expected}
    if not width or not (source.header or _names_by_position(splits[separator][0], wanted)):
        return Layout(separator, [f"c{at}" for at in range(width)], skip=0)

    def likelihood(choice: tuple[str, int]) -> tuple[int, bool, bool, bool]:
        cells = splits[choice[0]][choice[1]]
        # A spreadsheet pads its title with separators.
        is_full = 2 * sum(map(bool, cells)) > width
        return len(wanted & set(map(name_key, cells))), choice[0] == separator, len(cells) == width, is_full

    filled = [(one, at) for one in splits for at, cells in enumerate(splits[one]) if any(cells)]
    separator, at = max(filled, key=likelihood)
    columns = [cell.strip() or f"unnamed_{place}" for place, cell in enumerate(splits[separator][at])]
    return Layout(separator, columns, skip=sum(map(len, raw_lines[: at + 1])))


def _names_by_position(cells: list[str], wanted: set[str]) -> bool:
    """Whether the line spells out c0, c1, ..., as a file to score may where the logs had no header."""
    names = set(map(name_key, cells))
    return wanted <= names and 2 * sum(bool(re.fullmatch(r"c\d+", name)) for name in names) > len(cells)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "), [])
    except csv.Error:  # a cell past the csv module's size limit
        return line.split(separator)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(cells) for cells in rows if any(cell.strip() for cell in cells))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regularity(rows: list[list[str]]) -> int:
    width = _usual_width(rows)
    return sum(len(cells) == width for cells in rows) if width > 1 else 0
