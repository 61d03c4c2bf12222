"""Late files: a log file waits until it is complete, as a marker file or a quiet period shows."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from pydantic import field_validator

from clickcross.common.settings import Duration, Settings, as_timedelta
from clickcross.etl.ingest.sources.discovery import DATE_FIELD, SourceFile


class Arrival(Settings):
    """The config's `arrival` section."""

    # A file name, which may hold {date}, in a log file's folder or in one of the two above it.
    marker: str | None = None
    # How long the files of a date must have been unchanged.
    settle: Duration = "0s"

    @field_validator("marker")
    @classmethod
    def _require_file_name(cls, marker: str | None) -> str | None:
        if marker is not None and (not marker or "/" in marker):
            raise ValueError(f"it should be a file's name with no folder, not {marker!r}.")
        return marker

    def is_marker(self, file: SourceFile) -> bool:
        """Returns whether this is a marker, and so no log."""
        return bool(self.marker) and file.name.rpartition("/")[2] in self._marker_names(file)

    def lateness(self, files: Sequence[SourceFile]) -> Callable[[SourceFile], str | None]:
        """Returns a function that says what one of these files is waiting for, if it is not complete.

        The files of one date share a quiet period. Each marker is looked for once, and only when a file needs it.
        """
        last_change: dict[object, int] = defaultdict(int)
        quiet_seconds = as_timedelta(self.settle).total_seconds()
        for file in files if quiet_seconds else ():
            last_change[file.day or file.name] = max(last_change[file.day or file.name], file.modified_ns)
        exists = cache(lambda marker: marker.exists())

        def waits_for(file: SourceFile) -> str | None:
            # A table's files arrive whole, with its commit.
            if file.table:
                return None
            if self.marker and not any(map(exists, self._marker_paths(file))):
                return f"there is no {self._marker_names(file)[0]} yet"
            if quiet_seconds and time.time() - last_change[file.day or file.name] / 1e9 < quiet_seconds:
                return f"it was written less than {self.settle} ago"
            return None

        return waits_for

    def _marker_names(self, file: SourceFile) -> list[str]:
        dates = [str(file.day), str(file.day).replace("-", "")] if file.day else [DATE_FIELD]
        return [self.marker.replace(DATE_FIELD, spelled) for spelled in dates] if self.marker else []

    def _marker_paths(self, file: SourceFile) -> list[Path]:
        return [folder / name for folder in list(file.path.parents)[:3] for name in self._marker_names(file)]
