"""The compiled loops of inference: a table's lookup, and linear layers that skip what is needless.

An input that is the same in every row, such as a context's embedding, is multiplied once. An input that is zero in a
whole tile of rows, as most are after a ReLU, is not multiplied at all. Only the order of the sums changes.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from clickcross.common.prefetch import prefetch
from clickcross.train.backends.cpu.kernels.embedding import inner, kernel
from clickcross.train.backends.cpu.kernels.simd import LANES, broadcast, multiply_add

# A tile's sums fill twelve vector registers.
TILE_ROWS = 6
TILE_COLUMNS = 2 * LANES
# A block's inputs stay in the L2 cache while the weights pass by.
BLOCK_TILES = 12
ROWS_AHEAD = 2
# From `start`, a layer has a row of `stride` weights for each input, and then its bias. Its outputs are whole tiles.
LAYER = np.dtype(
    [("start", np.int64), ("stride", np.int64), ("outputs", np.int64), ("floor", np.float32)], align=True
)
NO_NUMBERS = np.empty((0, 0), np.float32)


@inner
def embed(
    ids: np.ndarray,
    numbers: np.ndarray,
    weight: np.ndarray,
    id_columns: np.ndarray,
    number_columns: np.ndarray,
    offsets: np.ndarray,
) -> np.ndarray:
    """Returns the vectors [rows, fields, dim] of these columns of ids, and then of numbers."""
    dim = weight.shape[1]
    vectors = np.empty((len(ids), len(offsets), dim), np.float32)
    for row in range(len(ids)):
        for field, column in enumerate(id_columns):
            ahead = (offsets[field] + ids[min(row + ROWS_AHEAD, len(ids) - 1), column]) * dim
            prefetch(weight, ahead)
            # In a table that is mapped from a file, a row may straddle two cache lines.
            prefetch(weight, ahead + dim - 1)
            source = np.uint64(offsets[field] + ids[row, column])
            if source >= len(weight):
                raise IndexError("An id leads outside its table.")
            for index in range(dim):
                vectors[row, field, index] = weight[source, index]
        for field in range(len(id_columns), len(offsets)):
            number = numbers[row, number_columns[field - len(id_columns)]]
            for index in range(dim):
                vectors[row, field, index] = (
                    weight[offsets[field] + 1, index]
                    if np.isnan(number)
                    else number * weight[offsets[field], index]
                )
    return vectors


@kernel
def layers_in_shards(
    x: np.ndarray, weights: np.ndarray, shapes: np.ndarray, out: np.ndarray, shards: int
) -> None:
    """Does `layers` with a thread for each shard of the rows."""
    tiles = -(-len(x) // TILE_ROWS)
    for shard in numba.prange(shards):
        rows = slice(tiles * shard // shards * TILE_ROWS, tiles * (shard + 1) // shards * TILE_ROWS)
        layers(x[rows], weights, shapes, out[rows])


@inner
def layers(x: np.ndarray, weights: np.ndarray, shapes: np.ndarray, out: np.ndarray) -> None:
    """Passes at least one row through the layers that `shapes`, of the type `LAYER`, finds in `weights`."""
    for layer in shapes:
        block = weights[layer.start : layer.start + (x.shape[1] + 1) * layer.stride].reshape(-1, layer.stride)
        x = _linear(x, block, block[-1, : layer.outputs].copy(), layer.floor)
    for row in range(len(out)):
        for output in range(out.shape[1]):
            out[row, output] = x[row, output]


@inner
def _linear(x: np.ndarray, weights: np.ndarray, base: np.ndarray, floor: np.float32) -> np.ndarray:
    """Returns max(x weights + base, floor). The shared inputs' products are added to `base` first."""
    rows, inputs = x.shape
    out = np.empty((rows, len(base)), np.float32)
    varies = np.zeros(inputs, np.bool_)
    for row in range(1, rows):
        for column in range(inputs):
            varies[column] |= x[row, column] != x[0, column]
    for column in range(inputs):
        value = x[0, column]
        if value != 0 and not varies[column]:
            for output in range(len(base)):
                base[output] += value * weights[column, output]
    if rows == 1:
        for output in range(len(base)):
            out[0, output] = floor if base[output] < floor else base[output]
        return out
    used = np.empty((BLOCK_TILES, inputs), np.int32)
    counts = np.empty(BLOCK_TILES, np.int64)
    for block in range(0, rows, BLOCK_TILES * TILE_ROWS):
        starts = range(block, min(block + BLOCK_TILES * TILE_ROWS, rows), TILE_ROWS)
        for tile, start in enumerate(starts):
            counts[tile] = _list_used(x[start : start + TILE_ROWS], varies, used[tile])
        for output in range(0, len(base), TILE_COLUMNS):
            for tile, start in enumerate(starts):
                _tile(x, weights, base, floor, out, start, output, used[tile, : counts[tile]])
    return out


@inner
def _list_used(x: np.ndarray, varies: np.ndarray, used: np.ndarray) -> int:
    """Lists the columns that vary and are not all zero, and returns their number."""
    for column in range(len(used)):
        used[column] = 0
    for row in range(len(x)):
        for column in range(len(used)):
            used[column] |= x[row, column] != 0
    count = 0
    for column in range(len(used)):
        is_used = used[column] & varies[column]
        used[np.uint64(count)] = column
        count += is_used
    return count


@intrinsic
def _tile(
    _: Any, x: Any, weights: Any, base: Any, floor: Any, out: Any, start: Any, output: Any, used: Any
) -> Any:
    """Computes the tile of `out` at [start, output] from the `used` columns of x.

    It is written as vector instructions, since Numba would keep the sums in memory and run at a third of the speed.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, weights, base, floor, out, start, output, used = (
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        vector = ir.VectorType(ir.FloatType(), TILE_COLUMNS)

        def size(array: Any, axis: int) -> Any:
            return builder.extract_value(array.shape, axis)

        def row_of(array: Any, row: Any) -> Any:
            return builder.gep(array.data, [builder.mul(row, size(array, 1))])

        def at_output(row: Any) -> Any:
            return builder.bitcast(builder.gep(row, [output]), vector.as_pointer())

        # A tile that reaches past the last row computes that row again.
        last = builder.sub(size(x, 0), start.type(1))
        rows = [builder.add(start, start.type(offset)) for offset in range(TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        sums = [cgutils.alloca_once_value(builder, builder.load(at_output(base.data), align=4)) for _ in rows]
        with cgutils.for_range(builder, size(used, 0)) as loop:
            column = builder.sext(builder.load(builder.gep(used.data, [loop.index])), start.type)
            factors = builder.load(at_output(row_of(weights, column)), align=4)
            for row, total in zip(rows, sums, strict=True):
                value = builder.load(builder.gep(row_of(x, row), [column]))
                multiply_add(builder, broadcast(builder, value, TILE_COLUMNS), factors, total)
        floors = broadcast(builder, floor, TILE_COLUMNS)
        for row, total in zip(rows, map(builder.load, sums), strict=True):
            floored = builder.select(builder.fcmp_ordered("<", total, floors), floors, total)
            builder.store(floored, at_output(row_of(out, row)), align=4)

    return types.void(x, weights, base, floor, out, start, output, used), generate
