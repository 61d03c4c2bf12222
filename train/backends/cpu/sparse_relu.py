"""A linear layer with a ReLU, for training in fp32, that does not multiply by zeros.

Over half of a ReLU's outputs are zero, and so is the gradient behind each of those. That thins both products of the
backward pass, and the next layer's forward one.
"""

from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from clickcross.train.backends.cpu import onednn
from clickcross.train.backends.cpu.kernels import sparse as kernels
from clickcross.train.backends.cpu.kernels.simd import HAS_AVX2, LANES
from clickcross.train.backends.cpu.kernels.sparse import CHUNK, MAX_PANEL_WIDTH, PANEL_WIDTHS, Sparse
from clickcross.train.backends.cpu.threads import threaded

# With a larger share of nonzeros, as its first rows show, an input goes faster through oneDNN.
MAX_DENSITY = 0.55
SAMPLED_ROWS = 16
# A block's sums stay in the L2 cache.
BLOCK_ROWS = 4096 // LANES


def suits(layer: nn.Linear) -> bool:
    """Returns whether the layer is wide enough to fill a panel, on a CPU with the instructions for it."""
    return HAS_AVX2 and min(layer.in_features, layer.out_features) >= PANEL_WIDTHS[0]


class SparseRelu(torch.autograd.Function):
    """ReLU(x W^T + b): [rows, inputs] -> [rows, outputs]."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        x = x.contiguous()
        inputs = x.detach().numpy()
        sample = inputs[:SAMPLED_ROWS]
        if np.count_nonzero(sample) > MAX_DENSITY * sample.size:
            out = onednn.product(x, weight, bias, relu=True)
        else:
            masks = np.empty((ceil(x.shape[1] / CHUNK), len(x)), np.uint64)
            threads = torch.get_num_threads()
            threaded(kernels.mask_rows, threads)(inputs, masks, threads)
            out = _product(Sparse(inputs.reshape(-1), x.shape[1], 1, masks), weight.T, bias, floor=0)
        context.save_for_backward(x, weight, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, out = context.saved_tensors
        rows, outputs = out.shape
        grads = grad.contiguous().numpy()
        row_masks = np.empty((ceil(outputs / CHUNK), rows), np.uint64)
        column_masks = np.zeros((ceil(rows / CHUNK), outputs), np.uint64)
        sums = np.zeros(column_masks.shape, np.float32)
        threads = torch.get_num_threads()
        threaded(kernels.mask_both_ways, threads)(
            out.detach().numpy(), grads, row_masks, column_masks, sums, threads
        )
        of_x, of_weight, of_bias = context.needs_input_grad
        return (
            _product(Sparse(grads.reshape(-1), outputs, 1, row_masks), weight) if of_x else None,
            _product(Sparse(grads.reshape(-1), 1, outputs, column_masks), x) if of_weight else None,
            torch.from_numpy(sums.sum(0)) if of_bias else None,
        )


def _product(
    left: Sparse, right: torch.Tensor, bias: torch.Tensor | None = None, floor: float = -np.inf
) -> torch.Tensor:
    """Returns max(left right + bias, floor)."""
    out = right.new_empty(left.masks.shape[1], right.shape[1])
    offsets = np.zeros(out.shape[1], np.float32) if bias is None else bias.detach().numpy()
    threads = torch.get_num_threads()
    threaded(kernels.product, threads)(
        *left,
        np.ascontiguousarray(right.detach().numpy()),
        offsets,
        np.float32(floor),
        out.numpy(),
        _blocks(*out.shape, threads),
        np.zeros(1, np.int64),
        threads,
    )
    return out


@lru_cache(maxsize=256)
def _blocks(rows: int, columns: int, threads: int) -> np.ndarray:
    """Divides a product into blocks of about one size, of which each thread can take equally many."""
    panels = ceil(columns / MAX_PANEL_WIDTH)
    bands = ceil(rows / BLOCK_ROWS)
    while bands * panels % threads:
        bands += 1
    vectors = ceil(columns / LANES)
    row_edges = [rows * band // bands for band in range(bands + 1)]
    column_edges = [min(vectors * panel // panels * LANES, columns) for panel in range(panels + 1)]
    return np.array([(*band, *panel) for band in pairwise(row_edges) for panel in pairwise(column_edges)])
