"""Attention with default settings, through a whole job, on logs where the best possible AUC is known."""

import numpy as np
import pytest
import torch
from rank_work import job_on
from sklearn.metrics import roc_auc_score

from clickcross.features.ragged import Bag
from clickcross.train.data.collate import collate
from clickcross.train.data.fields import Fields
from clickcross.train.settings import ModelSettings

TRAINED_ROWS = 40_000
ROWS = 50_000
ITEMS = 1000
LONGEST = 30
RECENT = 5


@pytest.fixture(scope="module")
def logs():
    """Returns the columns, the clicks and the true logits.

    Most candidates are somewhere in their row's sequence, but only the newest few items count. Slots differ too.
    """
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, LONGEST + 1, ROWS)
    offsets = np.cumsum([0, *lengths])
    rows = np.repeat(np.arange(ROWS), lengths)
    seen = rng.integers(ITEMS, size=len(rows), dtype=np.int32)
    repeated = seen[offsets[:-1] + rng.integers(lengths)]
    items = np.where(rng.random(ROWS) < 0.7, repeated, rng.integers(ITEMS, size=ROWS, dtype=np.int32))
    slots = rng.integers(4, size=ROWS, dtype=np.int32)
    is_recent = offsets[rows + 1] - np.arange(len(rows)) <= RECENT
    logits = 3 * (np.bincount(rows, is_recent & (seen == items[rows])) > 0) - 1.5 - 0.3 * slots
    columns = {"item": items, "slot": slots, "seen": Bag(offsets, seen, np.float32(1 / lengths[rows]))}
    return columns, rng.random(ROWS) < 1 / (1 + np.exp(-logits)), logits


def shortfall(logs, folder, model, attended):
    """Returns how far the AUC on rows that the job has not seen is below that of the true logits."""
    columns, clicks, logits = logs
    sizes = {"item": ITEMS + 2, "slot": 6, "seen": ITEMS + 2}
    fields = Fields(
        sizes, {"seen": "bag"}, shared={"seen": "item"}, sequences={"seen": []}, attended=attended
    )
    stored = columns | {"seen": columns["seen"].to_arrow()}
    _, network = job_on(
        folder, fields, stored, clicks, TRAINED_ROWS, ModelSettings(name=model, hidden=[128, 64])
    )
    (unseen,) = collate(fields.layout, [list(columns.values())], [TRAINED_ROWS, ROWS])
    with torch.no_grad():
        predicted = network(unseen)
    return roc_auc_score(clicks[TRAINED_ROWS:], logits[TRAINED_ROWS:]) - roc_auc_score(
        clicks[TRAINED_ROWS:], predicted
    )


@pytest.mark.parametrize("model", ["deepfm", "din"])
def test_attention_comes_within_a_hundredth_of_the_best_auc(logs, tmp_path, model):
    assert shortfall(logs, tmp_path, model, ["seen"]) < 0.01


def test_mean_pooling_does_not(logs, tmp_path):
    assert shortfall(logs, tmp_path, "deepfm", []) > 0.1
