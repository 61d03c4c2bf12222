"""What the models share."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from clickcross.features.errors import InputError

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
MANY_PRODUCTS = 1 << 24


class Pace(NamedTuple):
    """How a model's embeddings learn: factors on the config's rate and L2, and the scale that they start at."""

    rate: float = 1
    l2: float = 1
    scale: float = 0.1


# With no linear part to carry the rare values, the embeddings would learn them by heart.
ALONE = Pace(rate=0.5, l2=2)
# A sum over all pairs of fields moves with every one of them.
PAIRWISE = Pace(rate=0.25, scale=0.02)


class Crossing(nn.Module):
    """The part of a model that works on embeddings: [rows, fields, dim] -> [rows]."""

    # Whether each feature also has a weight in the linear part. Explicit crosses always do.
    linear_features: ClassVar[bool] = True
    # Whether the linear part also has a hashed weight for every pair of fields.
    linear_pairs: ClassVar[bool] = False
    # On a CPU, a batch goes through in parts of this many rows, so that what lies between layers stays in the cache.
    rows_at_once: ClassVar[int] = 4096
    pace: ClassVar[Pace] = Pace()

    @classmethod
    def width(cls, fields: int, options: Mapping[str, Any]) -> int:
        """The length of a value's embedding; 0 for none."""
        return int(options["embedding_dim"])


class Linear(nn.Linear):
    """For many rows on a CPU, as a 1x1 convolution: that goes to oneDNN, up to twice as fast as torch's product."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        is_plain = x.is_cpu and x.dim() == 2 and not torch.compiler.is_compiling()
        if not (is_plain and HAS_ONEDNN and len(x) * self.weight.numel() >= MANY_PRODUCTS):
            return super().forward(x)
        image, kernel = x[None, None].permute(0, 3, 1, 2), self.weight[:, :, None, None]
        # The dilation changes no number. Without it, torch would keep oneDNN for several threads.
        return torch.conv2d(image, kernel, self.bias, dilation=(2, 1)).permute(0, 2, 3, 1).flatten(0, 2)


class Mlp(nn.Sequential):
    """[rows, inputs] -> [rows, hidden[-1]], with a ReLU after every layer."""

    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        layers = ((Linear(*sizes), nn.ReLU(inplace=True)) for sizes in pairwise([inputs, *hidden]))
        super().__init__(*(module for layer in layers for module in layer))


class Logit(nn.Linear):
    """[rows, inputs] -> [rows], in fp32 under any autocast: bf16 would round away small differences."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x.to(self.weight.dtype) @ self.weight[0]


class Deep(nn.Sequential):
    """An MLP that ends in a logit: [rows, inputs] -> [rows]."""

    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        super().__init__(Mlp(inputs, hidden), Logit(hidden[-1]))


def pairwise_products(embedded: torch.Tensor) -> torch.Tensor:
    """The sum over i<j of <e_i, e_j>, which is half of |sum e_i|^2 - sum |e_i|^2: [rows, fields, dim] -> [rows]."""
    return _PairwiseProducts.apply(embedded)


class _PairwiseProducts(torch.autograd.Function):
    """Its own gradient, sum e - e_i, takes one pass over the embeddings where autograd's takes four."""

    @staticmethod
    def forward(context: Any, embedded: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(embedded, total := embedded.sum(1))
        return (total.square().sum(1) - torch.linalg.vector_norm(embedded.flatten(1), dim=1).square()) / 2

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> torch.Tensor:
        embedded, total = context.saved_tensors
        return torch.addcmul((total * grad[:, None])[:, None], embedded, grad[:, None, None], value=-1)


def pair_places(field_names: Sequence[str], pairs: Sequence[Sequence[str]] | None) -> torch.Tensor:
    """[2, pairs]: the places of the fields of each listed pair, by default of every i<j."""
    if len(field_names) < 2:
        raise InputError("A product of fields needs at least two that are embedded.")
    if pairs is None:
        return torch.triu_indices(len(field_names), len(field_names), 1)
    return torch.tensor([[field_names.index(name) for name in pair] for pair in pairs]).T.contiguous()
