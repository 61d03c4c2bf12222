"""Starting from the champion: each row and its optimizer state is carried over by value, not position."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from clickcross.features.encoding.encoding import Encoding
from clickcross.train.distributed.sharded_state import State, StateSharding, chunk_rows, copy_rows
from clickcross.train.distributed.sharding import Shard
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.optim.sparse_adagrad import INITIAL_SQUARES, ROW_STATE
from clickcross.train.tensor_files import map_tensors


class WarmStart(NamedTuple):
    """The mapping from a bundle's table rows to those of a newer encoding."""

    bundle: Path
    old_sizes: dict[str, int]
    # For each field, the old id that each new id starts from, and whether it stands for a new value.
    sources: dict[str, np.ndarray]
    is_new: dict[str, np.ndarray]

    @classmethod
    def between(cls, bundle: Path, encoding: Encoding) -> "WarmStart":
        """Returns the mapping to an encoding with the bundle's spec and boundaries, so crosses keep their buckets."""
        old = Encoding.load(bundle)
        sources = {name: np.arange(size, dtype=np.int32) for name, size in encoding.sizes.items()}
        is_new = {name: np.zeros(size, bool) for name, size in encoding.sizes.items()}
        for name, feature in encoding.spec.features.items():
            if feature.refreshed_daily:
                kept = encoding.vocabularies[name]
                old_kept = len(old.vocabularies[name])
                old_ids = old.encoders[name].ids_of(kept)
                sources[name] = np.concatenate(
                    [old_ids, np.arange(old_kept, old.sizes[name])], dtype=np.int32
                )
                is_new[name][: len(kept)] = old_ids >= old_kept
        return cls(bundle, old.sizes, sources, is_new)

    def copy_into(
        self, state: State, table_fields: Mapping[str, Sequence[str]], sharding: StateSharding
    ) -> None:
        """Fills a new model's training state from the bundle, which is mapped from disk.

        Args:
            state: What to fill. Of a sharded table it has only this rank's rows.
            table_fields: The fields of each table whose rows move to their new ids.
            sharding: Which of the tensors are sharded.
        """
        stored = map_tensors(self.bundle / WEIGHTS_FILE) | map_tensors(self.bundle / OPTIMIZER_FILE)
        for name, tensor in state.items():
            table, _, part = name.rpartition(".")
            shard = sharding.shard_of(name)
            if part in ROW_STATE and table_fields.get(table):
                self._move_rows(tensor, shard, stored[name], table_fields[table], part == "squares")
            # Bundles before format 3 have one learning rate for a whole table.
            elif name in stored or part != "rate_factors":
                copy_rows(tensor, shard, stored[name])

    def _move_rows(
        self, target: torch.Tensor, shard: Shard, old: torch.Tensor, fields: Sequence[str], is_squares: bool
    ) -> None:
        start = 0
        step = chunk_rows(target)
        for name in fields:
            old_rows = old[: self.old_sizes[name]]
            rows = target[shard.local(slice(start, start + len(self.sources[name])))]
            sources = self.sources[name][shard.within(start)]
            for first in range(0, len(rows), step):
                rows[first : first + step] = old_rows[torch.from_numpy(sources[first : first + step].copy())]
            if is_squares:
                # With the tail's long history, a new value could hardly move away from the tail.
                rows[torch.from_numpy(self.is_new[name][shard.within(start)].copy())] = INITIAL_SQUARES
            start += len(self.sources[name])
            old = old[len(old_rows) :]
        # The rows that project pretrained vectors come last, and belong to no id.
        target[shard.count(start) :] = old[shard.within(start)]
