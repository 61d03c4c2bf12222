"""Starting from the champion: each row and its optimizer state is carried over by value, not position."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from clickcross.features.encoding.encoding import Encoding
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.optim.sparse_adagrad import INITIAL_SQUARES
from clickcross.train.tensor_files import load_tensors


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
        sources = {name: np.arange(size) for name, size in encoding.sizes.items()}
        is_new = {name: np.zeros(size, bool) for name, size in encoding.sizes.items()}
        for name, feature in encoding.spec.features.items():
            if feature.refreshed_daily:
                kept = encoding.vocabularies[name]
                old_kept = len(old.vocabularies[name])
                old_ids = old.encoders[name].ids_of(kept)
                sources[name] = np.concatenate([old_ids, np.arange(old_kept, old.sizes[name])])
                is_new[name][: len(kept)] = old_ids >= old_kept
        return cls(bundle, old.sizes, sources, is_new)

    def state_for(self, table_fields: Mapping[str, Sequence[str]]) -> dict[str, torch.Tensor]:
        """Returns the bundle's training state, with the rows of each table's fields moved to their new ids."""
        state = load_tensors(self.bundle / WEIGHTS_FILE) | load_tensors(self.bundle / OPTIMIZER_FILE)
        # Bundles before format 3 have one learning rate for a whole table.
        for name in [name for name in state if name.endswith(".spreads")]:
            state.setdefault(name.replace("spreads", "rate_factors"), torch.ones_like(state[name]))
        for table, fields in table_fields.items():
            if not fields:
                continue
            offsets = np.cumsum([0, *(self.old_sizes[name] for name in fields)])
            rows = np.concatenate([self.sources[name] + offsets[index] for index, name in enumerate(fields)])
            new = torch.from_numpy(np.concatenate([self.is_new[name] for name in fields]))
            # The rows that project pretrained vectors come last, and belong to no id.
            rows = np.concatenate([rows, np.arange(offsets[-1], len(state[f"{table}.weight"]))])
            for part in ("weight", "squares", "touched_at"):
                state[f"{table}.{part}"] = state[f"{table}.{part}"][rows]
            # With the tail's long history, a new value could hardly move away from the tail.
            state[f"{table}.squares"][: len(new)][new] = INITIAL_SQUARES
        return state
