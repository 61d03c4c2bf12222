"""Reading a log file. `init`, the ingest tasks and `score` all read through here, so they cannot disagree."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv
import pyarrow.parquet as pq

from clickcross.features.columns import first_repeat, require_column
from clickcross.features.errors import InputError
from clickcross.features.layout import Layout, detect_layout
from clickcross.features.source import Source

BATCH_ROWS = 65_536
# Also the longest row that can be read.
BLOCK_BYTES = 8 << 20
HEAD_BYTES = 1 << 20
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}

# Called with the text of a line that is no row, and the reason.
OnMalformed = Callable[[str, str], None]


@dataclass(frozen=True)
class LogFile:
    path: Path
    schema: pa.Schema
    encoding: str
    # None for Parquet.
    layout: Layout | None

    @classmethod
    def open(cls, path: Path, source: Source, expected: Sequence[str]) -> "LogFile":
        """Reads the file's columns. `expected` names those by which to recognise its header."""
        with _readable(path):
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            if is_parquet:
                layout, schema = None, pq.read_schema(path)
            else:
                with _text_stream(path, source.encoding) as stream:
                    head = stream.read(HEAD_BYTES)
                if b"\0" in head[:4096]:
                    raise _not_text(path)
                layout = detect_layout(head, source, expected)
                schema = pa.schema([(name, pa.string()) for name in layout.columns])
        if repeated := first_repeat(schema.names):
            raise InputError(f"{path} has more than one column named {repeated!r}.")
        return cls(path, schema, source.encoding, layout)

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    def require(self, column: str) -> str:
        """The file's own spelling of a column that must be there."""
        if not self.columns:
            raise InputError(f"{self.path} is empty.")
        try:
            return require_column(column, self.columns, str(self.path))
        except InputError as error:
            if self.layout and self.layout.skip and sum(name.isdigit() for name in self.columns):
                hint = "If the file has no header, set source.header to false (init: --no-header)."
                raise InputError(f"There is no column {column!r} in {self.path}. {hint}") from error
            raise

    def batches(self, on_malformed: OnMalformed, row_groups: range | None = None) -> Iterator[pa.RecordBatch]:
        """The rows in order, less empty lines; for Parquet, optionally of some row groups alone."""
        with _readable(self.path):
            if self.layout is None:
                with pq.ParquetFile(self.path) as file:
                    yield from file.iter_batches(BATCH_ROWS, row_groups, use_threads=False)
            elif self.columns:
                yield from self._delimited(self.layout, on_malformed)

    def _delimited(self, layout: Layout, on_malformed: OnMalformed) -> Iterator[pa.RecordBatch]:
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

        with _text_stream(self.path, self.encoding) as stream:
            if len(stream.read(layout.skip + 1)) <= layout.skip:
                return
        with _text_stream(self.path, self.encoding) as stream:
            stream.read(layout.skip)
            reader = csv.open_csv(
                stream,
                csv.ReadOptions(column_names=self.columns, block_size=BLOCK_BYTES, use_threads=False),
                csv.ParseOptions(
                    delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=skip
                ),
                csv.ConvertOptions(column_types=self.schema, null_values=[""], strings_can_be_null=True),
            )
            for batch in reader:
                hand_over()
                for value in _values_of_several_lines(batch):
                    self._refuse_swallowed_rows(value, layout.separator)
                yield batch
            hand_over()

    def _refuse_swallowed_rows(self, text: str, separator: str) -> None:
        """A quote that is never closed turns the rows after it into one value."""
        first, *rest = text.splitlines() or [""]
        if any(line.count(separator) >= max(len(self.columns) - 1, 1) for line in rest):
            raise InputError(
                f"{self.path} has a quote that is not closed on its line, near {first[:60]!r}: "
                "the rows after it would be read as one value."
            )


def _values_of_several_lines(batch: pa.RecordBatch) -> Iterator[str]:
    for column in batch.columns:
        raw = column.buffers()[2].to_pybytes()
        if b"\n" in raw or b"\r" in raw:
            yield from column.filter(pc.match_substring_regex(column, "[\r\n]")).tolist()


def _text_stream(path: Path, encoding: str) -> pa.NativeFile:
    stream = pa.input_stream(str(path), compression=COMPRESSIONS.get(path.suffix.lower()))
    return pa.transcoding_input_stream(stream, encoding, "utf-8")


def _not_text(path: Path) -> InputError:
    return InputError(
        f"{path} is neither Parquet nor text in the expected encoding. For text that is not UTF-8, set "
        "source.encoding (init: --encoding); a compressed file's name must end in .gz, .bz2 or .zst."
    )


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except (OSError, pa.ArrowInvalid, UnicodeError) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise _not_text(path) from None
        if "straddl" in str(error):
            limit = f"{BLOCK_BYTES >> 20} MB"
            raise InputError(f"{path} has a row of over {limit}, or a quote that is never closed.") from None
        raise InputError(f"{path} cannot be read; it may be damaged or cut short: {error}") from None
