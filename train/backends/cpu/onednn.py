"""Linear layers on oneDNN, which on some CPUs is twice as fast as torch's matrix product."""

import torch
from torch import nn

IS_AVAILABLE = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
# The number of multiplications from which oneDNN is faster.
MIN_PRODUCTS = 1 << 24


def linear(layer: nn.Linear, x: torch.Tensor, relu: bool) -> torch.Tensor | None:
    """Returns x W^T + b, after a ReLU if `relu`; or None where oneDNN would not be faster."""
    if not IS_AVAILABLE or x.dim() != 2 or torch.compiler.is_compiling():
        return None
    if x.shape[0] * layer.in_features * layer.out_features < MIN_PRODUCTS:
        return None
    # oneDNN's linear layer has no gradient in torch, so this is a 1x1 convolution. The dilation changes no number.
    # Without it, torch would use oneDNN only with several threads.
    image = x[None, None].permute(0, 3, 1, 2)
    image = torch.conv2d(image, layer.weight[:, :, None, None], layer.bias, dilation=(2, 1))
    # The ReLU comes before any view is taken: changing a view in place costs its gradient two copies.
    return (image.relu_() if relu else image).permute(0, 2, 3, 1).flatten(0, 2)
