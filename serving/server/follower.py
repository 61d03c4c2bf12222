"""Holds the model that serves, and replaces it when what lies at its location changes."""

import copy
import gc
import logging
import threading
import time
import weakref
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from clickcross.common.errors import InputError
from clickcross.common.paths import is_remote, parse_path, store_of
from clickcross.serving.bundle import SCORING_FILES, Manifest
from clickcross.serving.model_registry import Registry
from clickcross.serving.onnx_network import ONNX_FILE
from clickcross.serving.scorer import Scorer
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE

log = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 60
# A lack of memory or a failed read can pass for damage, so even unchanged files get another try.
REFUSAL_SECONDS = 300


class Follower:
    """Loads the model at a location, and polls for its successors.

    Args:
        location: A bundle, an export, a link to either, or a warehouse's `models/champion`.
        threads: The threads of each scorer's forward pass.

    Attributes:
        scorer: The model that serves. A request reads this once, so it is answered by one model.
        reloads: How often it has been replaced.
        failures: How many changes could not be loaded.
        failure: Why the model at the location is not the one that serves, or None if it is.

    Raises:
        InputError: Neither the model there nor an earlier champion loads.
    """

    def __init__(self, location: str, threads: int) -> None:
        self._path = parse_path(location)
        self._registry = Registry(self._path.parent)
        self._threads = threads
        self._retired = weakref.WeakSet[Scorer]()
        # The state of the files that serve, and that of the last ones that were found damaged.
        self._served: Hashable = None
        self._refused: Hashable = None
        self._refused_at = time.monotonic()
        self.reloads = 0
        self.failures = 0
        self.failure: str | None = None
        self.scorer = self._first_scorer()

    def follow(self, seconds: float, stop: threading.Event) -> None:
        """Polls at this interval until `stop` is set. After a fault that may pass, it waits longer each time."""
        pause = seconds
        while not stop.wait(pause):
            pause = seconds if self.poll() else max(seconds, min(2 * pause, MAX_BACKOFF_SECONDS))
            if self._retired:
                # A scorer has reference cycles, and the oldest generation is rarely collected.
                gc.collect()

    def poll(self) -> bool:
        """Switches to the model at the location if it is new and sound. Returns False after a fault that may pass."""
        state = None
        try:
            folder, state = self._look()
            if state == self._served:
                self.failure = self._refused = None
            elif state != self._refused or time.monotonic() > self._refused_at + REFUSAL_SECONDS:
                scorer = self._load(folder)
                # Files that changed meanwhile may be of two models.
                if self._look()[1] == state:
                    self._switch(scorer, state)
        except Exception as error:
            self._record_failure(error, self.scorer)
            if not isinstance(error, InputError):
                return False
            self._refused = state
            self._refused_at = time.monotonic()
        return True

    def _first_scorer(self) -> Scorer:
        while True:
            folder, state = self._look()
            _freeze_libraries(folder)
            try:
                scorer = self._load(folder)
            except InputError as error:
                if self._look()[1] != state:
                    continue
                if not (earlier := self._earlier_champion()):
                    raise
                self._refused = state
                self._record_failure(error, earlier)
                return earlier
            if self._look()[1] == state:
                self._served = state
                return scorer

    def _earlier_champion(self) -> Scorer | None:
        """Returns what a server that was already running would have kept."""
        champions = self._registry.promotion_history().champions if self._follows_champion() else []
        for model_id in reversed(champions[:-1]):
            try:
                return self._load(self._registry.folder(model_id))
            except InputError:
                continue
        return None

    def _follows_champion(self) -> bool:
        return self._path == self._registry.champion_path and (
            self._registry.has_promotion_history() or not self._path.exists()
        )

    def _look(self) -> tuple[Path, Hashable]:
        """Returns the folder that should serve, and a state that changes whenever one of its files does."""
        if not self._follows_champion():
            folder = self._path.resolve()
        elif champion := self._registry.champion():
            folder = self._registry.path / champion
        else:
            folder = self._registry.folder()
        return folder, (str(folder), _listing(folder))

    def _load(self, folder: Path) -> Scorer:
        manifest = Manifest.load(folder)
        unused = {OPTIMIZER_FILE, WEIGHTS_FILE} if (folder / ONNX_FILE).exists() else {OPTIMIZER_FILE}
        manifest.require_files(folder, sorted({*SCORING_FILES, *manifest.checksums} - unused))
        scorer = Scorer(folder, threads=self._threads)
        _warm_up(scorer)
        return scorer

    def _switch(self, scorer: Scorer, state: Hashable) -> None:
        self._retired.add(self.scorer)
        self.scorer = scorer
        self._served = state
        self._refused = None
        self.reloads += 1
        self.failure = None
        log.info("Serving %s.", scorer.manifest.id)

    def _record_failure(self, error: Exception, kept: Scorer) -> None:
        if (cause := str(error) or repr(error)) != self.failure:
            self.failure = cause
            self.failures += 1
            log.warning(
                "Serving %s, since the model at %s does not load: %s", kept.manifest.id, self._path, cause
            )


def _freeze_libraries(folder: Path) -> None:
    """Hides what is imported from the garbage collector. Freeing an old model then stalls requests only briefly."""
    if (folder / WEIGHTS_FILE).exists():
        # Without torch, the scorer says what to install.
        with suppress(ImportError):
            import_module("clickcross.serving.predictor")
    gc.freeze()


def _listing(folder: Path) -> Hashable:
    """Returns the name and version of each file in a folder. On S3 that is one request."""
    try:
        if is_remote(folder):
            entries = store_of(folder).ls(str(folder), detail=True)
            return frozenset((entry["name"], entry.get("ETag")) for entry in entries)
        stats = {
            path.name: path.stat() for path in folder.iterdir() if path.is_file() and path.name[0] != "."
        }
        return frozenset((name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    except (FileNotFoundError, NotADirectoryError):
        return None


def _warm_up(scorer: Scorer) -> None:
    """Scores a row of missing values. Raises `InputError` if the result is no probability."""
    row: dict[str, str | None] = dict.fromkeys(scorer.columns)
    if (column := scorer.manifest.source.time) in row:
        # Later than any day that the history features count, in every time zone.
        row[str(column)] = (datetime.now(UTC) + timedelta(days=2)).isoformat()
    # The drift monitor must not take this row for traffic.
    unwatched = copy.copy(scorer)
    unwatched.monitor = cast(Any, SimpleNamespace(observe=lambda *rows: None))
    if not np.isfinite([*unwatched.predict([row]), *unwatched.rank(row, [{}, {}])]).all():
        raise InputError(f"The model in {scorer.folder} gives no finite probability.")
