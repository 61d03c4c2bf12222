"""The peer of `clickcross train`: DeepCTR-Torch's models, on the same ids, already in memory."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from deltalake import DeltaTable
from sklearn.metrics import roc_auc_score

from benchmarks.peers.petastorm_loaders import loader
from benchmarks.speed.measuring import seconds_of
from clickcross.jobs import Scorer


def skip_version_check() -> None:
    """Call it before importing the package, which would otherwise ask the network for its newest version."""
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)


def _build(
    name: str,
    sizes: dict[str, int],
    hidden: Sequence[int] = (400, 400, 400),
    bf16: bool = False,
    device: str = "cpu",
) -> Any:
    skip_version_check()
    from deepctr_torch import models
    from deepctr_torch.inputs import SparseFeat

    wide = [SparseFeat(field, size, 16) for field, size in sizes.items()]
    deep = [field for field in wide if "_x_" not in field.name]
    sized = {"dnn_hidden_units": hidden, "device": device}
    model = {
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
    for part in ("dnn", "crossnet", "cin"):
        if bf16 and hasattr(model, part):
            getattr(model, part).forward = _in_bf16(getattr(model, part).forward)
    # The optimizer of its own Criteo example, and faster than its Adam.
    model.compile("adagrad", "binary_crossentropy")
    return model


def encoded(bundle: Path) -> tuple[Scorer, dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Returns a bundle's scorer, and from its warehouse the ids, the labels, and which rows it held out."""
    scorer = Scorer(bundle)
    columns = [*scorer.encoding.sizes, "_label", "_order"]
    table = DeltaTable(bundle.parents[1] / "features").to_pyarrow_table(engine="datafusion", columns=columns)
    ids = {name: table[name].to_numpy() for name in scorer.encoding.sizes}
    return (
        scorer,
        ids,
        table["_label"].to_numpy(),
        table["_order"].to_numpy() >= scorer.manifest.split["holdout"],
    )


def train(
    name: str, bundle: Path, bf16: bool = False, steps: int | None = None, l2: bool = True
) -> dict[str, object]:
    """Trains on our bundle's sizes, batch, holdout and device. With `steps` it is only timed, after two to warm up."""
    scorer, ids, labels, held_out = encoded(bundle)
    model = _build(
        name, scorer.encoding.sizes, scorer.manifest.model.hidden, bf16, scorer.manifest.outcome.device
    )
    if not l2:
        model.regularization_weight.clear()
    batch_size = scorer.manifest.outcome.batch_size
    rows = np.flatnonzero(~held_out)
    for trained_rows in [rows[: 2 * batch_size], rows[-steps * batch_size :]] if steps else [rows]:
        inputs = {field: column[trained_rows] for field, column in ids.items()}
        started = time.perf_counter()
        model.fit(inputs, labels[trained_rows].astype(np.float32), batch_size=batch_size, epochs=1, verbose=0)
    result = {"rows_per_second": len(trained_rows) / (time.perf_counter() - started)}
    if not steps:
        predicted = model.predict({field: column[held_out] for field, column in ids.items()}, batch_size)
        result["auc"] = roc_auc_score(labels[held_out], predicted)
    return result


def train_from_petastorm(features: Path, sizes: dict[str, int], holdout_from_ms: int) -> float:
    """Trains Wide&Deep with the step of DeepCTR's `fit`, which takes no loader. Returns the holdout's AUC."""
    model = _build("wide_deep", sizes)
    held_out = []
    with loader("DataLoader", features, ["label", "time_ms", *sizes], 4096) as batches:
        for batch in batches:
            rows = torch.stack([batch[name] for name in [*model.feature_index, "label"]], 1).float()
            is_new = batch["time_ms"] >= holdout_from_ms
            held_out.append(rows[is_new])
            if len(rows := rows[~is_new]):
                model.optim.zero_grad()
                loss = model.loss_func(model(rows[:, :-1]).view(-1), rows[:, -1], reduction="sum")
                (loss + model.get_regularization_loss()).backward()
                model.optim.step()
    rows = torch.cat(held_out)
    with torch.no_grad():
        return roc_auc_score(
            rows[:, -1], torch.cat([model.eval()(part[:, :-1]) for part in rows.split(4096)])
        )


@torch.inference_mode()
def matrix_rates() -> list[float]:
    """Returns fp32 FLOP/s on a product the size of an MLP's first layer: by torch's product, and by oneDNN's."""
    x = torch.randn(4096, 624)
    weight = torch.randn(400, 624)
    ways = [lambda: x @ weight.T, lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")]
    return [2 * x.numel() * len(weight) / seconds_of(way, 41) for way in ways]


def _in_bf16(forward: torch.nn.Module) -> object:
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return forward(x).float()

    return wrapped
