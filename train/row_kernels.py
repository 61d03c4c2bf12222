"""The embedding update compiled for CPUs, where torch's sort and indexing take several times as long.

Each thread is a lane that owns some of the table's rows, so no result depends on how many there are.
"""

from typing import Any

import numba
import numpy as np
import torch

from clickcross.train.row_optimizer import RowAdagrad

OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
kernel = numba.njit(cache=True, parallel=True, **OPTIONS)
inlined = numba.njit(forceinline=True, **OPTIONS)

# Neighbouring rows share cache lines, so they share a lane. They mostly share a field too.
RUN_BITS = 6
CHUNK = 2048
# Fewer numbers than this are not worth waking another thread for.
LANE_NUMBERS = 1 << 18


class CompiledRowAdagrad(RowAdagrad):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        rows, width = self.weight.shape
        # For each table row its place among the sums of its lane, or -1.
        self._slots = np.full(rows, -1, np.int32)
        self._fields = (
            np.searchsorted(self.starts.numpy(), np.arange(0, rows, 1 << RUN_BITS), "right").astype(np.int32)
            - 1
        )
        self._rows: np.ndarray = np.empty((1, 0), np.int32)
        self._sums: np.ndarray = np.empty((1, 0, width), np.float32)
        self._counts = np.zeros(1, np.int64)

    def add(self, rows: torch.Tensor, grads: torch.Tensor) -> None:
        self._make_room(len(rows))
        flat = grads.contiguous().numpy()
        _accumulate(rows.contiguous().numpy(), flat, self._slots, self._rows, self._sums, self._counts)

    def _taken(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows, sums = (
            np.concatenate([own[:count] for own, count in zip(part, self._counts, strict=True)])
            for part in (self._rows, self._sums)
        )
        self._slots[rows] = -1
        for own, count in zip(self._sums, self._counts, strict=True):
            own[:count] = 0
        self._counts[:] = 0
        return torch.from_numpy(rows), torch.from_numpy(sums)

    def _update(self, now: float) -> None:
        state = (
            part.numpy() for part in (self.weight, self.squares, self.touched_at, self.starts, self.spreads)
        )
        rule = *map(np.float32, self.rule), now
        _adagrad(*state, self._fields, self._slots, self._rows, self._sums, self._counts, *rule)

    def _make_room(self, more: int) -> None:
        lanes, room, width = self._sums.shape
        if not (used := int(self._counts.max())):
            lanes = max(1, min(torch.get_num_threads(), more * width // LANE_NUMBERS))
        _use_threads(lanes)
        # The kernel writes one place past the last.
        if lanes != len(self._counts) or min(used + more, len(self.weight)) >= room:
            room = min(2 * (used + more), len(self.weight)) + 1
            rows, sums = np.empty((lanes, room), np.int32), np.zeros((lanes, room, width), np.float32)
            if used:
                rows[:, :used], sums[:, :used] = self._rows[:, :used], self._sums[:, :used]
            self._rows, self._sums, self._counts = (
                rows,
                sums,
                self._counts if used else np.zeros(lanes, np.int64),
            )


def _use_threads(lanes: int) -> None:
    """As Numba starts, it sets the size of the OpenMP pool that it shares with torch."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(lanes, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@kernel
def _accumulate(
    rows: np.ndarray,
    grads: np.ndarray,
    slots: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    for lane in numba.prange(len(counts)):
        counts[lane] = _accumulate_lane(
            rows, grads, slots, distinct[lane], sums[lane], counts[lane], lane, len(counts)
        )


@inlined
def _accumulate_lane(
    rows: np.ndarray,
    grads: np.ndarray,
    slots: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    count: int,
    lane: int,
    lanes: int,
) -> int:
    """No branch depends on the data, so the processor can wait for many rows' memory at once."""
    picks, places, width = np.empty(CHUNK + 1, np.uint32), np.empty(CHUNK, np.uint32), grads.shape[1]
    for start in range(0, len(rows), CHUNK):
        own = np.uint64(0)
        for at in range(np.uint64(start), np.uint64(min(start + CHUNK, len(rows)))):
            picks[own] = at
            own += np.uint64((((rows[at] >> RUN_BITS) * 40503 & 0xFFFF) * lanes) >> 16 == lane)
        for pick in range(own):
            row = np.uint32(rows[picks[pick]])
            slot, distinct[np.uint64(count)] = slots[row], row
            is_new = slot >> 31
            slots[row] = places[pick] = slot + ((count + 1) & is_new)
            count -= is_new
        if width == 1:
            for pick in range(own):
                sums[places[pick], 0] += grads[picks[pick], 0]
        else:
            for pick in range(own):
                place, at = places[pick], picks[pick]
                for dim in range(width):
                    sums[place, dim] += grads[at, dim]
    return count


@kernel
def _adagrad(
    weight: np.ndarray,
    squares: np.ndarray,
    touched_at: np.ndarray,
    starts: np.ndarray,
    spreads: np.ndarray,
    fields: np.ndarray,
    slots: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
    rate: float,
    l2: float,
    now: float,
) -> None:
    """The rule of `RowAdagrad`. It leaves the sums empty."""
    width, one = weight.shape[1], np.float32(1)
    for lane in numba.prange(len(counts)):
        rows, grads = distinct[lane], sums[lane]
        grown, spread = np.empty(CHUNK, np.float32), np.empty(CHUNK, np.float32)
        step, keep = np.empty(CHUNK, np.float32), np.empty(CHUNK, np.float32)
        # In three short loops: one that waits for memory, one of arithmetic on vectors, and one that writes.
        for start in range(0, counts[lane], CHUNK):
            size, first = np.uint64(min(CHUNK, counts[lane] - start)), np.uint64(start)
            for at in range(size):
                row, square = np.uint32(rows[first + at]), np.float32(0)
                if width == 1:
                    square = grads[first + at, 0] ** 2
                else:
                    for dim in range(width):
                        square += grads[first + at, dim] * grads[first + at, dim]
                    square /= np.float32(width)
                squares[row] = grown[at] = squares[row] + square
                keep[at], touched_at[row], slots[row] = now - touched_at[row], now, -1
                field = fields[row >> RUN_BITS]
                while field + 1 < len(starts) and starts[field + 1] <= row:
                    field += 1
                spread[at] = spreads[field]
            for at in range(size):
                step[at] = rate * spread[at] / np.sqrt(grown[at])
                keep[at] = one / (one + step[at] * l2 / (spread[at] * spread[at]) * keep[at])
            for at in range(size):
                row, own_step, own_keep = np.uint32(rows[first + at]), step[at], keep[at]
                if width == 1:
                    weight[row, 0] = (weight[row, 0] - own_step * grads[first + at, 0]) * own_keep
                else:
                    for dim in range(width):
                        weight[row, dim] = (weight[row, dim] - own_step * grads[first + at, dim]) * own_keep
            grads[start : start + np.int64(size)] = 0
        counts[lane] = 0
