"""The number of a network's weights."""

from collections import Counter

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
