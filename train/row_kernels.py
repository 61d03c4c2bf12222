"""The embedding update compiled for CPUs, where torch's sort and indexing take several times as long."""

import numba
import numpy as np

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


@kernel
def sum_by_row(rows: np.ndarray, grads: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`slots` is scratch space, one per table row, which is all -1 before and after."""
    distinct, places, count = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32), 0
    for at in range(len(rows)):
        if slots[rows[at]] < 0:
            slots[rows[at]], distinct[count] = count, rows[at]
            count += 1
        places[at] = slots[rows[at]]
    sums = np.zeros((count, grads.shape[1]), np.float32)
    for at in range(len(rows)):
        place = np.uint32(places[at])
        for dim in range(grads.shape[1]):
            sums[place, dim] += grads[at, dim]
    for row in distinct[:count]:
        slots[row] = -1
    return distinct[:count], sums


@kernel
def adagrad(
    weight: np.ndarray,
    squares: np.ndarray,
    touched_at: np.ndarray,
    rows: np.ndarray,
    grads: np.ndarray,
    starts: np.ndarray,
    spreads: np.ndarray,
    rate: float,
    l2: float,
    now: float,
) -> None:
    """The rule of `RowAdagrad`, on distinct rows."""
    width = weight.shape[1]
    for at in range(len(rows)):
        row, square = np.uint32(rows[at]), np.float32(0)
        for dim in range(width):
            square += grads[at, dim] * grads[at, dim]
        squares[row] += square / width
        spread = spreads[np.searchsorted(starts, rows[at], side="right") - 1]
        step = np.float32(rate * spread / np.sqrt(squares[row]))
        keep = np.float32(1 / (1 + step * l2 / spread**2 * (now - touched_at[row])))
        touched_at[row] = now
        for dim in range(width):
            weight[row, dim] = (weight[row, dim] - step * grads[at, dim]) * keep
