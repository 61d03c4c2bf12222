"""A training run's state at the end of a block, from which a killed run resumes on any number of ranks.

Each rank writes its rows of the sharded tables into a new folder. Rank 0 writes the rest into `CHECKPOINT_FILE`, which
names that folder, and replaces the previous one only once every shard is stored. So it is whole at every moment.
"""

import logging
import secrets
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import BaseModel

from clickcross.common.errors import DamagedFile, reading_stored
from clickcross.common.paths import atomically, children, remove
from clickcross.common.settings import as_timedelta
from clickcross.train.distributed.sharded_state import State, StateSharding, copy_rows
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.engine.early_stopping import PATIENCE
from clickcross.train.settings import TrainSettings
from clickcross.train.tensor_files import map_tensors

log = logging.getLogger(__name__)

CHECKPOINT_FILE = "checkpoint.safetensors"
SHARDS_FOLDER = "checkpoint-shards"
BEST = "best/"
HEADER = "checkpoint/header"
# A checkpoint of another format is ignored.
FORMAT = 3
# Rank 0 looks for the other ranks' shards ever less often, since each look is a request on S3.
FIRST_POLL_SECONDS = 0.005
LONGEST_POLL_SECONDS = 2.0


class Position(BaseModel):
    """How far a training run has come."""

    # A fingerprint of the format and the row groups. Once a table is rewritten, `groups` would skip other rows.
    layout: str
    # The rows being learned, and how many row groups of this pass over them are done.
    part: Literal["train", "cooldown", "validation", "holdout", "everything"] = "train"
    groups: int = 0
    # The validation metrics after each finished epoch.
    curve: list[dict[str, float | None]] = []
    best_epoch: int = 0
    patience: int = PATIENCE
    # Whether a cooldown after that epoch did the validation logloss no harm.
    cools_down: bool = False
    evaluated_weights: str = ""
    rows_learned: int = 0
    seconds: float = 0.0


class _Header(BaseModel):
    """What a checkpoint holds beside its tensors."""

    position: Position
    has_best_state: bool
    # The name of its shards' folder, and how many they are: none if no table is sharded.
    generation: int
    shards: int


class Checkpoints:
    """One rank's part in a run's checkpoints. Every rank makes the same calls, and `save` inside a `with` block.

    A rank pauses only to copy its own state into the file cache. A thread then flushes or uploads it.
    """

    def __init__(self, folder: Path, settings: TrainSettings, sharding: StateSharding) -> None:
        self._path = folder / CHECKPOINT_FILE
        self._shards_folder = folder / SHARDS_FOLDER
        self._interval = as_timedelta(settings.checkpoint_every).total_seconds()
        self._timeout = as_timedelta(settings.timeout).total_seconds()
        self._sharding = sharding
        self._group = sharding.group
        self._thread = ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        self._has_failed = threading.Event()
        self._stored_at = time.monotonic()

    def __enter__(self) -> Self:
        """Removes the shards that runs have left which were killed while they stored a checkpoint."""
        if self._group.rank == 0 and children(self._shards_folder):
            with suppress(DamagedFile):
                stored = self._read()
                self._remove_shards_but(stored[0].generation if stored else None)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Waits until the last checkpoint is stored. After an error, it waits for no other rank."""
        if error_type:
            self._has_failed.set()
        self._thread.shutdown()
        if self._storing and not error_type:
            self._storing.result()

    def is_due(self) -> bool:
        """Returns, alike on all ranks, whether to save. None is due while a rank is still storing the last one.

        With an interval of 0 it waits for that instead, in collectives, so that a rank's death is noticed.
        """
        while not self._interval and self._group.any(self._is_storing()):
            time.sleep(FIRST_POLL_SECONDS)
        is_storing = self._is_storing()
        is_early = self._group.rank == 0 and time.monotonic() - self._stored_at < self._interval
        return not self._group.any(is_storing or is_early)

    def save(self, position: Position, state: State, best_state: State) -> None:
        """Starts to store a checkpoint. The arguments may change as soon as it returns."""
        group = self._group
        # Random, so that no shard of a killed run can pass for one of this checkpoint.
        group.all_reduce(generation := torch.tensor([0 if group.rank else secrets.randbits(60)]))
        header = _Header(
            position=position,
            has_best_state=bool(best_state),
            generation=int(generation),
            shards=group.size if self._sharding.rows else 0,
        )
        sharded: dict[str, torch.Tensor] = {}
        replicated = {HEADER: torch.tensor(list(header.model_dump_json().encode()), dtype=torch.uint8)}
        for prefix, tensors in ("", state), (BEST, best_state):
            for name, tensor in tensors.items():
                (sharded if name in self._sharding.rows else replicated)[prefix + name] = tensor
        with ExitStack() as drafts:
            # The stack unwinds from its last entry: first the shard is stored, and last the old ones are removed.
            if group.rank == 0:
                drafts.push(
                    lambda error_type, *_: None if error_type else self._remove_shards_but(header.generation)
                )
                _write_draft(drafts, self._path, replicated)
                drafts.push(lambda error_type, *_: None if error_type else self._await_shards(header))
            if sharded:
                _write_draft(drafts, self._shard_path(header, group.rank), sharded)
            self._storing = self._thread.submit(self._store, drafts.pop_all())

    def load(self, layout: str, state: State) -> tuple[Position, State] | None:
        """Copies a checkpoint into `state`, and returns its position and the best epoch's state.

        Returns None, and changes nothing, unless every rank can read a checkpoint with this layout.
        """
        try:
            stored = self._open(layout)
        except DamagedFile:
            log.warning("%s is damaged, so training starts again.", self._path)
            stored = None
        if self._group.any(stored is None) or stored is None:
            return None
        header, parts = stored
        best_state = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype)
            for name, tensor in state.items()
            if header.has_best_state
        }
        for prefix, tensors in ("", state), (BEST, best_state):
            for name, tensor in tensors.items():
                for shard, part in parts:
                    if prefix + name in part:
                        copy_rows(tensor, self._sharding.shard_of(name), part[prefix + name], shard)
        return header.position, best_state

    def _is_storing(self) -> bool:
        """Raises the error, such as a full disk, at which the last checkpoint ended."""
        if self._storing and self._storing.done():
            self._storing.result()
            self._storing = None
        return self._storing is not None

    def _read(self) -> tuple[_Header, State] | None:
        """Returns the header and the replicated tensors of the stored checkpoint, if it has this format."""
        if not self._path.exists() or HEADER not in (replicated := map_tensors(self._path)):
            return None
        with reading_stored(self._path):
            return _Header.model_validate_json(replicated[HEADER].numpy().tobytes()), replicated

    def _open(self, layout: str) -> tuple[_Header, list[tuple[Shard, State]]] | None:
        """Maps the files that hold any of this rank's rows."""
        if not (stored := self._read()) or stored[0].position.layout != layout:
            return None
        header, replicated = stored
        shards = [Shard(rank, header.shards) for rank in range(header.shards)]
        needed = [shard for shard in shards if shard.first_shared_row(self._group.shard) is not None]
        parts: list[tuple[Shard, State]] = [(WHOLE, replicated)]
        return header, parts + [
            (shard, map_tensors(self._shard_path(header, shard.rank))) for shard in needed
        ]

    def _shard_path(self, header: _Header, rank: int) -> Path:
        return self._shards_folder / str(header.generation) / f"{rank}.safetensors"

    def _store(self, drafts: ExitStack) -> None:
        with suppress(_ShardsMissing):
            drafts.close()
        self._stored_at = time.monotonic()

    def _await_shards(self, header: _Header) -> None:
        """Raises `_ShardsMissing`, which discards the checkpoint, if the run fails or the time-out passes first."""
        folder = self._shard_path(header, 0).parent
        deadline = time.monotonic() + self._timeout
        pause = FIRST_POLL_SECONDS
        while header.shards and len(children(folder, "[0-9]*.safetensors")) < header.shards:
            if time.monotonic() > deadline:
                log.warning("A checkpoint is skipped: not every rank stored its shard in %s.", folder)
                raise _ShardsMissing
            if self._has_failed.wait(pause):
                raise _ShardsMissing
            pause = min(2 * pause, LONGEST_POLL_SECONDS)

    def _remove_shards_but(self, generation: int | None) -> None:
        for folder in children(self._shards_folder):
            if folder.name != str(generation):
                remove(folder)


class _ShardsMissing(Exception):
    """Not every rank has stored its shard."""


def _write_draft(drafts: ExitStack, path: Path, tensors: State) -> None:
    """Writes a local file that takes the place of `path` when the stack is closed."""
    with drafts.enter_context(atomically(path)).open("wb") as file:
        StateSharding().write(file, tensors)
