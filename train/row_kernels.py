"""A table's lookup and update compiled for CPUs, where torch's sort and indexing take several times as long.

Each thread is a lane that owns some of the table's rows, so no result depends on how many there are.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch

from clickcross.features.prefetch import AHEAD, prefetch
from clickcross.train.embedding import large_zeros
from clickcross.train.row_optimizer import INITIAL_SQUARES, RowAdagrad, RowRule

OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
kernel = numba.njit(cache=True, parallel=True, **OPTIONS)
inner = numba.njit(cache=True, **OPTIONS)

# A row's state lies together, so that one wait fetches it. Its slot is its place among its lane's sums, or -1.
STATE = np.dtype([("slot", np.int32), ("squares", np.float32), ("touched_at", np.float64)])
# Neighbouring rows share cache lines, so they share a lane. They mostly share a field too.
RUN_BITS = 6
CHUNK = 2048
# Fewer numbers than this are not worth waking another thread for.
LANE_NUMBERS = 1 << 16
# With this many single numbers for each row of a table, it is faster to sum them in place and then sweep it.
SWEPT_SHARE = 0.25


class CompiledRowAdagrad(RowAdagrad):
    def __init__(self, weight: torch.Tensor, rule: RowRule, starts: Sequence[int] = (0,)) -> None:
        super().__init__(weight, rule, starts)
        rows, width = self.weight.shape
        state = large_zeros(rows, 4)
        self.squares, self.touched_at = state[:, 1].fill_(INITIAL_SQUARES), state.view(torch.float64)[:, 1]
        self._state = state.numpy().view(STATE)[:, 0]
        self._state["slot"] = -1
        runs = np.arange(0, rows, 1 << RUN_BITS)
        self._fields = np.searchsorted(self.starts.numpy(), runs, "right").astype(np.int32) - 1
        # For each lane: the rows that have gradients, their sums, and how many they are.
        self._rows: np.ndarray = np.empty((1, 0), np.uint32)
        self._sums: np.ndarray = np.empty((1, 0, width), np.float32)
        self._counts = np.zeros(1, np.int64)
        # A sum for every row of the table, and whether the gradients are there instead.
        self._all_sums: np.ndarray | None = None
        self._in_all = False

    def looked_up(self, rows: torch.Tensor) -> torch.Tensor:
        return gathered(self.weight, rows)

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        own, values = _unsigned(rows), grads.contiguous().numpy()
        is_much = values.shape[1] == 1 and len(own) >= SWEPT_SHARE * len(self.weight)
        if self._in_all or (is_much and not self._counts.any()):
            if self._all_sums is None:
                self._all_sums = large_zeros(len(self.weight)).numpy()
            lanes, self._in_all = _lanes(len(own)), True
            _threaded(_scatter, lanes)(own, values[:, 0], self._all_sums, lanes)
        else:
            self._make_room(len(own))
            _threaded(_accumulate, len(self._counts))(
                own, values, self._state, self._rows, self._sums, self._counts
            )

    def _collect(self) -> None:
        if self._in_all:
            self._in_all = False
            self._make_room(len(self.weight))
            _threaded(_sweep, len(self._counts))(self._all_sums, self._rows, self._sums, self._counts)

    def _taken(self) -> tuple[torch.Tensor, torch.Tensor]:
        self._collect()
        rows, sums = (
            [own[:count] for own, count in zip(part, self._counts, strict=True)]
            for part in (self._rows, self._sums)
        )
        taken = torch.from_numpy(np.concatenate(rows).view(np.int32)), torch.from_numpy(np.concatenate(sums))
        for own_rows, own_sums in zip(rows, sums, strict=True):
            self._state["slot"][own_rows], own_sums[:] = -1, 0
        self._counts[:] = 0
        return taken

    def step(self, now: float) -> None:
        self._collect()
        fields = self._fields, self.starts.numpy(), self.spreads.numpy()
        rule = np.float32(self.rule.rate), np.float32(self.rule.l2), now
        _threaded(_adagrad, len(self._counts))(
            self.weight.numpy(), self._state, *fields, self._rows, self._sums, self._counts, *rule
        )

    def _make_room(self, more: int) -> None:
        (lanes, room, width), used = self._sums.shape, int(self._counts.max())
        if not used:
            lanes = max(lanes, _lanes(more * width))
        if lanes != len(self._counts) or min(used + more, len(self.weight)) > room:
            room = min(2 * (used + more), len(self.weight))
            rows, sums = np.empty((lanes, room), np.uint32), large_zeros(lanes, room, width).numpy()
            if used:
                rows[:, :used], sums[:, :used] = self._rows[:, :used], self._sums[:, :used]
            self._rows, self._sums, self._counts = rows, sums, np.resize(self._counts, lanes)


def gathered(weight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    table, own = weight.numpy(), _unsigned(rows)
    # The kernels check no bounds.
    if own.max(initial=0) >= len(table):
        raise IndexError(f"An id leads outside its table of {len(table):,} rows.")
    found = np.empty((len(own), table.shape[1]), np.float32)
    lanes = _lanes(found.size)
    _threaded(_gather, lanes)(table, own, found, lanes)
    return torch.from_numpy(found)


def _lanes(numbers: int) -> int:
    return max(1, min(torch.get_num_threads(), numbers // LANE_NUMBERS))


def _unsigned(rows: torch.Tensor) -> np.ndarray:
    return rows.int().contiguous().numpy().view(np.uint32)


def _threaded(kernel: Any, lanes: int) -> Any:
    """One lane needs no OpenMP, which a forked process could not use."""
    if lanes == 1:
        return kernel.py_func
    threads = torch.get_num_threads()
    numba.set_num_threads(min(lanes, numba.config.NUMBA_NUM_THREADS))
    # As Numba starts, it sets the size of the pool that it shares with torch.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return kernel


@kernel
def _gather(weight: np.ndarray, rows: np.ndarray, found: np.ndarray, lanes: int) -> None:
    for lane in numba.prange(lanes):
        own = slice(len(rows) * lane // lanes, len(rows) * (lane + 1) // lanes)
        _gather_lane(weight, rows[own], found[own])


@inner
def _gather_lane(weight: np.ndarray, rows: np.ndarray, found: np.ndarray) -> None:
    width = weight.shape[1]
    if width == 1:
        flat, out = weight.reshape(-1), found.reshape(-1)
        for at in range(len(rows)):
            out[at] = flat[rows[at]]
        return
    for at in range(len(rows)):
        prefetch(weight, rows[np.uint64(min(at + AHEAD, len(rows) - 1))] * width)
        row = rows[at]
        for dim in range(width):
            found[at, dim] = weight[row, dim]


@kernel
def _accumulate(
    rows: np.ndarray,
    grads: np.ndarray,
    state: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    for lane in numba.prange(len(counts)):
        counts[lane] = _accumulate_lane(
            rows, grads, state, distinct[lane], sums[lane], counts[lane], lane, len(counts)
        )


@inner
def _accumulate_lane(
    rows: np.ndarray,
    grads: np.ndarray,
    state: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    count: int,
    lane: int,
    lanes: int,
) -> int:
    """In short loops that hardly branch on the data, so that many rows are fetched at once."""
    picks, own_rows = np.empty(CHUNK + 1, np.uint32), np.zeros(CHUNK + AHEAD + 1, np.uint32)
    places, unplaced = np.zeros(CHUNK + AHEAD, np.int32), np.empty(CHUNK + 1, np.uint32)
    for start in range(0, len(rows), CHUNK):
        own = new = np.uint64(0)
        for at in range(np.uint64(start), np.uint64(min(start + CHUNK, len(rows)))):
            picks[own], own_rows[own] = at, rows[at]
            own += np.uint64((((rows[at] >> RUN_BITS) * 40503 & 0xFFFF) * lanes) >> 16 == lane)
        for pick in range(own):
            prefetch(state, own_rows[pick + np.uint64(AHEAD)])
            places[pick] = state[own_rows[pick]].slot
        for pick in range(own):
            unplaced[new] = pick
            new += np.uint64(places[pick] < 0)
        for pick in unplaced[:new]:
            row = state[own_rows[pick]]
            if row.slot < 0:
                row.slot, distinct[np.uint64(count)] = count, own_rows[pick]
                count += 1
            places[pick] = row.slot
        width = grads.shape[1]
        if width == 1:
            for pick in range(own):
                sums[np.uint32(places[pick]), 0] += grads[picks[pick], 0]
        else:
            for pick in range(own):
                prefetch(sums, places[pick + np.uint64(AHEAD)] * width)
                place, at = np.uint32(places[pick]), picks[pick]
                for dim in range(width):
                    sums[place, dim] += grads[at, dim]
    return count


@kernel
def _scatter(rows: np.ndarray, grads: np.ndarray, sums: np.ndarray, lanes: int) -> None:
    for lane in numba.prange(lanes):
        start, stop = len(sums) * lane // lanes, len(sums) * (lane + 1) // lanes
        _scatter_lane(rows, grads, sums[start:stop], np.uint32(start))


@inner
def _scatter_lane(rows: np.ndarray, grads: np.ndarray, sums: np.ndarray, first: np.uint32) -> None:
    own_rows, own_grads = np.zeros(CHUNK + AHEAD + 1, np.uint32), np.empty(CHUNK + 1, np.float32)
    for start in range(0, len(rows), CHUNK):
        own = np.uint64(0)
        for at in range(np.uint64(start), np.uint64(min(start + CHUNK, len(rows)))):
            # A row below the first wraps around, to beyond the last.
            row = np.uint32(rows[at] - first)
            own_rows[own], own_grads[own] = row, grads[at]
            own += np.uint64(row < len(sums))
        for pick in range(own):
            prefetch(sums, own_rows[pick + np.uint64(AHEAD)])
            sums[own_rows[pick]] += own_grads[pick]


@kernel
def _sweep(all_sums: np.ndarray, distinct: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> None:
    """Moves the sums that are not zero to the lanes, in the order of their rows. The others pay their L2 later."""
    for lane in numba.prange(len(counts)):
        start, stop = len(all_sums) * lane // len(counts), len(all_sums) * (lane + 1) // len(counts)
        counts[lane] = _sweep_lane(all_sums[start:stop], start, distinct[lane], sums[lane].reshape(-1))


@inner
def _sweep_lane(all_sums: np.ndarray, first: int, distinct: np.ndarray, sums: np.ndarray) -> np.uint64:
    count = np.uint64(0)
    for at in range(len(all_sums)):
        distinct[count], sums[count] = first + at, all_sums[at]
        count += np.uint64(all_sums[at] != 0)
    all_sums[:] = 0
    return count


@kernel
def _adagrad(
    weight: np.ndarray,
    state: np.ndarray,
    fields: np.ndarray,
    starts: np.ndarray,
    spreads: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
    rate: float,
    l2: float,
    now: float,
) -> None:
    for lane in numba.prange(len(counts)):
        rows, grads = distinct[lane, : counts[lane]], sums[lane, : counts[lane]]
        _adagrad_lane(weight, state, fields, starts, spreads, rows, grads, rate, l2, now)
        counts[lane] = 0


@inner
def _adagrad_lane(
    weight: np.ndarray,
    state: np.ndarray,
    fields: np.ndarray,
    starts: np.ndarray,
    spreads: np.ndarray,
    all_rows: np.ndarray,
    all_grads: np.ndarray,
    rate: float,
    l2: float,
    now: float,
) -> None:
    """The rule of `RowAdagrad`, in short loops, of which the arithmetic runs on vectors. It empties the sums."""
    width, one = weight.shape[1], np.float32(1)
    squares, waited, spread = (
        np.empty(CHUNK, np.float32),
        np.empty(CHUNK, np.float32),
        np.empty(CHUNK, np.float32),
    )
    for start in range(0, len(all_rows), CHUNK):
        rows, grads = all_rows[start : start + CHUNK], all_grads[start : start + CHUNK]
        for at in range(len(rows)):
            prefetch(state, rows[at])
            prefetch(weight, rows[at] * width)
            field = fields[rows[at] >> RUN_BITS]
            while field + 1 < len(starts) and starts[field + 1] <= rows[at]:
                field += 1
            spread[at], square = spreads[np.uint32(field)], np.float32(0)
            if width == 1:
                square = grads[at, 0] * grads[at, 0]
            else:
                for dim in range(width):
                    square += grads[at, dim] * grads[at, dim]
                square /= np.float32(width)
            squares[at] = square
        for at in range(len(rows)):
            row = state[rows[at]]
            row.squares = squares[at] = row.squares + squares[at]
            waited[at], row.touched_at, row.slot = now - row.touched_at, now, -1
        steps = rate * spread[: len(rows)] / np.sqrt(squares[: len(rows)])
        keeps = one / (one + steps * l2 / (spread[: len(rows)] * spread[: len(rows)]) * waited[: len(rows)])
        for at in range(len(rows)):
            own, step, keep = rows[at], steps[at], keeps[at]
            if width == 1:
                weight[own, 0] = (weight[own, 0] - step * grads[at, 0]) * keep
            else:
                for dim in range(width):
                    weight[own, dim] = (weight[own, dim] - step * grads[at, dim]) * keep
        grads.reshape(-1)[:] = 0
