"""The work that the tests of sharded tables hand to ranks. One process does the same, for comparison."""

import resource
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count, pairwise
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa
import rank_work
import torch
from funnel import Funnel
from sequence_batches import sequence_batch

from benchmarks.sharding import rank_costs
from clickcross.train.backends import cpu
from clickcross.train.data.fields import Fields
from clickcross.train.distributed import sharded_state, sharding
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.engine.checkpoint import Checkpoints
from clickcross.train.engine.warm_start import WarmStart
from clickcross.train.settings import ModelSettings

CPU = torch.device("cpu")
# With every row in each step, a job takes the same steps on any number of ranks.
WHOLE_BATCHES = {"batch_size": 10_000, "precision": "fp32", "checkpoint_every": "0s"}
# The most bytes of a replicated table: 24 linear weights are, and their embeddings are not.
SMALL_LIMIT = 100
# Between them they use tables in every way: none but linear weights, pairs, wide rows, lists and shared rows.
MODELS = ["lr", "poly2", "ffm", "din"]
# In the third epoch, when there is a best state to resume with.
DIES_AT = 3
# Its embeddings take 256 MiB.
LARGE_FIELDS = Fields({"user": 1 << 20, "slot": 5})
ALLOWED_BYTES = 200 << 20


def small_jobs(folder):
    """Returns jobs that between them have every kind of table. Each has a folder of its own."""
    folders = {name: folder / name for name in ("pairs", "ensemble", "vectors", "warm")}
    for path in folders.values():
        path.mkdir(parents=True)
    rng = np.random.default_rng(0)
    fields = Fields({"item": 37, "slot": 3, "text": 4}, {"text": "vector"}, pretrained={"item": 5})
    columns = {name: rng.integers(fields.sizes[name], size=300, dtype=np.int32) for name in ("item", "slot")}
    columns["text"] = pa.FixedSizeListArray.from_arrays(rng.normal(size=900).astype(np.float32), 3)
    pretrained = rng.normal(size=(37, 5)).astype(np.float32)
    pretrained[::3] = np.nan
    model = ModelSettings(embedding_dim=4, hidden=[8])
    clicks = rng.random(300) < 0.2 + columns["item"] / 100
    vectors = rank_work.job_of(
        folders["vectors"], fields, columns, clicks, 300, model, epochs=2, **WHOLE_BATCHES
    )
    vectors = replace(vectors, pretrained={"item": pretrained})
    sources = {name: np.arange(size) for name, size in fields.sizes.items()} | {
        "item": rng.integers(37, size=42)
    }
    is_new = {name: (ids % 5 == 0) & (name == "item") for name, ids in sources.items()}
    funnel = Funnel.generate(400)
    return {
        "pairs": funnel.job(
            folders["pairs"], {"name": "poly2", "pair_buckets": 101}, epochs=2, **WHOLE_BATCHES
        ),
        "ensemble": funnel.job(folders["ensemble"], {"ensemble": 2}, epochs="auto", **WHOLE_BATCHES),
        "vectors": vectors,
        "warm": replace(
            vectors,
            fields=replace(fields, sizes={**fields.sizes, "item": 42}),
            pretrained={"item": pretrained[sources["item"]]},
            warm_start=WarmStart(folders["vectors"], fields.sizes, sources, is_new),
            out=folders["warm"],
        ),
    }


def large_job(folder):
    folder.mkdir()
    rng = np.random.default_rng(0)
    columns = {
        name: rng.integers(size, size=500, dtype=np.int32) for name, size in LARGE_FIELDS.sizes.items()
    }
    model = ModelSettings(embedding_dim=64, hidden=[8])
    clicks = rng.random(500) < columns["slot"] / 5
    return rank_work.job_of(
        folder, LARGE_FIELDS, columns, clicks, 500, model, epochs=1, checkpoint_every="0s"
    )


def run_job(job, group, dies_at=None):
    """Runs a job with small tables sharded, and several chunks to each. It may die once a checkpoint is stored."""
    saves = count(1)
    save = Checkpoints.save

    def save_and_maybe_die(self, *arguments):
        save(self, *arguments)
        if next(saves) == dies_at:
            self.is_due()
            raise KeyboardInterrupt

    with (
        patch.object(sharding, "MAX_REPLICATED_BYTES", SMALL_LIMIT),
        patch.object(sharded_state, "CHUNK_BYTES", 100),
        patch.object(Checkpoints, "save", save_and_maybe_die),
        suppress(KeyboardInterrupt),
    ):
        return job(group, CPU)


def steps_of_models(group, folder):
    """Saves each model's state after three steps, and returns its metrics and which of its tensors are sharded.

    The ranks have 25, 15, 1 and 0 of a step's rows, in micro-batches of 10; and unequal numbers of batches to evaluate.
    """
    generator = torch.Generator().manual_seed(1)
    ids = (torch.tensor([1000, 7]) ** torch.rand(41, 2, generator=generator)).int() - 1
    clicks = torch.randint(2, (41,), generator=generator).float()
    start, stop = list(pairwise([0, 41] if group.size == 1 else [0, 25, 40, 41, 41]))[group.rank]
    results = {}
    for name, with_numba in [*((name, True) for name in MODELS), ("wide_deep", False)]:
        with (
            patch.object(sharding, "MAX_REPLICATED_BYTES", 0),
            patch.object(cpu, "has_numba", return_value=with_numba),
        ):
            trainer = rank_work.new_trainer(name, group)
            trainer.network.model.micro_batch_rows = 10
            batch = sequence_batch(41) if name == "din" else rank_work.id_batch(rank_work.FIELDS, ids, clicks)
            batch = batch._sliced(start, stop)
            trainer.learn([batch] * 3, 0.1)
            case = name if with_numba else "plain_torch"
            results[case] = trainer.evaluate(batch.split(8)), list(trainer.sharding.rows)
            trainer.sharding.save(folder / f"{case}.safetensors", trainer.state())
    return results


def costs(group):
    return rank_costs(ModelSettings(hidden=[8]), group, CPU)


def under_a_memory_cap(job, group):
    """Returns the job's outcome with little memory to spare, and whether the job runs out of it on one rank alone."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + ALLOWED_BYTES, limits[1]))
    try:
        try:
            job(ProcessGroup(), CPU)
            fails_alone = False
        except MemoryError:
            fails_alone = True
        return job(group, CPU), fails_alone
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def on_four_ranks(folder, jobs, resumable, large, group, _):
    """Kills the job "4 to 4", copies what it left to "4 to 2" and "4 to 1", and resumes it and "1 to 4"."""
    run_job(resumable["4 to 4"], group, DIES_AT)
    if group.rank == 0:
        for name in ("4 to 2", "4 to 1"):
            shutil.copytree(resumable["4 to 4"].out, resumable[name].out)
    return {
        "steps": steps_of_models(group, folder),
        "jobs": {name: run_job(job, group) for name, job in jobs.items()},
        "resumed": {name: run_job(resumable[name], group) for name in ("1 to 4", "4 to 4")},
        "capped": under_a_memory_cap(large, group),
        "costs": costs(group),
    }


def on_two_ranks(killed, group, _):
    return {"resumed": run_job(killed, group), "costs": costs(group)}
