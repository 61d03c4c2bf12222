"""The warehouse folder: its tables, its format version, and the lease that writers hold."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from clickcross.etl.table import Table
from clickcross.features.columns import DAY
from clickcross.features.errors import InputError, require_format
from clickcross.features.files import write_text

log = logging.getLogger(__name__)

FORMAT = 1


class Warehouse:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._marker = path / "_warehouse.json"
        if self._marker.exists():
            require_format(f"The warehouse {path}", json.loads(self._marker.read_bytes())["format"], FORMAT)
        self.events = Table(path / "events", DAY)
        self.rejects = Table(path / "rejects", None)
        self.counts = Table(path / "counts", DAY)
        self.vocabulary = Table(path / "vocabulary", "encoding")
        self.features = Table(path / "features", DAY)
        self.checks = Table(path / "checks", None)
        self.runs = Table(path / "runs", None)
        self.tables = [
            self.events,
            self.rejects,
            self.counts,
            self.vocabulary,
            self.features,
            self.checks,
            self.runs,
        ]
        self.models = path / "models"
        self.history = path / "_history"
        self.scratch = path / "_ingesting"

    def encoding_folder(self, encoding_id: str) -> Path:
        return self.vocabulary.path / f"encoding={encoding_id}"

    @contextmanager
    def lease(self) -> Iterator[None]:
        """One writer at a time. The kernel releases the lock when its holder dies."""
        if not self._marker.exists():
            self._claim()
        lock = FileLock(self.path / "_lease")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another clickcross command that is writing to %s.", self.path)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _claim(self) -> None:
        """Makes the folder a warehouse, unless that would take over someone else's tables."""
        taken = [path.name for path in [self.models, *(table.path for table in self.tables)] if path.exists()]
        if taken and not self._marker.exists():
            raise InputError(
                f"{self.path} is no clickcross warehouse, yet it holds {taken[0]!r}. Choose another folder."
            )
        try:
            write_text(self._marker, json.dumps({"format": FORMAT}))
        except OSError as error:
            raise InputError(f"The warehouse {self.path} cannot be created: {error.strerror}.") from None
