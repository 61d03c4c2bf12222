"""The text formats of libffm, libsvm and Vowpal Wabbit. A field or namespace is a column of weighted lists."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal, Self

import polars as pl
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.etl.readers.base import FilePart, OnMalformed, ignore_malformed
from clickcross.etl.readers.text import Scan, TextFile, line_blocks, nonblank_lines
from clickcross.features.source import Source

SparseFormat = Literal["libffm", "libsvm", "vw"]
NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
LINE_PATTERNS: dict[SparseFormat, str] = {
    "libffm": rf"^{NUMBER}(?:\s+\d+:\w+:{NUMBER})*$",
    "libsvm": rf"^{NUMBER}(?:\s+(?:\d+|qid):{NUMBER})*(?:\s+#.*)?$",
    "vw": rf"^{NUMBER}(?: +{NUMBER})? +(?:'?[^\s|]+ *)?\|.*$",
}
# The options of a feature that reads such a column, if it has several items in a row, or weights.
LIST_OPTIONS = {"separator": " ", "weight_separator": ":"}
MAX_FIELDS = 10_000
UNNAMED = "features"
# The column of Vowpal Wabbit's importance weights, which is 1 where a line has none.
IMPORTANCE = "importance_weight"


@dataclass(frozen=True)
class Sparse(TextFile):
    """A reader of a libffm, libsvm or Vowpal Wabbit file."""

    encoding: str
    file_format: SparseFormat

    is_sparse = True

    @staticmethod
    def detect_format(path: Path, head: bytes) -> SparseFormat | None:
        """Returns the format that the first line is in, if any."""
        line = head.lstrip().partition(b"\n")[0].decode(errors="replace").strip()
        # A table's first value may begin with a number too, and it may have spaces around its bars.
        if not re.match(r"[-+]?[01](\.0*)? +\S", line) or (
            re.search(r"\| |\S\|", line) and ".vw" not in path.suffixes
        ):
            return None
        return next(
            (file_format for file_format, pattern in LINE_PATTERNS.items() if re.match(pattern, line)), None
        )

    @classmethod
    def open(cls, path: Path, source: Source, file_format: SparseFormat) -> Sparse:
        """Returns a reader that has yet to be scanned for its fields, which may first appear in its last line."""
        return cls(source.encoding, file_format, path=path, stored=pa.schema([(source.label, pa.string())]))

    def scan(self, part: FilePart | None) -> Scan:
        rows = 0
        fields = dict[str, None]()
        for lines in self._valid_lines(ignore_malformed, part):
            rows += len(lines)
            fields |= dict.fromkeys(_items(lines, self.file_format)["field"].unique(maintain_order=True))
            if len(fields) > MAX_FIELDS:
                break
        return Scan(rows, columns=list(fields))

    def with_scans(self, scans: Sequence[Scan]) -> Self:
        fields = dict.fromkeys(chain.from_iterable(scan.columns for scan in scans))
        if len(fields) > MAX_FIELDS:
            raise InputError(f"{self.path} has over {MAX_FIELDS:,} different fields, which is the limit.")
        return replace(self, stored=pa.schema([*self.stored, *((name, pa.string()) for name in fields)]))

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        label, *fields = self.stored.names
        for lines in self._valid_lines(on_malformed, part):
            values = (
                _items(lines, self.file_format).group_by("row", "field").agg(pl.col("text").str.join(" "))
            )
            columns = {label: lines["line"].str.extract(r"^(\S+)")}
            columns |= {field: pl.Series(dtype=pl.String).clear(len(lines)) for field in fields}
            for (field,), items in values.group_by("field"):
                columns[field].scatter(items["row"], items["text"])
            yield from pl.DataFrame(columns).to_arrow().cast(self.stored).to_batches()

    def _valid_lines(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pl.DataFrame]:
        for block in line_blocks(self.path, self.encoding, part):
            lines = pl.Series("line", nonblank_lines(block))
            is_valid = lines.str.contains(LINE_PATTERNS[self.file_format])
            for line in lines.filter(~is_valid):
                on_malformed(line, f"the line is not in the format of {self.file_format}")
            yield lines.filter(is_valid).to_frame().with_row_index("row")


def _items(lines: pl.DataFrame, file_format: SparseFormat) -> pl.DataFrame:
    """Returns the `row`, `field` and `text` of each item in these lines. A weight of 1 is left out."""
    line = pl.col("line")
    item = pl.col("item")
    if file_format == "libffm":
        items = line.str.extract_all(r"\S+:\S+")
        field = "field_" + item.str.extract(r"^(\d+)")
        text = item.str.replace(r"^\d+:", "")
    elif file_format == "libsvm":
        items = line.str.replace(r"#.*", "").str.extract_all(r"\b\d+:\S+")
        field = pl.lit(UNNAMED)
        text = item
    else:
        importance = line.str.extract(rf"^\S+ +({NUMBER}) ").fill_null("1")
        items = (f"|{IMPORTANCE} " + importance + line.str.replace(r"^[^|]*", "")).str.extract_all(r"\|[^|]*")
        field = item.str.extract(r"^\|([^\s:]+)").fill_null(UNNAMED)
        text = item.str.replace(r"^\S*", "").str.strip_chars()
    exploded = lines.select("row", item=items).explode("item").drop_nulls()
    return exploded.select("row", field=field, text=text.str.replace_all(r":1(?:\.0*)?( |$)", "$1"))
