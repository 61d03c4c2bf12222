"""A query's rows as a table for people, CSV for spreadsheets, or JSON for programs."""

import csv
import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa

from clickcross.features.columns import distinct_names
from clickcross.jobs.summaries import printable, table

TABLE_ROWS = 1000
# A spreadsheet would run a cell that begins so.
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def write_rows(batches: pa.RecordBatchReader, form: str, out: TextIO) -> None:
    names, rows = batches.schema.names, _rows(batches)
    if form == "csv":
        writer = csv.writer(out)
        writer.writerow(map(_cell, names))
        writer.writerows(map(_cell, row) for row in rows)
    elif form == "json":
        keys = list(distinct_names(names))
        separator = "["
        for row in rows:
            out.write(f"{separator}\n{_json(dict(zip(keys, row, strict=True)))}")
            separator = ","
        out.write("[]\n" if separator == "[" else "\n]\n")
    else:
        shown = [[printable(_text(value, "{:.6g}")) for value in row] for row in islice(rows, TABLE_ROWS)]
        print(*table([list(map(printable, names)), *shown]), sep="\n", file=out)
        if next(rows, None) is not None:
            print(f"... only the first {TABLE_ROWS:,} rows are shown; --format csv gives all.", file=out)


def _rows(batches: pa.RecordBatchReader) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*(column.to_pylist(maps_as_pydicts="lossy") for column in batch.columns), strict=True)


def _plain(value: Any) -> Any:
    """As JSON can hold it. DuckDB's sums of integers arrive as decimals."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral() else float(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _text(value: Any, float_format: str = "{}") -> str:
    if isinstance(value, list | dict):
        return _json(value)
    return "" if value is None else float_format.format(value) if isinstance(value, float) else str(value)


def _cell(value: Any) -> str:
    text = _text(value)
    return (
        f"'{text}" if isinstance(value, str) and FORMULA.match(text) and not NUMBER.fullmatch(text) else text
    )
