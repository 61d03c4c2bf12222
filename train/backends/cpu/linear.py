"""Chooses the fastest kernel for a linear layer. Its shape and the kind of CPU decide, never a timing."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import nn

from clickcross.train.backends.cpu import onednn

# With fewer multiplications than this, torch's own product is the fastest.
MIN_PRODUCTS = 1 << 24


def fast_linear(layer: nn.Linear, x: torch.Tensor, relu: bool) -> torch.Tensor | None:
    """Returns x W^T + b, after a ReLU if `relu`; or None where torch's own product is as fast."""
    if not onednn.IS_AVAILABLE or x.dim() != 2 or torch.compiler.is_compiling():
        return None
    if x.shape[0] * layer.in_features * layer.out_features < MIN_PRODUCTS:
        return None
    is_fp32 = x.dtype is layer.weight.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_fp32 and torch.is_grad_enabled():
        if relu and has_numba():
            from clickcross.train.backends.cpu import sparse_relu

            if sparse_relu.suits(layer):
                return sparse_relu.SparseRelu.apply(x, layer.weight, layer.bias)
        if not onednn.HAS_FASTER_GRADIENTS:
            return None
    return onednn.product(x, layer.weight, layer.bias, relu)


@cache
def has_numba() -> bool:
    """Returns whether Numba is installed, without importing it."""
    return find_spec("numba") is not None
