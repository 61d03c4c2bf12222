"""A table's lookup and update on CPUs, where torch's sort and indexing take several times as long as compiled loops."""

from collections.abc import Sequence

import numpy as np
import torch

from clickcross.train.backends.cpu.kernels import embedding as kernels
from clickcross.train.backends.cpu.memory import aligned_zeros
from clickcross.train.backends.cpu.threads import threaded
from clickcross.train.optim.sparse_adagrad import INITIAL_SQUARES, AdagradSettings, RowAdagrad

# Fewer numbers than this are not worth waking another thread for.
NUMBERS_PER_THREAD = 1 << 17
# With this many scalar gradients for each row of a table, it is faster to sum them densely and then sweep the sums.
DENSE_SHARE = 1 / 16


class NumbaRowAdagrad(RowAdagrad):
    """`RowAdagrad` on Numba kernels. Gradients are summed by row as they are added."""

    def __init__(self, weight: torch.Tensor, settings: AdagradSettings, starts: Sequence[int] = (0,)) -> None:
        super().__init__(weight, settings, starts)
        rows, width = self.weight.shape
        state = aligned_zeros(rows, 4)
        self.squares = state[:, 1].fill_(INITIAL_SQUARES)
        self.touched_at = state.view(torch.float64)[:, 1]
        self._state = state.numpy().view(kernels.STATE)[:, 0]
        self._state["slot"] = -1
        runs = np.arange(0, rows, 1 << kernels.RUN_BITS)
        self._field_of_run = np.searchsorted(self.starts.numpy(), runs, "right").astype(np.int32) - 1
        # For each shard: the rows that have gradients, their sums, and how many they are.
        self._rows: np.ndarray = np.empty((1, 0), np.uint32)
        self._sums: np.ndarray = np.empty((1, 0, width), np.float32)
        self._counts = np.zeros(1, np.int64)
        # A sum for every row of the table, and the threads that fill it; 0 unless the pending gradients are there.
        self._dense_sums: np.ndarray | None = None
        self._dense_shards = 0

    def lookup(self, rows: torch.Tensor) -> torch.Tensor:
        return gather_rows(self.weight, rows, _threads_for(len(rows) * self.weight.shape[1]))

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        indices = _unsigned(rows)
        values = grads.contiguous().numpy()
        suits_dense = values.shape[1] == 1 and len(indices) >= DENSE_SHARE * len(self.weight)
        if self._dense_shards or (suits_dense and not self._counts.any()):
            if self._dense_sums is None:
                self._dense_sums = aligned_zeros(len(self.weight)).fill_(float(kernels.NO_SUM)).numpy()
            self._dense_shards = shards = _threads_for(len(indices))
            threaded(kernels.scatter, shards)(indices, values[:, 0], self._dense_sums, shards)
        else:
            self._reserve(len(indices))
            threaded(kernels.accumulate, len(self._counts))(
                indices, values, self._state, self._rows, self._sums, self._counts
            )

    def step(self, now: torch.Tensor) -> None:
        table = self.weight.numpy(), self._state
        fields = self.starts.numpy(), self.prior_stds.numpy()
        settings = self.field_rates().numpy(), np.float32(self.settings.l2), now.item()
        if shards := self._dense_shards:
            self._dense_shards = 0
            threaded(kernels.dense_adagrad, shards)(*table, *fields, self._dense_sums, shards, *settings)
        else:
            threaded(kernels.adagrad, len(self._counts))(
                *table, self._field_of_run, *fields, self._rows, self._sums, self._counts, *settings
            )

    def _reserve(self, more: int) -> None:
        """Makes room in every shard for this many more rows."""
        shards, capacity, width = self._sums.shape
        used = int(self._counts.max())
        if not used:
            shards = max(shards, _threads_for(more * width))
        if shards != len(self._counts) or min(used + more, len(self.weight)) > capacity:
            capacity = min(2 * (used + more), len(self.weight))
            rows = np.empty((shards, capacity), np.uint32)
            sums = aligned_zeros(shards, capacity, width).numpy()
            if used:
                rows[:, :used] = self._rows[:, :used]
                sums[:, :used] = self._sums[:, :used]
            self._rows = rows
            self._sums = sums
            self._counts = np.resize(self._counts, shards)


def gather_rows(weight: torch.Tensor, rows: torch.Tensor, threads: int = 1) -> torch.Tensor:
    """Returns these rows of a table. With one thread it avoids Numba's pool, so a server's threads may all call it."""
    table = weight.numpy()
    indices = checked_rows(rows, len(table))
    # torch's memory starts on a cache line, and NumPy's does not.
    vectors = weight.new_empty(len(indices), table.shape[1])
    threaded(kernels.gather, threads)(table, indices, vectors.numpy(), threads)
    return vectors


def checked_rows(rows: torch.Tensor, size: int) -> np.ndarray:
    """Returns row numbers for the kernels, which check no bounds. Raises `IndexError` for one outside the table."""
    indices = _unsigned(rows)
    if len(indices) and indices.max() >= size:
        raise IndexError(f"An id leads outside its table of {size:,} rows.")
    return indices


def _threads_for(numbers: int) -> int:
    return max(1, min(torch.get_num_threads(), numbers // NUMBERS_PER_THREAD))


def _unsigned(rows: torch.Tensor) -> np.ndarray:
    return rows.int().contiguous().numpy().view(np.uint32)
