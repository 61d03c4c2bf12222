"""Linear layers on oneDNN, which on some CPUs is twice as fast as torch's matrix product."""

import torch

_CAPABILITIES = torch.cpu.get_capabilities()
IS_AVAILABLE = bool(torch.backends.mkldnn.is_available() and _CAPABILITIES.get("avx2"))
# torch's product leaves AMD's AVX-512 unused. With AVX2 alone, it makes a weight's gradient a third faster.
HAS_FASTER_GRADIENTS = bool(_CAPABILITIES.get("avx512_f"))


def product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, relu: bool) -> torch.Tensor:
    """Returns x W^T + b, after a ReLU if `relu`: [rows, inputs] -> [rows, outputs]."""
    # oneDNN's linear layer has no gradient in torch, so this is a 1x1 convolution. The dilation changes no number.
    # Without it, torch would use oneDNN only with several threads.
    image = x[None, None].permute(0, 3, 1, 2)
    image = torch.conv2d(image, weight[:, :, None, None], bias, dilation=(2, 1))
    # The ReLU comes before any view is taken: changing a view in place costs its gradient two copies.
    return (image.relu_() if relu else image).permute(0, 2, 3, 1).flatten(0, 2)
