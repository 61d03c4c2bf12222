"""Small inputs for the tests of training, and the work that they hand to ranks, each of which imports this module."""

import os
import time
from contextlib import nullcontext
from copy import deepcopy
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from sequence_batches import SEQUENCE_FIELDS, sequence_batch

from clickcross.common.errors import InputError
from clickcross.common.row_groups import row_groups
from clickcross.train.backends import cpu
from clickcross.train.data.batch import Batch, Features
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.data.stream import Stream, StreamOptions
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.engine.job import TrainJob
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.models import NAMES
from clickcross.train.nn.network import Network
from clickcross.train.optim.sparse_adagrad import AdagradSettings
from clickcross.train.settings import ModelSettings, TrainSettings

FIELDS = Fields({"number": 1000, "a b": 7})
OPTIMIZERS = OptimizerSettings(0.001, AdagradSettings(0.05, 3), AdagradSettings(0.05, 3))


def write_row_groups(folder, sizes, clicks=True):
    """Writes row groups of these sizes, in which each row has its own number."""
    paths = []
    start = 0
    for size in sizes:
        rows = np.arange(start, start + size)
        metadata = {
            "_label": (rows % 3 == 0) * np.int8(clicks),
            "_bought": np.int8(rows % 6 == 0),
            "_file": ["f"] * size,
            "_row": rows,
            "_order": rows,
        }
        paths.append(folder / f"{len(sizes)}-{sum(sizes)}-{start}.parquet")
        pq.write_table(
            pa.table(metadata | {"number": rows.astype(np.int32), "a b": np.int32(rows % 7)}), paths[-1]
        )
        start += size
    return row_groups(paths)


def job_of(folder, fields, columns, clicks, rows, model, **settings):
    """Returns the job that trains on the first rows of some encoded columns, split as a run would."""
    orders = np.arange(len(clicks))
    metadata = {"_label": np.int8(clicks), "_file": ["f"] * len(clicks), "_row": orders, "_order": orders}
    pq.write_table(pa.table(metadata | columns), folder / "rows.parquet")
    stored = row_groups([folder / "rows.parquet"])
    parts = (Selection.of(stored, *span) for span in pairwise([0, rows * 85 // 100, rows * 9 // 10, rows]))
    share = float(np.mean(clicks))
    names = {name: name for name in columns}
    return TrainJob(
        model, TrainSettings(**settings), fields, names, *parts, rows, share, share, None, None, folder
    )


def job_on(folder, fields, columns, clicks, rows, model, **settings):
    """Runs `job_of` these arguments. Returns the outcome and the network."""
    job = job_of(folder, fields, columns, clicks, rows, model, **settings)
    outcome = job(ProcessGroup(), torch.device("cpu"))
    network = Network(fields, model).eval()
    network.load_state_dict(load_file(folder / WEIGHTS_FILE))
    return outcome, network


def stream_options(batch_size, **options):
    return StreamOptions(FIELDS, {name: name for name in FIELDS.sizes}, batch_size, **options)


def row_numbers(batches):
    return [number for batch in batches for number in batch.features["number"].tolist()]


def id_batch(fields, ids, clicks):
    return Batch(Features(fields.layout, ids), {"click": clicks})


def new_trainer(name, group, with_numba=True):
    torch.manual_seed(0)
    settings = ModelSettings(name=name, embedding_dim=4, hidden=[8, 8], rank=2, pair_buckets=100)
    network = Network(SEQUENCE_FIELDS if name == "din" else FIELDS, settings, group.shard)
    with nullcontext() if with_numba else patch.object(cpu, "has_numba", lambda: False):
        return Trainer(network, OPTIMIZERS, group)


def state_of(trainer):
    return {name: tensor.numpy() for name, tensor in trainer.state().items()}


def one_step(group):
    """Returns each model's state after one step on the same 41 rows, of which rank 0 gets 30."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(7, (41, 2), dtype=torch.int32, generator=generator)
    clicks = torch.randint(2, (41,), generator=generator).float()
    states = {}
    for name, with_numba in [*((name, True) for name in NAMES), ("wide_deep", False)]:
        trainer = new_trainer(name, group, with_numba)
        batch = sequence_batch(41) if name == "din" else id_batch(FIELDS, ids, clicks)
        trainer.learn([batch if group.size == 1 else list(batch.split(30))[group.rank]], 0.1)
        states[name, with_numba] = deepcopy(state_of(trainer))
        # A rank's batch may be empty.
        trainer.learn([batch._sliced(0, group.rank)], 0.1)
    return states


def step_and_epochs(cases, job, group, device):
    epochs = {}
    for case, (stored, batch_size) in cases.items():
        trainer = new_trainer("wide_deep", group)
        batches = list(Stream(Selection.of(stored), stream_options(batch_size), [0], group.rank, group.size))
        trainer.learn(batches, 0.1)
        epochs[case] = row_numbers(batches), state_of(trainer), trainer.evaluate(batches)
    return {
        "transport": group.transport,
        "step": one_step(group),
        "epochs": epochs,
        "job": job(group, device),
    }


def fail_on_rank_one(how, group, device):
    if group.rank == 1 and how == "killed":
        os.kill(os.getpid(), 9)
    if group.rank == 1:
        raise InputError("rank one objects")
    time.sleep(300)
