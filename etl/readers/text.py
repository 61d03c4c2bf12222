"""A text file as UTF-8, in blocks of whole lines."""

import codecs
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.parquet import opened
from clickcross.etl.readers.base import MAX_LINE_BYTES, FilePart, LogFile, row_too_long_error
from clickcross.etl.readers.compression import CHUNK_BYTES, decompressed, is_compressed

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

HEAD_BYTES = 1 << 20
BLOCK_BYTES = 8 << 20
END_OF_FILE = sys.maxsize
# In these, what a byte means depends on the lines before it.
STATEFUL_ENCODINGS = ("iso2022", "utf-7", "hz")


class Scan(NamedTuple):
    """What a pass over a text file, or over a part of it, found."""

    rows: int
    # The reader's state at its end.
    state: Any = None
    # In a sparse format, what it shows of the columns.
    columns: Any = None
    has_failed: bool = False


class TextFile(LogFile):
    """A reader of text. Large files are split over tasks, as `splitting` explains."""

    is_text = True

    @property
    def is_splittable(self) -> bool:
        """Whether a reader can start after a line break."""
        return True

    @abstractmethod
    def scan(self, part: FilePart | None) -> Scan:
        """Counts the rows that `numbered` would yield."""

    def guess_state(self, certain: Any, previous: Any) -> Any:
        """Returns the likely state at a cut, from a certain one before it and the end of a scan that led up to it."""
        return None

    def with_scans(self, scans: Sequence[Scan]) -> Self:
        """Returns a reader with the columns that these scans of all its parts found."""
        return self


def text_chunks(path: Path, encoding: str) -> Iterator[bytes]:
    """Yields the file's text as UTF-8, without a BOM. A chunk may end anywhere."""
    return (text for text, _ in _decoded_chunks(path, encoding, None))


def _decoded_chunks(path: Path, encoding: str, part: FilePart | None) -> Iterator[tuple[bytes, int]]:
    """Yields chunks of UTF-8, each with the position up to which the file has been read."""
    position = part.span.start if part else 0
    bom = b"" if position else codecs.BOM_UTF8
    decoder = codecs.getincrementaldecoder(_without_bom(path, encoding) if position else encoding)()
    for chunk in _chunks_in(path, part.span) if part else decompressed(path):
        position += len(chunk)
        yield (chunk if encoding == "utf-8" else decoder.decode(chunk).encode()).removeprefix(bom), position
        bom = b""
    yield decoder.decode(b"", final=True).encode(), position


def read_head(path: Path, encoding: str) -> bytes:
    """Returns at least the first `HEAD_BYTES` of the text, or all of it."""
    head = b""
    for chunk in text_chunks(path, encoding):
        head += chunk
        if len(head) >= HEAD_BYTES:
            break
    return head


def line_blocks(path: Path, encoding: str, part: FilePart | None = None) -> Iterator[bytes]:
    """Yields the text, or a part of it, in blocks that end at a line break or at the end of the file.

    A dialect is learned block by block. So blocks end at fixed places, whether the file is read whole or in parts.
    """
    chunks: list[bytes] = []
    line_size = 0
    block_number = ceil(part.span.start / BLOCK_BYTES) if part else 0
    for chunk, position in _decoded_chunks(path, encoding, part):
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
        line_size = len(chunk) - end if end else line_size + len(chunk)
        if line_size > MAX_LINE_BYTES:
            raise row_too_long_error(path)
        if end and position // BLOCK_BYTES > block_number:
            yield b"".join([*chunks, chunk[:end]])
            chunks = [chunk[end:]]
            block_number = position // BLOCK_BYTES
        else:
            chunks.append(chunk)
    if last := b"".join(chunks):
        yield last


def line_spans(path: Path, encoding: str, part_bytes: int) -> list[range]:
    """Cuts a file after line breaks, into ranges of about this many bytes. It is one range if it cannot be cut."""
    if is_compressed(path) or encoding.startswith(STATEFUL_ENCODINGS):
        return [range(END_OF_FILE)]
    step = ceil(part_bytes / BLOCK_BYTES) * BLOCK_BYTES
    # None lies near the end, which would leave a tiny part.
    positions = range(step, path.stat().st_size - step // 2, step)
    # On S3 each is a wait.
    with ThreadPoolExecutor(16) as threads:
        cuts = threads.map(partial(_last_line_end, path, _without_bom(path, encoding)), positions)
        return [range(start, stop) for start, stop in pairwise([0, *filter(None, cuts), END_OF_FILE])]


def _last_line_end(path: Path, encoding: str, before: int) -> int | None:
    """Returns where a line ends in the chunk before this position, if one does."""
    start = before - CHUNK_BYTES
    with opened(path) as file:
        window = file.read_at(before - start, start)
    for line_break in ("\n".encode(encoding), "\r".encode(encoding)):
        end = len(window)
        while (found := window.rfind(line_break, 0, end)) >= 0:
            # In UTF-16 these bytes may also be halves of two characters.
            if (start + found) % len(line_break) == 0:
                return int(start + found + len(line_break))
            end = found + len(line_break) - 1
    return None


def _without_bom(path: Path, encoding: str) -> str:
    """Returns the encoding of the file's text after its BOM."""
    if encoding not in ("utf-16", "utf-32"):
        return encoding.removesuffix("-sig")
    with opened(path) as file:
        return encoding + ("-le" if file.read(2) == codecs.BOM_UTF16_LE else "-be")


def _chunks_in(path: Path, span: range) -> Iterator[bytes]:
    with opened(path) as file:
        stop = min(span.stop, file.size())
        aligned = range((span.start // CHUNK_BYTES + 1) * CHUNK_BYTES, stop, CHUNK_BYTES)
        for start, end in pairwise([span.start, *aligned, max(stop, span.start)]):
            yield file.read_at(end - start, start)


def nonblank_lines(block: bytes) -> pa.Array:
    """Returns the lines that are not blank, trimmed."""
    lines = pc.utf8_trim(pa.array(block.splitlines(), pa.binary()).cast(pa.string()), " \t\ufeff")
    return lines.filter(pc.not_equal(lines, ""))


def duckdb_cursor() -> DuckDBPyConnection:
    """Returns a new cursor on this process's single-threaded, in-memory DuckDB database."""
    return _database().cursor()


@cache
def _database() -> DuckDBPyConnection:
    import duckdb

    # Spark runs a task for each core already.
    settings: dict[str, Any] = {"threads": 1, "autoinstall_known_extensions": False, "temp_directory": ""}
    return duckdb.connect(config=settings)
