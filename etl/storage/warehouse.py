"""The warehouse folder: its tables, its format version, and its locks."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from errno import EACCES, EEXIST, ENOENT, ENOTDIR, EROFS
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from clickcross.common.columns import DAY
from clickcross.common.errors import DamagedFile, InputError, reading_stored, require_format
from clickcross.common.paths import remove, write_text
from clickcross.etl.storage.records import (
    ChecksRecord,
    CountedDay,
    CrossStatsRecord,
    DailyRecord,
    EncodedDay,
    EventsRecord,
    RunsRecord,
    VocabularyRecord,
)
from clickcross.etl.storage.s3 import require_plain_url
from clickcross.etl.storage.table import Table
from clickcross.etl.storage.write_lock import lock

if TYPE_CHECKING:
    from clickcross.etl.storage.forgotten import Forgotten

FORMAT = 6


class Warehouse:
    """The paths and tables of a warehouse. Opening one writes nothing.

    Raises:
        InputError: Its format is newer than this release's.
    """

    def __init__(self, path: Path) -> None:
        require_plain_url(path)
        self.path = path
        self._marker = path / "_warehouse.json"
        self.format = FORMAT
        if self._marker.exists():
            with reading_stored(
                self._marker, 'Replace its text with {"format": 1}, which is then brought up to date.'
            ):
                self.format = json.loads(self._marker.read_bytes())["format"]
            require_format(f"The warehouse {path}", self.format, FORMAT)
        self.events = Table[EventsRecord](
            path / "events",
            DAY,
            {"days": {}, "columns": {}, "timezone": "UTC", "files": []},
            "Restore the table from a backup, or ingest the logs into a new warehouse.",
        )
        self.rejects = Table[None](
            path / "rejects",
            None,
            None,
            f"Delete the folder {path / 'rejects/_delta_log'}: the next ingest writes it again.",
        )
        self.counts = Table[DailyRecord[CountedDay]](path / "counts", DAY, {"days": {}})
        self._place_encoded_tables(path)
        self.cross_stats = Table[CrossStatsRecord](
            path / "cross_stats", DAY, {"days": {}, "crosses": {}, "layouts": {}}
        )
        self.checks = Table[ChecksRecord](
            path / "checks",
            None,
            {"days": {}, "held": {}},
            f"Delete the folder {path / 'checks'}, and repeat each `days accept` and `days skip` before the next run.",
        )
        self.runs = Table[RunsRecord](path / "runs", None, {"models": []})
        self.tables: list[Table] = [
            self.events,
            self.rejects,
            self.counts,
            self.vocabulary,
            self.features,
            self.cross_stats,
            self.checks,
            self.runs,
        ]
        self.row_keys = self.events.path / "_keys"
        self.history = path / "_history"
        self.comparison = path / "_comparison.json"
        self.importance = path / "_importance.json"
        # Copies of the rows that `score` is working on, for a cluster's tasks.
        self.scoring = path / "_scoring"
        self.forgotten_path = path / "_forgotten.parquet"
        self._scratch, self._sandbox = path / "_scratch", path / "_sandbox"
        # Everything in these can be rebuilt.
        self.caches = [self.comparison, self.importance, self.scoring, self._scratch, self._sandbox]

    @property
    def timezone(self) -> str:
        """The time zone in which its days begin."""
        return self.events.snapshot().record["timezone"]

    @contextmanager
    def sandbox(self) -> Iterator[Warehouse]:
        """Yields a warehouse with the same events, counts and checks, but temporary encodings, features and models."""
        sandbox = copy(self)
        remove(self._sandbox)
        # A new name, since Spark's workers cache files by their paths.
        sandbox._place_encoded_tables(self._sandbox / uuid4().hex)
        try:
            yield sandbox
        finally:
            remove(self._sandbox)

    def forgotten(self) -> Forgotten:
        """Returns the values that `forget` has erased."""
        # It imports Numba, which would slow every `sql` query.
        from clickcross.etl.storage.forgotten import Forgotten

        return Forgotten.load(self.forgotten_path)

    def encoding_folder(self, encoding_id: str) -> Path:
        """Returns an encoding's folder in the `vocabulary` table."""
        return self.vocabulary.path / f"encoding={encoding_id}"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder that Spark's tasks can reach. The caller holds the write lock."""
        try:
            yield self._scratch / uuid4().hex
        finally:
            remove(self._scratch)

    def write_lock(self, wait: bool = True) -> AbstractContextManager[None]:
        """Returns the lock that every command holds while it writes. The first use creates the warehouse."""
        if not self._marker.exists():
            self._create()
        return lock(self.path / "_lease", wait)

    def champion_lock(self) -> AbstractContextManager[None]:
        """Returns the lock that is held only while the champion changes, so that a rollback never waits for a run."""
        return lock(self.path / "_champion_lease")

    def mark_format(self) -> None:
        """Records the current format version, so that older releases refuse the warehouse."""
        write_text(self._marker, json.dumps({"format": FORMAT}))
        self.format = FORMAT

    def with_remedy(self, error: DamagedFile) -> DamagedFile:
        """Returns the error with the remedy of the table that holds the damaged file."""
        remedies = {table.path: table.remedy for table in self.tables}
        remedies[self.history] = "Delete it: it is only a cache."
        known = [remedies[folder] for folder in error.path.parents if folder in remedies]
        return DamagedFile(error.path, known[0]) if known else error

    def _place_encoded_tables(self, folder: Path) -> None:
        """Sets where the encodings, the features and the models lie. A sandbox has its own."""
        self.vocabulary = Table[VocabularyRecord](
            folder / "vocabulary",
            "encoding",
            {"current": "", "boundaries": "", "spec": "", "inputs": "", "basis": None},
            f"Delete the folders {folder / 'vocabulary'} and {folder / 'features'}: "
            "`run` and `backfill` build them again.",
        )
        self.features = Table[DailyRecord[EncodedDay]](folder / "features", DAY, {"days": {}})
        self.models = folder / "models"

    def _create(self) -> None:
        """Makes the folder a warehouse, unless that would take over someone else's tables."""
        taken = [path.name for path in [self.models, *(table.path for table in self.tables)] if path.exists()]
        if taken and not self._marker.exists():
            raise InputError(
                f"{self.path} is not a clickcross warehouse, yet it holds {taken[0]!r}. Choose another folder."
            )
        try:
            self.mark_format()
        except OSError as error:
            if error.errno not in (EACCES, EEXIST, ENOENT, ENOTDIR, EROFS) and not isinstance(
                error, PermissionError
            ):
                raise
            raise InputError(
                f"The warehouse {self.path} cannot be created: {error.strerror or error}."
            ) from None
