"""A network with stored weights, whose large tables stay on disk."""

from collections.abc import Mapping
from pathlib import Path

import torch

from clickcross.common.errors import InputError
from clickcross.train.data.fields import Fields
from clickcross.train.nn.network import Network
from clickcross.train.nn.tables.allocation import table_memory, unallocated_tables
from clickcross.train.settings import ModelSettings
from clickcross.train.tensor_files import is_large, map_tensors


def load_network(fields: Fields, settings: ModelSettings, weights: Path, snapshot: bool = False) -> Network:
    """Returns a trained network, for inference. Its large tables are mapped from the file, and are read-only.

    Args:
        fields: The fields that it was trained on.
        settings: Its model.
        weights: A local or S3 file.
        snapshot: As for `map_tensors`.

    Raises:
        InputError: The file is damaged, or its weights are of another model.
    """
    tensors = map_tensors(weights, snapshot=snapshot)
    try:
        return network_with(fields, settings, tensors, copy_small_tables=True)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {weights.parent} do not fit the model {settings.name}: {error}"
        ) from None


def network_with(
    fields: Fields,
    settings: ModelSettings,
    weights: Mapping[str, torch.Tensor],
    copy_small_tables: bool = False,
) -> Network:
    """Returns a network for inference whose tables are these very tensors. The other weights are copied.

    Args:
        fields: The fields that it was trained on.
        settings: Its model.
        weights: Its `state_dict`.
        copy_small_tables: Whether small tables move to memory of their own, which is aligned and on huge pages.

    Raises:
        RuntimeError: The weights have other names or shapes than the network's.
    """
    with torch.random.fork_rng(devices=[]), unallocated_tables():
        network = Network(fields, settings).eval()
    expected = network.state_dict()
    if unmatched := sorted(expected.keys() ^ weights.keys()):
        raise RuntimeError(f"only one of the two has {', '.join(unmatched)}.")
    tables = {name: weights[name] for name, tensor in expected.items() if tensor.is_meta}
    for name, table in tables.items():
        if copy_small_tables and table.shape == expected[name].shape and not is_large(table):
            tables[name] = table_memory(len(table), table.shape[1]).copy_(table)
    network.load_state_dict(tables, strict=False, assign=True)
    network.load_state_dict({name: weights[name] for name in weights if name not in tables}, strict=False)
    return network
