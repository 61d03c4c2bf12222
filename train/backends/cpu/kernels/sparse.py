"""The compiled loops of a matrix product that skips the zeros of its left factor. They check no bounds.

The terms of each sum come in chunks, and a mask has a bit for each term of a chunk that is not zero. A panel of the
right factor stays in the L1 cache while the rows of the left one pass by. Each sum is made by one thread in one
order, so no result depends on how many threads there are.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from clickcross.common.prefetch import prefetch
from clickcross.train.backends.cpu.kernels.embedding import inner, kernel
from clickcross.train.backends.cpu.kernels.simd import LANES, broadcast, multiply_add
from clickcross.train.backends.cpu.memory import LINE_FLOATS

# A panel's possible widths. A row's sums stay in registers, and fewer than eight would wait for one another.
PANEL_WIDTHS = tuple(range(8 * LANES, 14 * LANES, LANES))
MAX_PANEL_WIDTH = PANEL_WIDTHS[-1]
# With this many terms, the widest panel takes 26 KiB.
CHUNK = 512 // LANES
ROWS_AHEAD = 4


class Sparse(NamedTuple):
    """A matrix whose element [row, term] is at `row * row_step + term * term_step` of `values`."""

    values: np.ndarray
    row_step: int
    term_step: int
    # uint64 [chunks, rows]. A term without its bit counts as zero, whatever its value.
    masks: np.ndarray


@kernel
def mask_rows(matrix: np.ndarray, masks: np.ndarray, shards: int) -> None:
    """Fills `masks` [chunks, rows] with those of the matrix."""
    for shard in numba.prange(shards):
        _mask_rows(matrix, masks, len(matrix) * shard // shards, len(matrix) * (shard + 1) // shards)


@inner
def _mask_rows(matrix: np.ndarray, masks: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        for chunk in range(len(masks)):
            terms = matrix[row, chunk * CHUNK : (chunk + 1) * CHUNK]
            mask = np.uint64(0)
            for term in range(len(terms)):
                mask |= np.uint64(terms[term] != 0) << np.uint64(term)
            masks[chunk, row] = mask


@kernel
def mask_both_ways(
    matrix: np.ndarray,
    values: np.ndarray,
    row_masks: np.ndarray,
    column_masks: np.ndarray,
    sums: np.ndarray,
    shards: int,
) -> None:
    """Fills in the masks of the matrix and of its transpose. The latter, and `sums`, must start as zeros.

    `sums` [chunks, columns] gets each chunk of rows' sum of the `values` where the matrix is not zero.
    """
    for shard in numba.prange(shards):
        chunks = len(sums) * shard // shards, len(sums) * (shard + 1) // shards
        _mask_both_ways(matrix, values, row_masks, column_masks, sums, *chunks)


@inner
def _mask_both_ways(
    matrix: np.ndarray,
    values: np.ndarray,
    row_masks: np.ndarray,
    column_masks: np.ndarray,
    sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for chunk in range(start, stop):
        first_row = chunk * CHUNK
        rows = min(CHUNK, len(matrix) - first_row)
        for row in range(first_row, first_row + rows):
            bit = np.uint64(1) << np.uint64(row - first_row)
            for column in range(matrix.shape[1]):
                column_masks[chunk, column] |= bit if matrix[row, column] != 0 else np.uint64(0)
            for column in range(matrix.shape[1]):
                value = values[row, column]
                sums[chunk, column] += value if matrix[row, column] != 0 else np.float32(0)
        _mask_rows(matrix, row_masks, first_row, first_row + rows)


@kernel
def product(
    values: np.ndarray,
    row_step: int,
    term_step: int,
    masks: np.ndarray,
    right: np.ndarray,
    bias: np.ndarray,
    floor: np.float32,
    out: np.ndarray,
    blocks: np.ndarray,
    taken: np.ndarray,
    threads: int,
) -> None:
    """Computes max(left right + bias, floor) for each block of `out`. It takes the fields of a `Sparse` left factor.

    A block is its first row and the row after its last, and the same of its columns, which must fit in a panel.
    Each thread takes the next block, so one that shares its core does fewer. `taken` counts them, and must be [0].
    """
    for _ in numba.prange(threads):
        index = _fetch_and_increment(taken)
        while index < len(blocks):
            _block(values, row_step, term_step, masks, right, bias, floor, out, blocks[index])
            index = _fetch_and_increment(taken)


@inner
def _fetch_and_increment(counter: np.ndarray) -> int:
    """An intrinsic can only be called from compiled code, and with one thread `product` runs as Python."""
    return _atomic_increment(counter)


@intrinsic
def _atomic_increment(_: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


@inner
def _block(
    values: np.ndarray,
    row_step: int,
    term_step: int,
    masks: np.ndarray,
    right: np.ndarray,
    bias: np.ndarray,
    floor: np.float32,
    out: np.ndarray,
    block: np.ndarray,
) -> None:
    first_row, stop_row, first_column, stop_column = block
    rows = stop_row - first_row
    columns = stop_column - first_column
    sums = _aligned_panel(rows)
    panel = _aligned_panel(CHUNK)
    for chunk in range(len(masks)):
        first_term = chunk * CHUNK
        for term in range(min(CHUNK, len(right) - first_term)):
            source = right[first_term + term, first_column:]
            for column in range(columns):
                panel[term, column] = source[column]
        for row in range(rows):
            start = (first_row + row) * row_step + first_term * term_step
            # The processor foresees neither the left factor's next values nor the next panel.
            for line in range(CHUNK // LINE_FLOATS):
                if term_step == 1:
                    prefetch(values, start + ROWS_AHEAD * row_step + line * LINE_FLOATS)
                else:
                    # A term's cache line serves 16 rows, which take turns at fetching the next lines.
                    next_term = line * LINE_FLOATS + row % LINE_FLOATS
                    prefetch(values, start + LINE_FLOATS + next_term * term_step)
            if row < CHUNK:
                _prefetch_panel_row(right, first_term + CHUNK + row, first_column)
            mask = masks[chunk, first_row + row]
            if mask:
                _add_terms(values, start, term_step, mask, panel, columns, sums, row)
    offsets = bias[first_column:]
    for row in range(rows):
        _prefetch_panel_row(out, first_row + row + 2 * ROWS_AHEAD, first_column)
        target = out[first_row + row, first_column:]
        for column in range(columns):
            total = sums[row, column] + offsets[column]
            target[column] = floor if total < floor else total


@inner
def _prefetch_panel_row(matrix: np.ndarray, row: int, first_column: int) -> None:
    for column in range(0, MAX_PANEL_WIDTH + LINE_FLOATS, LINE_FLOATS):
        prefetch(matrix, row * matrix.shape[1] + first_column + column)


@inner
def _aligned_panel(rows: int) -> np.ndarray:
    """Returns zeros [rows, MAX_PANEL_WIDTH] that start on a cache line."""
    memory = np.zeros(rows * MAX_PANEL_WIDTH + LINE_FLOATS, np.float32)
    start = -(np.int64(memory.ctypes.data) // 4) % LINE_FLOATS
    return memory[start : start + rows * MAX_PANEL_WIDTH].reshape(rows, MAX_PANEL_WIDTH)


@intrinsic
def _add_terms(
    _: Any, values: Any, start: Any, step: Any, mask: Any, panel: Any, columns: Any, sums: Any, row: Any
) -> Any:
    """For each bit of the mask, which must have one: sums[row] += values[start + bit * step] * panel[bit].

    It is written as vector instructions, since Numba would keep the sums in memory.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, start, step, mask, panel, columns, sums, row = (
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        first_value = builder.gep(values, [start])

        def vectors_of(matrix: Any, row: Any, width: int) -> list[Any]:
            first = builder.gep(matrix, [builder.mul(row, row.type(MAX_PANEL_WIDTH))])
            first = builder.bitcast(first, ir.VectorType(ir.FloatType(), LANES).as_pointer())
            return [builder.gep(first, [row.type(index)]) for index in range(width // LANES)]

        def add_terms(width: int) -> None:
            targets = vectors_of(sums, row, width)
            totals = [cgutils.alloca_once_value(builder, builder.load(target)) for target in targets]
            remaining = cgutils.alloca_once_value(builder, mask)
            loop = builder.append_basic_block()
            done = builder.append_basic_block()
            builder.branch(loop)
            builder.position_at_end(loop)
            bits = builder.load(remaining)
            term = builder.cttz(bits, cgutils.true_bit)
            value = broadcast(
                builder, builder.load(builder.gep(first_value, [builder.mul(term, step)])), LANES
            )
            for factors, total in zip(vectors_of(panel, term, width), totals, strict=True):
                multiply_add(builder, value, builder.load(factors), total)
            bits = builder.and_(bits, builder.sub(bits, bits.type(1)))
            builder.store(bits, remaining)
            builder.cbranch(builder.icmp_unsigned("!=", bits, bits.type(0)), loop, done)
            builder.position_at_end(done)
            for target, total in zip(targets, totals, strict=True):
                builder.store(builder.load(total), target)

        for narrower, width in zip((0, *PANEL_WIDTHS), PANEL_WIDTHS, strict=False):
            needs_it = builder.icmp_signed(">", columns, columns.type(narrower))
            with builder.if_then(
                builder.and_(needs_it, builder.icmp_signed("<=", columns, columns.type(width)))
            ):
                add_terms(width)

    return types.void(values, start, step, mask, panel, columns, sums, row), generate
