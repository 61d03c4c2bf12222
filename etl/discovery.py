"""Which log files a source path covers."""

import os
import re
from datetime import date
from glob import escape, glob
from pathlib import Path
from typing import NamedTuple

from clickcross.features.errors import InputError

DATE_FIELD = "{date}"
DATE_TEXT = r"(\d{4}-\d\d-\d\d|\d{8}|\d{4}/\d\d/\d\d)"
GLOB_TOKENS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", DATE_FIELD: DATE_TEXT}
# What lies beside logs without being one: markers, checksums, notes, and files still being written.
NOT_LOGS = re.compile(r"^[._]|^readme|^licen[sc]e|\.(crc|md5|sha\d*|md|ya?ml|done|tmp|part|_copying_)$", re.I)


class SourceFile(NamedTuple):
    # The path as the config spells it, so a project can be moved as a whole.
    name: str
    path: Path
    size: int
    modified_ns: int
    # From {date} in the path.
    day: date | None


class SourcePath:
    """A file, a folder or a glob, which may hold {date}."""

    def __init__(self, pattern: str, base: Path) -> None:
        self._base = base
        self._pattern = os.path.normpath(Path(pattern).expanduser())
        literal = (base / self._pattern).exists()
        tokens = [self._pattern] if literal else re.split(r"(\*\*/|\*\*|\*|\?|\{date\})", self._pattern)
        self._glob = [token if token in GLOB_TOKENS and not literal else escape(token) for token in tokens]
        spelled = "".join(
            re.escape(token) if literal else GLOB_TOKENS.get(token, re.escape(token)) for token in tokens
        )
        self._regex = re.compile(".*" if self._pattern == "." else f"{spelled}(?:/.*)?", re.DOTALL)

    def covers(self, name: str) -> bool:
        return self._regex.fullmatch(name) is not None

    def files(self, skip: Path | None = None) -> list[SourceFile]:
        """Sorted by name. `skip` is a folder to stay out of, such as the warehouse."""
        names = set()
        for spelling in ("*", "*/*/*") if DATE_FIELD in self._glob else ("",):
            pattern = "".join(spelling if token == DATE_FIELD else token for token in self._glob)
            for found in glob(pattern, root_dir=self._base, recursive=True):  # noqa: PTH207
                if self.covers(found):
                    names.update(self._logs_at(found, skip, named=found == self._pattern))
        return [self._describe(name) for name in sorted(names)]

    def missing(self) -> InputError:
        return InputError(f"There is no log file at {self._base / self._pattern}.")

    def _logs_at(self, name: str, skip: Path | None, named: bool = False) -> list[str]:
        path = self._base / name
        if not named and NOT_LOGS.search(path.name):
            return []
        if not path.is_dir():
            return [name] if path.is_file() else []
        if skip and path.resolve() == skip.resolve():
            return []
        if (path / "_delta_log").exists():
            raise InputError(
                f"{path} is a Delta table, which cannot be a source: its folder holds deleted rows too."
            )
        children = (os.path.normpath(Path(name, child.name)) for child in path.iterdir())
        return [log for child in children for log in self._logs_at(child, skip)]

    def _describe(self, name: str) -> SourceFile:
        status, match = (self._base / name).stat(), self._regex.fullmatch(name)
        try:
            day = date.fromisoformat(match[1].replace("/", "-")) if match and match.groups() else None
        except ValueError:
            raise InputError(f"{name} has no real date where source.path says {DATE_FIELD}.") from None
        return SourceFile(name, self._base / name, status.st_size, status.st_mtime_ns, day)
