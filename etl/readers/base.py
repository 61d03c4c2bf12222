"""The base class of the log readers, and the errors that they share."""

import lzma
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from clickcross.common.columns import find_column, match_column, name_key, require_column
from clickcross.common.errors import DamagedFile, InputError, is_storage_fault
from clickcross.features.parsing.values import as_json, is_number

BATCH_ROWS = 65_536
MAX_LINE_BYTES = 8 << 20
CODEC_ERRORS = (lzma.LZMAError, zipfile.BadZipFile, zlib.error)

# Called with the text of a malformed row, and the reason.
OnMalformed = Callable[[str, str], None]
# Batches, each with its rows' numbers in their file.
NumberedBatches = Iterator[tuple[pa.RecordBatch, np.ndarray]]


class FilePart(NamedTuple):
    """A part of a file, which a task can read independently."""

    # Row groups, or the bytes of whole lines of text.
    span: range
    first_row: int = 0
    # Its share of the file's rows, and the number of those.
    share: float = 1
    file_rows: int = 0
    # The state in which a text reader reaches it. That is None at the start of the file.
    state: Any = None


@dataclass(frozen=True, kw_only=True)
class LogFile(ABC):
    """An opened log file: its columns are known, and its rows can be read."""

    path: Path
    # The columns that the file itself holds, under its own spellings.
    stored: pa.Schema
    # Columns with one value for the whole file, as from a folder named country=US.
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    # New names for the columns that the config or other files spell differently.
    aliases: Mapping[str, str] = field(default_factory=dict)

    is_text: ClassVar[bool] = False
    # Whether a row leaves out what it lacks, so that a column may be absent from a whole file.
    is_sparse: ClassVar[bool] = False

    @property
    def schema(self) -> pa.Schema:
        """The stored and the constant columns, under their aliases."""
        fields = [*self.stored, *(pa.field(name, value.type) for name, value in self.constants.items())]
        return pa.schema(field.with_name(self.aliases.get(field.name, field.name)) for field in fields)

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    @property
    def typed(self) -> list[str]:
        """The columns that hold numbers as numbers, not as text."""
        return [self.aliases.get(field.name, field.name) for field in self.stored if is_number(field.type)]

    @property
    def where(self) -> str:
        """Its name in messages."""
        return str(self.path)

    @property
    def is_positional(self) -> bool:
        """Whether it has no header, so that its columns are known only by their positions."""
        return False

    def with_constants(self, constants: Mapping[str, pa.Scalar]) -> Self:
        """Returns a reader with these constant columns, less any that the file has itself."""
        new = {name: value for name, value in constants.items() if not match_column(name, self.stored.names)}
        return replace(self, constants=new) if self.stored.names else self

    def with_spellings(self, known: Sequence[str], query: str = "") -> Self:
        """Returns a reader whose columns take the `known` spellings, except those that `query` uses as they are."""
        columns = self.columns
        known_keys = set(map(name_key, known))
        unmatched = [name for name in known if not find_column(name, columns)]
        if not unmatched:
            return self
        aliases = {}
        for name in columns:
            if name_key(name) in known_keys or name.lower() in query.lower():
                continue
            alias = match_column(name, unmatched)
            if alias and match_column(alias, columns) == name:
                aliases[name] = alias
        return replace(self, aliases=aliases) if aliases else self

    def with_dictionaries(self) -> Self:
        """Returns a reader that may yield texts dictionary-encoded, where the file stores them so."""
        return self

    def require(self, column: str) -> str:
        """Returns the file's spelling of a column, or raises `InputError` if it has none."""
        if not self.columns:
            raise InputError(f"{self.path} is empty.")
        return require_column(column, self.columns, self.where)

    def require_scalar(self, column: str) -> str:
        """Like `require`, but also refuses a column of lists or records."""
        name = self.require(column)
        if pa.types.is_nested(self.schema.field(name).type):
            raise InputError(
                f"The column {name!r} in {self.where} holds lists or records, not single values."
            )
        return name

    def parts(self) -> list[FilePart | None]:
        """Returns the parts that tasks can read independently. None stands for the whole file."""
        return [None] if self.columns else []

    def batches(self, on_malformed: OnMalformed, part: FilePart | None = None) -> Iterator[pa.RecordBatch]:
        """Yields the rows in order. Skips blank lines, and passes malformed rows to `on_malformed`."""
        with explain_read_errors(self.path):
            for batch in self._batches(on_malformed, part) if self.columns else ():
                added = (pa.repeat(value, batch.num_rows) for value in self.constants.values())
                yield pa.record_batch([*batch.columns, *added], self.columns)

    def numbered(self, on_malformed: OnMalformed, part: FilePart | None = None) -> NumberedBatches:
        """Yields the rows that are not empty, with their row numbers."""
        first = part.first_row if part else 0
        for batch in map(self._without_empty_rows, self.batches(on_malformed, part)):
            yield batch, np.arange(first, first + batch.num_rows)
            first += batch.num_rows

    def format_row(self, row: dict[str, Any]) -> str:
        """Returns a row's text for the `rejects` table."""
        return as_json(row)

    @abstractmethod
    def _batches(self, on_malformed: OnMalformed, part: FilePart | None) -> Iterator[pa.RecordBatch]:
        """Yields the stored columns."""

    def _without_empty_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch


def ignore_malformed(text: str, reason: str) -> None:
    """An `OnMalformed` that does nothing."""


def not_text_error(path: Path) -> InputError:
    """Returns the error for a file of an unknown format or encoding."""
    return InputError(
        f"{path} is not Parquet, ORC, Avro, or text in the expected encoding. For text that is not UTF-8, set "
        "source.encoding (init: --encoding)."
    )


def row_too_long_error(path: Path) -> InputError:
    """Returns the error for a row of over `MAX_LINE_BYTES`."""
    return InputError(f"{path} has a row of over {MAX_LINE_BYTES >> 20} MB, or a quote that is never closed.")


@contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    """Raises `InputError` for a missing or corrupt file. A fault of the storage passes through, to be retried."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"There is no file {path}.") from error
    except (OSError, EOFError, pa.ArrowInvalid, UnicodeError, DamagedFile, *CODEC_ERRORS) as error:
        if is_storage_fault(error):
            raise
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            raise not_text_error(path) from None
        cause = error.__cause__ or error
        raise InputError(f"{path} cannot be read; it may be damaged or cut short: {cause}") from None
