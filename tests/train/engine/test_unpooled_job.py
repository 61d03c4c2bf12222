"""A model that attends over an unpooled list, which shares its embeddings with an id, through a whole job."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from clickcross.common.row_groups import row_groups
from clickcross.features.ragged import Bag
from clickcross.serving.onnx_export import write_onnx
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.sharded_state import StateSharding
from clickcross.train.engine.job import TrainJob
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.engine.warm_start import WarmStart
from clickcross.train.nn.network import Network
from clickcross.train.settings import ModelSettings, TrainSettings

ROWS = 12_000
ITEMS = 60
FIELDS = Fields({"seen": ITEMS, "slot": 3, "item": ITEMS}, {"seen": "bag"}, shared={"seen": "item"})


def attention(**options):
    return ModelSettings(name="own_model:TargetAttention", embedding_dim=8, hidden=[16], options=options)


def train(job):
    return job(ProcessGroup(), torch.device("cpu"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A row is a click exactly if its item is among the 1 to 20 that were seen."""
    folder = tmp_path_factory.mktemp("unpooled")
    rng = np.random.default_rng(0)
    lists = [rng.permutation(ITEMS)[:length] for length in rng.integers(1, 21, ROWS)]
    clicks = rng.integers(2, size=ROWS, dtype=np.int8)
    items = [
        rng.choice(seen if click else np.setdiff1d(np.arange(ITEMS), seen))
        for seen, click in zip(lists, clicks, strict=True)
    ]
    ids = np.concatenate(lists).astype(np.int32)
    bag = Bag(np.cumsum([0, *map(len, lists)]), ids, np.ones(len(ids), np.float32))
    metadata = {"_label": clicks, "_file": ["f"] * ROWS, "_row": np.arange(ROWS), "_order": np.arange(ROWS)}
    columns = {"seen": bag.to_arrow(), "slot": np.zeros(ROWS, np.int32), "item": np.int32(items)}
    pq.write_table(pa.table(metadata | columns), folder / "rows.parquet", 2500)
    stored = row_groups([folder / "rows.parquet"])
    return TrainJob(
        model=attention(),
        settings=TrainSettings(
            epochs=6, batch_size=128, dense_rate=0.01, embedding_rate=1, embedding_l2=0.01
        ),
        fields=FIELDS,
        columns={name: name for name in columns},
        train=Selection.of(stored, 0, 10_000),
        validation=Selection.of(stored, 10_000, 11_500),
        holdout=Selection.of(stored, 11_500, ROWS),
        epoch_rows=ROWS,
        base_rate=0.5,
        click_share=0.5,
        mean_weight=None,
        warm_start=None,
        out=folder,
    )


@pytest.fixture(scope="module")
def outcome(job):
    return train(job)


def test_attention_finds_the_candidate_in_the_list_and_mean_pooling_does_not(job, outcome, tmp_path):
    mean_pooled = train(replace(job, model=attention(attends=False), out=tmp_path))
    assert outcome.curve[-1]["auc"] > 0.97
    assert mean_pooled.curve[-1]["auc"] < 0.85


def test_a_warm_start_moves_the_shared_rows_once(job, outcome):
    sources = {name: np.arange(size)[::-1] for name, size in FIELDS.sizes.items()}
    warm_start = WarmStart(job.out, FIELDS.sizes, sources, {name: ids < 0 for name, ids in sources.items()})
    slots, items = load_file(job.out / WEIGHTS_FILE)["deep.weight"].split([3, ITEMS])
    network = Network(FIELDS, job.model)
    warm_start.copy_into(state := network.state_dict(), network.table_fields, StateSharding())
    assert state["deep.weight"].equal(torch.cat([slots.flip(0), items.flip(0)]))


def test_it_exports_to_onnx(job, outcome, tmp_path):
    network = Network(FIELDS, job.model)
    network.load_state_dict(load_file(job.out / WEIGHTS_FILE))
    assert write_onnx(network, FIELDS, tmp_path / "model.onnx") < 1e-5
