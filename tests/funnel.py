"""Encoded rows with several labels whose true probabilities are known, and a training job on them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from clickcross.common.columns import WEIGHT
from clickcross.common.row_groups import row_groups
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.engine.job import TrainJob
from clickcross.train.settings import ModelSettings, TrainSettings

FIELDS = Fields({"slot": 8, "item": 8, "user": 8}, labels={"cart": "click", "purchase": "cart", "hide": None})


class Funnel(NamedTuple):
    ids: np.ndarray
    # [rows, labels], the click first.
    labels: np.ndarray
    truth: np.ndarray

    @classmethod
    def generate(cls, rows, seed=0):
        """No linear part can learn the cart, and most rows that are hidden have no click."""
        rng = np.random.default_rng(seed)
        ids = rng.integers(8, size=(rows, 3), dtype=np.int32)
        slot, item, user = ids.T
        logits = [
            slot / 3 - 2,
            np.where(item % 2 == user % 2, 1.5, -1.5),
            item / 2 - 1.5,
            user / 3 - slot / 3 - 1.5,
        ]
        truth = 1 / (1 + np.exp(-np.stack(logits, 1)))
        labels = np.int8(rng.random(truth.shape) < truth)
        for values in (labels, truth):
            values[:, :3] = values[:, :3].cumprod(1)
        return cls(ids, labels, truth)

    @property
    def features(self):
        return Features(FIELDS.layout, torch.from_numpy(self.ids))

    def job(self, folder, model=None, weights=None, **settings):
        rows = len(self.ids)
        orders = np.arange(rows)
        columns = {"_label": self.labels[:, 0], "_file": ["f"] * rows, "_row": orders, "_order": orders}
        columns |= dict(zip(FIELDS.sizes, self.ids.T, strict=True))
        columns |= dict(zip(FIELDS.labels, self.labels.T[1:], strict=True))
        columns |= {} if weights is None else {WEIGHT: np.float32(weights)}
        pq.write_table(pa.table(columns), folder / "rows.parquet")
        stored = row_groups([folder / "rows.parquet"])
        edges = [0, rows * 85 // 100, rows * 95 // 100, rows]
        return TrainJob(
            ModelSettings(**{"hidden": [16]} | (model or {})),
            TrainSettings(**{"epochs": 3, "dense_rate": 0.01, "precision": "fp32"} | settings),
            FIELDS,
            {name: name for name in FIELDS.sizes},
            *(Selection.of(stored, *span) for span in pairwise(edges)),
            epoch_rows=rows,
            base_rate=np.average(self.labels[:, 0], weights=weights),
            click_share=self.labels[:, 0].mean(),
            mean_weight=None if weights is None else float(weights.mean()),
            warm_start=None,
            out=folder,
            label_columns={name: name for name in FIELDS.labels},
        )
