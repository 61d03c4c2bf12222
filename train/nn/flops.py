"""Counts a network's floating-point operations. It is apart from `costs.py`, since torch's counter imports Triton."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from clickcross.train.data.batch import Features
from clickcross.train.nn.network import Network


def flops_per_row(network: Network, features: Features) -> int:
    """Returns the floating-point operations of a forward pass on these rows, divided by their number."""
    with torch.no_grad(), FlopCounterMode(display=False) as products, _ElementwiseCounter() as elementwise:
        network(features)
    return round((products.get_total_flops() + elementwise.count) / features.rows)


class _ElementwiseCounter(TorchDispatchMode):
    """Counts sums and element-wise operations. torch counts only matrix products, by which an FM would be free."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_sum = torch.Tag.reduction in func.tags
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            if is_sum:
                self.count += args[0].numel()
            elif torch.Tag.pointwise in func.tags and func.overloadpacket is not torch.ops.aten.clone:
                self.count += result.numel()
            elif func.overloadpacket is torch.ops.aten.scatter_add:
                self.count += args[3].numel()
        return result
