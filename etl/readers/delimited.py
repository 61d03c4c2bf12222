"""CSV, TSV and their like."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.common.threads import prefetched
from clickcross.etl.readers.base import (
    MAX_LINE_BYTES,
    FilePart,
    OnMalformed,
    ignore_malformed,
    row_too_long_error,
)
from clickcross.etl.readers.dialect import Dialect, TextLayout, find_layout
from clickcross.etl.readers.masking import Masker, MaskerState
from clickcross.etl.readers.text import END_OF_FILE, Scan, TextFile, line_blocks
from clickcross.features.parsing.labels import label_of
from clickcross.features.parsing.values import bytes_of
from clickcross.features.source import Source

SAMPLED_BLOCKS = 2
# A value with this many lines of a row's width is taken for rows behind an unclosed quote.
MIN_SWALLOWED_ROWS = 3


@dataclass(frozen=True)
class Delimited(TextFile):
    """A reader of delimited text, in the dialect that the settings give or that the file shows."""

    source: Source
    layout: TextLayout

    @classmethod
    def open(cls, path: Path, head: bytes, source: Source, expected: Sequence[str]) -> Delimited:
        """Finds the header and the separator in `head`, the file's first bytes."""
        layout = find_layout(head, source, expected)
        schema = pa.schema([(name, pa.string()) for name in layout.columns])
        return cls(source, layout, path=path, stored=schema)

    @property
    def is_positional(self) -> bool:
        return bool(self.columns) and not self.layout.header_bytes

    def dialect(self) -> Dialect:
        """Returns the dialect, as far as the start of the file shows it."""
        masker = self._masker(None)
        for block in islice(self._data_blocks(None), SAMPLED_BLOCKS):
            masker.mask(block)
        return masker.dialect

    def require(self, column: str) -> str:
        if self.columns and not match_column(column, self.columns):
            names = self.stored.names
            if len(names) == 1:
                raise InputError(
                    f"No separator was found in {self.path}, so it has no column {column!r}. "
                    "Set source.separator (init: --separator)."
                )
            if self.layout.header_bytes and any(
                re.fullmatch(r"[-+]?\d[-\d.:,/ TZ+]*", name) for name in names
            ):
                raise InputError(
                    f"There is no column {column!r} in {self.path}, whose first line looks like a row. If it has no "
                    "header, set source.header to false (init: --no-header): the columns are then c0, c1 and so on."
                )
        return super().require(column)

    def format_row(self, row: dict[str, Any]) -> str:
        separator = self.layout.dialect.separator

        def quoted(value: str) -> str:
            is_plain = not any(mark in value for mark in (separator, '"', "\n", "\r"))
            return value if is_plain else '"' + value.replace('"', '""') + '"'

        return separator.join(quoted(row[name] or "") for name in self.columns[: len(self.stored)])

    def scan(self, part: FilePart | None) -> Scan:
        masker = self._masker(part)
        rows = 0
        has_failed = False
        for block in self._whole_rows(masker, part):
            try:
                batches = self._block_batches(block, masker, ignore_malformed)
                rows += sum(len(self._without_empty_rows(batch)) for batch in batches)
            except InputError:
                # The fault may be a wrong guess at the start. The state at the end is likely right all the same.
                has_failed = True
        return Scan(rows, masker.state, has_failed=has_failed)

    def guess_state(self, certain: MaskerState, previous: MaskerState | None) -> MaskerState:
        between_rows = MaskerState(certain.dialect, certain.has_masked)
        if previous is None or previous.dialect != certain.dialect:
            return between_rows
        return previous._replace(has_masked=previous.has_masked or certain.has_masked)

    def _masker(self, part: FilePart | None) -> Masker:
        return Masker((part and part.state) or MaskerState(self.layout.dialect), len(self.stored))

    def _data_blocks(self, part: FilePart | None) -> Iterator[bytes]:
        """Yields the blocks after the header."""
        skip = 0 if part and part.span.start else self.layout.header_bytes
        for block in line_blocks(self.path, self.source.encoding, part):
            if skip < len(block):
                yield block[skip:]
            skip = max(skip - len(block), 0)

    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        masker = self._masker(part)
        for block in prefetched(self._whole_rows(masker, part)):
            yield from self._block_batches(block, masker, on_malformed)

    def _block_batches(
        self, block: bytes, masker: Masker, on_malformed: OnMalformed
    ) -> Iterator[pa.RecordBatch]:
        rows, malformed = self._parse(block, masker)
        texts = masker.unmask(pa.array([row.text for row in malformed], pa.string())).tolist()
        for row, text in zip(malformed, texts, strict=True):
            self._require_closed_quotes(text)
            if row.text.replace(masker.delimiter, "").strip():
                on_malformed(text, f"the row has {row.actual_columns} fields, not {row.expected_columns}")
        for batch in rows.to_batches():
            batch = pa.record_batch(list(map(masker.unmask, batch.columns)), schema=self.stored)
            for value in _multiline_values(batch):
                self._require_closed_quotes(value)
            yield self._without_headers(batch) if self.layout.header_bytes else batch

    def _whole_rows(self, masker: Masker, part: FilePart | None) -> Iterator[bytes]:
        """Yields masked blocks, none of which ends within a row. A row that spans a cut is the next part's."""
        for block in map(masker.whole_rows, self._data_blocks(part)):
            if len(masker.rest) > MAX_LINE_BYTES:
                raise row_too_long_error(self.path)
            if block:
                yield block
        if masker.rest and (not part or part.span.stop == END_OF_FILE):
            yield masker.rest

    def _parse(self, block: bytes, masker: Masker) -> tuple[pa.Table, list[csv.InvalidRow]]:
        """Returns the rows, and those with the wrong number of fields."""
        malformed: list[csv.InvalidRow] = []

        def skip(row: csv.InvalidRow) -> str:
            malformed.append(row)
            return "skip"

        # Copied, because an Arrow thread that releases a Python object while the process exits aborts it.
        buffer = pa.allocate_buffer(len(block))
        pa.FixedSizeBufferWriter(buffer).write(block)
        rows = csv.read_csv(
            pa.BufferReader(buffer),
            csv.ReadOptions(column_names=self.stored.names, block_size=len(block) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=masker.delimiter,
                quote_char=masker.quote,
                newlines_in_values=True,
                invalid_row_handler=skip,
            ),
            csv.ConvertOptions(
                column_types=self.stored, null_values=["", *self.source.null], strings_can_be_null=True
            ),
        )
        return rows, malformed

    def _without_headers(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Drops the header lines that concatenated files repeat, perhaps after a BOM."""
        names = {
            index: name for index, name in enumerate(self.layout.columns) if not name.startswith("unnamed_")
        }
        if len(names) < 2 or not all(
            name.encode() in bytes_of(batch[index]) for index, name in names.items()
        ):
            return batch
        equal = (pc.equal(pc.utf8_trim(batch[index], ' "\ufeff'), name) for index, name in names.items())
        return batch.filter(pc.invert(reduce(pc.and_, equal).fill_null(False)))

    def _without_empty_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Spreadsheets save an empty row as a line of separators."""
        columns = batch.columns[: len(self.stored)]
        if any(column.null_count == 0 for column in columns):
            return batch
        return batch.filter(reduce(pc.or_, (column.is_valid() for column in columns)))

    def _require_closed_quotes(self, text: str) -> None:
        """Raises `InputError` if a value of several lines is really rows that follow an unclosed quote.

        Its lines count as rows if they have a label where the label's column would be, which prose does not.
        """
        first, *rest = text.splitlines() or [""]
        rows = [line.split(self.layout.dialect.separator) for line in rest]
        rows = [row for row in rows if len(row) >= max(len(self.stored), 2)]
        if label := match_column(self.source.label, self.stored.names):
            index = self.stored.get_field_index(label)
            # Counted from either end, since a value may hold separators.
            values = [
                row[position].strip('"') for row in rows for position in (index, index - len(self.stored))
            ]
            are_rows = any(
                label_of(value) >= 0 or label_of(value, self.source.positive) == 1 for value in values
            )
        else:
            full_rows = sum(len(row) == len(self.stored) for row in rows)
            are_rows = full_rows >= max(len(rest) - 1, MIN_SWALLOWED_ROWS)
        if are_rows:
            raise InputError(
                f"{self.path} has a quote that is not closed on its line, near {first[:60]!r}: the rows after it "
                "would be read as one value. If its values are never quoted, set source.quote to none."
            )


def _multiline_values(batch: pa.RecordBatch) -> Iterator[str]:
    for column in batch.columns:
        raw = bytes_of(column)
        if b"\n" in raw or b"\r" in raw:
            yield from column.filter(pc.match_substring_regex(column, "[\r\n]")).tolist()
