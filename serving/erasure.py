"""Erasing forgotten values from a bundle, in place."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from clickcross.features.encoding.encoding import Encoding
from clickcross.serving.bundle import FORMAT, Manifest, checksums_of
from clickcross.train.data.fields import Fields
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.nn.network import Network
from clickcross.train.optim.sparse_adagrad import INITIAL_SQUARES
from clickcross.train.tensor_files import load_tensors, save_tensors


def erase_values(bundle: Path, encoding: Encoding, ids: Mapping[str, np.ndarray]) -> None:
    """Zeroes the table rows of these ids of each feature, and takes their values out of the vocabulary.

    The bundle loads at every point, and the vocabulary changes last, so that a rerun finds the same ids.
    """
    manifest = Manifest.load(bundle).model_copy(
        update={"format": FORMAT, "checksums": {}, "has_forgotten": True}
    )
    network = Network(Fields.of(encoding), manifest.model)
    network.load_state_dict(load_tensors(bundle / WEIGHTS_FILE))
    state = load_tensors(bundle / OPTIMIZER_FILE)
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
    manifest.outcome.weights = network.digest()
    manifest.save(bundle)
    save_tensors(bundle / WEIGHTS_FILE, network.state_dict())
    save_tensors(bundle / OPTIMIZER_FILE, state)
    encoding.without(ids).save_vocabulary(bundle)
    manifest.checksums = checksums_of(bundle)
    manifest.save(bundle)


def erase_segments(bundle: Path, is_erased: Callable[[str, str], bool]) -> None:
    """Drops the metrics of each column and value that `is_erased`."""
    manifest = Manifest.load(bundle)
    kept = {
        column: {value: metrics for value, metrics in values.items() if not is_erased(column, value)}
        for column, values in manifest.gate.segments.items()
    }
    if kept != manifest.gate.segments:
        manifest.gate.segments = kept
        manifest.save(bundle)
