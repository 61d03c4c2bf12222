"""Whole jobs on rows whose clicks depend on an item's vector, and on how each segment likes it."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

from clickcross.common.row_groups import row_groups
from clickcross.features.encoding.encoded import Vectors
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.local_launch import LocalLaunch
from clickcross.train.engine.job import TrainJob
from clickcross.train.settings import ModelSettings, TrainSettings

ROWS, TRAIN_ROWS, ITEMS, DIM = 9000, 7000, 1000, 24
RNG = np.random.default_rng(0)
TRAITS = RNG.normal(size=(ITEMS, 4))
VECTORS = TRAITS @ RNG.normal(size=(4, DIM)) + 0.2 * RNG.normal(size=(ITEMS, DIM))
SEGMENTS = RNG.integers(5, size=ROWS, dtype=np.int32)
# No item of the validation rows occurs in training.
ITEM = np.int32(RNG.integers(ITEMS // 2, size=ROWS) + ITEMS // 2 * (np.arange(ROWS) >= TRAIN_ROWS))
MAIN_EFFECT = TRAITS[ITEM, 0] - 1
LOGITS = MAIN_EFFECT + (RNG.normal(0, 0.6, (5, 4))[SEGMENTS] * TRAITS[ITEM]).sum(1)
CLICKS = np.int8(RNG.random(ROWS) < 1 / (1 + np.exp(-LOGITS)))
VALIDATION = slice(TRAIN_ROWS, ROWS - 100)
WITH_VECTOR = Fields({"segment": 5, "item": DIM + 1}, {"item": "vector"})
BEST_AUC = roc_auc_score(CLICKS[VALIDATION], LOGITS[VALIDATION])


def job_of(folder, model, fields, column, **options):
    columns = {"segment": SEGMENTS, "item": column}
    metadata = {"_label": CLICKS, "_file": ["f"] * ROWS, "_row": np.arange(ROWS), "_order": np.arange(ROWS)}
    pq.write_table(pa.table(metadata | columns), folder / "rows.parquet", 2500)
    stored = row_groups([folder / "rows.parquet"])
    return TrainJob(
        model=ModelSettings(name=model, embedding_dim=8, hidden=[16]),
        settings=TrainSettings(),
        fields=fields,
        columns={name: name for name in columns},
        train=Selection.of(stored, 0, TRAIN_ROWS),
        validation=Selection.of(stored, TRAIN_ROWS, VALIDATION.stop),
        holdout=Selection.of(stored, VALIDATION.stop, ROWS),
        epoch_rows=ROWS,
        base_rate=CLICKS.mean(),
        click_share=CLICKS.mean(),
        mean_weight=None,
        warm_start=None,
        out=folder,
        **options,
    )


def validation_auc(*arguments, **options):
    outcome = job_of(*arguments, **options)(ProcessGroup(), torch.device("cpu"))
    return outcome.curve[outcome.epochs - 1]["auc"]


def test_a_model_learns_interactions_from_large_vectors(tmp_path):
    column = Vectors(np.float32(VECTORS[ITEM] * 1e4 + 1e6)).to_arrow()
    assert validation_auc(tmp_path, "deepfm", WITH_VECTOR, column) > BEST_AUC - 0.01


def test_lr_learns_the_main_effect_from_tiny_vectors(tmp_path):
    column = Vectors(np.float32(VECTORS[ITEM] * 1e-6)).to_arrow()
    main_effect_auc = roc_auc_score(CLICKS[VALIDATION], MAIN_EFFECT[VALIDATION])
    assert main_effect_auc - 0.01 < validation_auc(tmp_path, "lr", WITH_VECTOR, column) < BEST_AUC - 0.03


@pytest.mark.slow
def test_two_ranks_standardize_alike_and_learn_what_one_does(tmp_path):
    column = Vectors(np.float32(VECTORS[ITEM] * 1e4)).to_arrow()
    fields = replace(WITH_VECTOR, pretrained={"segment": DIM})
    job = job_of(tmp_path, "fm", fields, column, pretrained={"segment": np.float32(VECTORS[:5])})
    job = replace(job, settings=TrainSettings(epochs=2))
    first, second = LocalLaunch.choose(2, "torch", "cpu", timedelta(minutes=5)).run(job)
    alone = job(ProcessGroup(), torch.device("cpu"))
    assert first.weights == second.weights
    assert first.curve[-1]["auc"] == pytest.approx(alone.curve[-1]["auc"], abs=0.01)


@pytest.mark.parametrize("frozen", [["item"], []])
def test_pretrained_vectors_score_items_that_training_never_saw(tmp_path, frozen):
    fields = Fields({"segment": 5, "item": ITEMS}, pretrained={"item": DIM}, frozen=frozen)
    assert (
        validation_auc(tmp_path, "deepfm", fields, ITEM, pretrained={"item": np.float32(VECTORS)})
        > BEST_AUC - 0.01
    )


def test_without_vectors_those_items_cannot_be_told_apart(tmp_path):
    assert validation_auc(tmp_path, "deepfm", Fields({"segment": 5, "item": ITEMS}), ITEM) < 0.6
