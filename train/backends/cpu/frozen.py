"""Layers and tables whose weights will not change, each in one call of a kernel.

For a short request, torch's dispatch of each small operation costs more than the arithmetic.
"""

from collections.abc import Sequence
from threading import Lock

import numpy as np
import torch
from torch import nn

from clickcross.train.backends.cpu.kernels import inference as kernels
from clickcross.train.backends.cpu.memory import LINE_FLOATS, aligned_zeros
from clickcross.train.backends.cpu.threads import threaded
from clickcross.train.data.batch import Features

# Fewer multiplications than this are not worth waking another thread for.
PRODUCTS_PER_THREAD = 1 << 23

# One caller at a time uses Numba's threads. The others would only compete for the same cores.
_pool = Lock()


class FrozenLayers:
    """A copy of consecutive linear layers, each with whether a ReLU follows it. Any thread may call it."""

    def __init__(self, layers: Sequence[tuple[nn.Linear, bool]]) -> None:
        self._inputs = layers[0][0].in_features
        self._outputs = layers[-1][0].out_features
        self._products = sum(layer.weight.numel() for layer, _ in layers)
        self._layers = np.zeros(len(layers), kernels.LAYER)
        blocks: list[torch.Tensor] = []
        inputs = self._inputs
        start = 0
        for index, (layer, relu) in enumerate(layers):
            outputs = -(-layer.out_features // kernels.TILE_COLUMNS) * kernels.TILE_COLUMNS
            # Rows an odd number of cache lines apart do not evict one another.
            block = torch.zeros(inputs + 1, (outputs // LINE_FLOATS | 1) * LINE_FLOATS)
            block[: layer.in_features, : layer.out_features] = layer.weight.detach().T
            if layer.bias is not None:
                block[-1, : layer.out_features] = layer.bias.detach()
            self._layers[index] = start, block.shape[1], outputs, 0 if relu else -np.inf
            blocks.append(block.ravel())
            start += block.numel()
            inputs = outputs
        self._weights = torch.cat(blocks, out=aligned_zeros(start)).numpy()

    def __call__(self, x: torch.Tensor) -> np.ndarray | None:
        """Returns the last layer's outputs; or None if x needs gradients, or is not what the kernels take."""
        if not torch.is_inference_mode_enabled() or x.dtype is not torch.float32:
            return None
        inputs = np.ascontiguousarray(x.numpy())
        if inputs.shape[1:] != (self._inputs,) or not (rows := len(inputs)):
            return None
        out = np.empty((rows, self._outputs), np.float32)
        shards = min(rows * self._products // PRODUCTS_PER_THREAD, rows // kernels.TILE_ROWS)
        if (
            shards > 1
            and (shards := min(shards, torch.get_num_threads())) > 1
            and _pool.acquire(blocking=False)
        ):
            try:
                threaded(kernels.layers_in_shards, shards)(inputs, self._weights, self._layers, out, shards)
            finally:
                _pool.release()
        else:
            kernels.layers(inputs, self._weights, self._layers, out)
        return out


class FrozenTable:
    """Does what an `EmbeddingTable` does for its ids and numbers, whose arguments it takes."""

    def __init__(
        self,
        weight: torch.Tensor,
        id_columns: torch.Tensor,
        number_columns: torch.Tensor,
        offsets: torch.Tensor,
    ) -> None:
        self._table = weight.numpy(), id_columns.numpy(), number_columns.numpy(), offsets.numpy()

    def __call__(self, features: Features) -> torch.Tensor:
        """Returns [rows, fields, dim]. Raises `IndexError` if an id leads outside the table."""
        numbers = kernels.NO_NUMBERS if features.numbers is None else features.numbers.numpy()
        return torch.from_numpy(kernels.embed(features.ids.numpy(), numbers, *self._table))
