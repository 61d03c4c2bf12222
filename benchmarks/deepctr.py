"""The peer of `clickcross train`: DeepCTR-Torch's Wide & Deep, on the same ids, already in memory."""

import contextlib
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from deltalake import DeltaTable
from sklearn.metrics import roc_auc_score

from clickcross.jobs import Scorer


def wide_deep(features: Path, bundle: Path, bf16: bool) -> dict[str, object]:
    """Takes the sizes, the batch and the holdout from our bundle, so that both sides do the same work."""
    # Importing the package would ask the network for its newest version.
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import WDL

    ours = Scorer(bundle)
    model_settings, spec = ours.manifest.config["model"], ours.encoding.spec
    fields = {
        name: SparseFeat(name, size, model_settings["embedding_dim"])
        for name, size in ours.encoding.sizes.items()
    }
    table = DeltaTable(features).to_pyarrow_table(engine="datafusion", columns=[*fields, "_label", "_order"])
    held_out, labels = table["_order"].to_numpy() >= ours.manifest.cut["holdout"], table["_label"].to_numpy()

    def inputs(rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: table[name].to_numpy()[rows] for name in fields}

    model = WDL(list(fields.values()), [fields[name] for name in spec.features], model_settings["hidden"])
    if bf16:
        model.dnn.forward = _in_bf16(model.dnn.forward)
    # The optimizer of its own Criteo example, and faster than its Adam.
    model.compile("adagrad", "binary_crossentropy")
    train, batch_size = inputs(~held_out), ours.manifest.outcome.batch_size
    started = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        model.fit(train, labels[~held_out].astype(np.float32), batch_size=batch_size, epochs=1, verbose=0)
    seconds = time.perf_counter() - started
    return {
        "rows_per_second": (~held_out).sum() / seconds,
        "auc": roc_auc_score(labels[held_out], model.predict(inputs(held_out), batch_size)),
        "precision": "bf16" if bf16 else "fp32",
    }


def _in_bf16(forward: torch.nn.Module) -> object:
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return forward(x).float()

    return wrapped
