"""What a network costs to run."""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from clickcross.train.data.batch import Features
from clickcross.train.nn.network import Network
from clickcross.train.nn.tables.pair_weights import PairWeights


def count_parameters(network: Network) -> int:
    """Returns the number of weights, those of the tables included."""
    return sum(tensor.numel() for tensor in network.state_dict().values())


def parameters_by_field(network: Network) -> Counter[str]:
    """Returns each field's own weights in the tables. Layers and hashed pairs belong to no one field."""
    counts = Counter[str]()
    for table in network.all_tables.values():
        if not isinstance(table, PairWeights):
            for name, rows in getattr(table, "owner_rows", {}).items():
                counts[name] += table.weight[rows].numel()
    return counts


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
