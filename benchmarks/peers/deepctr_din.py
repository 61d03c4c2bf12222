"""The peer of target attention: DeepCTR-Torch's DIN, on our rows, ids and sequences, already in memory."""

import time
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.peers.deepctr import skip_version_check
from clickcross import jobs
from clickcross.jobs.config.schema import Config
from clickcross.train.data.batch import Batch, Items

EMBEDDING_DIM = 16
# The default of its `fit`, at which it is also faster than at ours.
BATCH_SIZE = 256
MAX_EPOCHS = 10
LENGTH = "sequence_length"


class Rows(NamedTuple):
    """One part of the split, as DeepCTR-Torch takes it."""

    inputs: dict[str, np.ndarray]
    clicks: np.ndarray


def train(config: Config, sequence: str) -> dict[str, float]:
    """Trains with its defaults and Adam, until the validation logloss rises. The other features must be ids.

    As ours does, it then learns the validation rows once. Returns the holdout's metrics, and the AUC before that pass.
    """
    lists = {name: config.spec.owners[name] for name in (sequence, *config.spec.sequences[sequence])}
    last = config.spec.features[sequence].width
    parts = [jobs.batches(config, part=part) for part in ("train", "validation", "holdout")]
    model = _build(parts[0].sizes, lists, last)
    training, validation, holdout = (_rows_of(part, lists, last) for part in parts)

    def learn(rows: Rows) -> float:
        started = time.perf_counter()
        model.fit(rows.inputs, rows.clicks, BATCH_SIZE, verbose=0)
        return time.perf_counter() - started

    def predict(rows: Rows) -> np.ndarray:
        return model.predict(rows.inputs, BATCH_SIZE)

    seconds = []
    losses: list[float] = []
    for _ in range(MAX_EPOCHS):
        seconds.append(learn(training))
        losses.append(log_loss(validation.clicks, predict(validation)))
        if losses[-1] > min(losses):
            break
        best = deepcopy([model.state_dict(), model.optim.state_dict()])
    model.load_state_dict(best[0])
    model.optim.load_state_dict(best[1])
    stopped_auc = roc_auc_score(holdout.clicks, predict(holdout))
    learn(validation)
    predicted = predict(holdout)
    return {
        "auc": roc_auc_score(holdout.clicks, predicted),
        "logloss": log_loss(holdout.clicks, predicted),
        "stopped_auc": stopped_auc,
        "epochs": 1 + losses.index(min(losses)),
        "rows_per_second": len(training.clicks) / min(seconds),
    }


def _build(sizes: Mapping[str, int], lists: Mapping[str, str], last: int) -> Any:
    """`lists` has each list's query."""
    skip_version_check()
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DIN

    ids = [SparseFeat(name, size, EMBEDDING_DIM) for name, size in sizes.items() if name not in lists]
    # It pairs lists with queries by their names and their order.
    queries = [name for name in sizes if name in lists.values()]
    histories = [
        VarLenSparseFeat(
            SparseFeat(f"hist_{query}", sizes[query], EMBEDDING_DIM, embedding_name=query),
            last,
            length_name=LENGTH,
        )
        for query in queries
    ]
    model = DIN([*ids, *histories], queries)
    model.compile("adam", "binary_crossentropy")
    return model


def _rows_of(batches: Iterable[Batch], lists: Mapping[str, str], last: int) -> Rows:
    parts = []
    clicks = []
    for batch in batches:
        inputs = {}
        for name, values in batch.features.items():
            if isinstance(values, Items):
                inputs[LENGTH] = np.bincount(values.rows, minlength=len(batch)).astype(np.int32)
                inputs[f"hist_{lists[name]}"] = padded = np.zeros((len(batch), last), np.int32)
                padded[np.arange(last) < inputs[LENGTH][:, None]] = values.ids
            else:
                inputs[name] = values.numpy()
        parts.append(inputs)
        clicks.append(batch.clicks.numpy())
    return Rows(
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, np.concatenate(clicks)
    )
