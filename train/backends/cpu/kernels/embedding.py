"""The compiled loops of a table's lookup and update. They check no bounds.

Each thread owns one shard of the table's rows, so no result depends on how many threads there are.
"""

from functools import partial

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from clickcross.common import kernels
from clickcross.common.prefetch import AHEAD, prefetch

inner = partial(kernels.kernel, error_model="numpy", fastmath={"reassoc", "contract"})
kernel = partial(inner, parallel=True)

# A row's state lies together, so that one cache miss fetches it. Its slot is its index in its shard's sums, or -1.
STATE = np.dtype([("slot", np.int32), ("squares", np.float32), ("touched_at", np.float64)])
# Neighbouring rows share cache lines, so they share a shard. They mostly share a field too.
RUN_BITS = 6
CHUNK = 2048
MASK_BITS = 64
# A plain 1 would turn the arithmetic into float64.
ONE = np.float32(1)
# Negative zero marks a row without a gradient. Each gradient has +0.0 added, so no real sum is -0.0.
NO_SUM = np.float32(-0.0)
NO_SUM_BITS = NO_SUM.view(np.uint32)
# 2^16 over the golden ratio, which spreads consecutive runs of rows over the shards.
FIBONACCI_16 = 40503


@kernel
def gather(weight: np.ndarray, rows: np.ndarray, vectors: np.ndarray, shards: int) -> None:
    """Copies these rows of `weight` into `vectors`."""
    for shard in numba.prange(shards):
        part = slice(len(rows) * shard // shards, len(rows) * (shard + 1) // shards)
        _gather_shard(weight, rows[part], vectors[part])


@inner
def _gather_shard(weight: np.ndarray, rows: np.ndarray, vectors: np.ndarray) -> None:
    width = weight.shape[1]
    if width == 1:
        flat = weight.reshape(-1)
        out = vectors.reshape(-1)
        for i in range(len(rows)):
            prefetch(flat, rows[np.uint64(min(i + 2 * AHEAD, len(rows) - 1))])
            out[i] = flat[rows[i]]
        return
    for i in range(len(rows)):
        prefetch(weight, rows[np.uint64(min(i + AHEAD, len(rows) - 1))] * width)
        row = rows[i]
        for dim in range(width):
            vectors[i, dim] = weight[row, dim]


@inner
def pair_buckets(hashes: np.ndarray, pairs: np.ndarray, buckets: int) -> np.ndarray:
    """Does the work of `DeviceBackend.pair_buckets` in one pass."""
    sums = np.empty((pairs.shape[1], hashes.shape[1]), np.int32)
    for pair in range(len(sums)):
        left, right = hashes[pairs[0, pair]], hashes[pairs[1, pair]]
        for row in range(len(left)):
            total = np.uint32(left[row] + right[row])
            # Below `buckets`, the difference wraps around and is the larger.
            sums[pair, row] = min(total, np.uint32(total - buckets))
    return sums


@kernel
def accumulate(
    rows: np.ndarray,
    grads: np.ndarray,
    state: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Adds each gradient to its row's sum. Each shard lists its `distinct` rows, and has `counts` of them."""
    for shard in numba.prange(len(counts)):
        counts[shard] = _accumulate_shard(
            rows, grads, state, distinct[shard], sums[shard], counts[shard], shard, len(counts)
        )


@inner
def _accumulate_shard(
    rows: np.ndarray,
    grads: np.ndarray,
    state: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    count: int,
    shard: int,
    shards: int,
) -> int:
    """Works in short loops that hardly branch on the data, so that many rows are fetched at once."""
    picks = np.empty(CHUNK + 1, np.uint32)
    picked_rows = np.zeros(CHUNK + AHEAD + 1, np.uint32)
    slots = np.zeros(CHUNK + AHEAD, np.int32)
    without_slot = np.empty(CHUNK + 1, np.uint32)
    for start in range(0, len(rows), CHUNK):
        picked = new = np.uint64(0)
        for i in range(np.uint64(start), np.uint64(min(start + CHUNK, len(rows)))):
            picks[picked] = i
            picked_rows[picked] = rows[i]
            picked += np.uint64((((rows[i] >> RUN_BITS) * FIBONACCI_16 & 0xFFFF) * shards) >> 16 == shard)
        for pick in range(picked):
            prefetch(state, picked_rows[pick + np.uint64(AHEAD)])
            slots[pick] = state[picked_rows[pick]].slot
        for pick in range(picked):
            without_slot[new] = pick
            new += np.uint64(slots[pick] < 0)
        for pick in without_slot[:new]:
            row = state[picked_rows[pick]]
            if row.slot < 0:
                row.slot = count
                distinct[np.uint64(count)] = picked_rows[pick]
                count += 1
            slots[pick] = row.slot
        width = grads.shape[1]
        if width == 1:
            for pick in range(picked):
                sums[np.uint32(slots[pick]), 0] += grads[picks[pick], 0]
        else:
            for pick in range(picked):
                prefetch(sums, slots[pick + np.uint64(AHEAD)] * width)
                slot = np.uint32(slots[pick])
                i = picks[pick]
                for dim in range(width):
                    sums[slot, dim] += grads[i, dim]
    return count


@kernel
def scatter(rows: np.ndarray, grads: np.ndarray, sums: np.ndarray, shards: int) -> None:
    """Adds each scalar gradient to its row of the dense `sums`."""
    for shard in numba.prange(shards):
        start, stop = len(sums) * shard // shards, len(sums) * (shard + 1) // shards
        if shards == 1:
            _scatter(rows, grads, sums)
        else:
            _scatter_shard(rows, grads, sums[start:stop], np.uint32(start))


@inner
def _scatter(rows: np.ndarray, grads: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(rows)):
        prefetch(sums, rows[np.uint64(min(i + 2 * AHEAD, len(rows) - 1))])
        sums[rows[i]] += grads[i] + np.float32(0)


@inner
def _scatter_shard(rows: np.ndarray, grads: np.ndarray, sums: np.ndarray, first: np.uint32) -> None:
    picked_rows = np.zeros(CHUNK + AHEAD + 1, np.uint32)
    picked_grads = np.empty(CHUNK + 1, np.float32)
    for start in range(0, len(rows), CHUNK):
        picked = np.uint64(0)
        for i in range(np.uint64(start), np.uint64(min(start + CHUNK, len(rows)))):
            # A row below the first wraps around, to beyond the last.
            row = np.uint32(rows[i] - first)
            picked_rows[picked] = row
            picked_grads[picked] = grads[i] + np.float32(0)
            picked += np.uint64(row < len(sums))
        for pick in range(picked):
            prefetch(sums, picked_rows[pick + np.uint64(AHEAD)])
            sums[picked_rows[pick]] += picked_grads[pick]


@kernel
def dense_adagrad(
    weight: np.ndarray,
    state: np.ndarray,
    starts: np.ndarray,
    prior_stds: np.ndarray,
    sums: np.ndarray,
    shards: int,
    field_rates: np.ndarray,
    l2: float,
    now: float,
) -> None:
    """Applies the update of `RowAdagrad` to each scalar weight that has one of the dense `sums`, and empties it."""
    for shard in numba.prange(shards):
        first, stop = len(sums) * shard // shards, len(sums) * (shard + 1) // shards
        _dense_adagrad_shard(weight, state, starts, prior_stds, sums, first, stop, field_rates, l2, now)


@inner
def _dense_adagrad_shard(
    weight: np.ndarray,
    state: np.ndarray,
    starts: np.ndarray,
    prior_stds: np.ndarray,
    sums: np.ndarray,
    first: int,
    stop: int,
    field_rates: np.ndarray,
    l2: float,
    now: float,
) -> None:
    """Lists a few rows at a time, which are fetched while the next are found. A mask finds them with few branches."""
    bits = sums.view(np.uint32)
    listed = np.empty(2 * MASK_BITS, np.uint32)
    for field in range(len(starts)):
        field_stop = min(starts[field + 1], stop) if field + 1 < len(starts) else stop
        rate = field_rates[field]
        decay_rate = rate * l2 / (prior_stds[field] * prior_stds[field])
        count = np.uint64(0)
        for start in range(max(starts[field], first), field_stop, MASK_BITS):
            block = bits[start : min(start + MASK_BITS, field_stop)]
            mask = np.uint64(0)
            for offset in range(len(block)):
                mask |= np.uint64(block[offset] != NO_SUM_BITS) << np.uint64(offset)
            while mask:
                listed[count] = np.uint64(start) + trailing_zeros(mask)
                prefetch(state, listed[count])
                prefetch(weight, listed[count])
                mask &= mask - np.uint64(1)
                count += np.uint64(1)
            if count < MASK_BITS and start + MASK_BITS < field_stop:
                continue
            for position in range(count):
                index = listed[position]
                row = state[index]
                grad = sums[index]
                row.squares += grad * grad
                root = np.sqrt(row.squares)
                # Both sides of the fraction are multiplied by the root, which saves a division.
                shrink = root + decay_rate * np.float32(now - row.touched_at)
                weight[index, 0] = (weight[index, 0] * root - rate * grad) / shrink
                row.touched_at = now
                sums[index] = NO_SUM
            count = np.uint64(0)


@kernel
def adagrad(
    weight: np.ndarray,
    state: np.ndarray,
    field_of_run: np.ndarray,
    starts: np.ndarray,
    prior_stds: np.ndarray,
    distinct: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
    field_rates: np.ndarray,
    l2: float,
    now: float,
) -> None:
    """Applies the update of `RowAdagrad` to the shards' rows, and empties their sums."""
    for shard in numba.prange(len(counts)):
        rows, grads = distinct[shard, : counts[shard]], sums[shard, : counts[shard]]
        _adagrad_shard(weight, state, field_of_run, starts, prior_stds, rows, grads, field_rates, l2, now)
        counts[shard] = 0


@inner
def _adagrad_shard(
    weight: np.ndarray,
    state: np.ndarray,
    field_of_run: np.ndarray,
    starts: np.ndarray,
    prior_stds: np.ndarray,
    all_rows: np.ndarray,
    all_grads: np.ndarray,
    field_rates: np.ndarray,
    l2: float,
    now: float,
) -> None:
    """Works in short loops, so that the arithmetic is vectorised."""
    width = weight.shape[1]
    squares = np.empty(CHUNK, np.float32)
    elapsed = np.empty(CHUNK, np.float32)
    stds = np.empty(CHUNK, np.float32)
    rates = np.empty(CHUNK, np.float32)
    for start in range(0, len(all_rows), CHUNK):
        rows, grads = all_rows[start : start + CHUNK], all_grads[start : start + CHUNK]
        for i in range(len(rows)):
            prefetch(state, rows[i])
            prefetch(weight, rows[i] * width)
            field = field_of_run[rows[i] >> RUN_BITS]
            while field + 1 < len(starts) and starts[field + 1] <= rows[i]:
                field += 1
            stds[i] = prior_stds[np.uint32(field)]
            rates[i] = field_rates[np.uint32(field)]
            square = np.float32(0)
            if width == 1:
                square = grads[i, 0] * grads[i, 0]
            else:
                for dim in range(width):
                    square += grads[i, dim] * grads[i, dim]
                square /= np.float32(width)
            squares[i] = square
        for i in range(len(rows)):
            row = state[rows[i]]
            row.squares = squares[i] = row.squares + squares[i]
            elapsed[i] = now - row.touched_at
            row.touched_at = now
            row.slot = -1
        steps = rates[: len(rows)] / np.sqrt(squares[: len(rows)])
        decays = ONE / (ONE + steps * l2 / (stds[: len(rows)] * stds[: len(rows)]) * elapsed[: len(rows)])
        for i in range(len(rows)):
            target = rows[i]
            step = steps[i]
            decay = decays[i]
            if width == 1:
                weight[target, 0] = (weight[target, 0] - step * grads[i, 0]) * decay
            else:
                for dim in range(width):
                    weight[target, dim] = (weight[target, dim] - step * grads[i, dim]) * decay
        grads.reshape(-1)[:] = 0
