"""Erasing forgotten values from a bundle, in place."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from clickcross.common.errors import DamagedFile, reading_stored
from clickcross.common.paths import atomically, children, local_copy, remove
from clickcross.features.encoding.encoding import Encoding
from clickcross.serving.bundle import FORMAT, Manifest, checksums_of
from clickcross.train.data.fields import Fields
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.nn.network import Network
from clickcross.train.nn.stored import network_with
from clickcross.train.optim.sparse_adagrad import INITIAL_SQUARES
from clickcross.train.tensor_files import map_tensors


def erase_values(bundle: Path, encoding: Encoding, ids: Mapping[str, np.ndarray]) -> None:
    """Zeroes the table rows of these ids of each feature, and takes their values out of the vocabulary.

    The bundle loads at every point, and the vocabulary changes last, so that a rerun finds the same ids.
    """
    manifest = Manifest.load(bundle).model_copy(
        update={"format": FORMAT, "checksums": {}, "has_forgotten": True}
    )
    # A killed erasure leaves copies that may still hold the values.
    for draft in children(bundle, ".draft-*.safetensors"):
        remove(draft)
    with _editing(bundle / OPTIMIZER_FILE) as state, _editing(bundle / WEIGHTS_FILE) as weights:
        network = network_with(Fields.of(encoding), manifest.model, weights)
        _erase_rows(network, state, ids)
        # The network has its own copy of all but the tables.
        for name, tensor in network.state_dict().items():
            if tensor.data_ptr() != weights[name].data_ptr():
                weights[name].copy_(tensor)
        manifest.outcome.weights = network.digest()
        manifest.save(bundle)
    encoding.without(ids).save_vocabulary(bundle)
    manifest.checksums = checksums_of(bundle)
    manifest.save(bundle)


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, torch.Tensor]]:
    """Yields the tensors of a copy of the file, mapped from disk. The copy replaces the file when the block ends."""
    with atomically(path) as draft:
        with reading_stored(path), local_copy(path) as local:
            shutil.copyfile(local, draft)
        try:
            tensors = map_tensors(draft, writable=True)
        except DamagedFile:
            raise DamagedFile(path) from None
        yield tensors


def _erase_rows(network: Network, state: Mapping[str, torch.Tensor], ids: Mapping[str, np.ndarray]) -> None:
    for table_name, table in network.all_tables.items():
        if table_name not in network.table_fields:
            continue
        for name, start in zip(table.names, table.starts, strict=True):
            if name in ids:
                rows = start + ids[name]
                table.weight[rows] = 0
                state[f"{table_name}.touched_at"][rows] = 0
                state[f"{table_name}.squares"][rows] = INITIAL_SQUARES
    network.vectors.erase(ids)
