"""The warehouse folder: its tables, its format version, and the lease that writers hold."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from pathlib import Path
from uuid import uuid4

from clickcross.etl.lease import lease
from clickcross.etl.s3_access import require_plain_url
from clickcross.etl.table import Table
from clickcross.features.columns import DAY
from clickcross.features.errors import InputError, require_format
from clickcross.features.files import remove, write_text

FORMAT = 1


class Warehouse:
    def __init__(self, path: Path) -> None:
        require_plain_url(path)
        self.path = path
        self._marker = path / "_warehouse.json"
        if self._marker.exists():
            require_format(f"The warehouse {path}", json.loads(self._marker.read_bytes())["format"], FORMAT)
        self.events = Table(path / "events", DAY)
        self.rejects = Table(path / "rejects", None)
        self.counts = Table(path / "counts", DAY)
        self.vocabulary = Table(path / "vocabulary", "encoding")
        self.features = Table(path / "features", DAY)
        self.cross_stats = Table(path / "cross_stats", DAY)
        self.checks = Table(path / "checks", None)
        self.runs = Table(path / "runs", None)
        self.tables = [
            self.events,
            self.rejects,
            self.counts,
            self.vocabulary,
            self.features,
            self.cross_stats,
            self.checks,
            self.runs,
        ]
        self.models = path / "models"
        self.history = path / "_history"
        self.comparison = path / "_comparison.json"
        self._scratch = path / "_scratch"

    @property
    def timezone(self) -> str:
        """Where the days of its tables begin."""
        return str(self.events.snapshot().record.get("timezone", "UTC"))

    @contextmanager
    def sandbox(self) -> Iterator["Warehouse"]:
        """The same events, counts and checks, with encodings, features and models that are thrown away."""
        sandbox, folder = copy(self), self.path / "_sandbox"
        remove(folder)
        # A name of its own, since Spark's workers remember files by their paths.
        own = folder / uuid4().hex
        sandbox.vocabulary, sandbox.features = (
            Table(own / "vocabulary", "encoding"),
            Table(own / "features", DAY),
        )
        sandbox.models = own / "models"
        try:
            yield sandbox
        finally:
            remove(folder)

    def encoding_folder(self, encoding_id: str) -> Path:
        return self.vocabulary.path / f"encoding={encoding_id}"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder that every task can reach, for one job of the lease's holder. It also clears what a kill left."""
        try:
            yield self._scratch / uuid4().hex
        finally:
            remove(self._scratch)

    def lease(self) -> AbstractContextManager[None]:
        if not self._marker.exists():
            self._claim()
        return lease(self.path / "_lease")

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
            raise InputError(
                f"The warehouse {self.path} cannot be created: {error.strerror or error}."
            ) from None
