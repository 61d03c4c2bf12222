"""The searches' passes over the rows, compiled."""

from functools import partial

import numpy as np

from clickcross.common import kernels
from clickcross.common.prefetch import AHEAD, prefetch

kernel = partial(kernels.kernel, error_model="numpy")

# A cross is hashed into at most 2^this cells, and into no more than 8 for each row.
CELL_BITS = 19
# The prior stds of a cross's weights that are tried.
PRIOR_STDS = (0.05, 0.15, 0.5)
RANK_ONE_L2 = 4.0
POWER_ITERATIONS = 24


@kernel
def cross_cells(ids: tuple[np.ndarray, ...], sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns each row's cell in the cross of these ids, and how many cells there are."""
    cells = np.zeros(len(ids[0]), np.uint64)
    count = 1.0
    for member in range(len(ids)):
        member_ids = ids[member]
        size = np.uint64(sizes[member])
        for row in range(len(cells)):
            cells[row] = cells[row] * size + np.uint64(member_ids[row])
        count *= size
    bits = min(CELL_BITS, int(np.log2(len(cells) + 1)) + 3)
    if count <= 1 << bits:
        return cells.astype(np.int32), int(count)
    hashed = (cells * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits)
    return hashed.astype(np.int32), 1 << bits


@kernel
def held_out_gain(
    cells: np.ndarray, count: int, halves: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray
) -> float:
    """Returns the fall in mean logloss, to second order, when each half's Newton step is applied to the other half."""
    return _held_out_gain(_sums_by_half(cells, count, halves, residuals, curvatures)) / len(cells)


@kernel
def counting_gain(
    cells: np.ndarray,
    count: int,
    halves: np.ndarray,
    residuals: np.ndarray,
    curvatures: np.ndarray,
    popularity: np.ndarray,
) -> float:
    """Returns `held_out_gain`, for a cell's click rate, plus the gain of a weight on the log of its impressions.

    The second is what remains beside weights on `popularity` [members, rows]: the log of each member's impressions.
    """
    sums = _sums_by_half(cells, count, halves, residuals, curvatures)
    logs = np.log(np.arange(1, 4097).astype(np.float32))
    numbers = np.ones((len(popularity) + 2, len(cells)), np.float32)
    numbers[2:] = popularity
    for row in range(len(cells)):
        impressions = sums[np.uint32(cells[row]), 0, 2] + sums[np.uint32(cells[row]), 1, 2]
        numbers[0, row] = logs[int(impressions) - 1] if impressions <= len(logs) else np.log(impressions)
    slopes = np.array([_weighted_sum(column, numbers[1], residuals) for column in numbers])
    hessian = np.eye(len(numbers))
    for i in range(len(numbers)):
        for j in range(i + 1):
            hessian[i, j] += _weighted_sum(numbers[i], numbers[j], curvatures)
    # Gaussian elimination of all but the first.
    for i in range(len(numbers) - 1, 0, -1):
        for j in range(i):
            slopes[j] -= hessian[i, j] / hessian[i, i] * slopes[i]
            hessian[j, : j + 1] -= hessian[i, j] / hessian[i, i] * hessian[i, : j + 1]
    return (_held_out_gain(sums) + slopes[0] ** 2 / (2 * hessian[0, 0])) / len(cells)


@partial(kernels.kernel, fastmath={"reassoc"})
def _weighted_sum(left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> float:
    total = 0.0
    for row in range(len(weights)):
        total += np.float64(left[row]) * right[row] * weights[row]
    return total


@kernel
def _sums_by_half(
    cells: np.ndarray, count: int, halves: np.ndarray, residuals: np.ndarray, curvatures: np.ndarray
) -> np.ndarray:
    """Returns [cells, 2, 3]: each half's sums of residuals, curvatures and rows."""
    sums = np.zeros((count, 2, 3), np.float32)
    for row in range(len(cells)):
        ahead = min(row + AHEAD, len(cells) - 1)
        prefetch(sums, 3 * (2 * cells[ahead] + halves[ahead]))
        row_cell = np.uint32(cells[row])
        half = halves[row]
        sums[row_cell, half, 0] += residuals[row]
        sums[row_cell, half, 1] += curvatures[row]
        sums[row_cell, half, 2] += 1
    return sums


@kernel
def _held_out_gain(sums: np.ndarray) -> float:
    gains = np.zeros(len(PRIOR_STDS))
    for cell in range(len(sums)):
        if sums[cell, 0, 1] * sums[cell, 1, 1] > 0:
            for index, prior_std in enumerate(PRIOR_STDS):
                for half in range(2):
                    weight = sums[cell, half, 0] / (sums[cell, half, 1] + 1 / prior_std**2)
                    gains[index] += weight * (sums[cell, 1 - half, 0] - weight * sums[cell, 1 - half, 1] / 2)
    return gains.max()


@kernel
def counts_by_block(
    keys: np.ndarray, labels: np.ndarray, by_block: np.ndarray, starts: np.ndarray, counted: np.ndarray
) -> np.ndarray:
    """Returns [rows, 2]: the sums of `labels` [rows, 2] over the rows of the same key in the blocks that a row counts.

    Block b has the rows by_block[starts[b] : starts[b + 1]]. One table moves from block to block, by what differs.
    """
    table = np.zeros((keys.max() + 1, 2), np.int32)
    counts = np.empty((len(keys), 2), np.int32)
    in_table = np.zeros(len(counted), np.bool_)
    for block in range(len(counted)):
        for other in np.flatnonzero(counted[block] != in_table):
            sign = 1 if counted[block, other] else -1
            for row in by_block[starts[other] : starts[other + 1]]:
                table[keys[row], 0] += sign * labels[row, 0]
                table[keys[row], 1] += sign * labels[row, 1]
        in_table[:] = counted[block]
        for row in by_block[starts[block] : starts[block + 1]]:
            counts[row, 0] = table[keys[row], 0]
            counts[row, 1] = table[keys[row], 1]
    return counts


@kernel
def disagreement_rate(ids: np.ndarray, others: np.ndarray, kept: int, limit: float) -> float:
    """Returns how often `others` differs between two rows with the same kept id.

    It returns 1 if too few rows repeat one, and as soon as the rate is sure to be above `limit`.
    """
    last = np.full(kept, -1, np.int32)
    repeats = changes = 0
    for row in range(len(ids)):
        if ids[row] < kept:
            if last[ids[row]] >= 0:
                repeats += 1
                changes += last[ids[row]] != others[row]
                if changes > limit * len(ids):
                    return 1.0
            last[ids[row]] = others[row]
    return changes / repeats if repeats >= len(ids) / 20 else 1.0


@kernel
def rank_one_gain(
    left: np.ndarray,
    right: np.ndarray,
    residuals: np.ndarray,
    curvatures: np.ndarray,
    is_tested: np.ndarray,
    start: np.ndarray,
) -> float:
    """Fits u[left] v[right] to the untested rows' residuals, and returns the fall in the others' summed logloss.

    It is a power iteration from v = `start`. A row's own part is taken out of what it passes back, or the iteration
    would settle on the noise of a few frequent values.
    """
    fitted = np.flatnonzero(~is_tested)
    lefts = left[fitted].astype(np.uint32)
    rights = right[fitted].astype(np.uint32)
    fitted_residuals = residuals[fitted]
    u_precisions = np.full(left.max() + 1, RANK_ONE_L2, np.float32)
    v_precisions = np.full(len(start), RANK_ONE_L2, np.float32)
    for index, row in enumerate(fitted):
        u_precisions[lefts[index]] += curvatures[row]
        v_precisions[rights[index]] += curvatures[row]
    own_parts = _sparse_product(rights, lefts, fitted_residuals**2, np.float32(1) / u_precisions, len(start))
    v = start
    for _ in range(POWER_ITERATIONS):
        u = _sparse_product(lefts, rights, fitted_residuals, v, len(u_precisions)) / u_precisions
        sums = (_sparse_product(rights, lefts, fitted_residuals, u, len(v)) - own_parts * v) / v_precisions
        # Half of the old v stays, so that a negative eigenvalue cannot win.
        v = sums / np.float32(np.abs(sums).max() + 1e-30) + v / np.float32(2 * np.abs(v).max() + 1e-30)
    u = _sparse_product(lefts, rights, fitted_residuals, v, len(u_precisions)) / u_precisions
    slope = curvature = 0.0
    for row in np.flatnonzero(is_tested):
        product = u[left[row]] * v[right[row]]
        slope += residuals[row] * product
        curvature += curvatures[row] * product * product
    return slope * slope / (2 * curvature) if slope > 0 else 0.0


@kernel
def _sparse_product(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, vector: np.ndarray, size: int
) -> np.ndarray:
    """Returns the product [size] of a matrix, given by its nonzeros, and a vector."""
    product = np.zeros(size, np.float32)
    for index in range(len(values)):
        product[rows[index]] += values[index] * vector[columns[index]]
    return product
