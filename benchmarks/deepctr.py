"""The peer of `clickcross train`: DeepCTR-Torch's models, on the same ids, already in memory."""

import contextlib
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from deltalake import DeltaTable
from sklearn.metrics import roc_auc_score

from clickcross.jobs import Scorer


def _build(name: str, wide: list[Any], deep: list[Any], hidden: list[int]) -> Any:
    from deepctr_torch import models

    sized = {"dnn_hidden_units": hidden}
    return {
        "lr": lambda: models.WDL(wide, []),
        "fm": lambda: models.DeepFM(wide, deep, dnn_hidden_units=()),
        "wide_deep": lambda: models.WDL(wide, deep, **sized),
        "deepfm": lambda: models.DeepFM(wide, deep, **sized),
        "dcn": lambda: models.DCN(wide, deep, cross_num=3, **sized),
        "dcn_v2": lambda: models.DCN(wide, deep, cross_num=3, cross_parameterization="matrix", **sized),
        "ipnn": lambda: models.PNN(deep, **sized),
        "opnn": lambda: models.PNN(deep, use_inner=False, use_outter=True, kernel_type="vec", **sized),
        "xdeepfm": lambda: models.xDeepFM(wide, deep, cin_layer_size=(16, 16), cin_split_half=False, **sized),
    }[name]()


def train(name: str, features: Path, bundle: Path, bf16: bool) -> dict[str, object]:
    """Takes the sizes, the batch and the holdout from our bundle, so that both sides do the same work."""
    # Importing the package would ask the network for its newest version.
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import SparseFeat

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

    model = _build(
        name, list(fields.values()), [fields[one] for one in spec.features], model_settings["hidden"]
    )
    if bf16:
        model.dnn.forward = _in_bf16(model.dnn.forward)
    # The optimizer of its own Criteo example, and faster than its Adam.
    model.compile("adagrad", "binary_crossentropy")
    rows, batch_size = inputs(~held_out), ours.manifest.outcome.batch_size
    started = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        model.fit(rows, labels[~held_out].astype(np.float32), batch_size=batch_size, epochs=1, verbose=0)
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
