"""Lists the log files that a source path covers."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import cache
from glob import escape, glob
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.common.paths import is_remote, is_url, parse_path, store_of
from clickcross.etl.ingest.sources.catalog import open_table
from clickcross.etl.ingest.sources.delta_table import DeltaSource
from clickcross.etl.ingest.sources.tables import SourceTable, TableFile
from clickcross.etl.readers import open_log
from clickcross.etl.readers.base import LogFile
from clickcross.etl.readers.columnar import Parquet
from clickcross.etl.readers.hive_folders import day_of, folder_values
from clickcross.features.source import SideTable, Source

DATE_FIELD = "{date}"
DATE_TEXT = r"(\d{4}-\d\d-\d\d|\d{8}|\d{4}/\d\d/\d\d)"
GLOB_TOKENS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", DATE_FIELD: DATE_TEXT}
# What lies beside logs without being one: markers, checksums, notes, and files still being written.
NOT_LOGS = re.compile(
    r"^[._]|^~\$|^readme|^licen[sc]e|^(thumbs\.db|desktop\.ini)$|~$|_\$folder\$$"
    r"|\.(crc|md5|sha\d*|md|ya?ml|done|tmp|part|inprogress|crdownload|_copying_)$"
    # Athena's and Redshift's lists of what they wrote, and the records that Firehose could not deliver.
    r"|\.metadata$|manifest(\.csv|\.json)?$|^(processing|format-conversion)-failed$",
    re.IGNORECASE,
)


class SourceFile(NamedTuple):
    """A listed log file, or a data file of a source table."""

    # The path as the config spells it, so a project can be moved as a whole.
    name: str
    path: Path
    size: int
    modified_ns: int
    # From {date} in the path, or from a folder or partition such as dt=2026-03-02.
    day: date | None
    # The columns that its folders or its partition give it.
    constants: dict[str, pa.Scalar]
    # Changes with its rows, where its size and time may not.
    revision: str = ""
    # For a file of a table: the table's name, the table, the file's entry in it, and the rows that Spark has read.
    table: str | None = None
    source_table: SourceTable | None = None
    entry: TableFile | None = None
    copy: LogFile | None = None

    @property
    def version(self) -> tuple[int, int, str]:
        return self.size, self.modified_ns, self.revision

    @property
    def likely_day(self) -> date | None:
        """`day`, or else the last date in its name, even if source.path has no {date}."""
        with suppress(ValueError, IndexError):
            return self.day or date.fromisoformat(
                re.findall(rf"(?<!\d){DATE_TEXT}(?!\d)", self.name)[-1].replace("/", "-")
            )
        return None

    def open(self, source: Source, expected: Sequence[str]) -> LogFile:
        """Returns a reader of the file. A table's file that only Spark can read must have its `copy` first."""
        log = self.copy or open_log(self.path, source, expected)
        if self.source_table and isinstance(log, Parquet):
            log = log.only(self.source_table.columns)
        return log.with_constants(self.constants)


class SourcePath:
    """A file, a folder, a Delta table or a glob, which may hold {date}; or a table of the catalog."""

    def __init__(self, pattern: str, base: Path, in_catalog: bool = False) -> None:
        # A table's name stands for its folder, so db.users/dt={date} is its partitions.
        self._table = pattern.partition("/")[0] if in_catalog else None
        if is_url(pattern):
            # Its files are named by their keys.
            segments = pattern.split("/")
            base = parse_path("/".join(segments[:3]))
            pattern = "/".join(filter(None, segments[3:])) or "."
        self.base = base
        self._pattern = os.path.normpath(Path(pattern).expanduser())
        literal = (base / self._pattern).exists()
        tokens = [self._pattern] if literal else re.split(r"(\*\*/|\*\*|\*|\?|\{date\})", self._pattern)
        self._glob = [token if token in GLOB_TOKENS and not literal else escape(token) for token in tokens]
        regex = "".join(
            re.escape(token) if literal else GLOB_TOKENS.get(token, re.escape(token)) for token in tokens
        )
        self._regex = re.compile(".*" if self._pattern == "." else f"{regex}(?:/.*)?", re.DOTALL)
        literal_parts = {".", *Path(self._pattern).parts}
        # Cached, since many files share a folder, and many folders have files of the same names.
        self._is_log_part = cache(lambda part: part in literal_parts or not NOT_LOGS.search(part))

    @classmethod
    def of(cls, section: Source | SideTable, base: Path) -> SourcePath:
        """Returns the path or table that a section of the config names, relative to the folder `base`."""
        return cls(section.table or section.path, base, in_catalog=bool(section.table))

    @property
    def is_dated(self) -> bool:
        return DATE_FIELD in self._glob

    def covers(self, name: str) -> bool:
        """Returns whether a file of this name matches the path, whether or not it exists."""
        return self._regex.fullmatch(name) is not None

    def is_table(self, name: str | Path) -> bool:
        """Returns whether this is the catalog's table, or the folder of a Delta table."""
        return name == self._table or (self.base / str(Path(name, "_delta_log"))).is_dir()

    def files(self, skip: Path | None = None) -> list[SourceFile]:
        """Lists the files, sorted by name. `skip` is a folder to stay out of, such as the warehouse."""
        if self._table:
            found = self._table_files(self._table, open_table(self._table))
        else:
            found = self._s3_files(skip) if is_remote(self.base) else self._local_files(skip)
        return sorted(found, key=lambda file: file.name)

    def missing(self) -> InputError:
        """Returns the error to raise when there is no file."""
        if self._table:
            return InputError(f"The table {self._pattern} holds no rows.")
        return InputError(f"There is no log file at {self.base / self._pattern}.")

    def _is_log(self, name: str) -> bool:
        """A name that the pattern spells out counts as a log even if it matches `NOT_LOGS`."""
        return self.covers(name) and all(map(self._is_log_part, name.split("/")))

    def _s3_files(self, skip: Path | None) -> Iterator[SourceFile]:
        """Lists with a single request where it can, since each request to S3 is slow."""
        wildcard = re.search(r"[*?]|\{date\}", self._pattern)
        prefix = (
            self._pattern[: wildcard.start()].rpartition("/")[0]
            if wildcard
            else self._pattern.removeprefix(".")
        )
        tables = {str(folder) for folder in Path(prefix, "_").parents if self.is_table(folder)}
        listed = {} if tables else store_of(self.base).find(str(self.base / prefix), detail=True)
        objects = {
            key.partition("/")[2]: details
            for key, details in listed.items()
            if not (key.endswith("/") or f"s3://{key}".startswith(f"{skip}/"))
        }
        tables |= {name.partition("/_delta_log/")[0] for name in objects if "/_delta_log/" in name}
        for name, details in objects.items():
            if self._is_log(name) and not (tables and tables.intersection(map(str, Path(name).parents))):
                modified_ns = round(details["LastModified"].timestamp()) * 10**9
                yield self._file(name, details["size"], modified_ns)._replace(revision=details["ETag"])
        for table in tables:
            yield from self._table_files(table)

    def _local_files(self, skip: Path | None) -> Iterator[SourceFile]:
        skip = None if skip and is_remote(skip) else skip
        # A table's partitions need not be folders, so no glob would find them.
        names = {str(folder) for folder in Path(self._pattern).parents if self.is_table(folder)}
        for name, is_table in (dict.fromkeys(names, True) or dict(self._glob_names(skip))).items():
            if is_table:
                yield from self._table_files(name)
            else:
                status = os.stat(os.path.join(self.base, name))  # noqa: PTH116, PTH118
                yield self._file(name, status.st_size, status.st_mtime_ns)

    def _glob_names(self, skip: Path | None) -> Iterator[tuple[str, bool]]:
        """Yields the files and the Delta tables that match, and which are tables. A date is one folder, or three."""

        @cache
        def tables_above(folder: str) -> list[str]:
            above = tables_above(os.path.dirname(folder)) if os.path.dirname(folder) != folder else []  # noqa: PTH120
            return [name, *above] if self.is_table(name := folder or ".") else above

        for date_glob in ("*", "*/*/*") if self.is_dated else ("",):
            pattern = "".join(date_glob if token == DATE_FIELD else token for token in self._glob)
            for found in glob(pattern, root_dir=self.base, recursive=True):  # noqa: PTH207
                if self.covers(found) and not (skip and (self.base / found).resolve().is_relative_to(skip)):
                    # A table's folder also holds files that it has deleted.
                    if tables := tables_above(os.path.dirname(found.rstrip("/"))):  # noqa: PTH120
                        yield from ((table, True) for table in tables)
                    else:
                        yield from self._logs_at(found, self.base / found, skip)

    def _logs_at(
        self, name: str, entry: Path | os.DirEntry[str], skip: Path | None
    ) -> Iterator[tuple[str, bool]]:
        """Like `_glob_names`, for what is at or below this name."""
        if not self._is_log(name) or not (entry.is_file() or entry.is_dir()):
            return
        if entry.is_file():
            yield name, False
        elif skip and Path(entry).resolve() == skip:
            return
        elif self.is_table(name):
            yield name, True
        else:
            with os.scandir(entry) as children:
                for child in children:
                    yield from self._logs_at(os.path.normpath(f"{name}/{child.name}"), child, skip)

    def _file(self, name: str, size: int, modified_ns: int) -> SourceFile:
        constants = folder_values(name) if "=" in name else {}
        return SourceFile(name, self.base / name, size, modified_ns, self._day(name, constants), constants)

    def _table_files(self, name: str, table: SourceTable | None = None) -> Iterator[SourceFile]:
        table = table or DeltaSource(str((self.base / name).resolve()))
        names = [_partitioned_name(name, entry, Path(entry.location).name) for entry in table.files]
        name_counts = Counter(names)
        for file_name, entry in zip(names, table.files, strict=True):
            if name_counts[file_name] > 1:
                file_name = _partitioned_name(
                    name, entry, f"{fingerprint(entry.location)[:8]}/{Path(entry.location).name}"
                )
            if self.covers(file_name):
                yield SourceFile(
                    name=file_name,
                    path=entry.path or Path(file_name),
                    size=entry.size,
                    modified_ns=entry.modified_ns,
                    day=self._day(file_name, entry.partition),
                    constants=entry.partition,
                    revision=entry.revision,
                    table=name,
                    source_table=table,
                    entry=entry,
                )

    def _day(self, name: str, constants: dict[str, pa.Scalar]) -> date | None:
        match = self._regex.fullmatch(name)
        try:
            if match and match.groups():
                return date.fromisoformat(match[1].replace("/", "-"))
            return day_of(constants) if constants else None
        except ValueError:
            raise InputError(f"{name} has no real date where source.path says {DATE_FIELD}.") from None


def _partitioned_name(table: str, entry: TableFile, name: str) -> str:
    """Returns a file's name under its partition's folders, wherever it is really stored."""
    folders = (f"{key}={quote(str(value.as_py()), safe=' ')}" for key, value in entry.partition.items())
    return os.path.normpath(Path(table, *folders, name))
