"""CSV, TSV and their like. A file is read from its start, since a quoted value may hold line breaks."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

from clickcross.features.errors import InputError
from clickcross.features.formats.base import MAX_LINE_BYTES, LogFile, OnMalformed, Part, text_stream
from clickcross.features.formats.layout import Layout, detect_layout
from clickcross.features.source import Source
from clickcross.features.values import bytes_of


@dataclass(frozen=True)
class Delimited(LogFile):
    encoding: str
    layout: Layout

    @classmethod
    def open(cls, path: Path, head: bytes, source: Source, expected: Sequence[str]) -> "Delimited":
        layout = detect_layout(head, source, expected)
        schema = pa.schema([(name, pa.string()) for name in layout.columns])
        return cls(source.encoding, layout, path=path, stored=schema)

    @property
    def is_positional(self) -> bool:
        return bool(self.columns) and not self.layout.skip

    def require(self, column: str) -> str:
        try:
            return super().require(column)
        except InputError as error:
            if self.layout.skip and any(name.isdigit() for name in self.columns):
                hint = "If the file has no header, set source.header to false (init: --no-header)."
                raise InputError(f"There is no column {column!r} in {self.path}. {hint}") from error
            raise

    def spell(self, row: dict[str, Any]) -> str:
        separator = self.layout.separator

        def quoted(cell: str) -> str:
            return '"' + cell.replace('"', '""') + '"' if set(cell) & {separator, '"', "\n", "\r"} else cell

        return separator.join(quoted(row[name] or "") for name in self.stored.names)

    def _batches(self, on_malformed: OnMalformed, part: Part | None) -> Iterator[pa.RecordBatch]:
        layout = self.layout
        malformed: deque[csv.InvalidRow] = deque()

        def skip(row: csv.InvalidRow) -> str:
            # Arrow would swallow an error raised here, so these are handed over between batches.
            malformed.append(row)
            return "skip"

        def hand_over() -> None:
            while malformed:
                row = malformed.popleft()
                self._refuse_swallowed_rows(row.text, layout.separator)
                if row.text.replace(layout.separator, "").strip():
                    on_malformed(
                        row.text, f"the row has {row.actual_columns} fields, not {row.expected_columns}"
                    )

        with text_stream(self.path, self.encoding) as stream:
            if len(stream.read(layout.skip + 1)) <= layout.skip:
                return
        with text_stream(self.path, self.encoding) as stream:
            stream.read(layout.skip)
            reader = csv.open_csv(
                stream,
                csv.ReadOptions(column_names=self.stored.names, block_size=MAX_LINE_BYTES, use_threads=False),
                csv.ParseOptions(
                    delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=skip
                ),
                csv.ConvertOptions(column_types=self.stored, null_values=[""], strings_can_be_null=True),
            )
            for batch in reader:
                hand_over()
                for value in _values_of_several_lines(batch):
                    self._refuse_swallowed_rows(value, layout.separator)
                yield batch
            hand_over()

    def _filled(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Spreadsheets save an empty row as a line of separators."""
        own = batch.columns[: len(self.stored)]
        if any(column.null_count == 0 for column in own):
            return batch
        return batch.filter(reduce(pc.or_, (column.is_valid() for column in own)))

    def _refuse_swallowed_rows(self, text: str, separator: str) -> None:
        """A quote that is never closed turns the rows after it into one value."""
        first, *rest = text.splitlines() or [""]
        if any(line.count(separator) >= max(len(self.stored) - 1, 1) for line in rest):
            raise InputError(
                f"{self.path} has a quote that is not closed on its line, near {first[:60]!r}: "
                "the rows after it would be read as one value."
            )


def _values_of_several_lines(batch: pa.RecordBatch) -> Iterator[str]:
    for column in batch.columns:
        raw = bytes_of(column)
        if b"\n" in raw or b"\r" in raw:
            yield from column.filter(pc.match_substring_regex(column, "[\r\n]")).tolist()
