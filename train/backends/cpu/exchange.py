"""Readying a batch's rows for an exchange between ranks, where torch's sort and sums would take much of a step."""

import numpy as np
import torch

from clickcross.common.kernels import kernel
from clickcross.train.backends.cpu.adagrad import checked_rows

# 2^64 over the golden ratio, which spreads rows over a hash table.
FIBONACCI_64 = np.uint64(0x9E3779B97F4A7C15)


def distinct_rows(rows: torch.Tensor, size: int, ranks: int) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Does the work of `DeviceBackend.distinct_rows` with a hash table. Raises `IndexError` for a row past `size`."""
    distinct, slots, counts = _distinct_rows(checked_rows(rows, size), size, ranks)
    return torch.from_numpy(distinct), torch.from_numpy(slots), counts.tolist()


def add_to_rows(sums: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    """Adds each of `values` to its row of `sums`."""
    _add_to_rows(sums.numpy(), checked_rows(rows, len(sums)), values.contiguous().numpy())


@kernel
def _distinct_rows(rows: np.ndarray, size: int, ranks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    bits = 1
    while 1 << bits < 2 * len(rows):
        bits += 1
    # With a cell for every row of the table, no two can collide.
    is_direct = size <= 1 << bits
    cells = np.full(size if is_direct else 1 << bits, -1, np.int32)
    seen = np.empty(min(len(rows), size), np.uint32)
    slots = np.empty(len(rows), np.int32)
    count = 0
    for i, row in enumerate(rows):
        cell = np.uint64(row) if is_direct else (np.uint64(row) * FIBONACCI_64) >> np.uint64(64 - bits)
        while not is_direct and cells[cell] >= 0 and seen[np.uint32(cells[cell])] != row:
            cell = (cell + np.uint64(1)) & np.uint64(len(cells) - 1)
        if cells[cell] < 0:
            cells[cell] = count
            seen[count] = row
            count += 1
        slots[i] = cells[cell]

    owners = seen[:count] % np.uint32(ranks)
    counts = np.zeros(ranks, np.int64)
    for owner in owners:
        counts[owner] += 1
    next_slots = np.cumsum(counts) - counts
    distinct = np.empty(count, np.int32)
    moved_to = np.empty(count, np.int32)
    for slot, owner in enumerate(owners):
        moved_to[slot] = next_slots[owner]
        distinct[next_slots[owner]] = seen[slot] // np.uint32(ranks)
        next_slots[owner] += 1
    for i in range(len(slots)):
        slots[i] = moved_to[np.uint32(slots[i])]
    return distinct, slots, counts


@kernel
def _add_to_rows(sums: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    if sums.shape[1] == 1:
        for i, row in enumerate(rows):
            sums[row, 0] += values[i, 0]
        return
    for i, row in enumerate(rows):
        for dim in range(sums.shape[1]):
            sums[row, dim] += values[i, dim]
