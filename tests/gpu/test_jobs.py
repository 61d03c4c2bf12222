"""Whole training jobs on a GPU, from Parquet files through Petastorm to stored weights."""

from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from gpu_ranks import sharing_one_gpu, with_embeddings_sharded
from safetensors.torch import load_file

from benchmarks import gpu as benchmark
from benchmarks.inputs.encoded_logs import encoded_job
from clickcross.common import progress
from clickcross.common.errors import InputError, NeedsAttention
from clickcross.train.backends import cuda
from clickcross.train.data import stream
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.local_launch import LocalLaunch
from clickcross.train.engine.job import JobRunner
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.engine.warm_start import WarmStart
from clickcross.train.nn.network import Network
from clickcross.train.settings import ModelSettings, TrainSettings

PATIENT = timedelta(minutes=1)
IDS = {name: {"type": "id"} for name in ("C1", "C2", "C6", "C9", "C14", "C17")}
SECTIONS = {"features": IDS, "crosses": {"pair": {"of": ["C6", "C17"], "buckets": 1000}}}
OTHER_SHAPES = {"I2": {"type": "number", "log": True}, "C5": {"type": "id", "separator": "a"}}


@pytest.fixture(scope="module")
def encoded(gpu, tmp_path_factory):
    return encoded_job(
        tmp_path_factory.mktemp("features"), 150_000, SECTIONS | {"features": IDS | OTHER_SHAPES}
    )


@pytest.fixture(scope="module")
def job_with(encoded, tmp_path_factory):
    def build(**settings):
        return replace(
            encoded,
            model=ModelSettings(hidden=[64, 64]),
            settings=TrainSettings(**{"epochs": 2, "batch_size": 2048} | settings),
            out=tmp_path_factory.mktemp("out"),
        )

    return build


@pytest.fixture(scope="module")
def on_cpu(job_with):
    job = job_with(precision="fp32")
    return job, job(ProcessGroup(), torch.device("cpu"))


def logloss_of(outcome):
    return outcome.curve[-1]["logloss"]


def holdout_metrics(job):
    """Of the stored weights, on the CPU, as a scorer would load them."""
    network = Network(job.fields, job.model)
    network.load_state_dict(load_file(job.out / WEIGHTS_FILE))
    trainer = Trainer(network, OptimizerSettings.of(job.settings))
    return trainer.evaluate(stream.Stream(job.holdout, job.stream_options, [0]))


def test_by_default_a_job_takes_the_gpu_and_stores_a_model_as_good_as_the_cpus(job_with, on_cpu):
    job = job_with()
    (outcome,) = LocalLaunch.choose(1, "auto", "auto", PATIENT).run(job)
    assert (outcome.device, outcome.precision) == ("cuda", "bf16")
    assert outcome.curve[-1]["normalized_entropy"] < 0.99
    assert logloss_of(outcome) == pytest.approx(logloss_of(on_cpu[1]), abs=5e-4)
    assert holdout_metrics(job) == pytest.approx(holdout_metrics(on_cpu[0]), abs=3e-3)


def with_regularisers(job):
    """With all that `init` turns on: dense inputs, ranks, dropout and a cooldown."""
    model = ModelSettings(name="deepfm", hidden=[64, 64], dropout=0.2, ranks=True, ensemble=2)
    return replace(job, model=model, fields=replace(job.fields, dense=["I2"], bucketed=["C9"]))


def test_dense_inputs_and_dropout_learn_as_on_the_cpu(job_with, gpu):
    jobs = [with_regularisers(job_with(epochs="auto")) for _ in range(2)]
    for job, device in zip(jobs, (gpu, torch.device("cpu")), strict=True):
        job(ProcessGroup(), device)
    assert holdout_metrics(jobs[0])["logloss"] == pytest.approx(holdout_metrics(jobs[1])["logloss"], abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({}, replace),
        ({"epochs": "auto", "negative_rate": 0.3}, replace),
        ({"epochs": "auto"}, with_regularisers),
    ],
)
def test_a_job_that_is_stopped_resumes_to_the_same_bits(settings, change, job_with, gpu, monkeypatch):
    def stop(title, step, steps):
        if title.endswith("epoch 2") and step == steps:
            raise KeyboardInterrupt

    monkeypatch.setattr(stream, "BLOCK_ROWS", 50_000)
    undisturbed = change(job_with(**settings))(ProcessGroup(), gpu)
    job = change(job_with(checkpoint_every="0s", **settings))
    token = progress.listener.set(stop)
    with pytest.raises(KeyboardInterrupt):
        job(ProcessGroup(), gpu)
    progress.listener.reset(token)
    resumed = job(ProcessGroup(), gpu)
    assert (resumed.resumed, resumed.weights) == (True, undisturbed.weights)


def test_a_gpu_starts_warm_from_a_cpus_model(job_with, on_cpu, gpu):
    parent = on_cpu[0]
    sizes = parent.fields.sizes
    sources = {name: torch.arange(size).numpy() for name, size in sizes.items()}
    start = WarmStart(parent.out, sizes, sources, {name: ids < 0 for name, ids in sources.items()})
    states = []
    for device in (gpu, torch.device("cpu")):
        job = replace(job_with(precision="fp32"), warm_start=start)
        job(ProcessGroup(), device)
        states.append((holdout_metrics(job), load_file(job.out / OPTIMIZER_FILE)["deep.touched_at"]))
    assert states[0][0] == pytest.approx(states[1][0], abs=1e-3)
    assert states[0][1].equal(states[1][1])


def test_divergence_is_noticed(job_with, gpu):
    with pytest.raises(NeedsAttention, match="diverged"):
        job_with(dense_rate=1e30)(ProcessGroup(), gpu)


def test_a_model_that_the_gpu_cannot_hold_gets_a_clear_error(job_with, gpu):
    job = replace(job_with(batch_size=100_000), model=ModelSettings(hidden=[16_384]))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(InputError, match=r"ran out of memory.*batch_size"):
            job(ProcessGroup(), gpu)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_tables_that_the_gpu_cannot_hold_are_refused_before_they_are_built(device, tmp_path, monkeypatch):
    job = encoded_job(tmp_path, 2000, SECTIONS)
    job = replace(job, fields=replace(job.fields, sizes=job.fields.sizes | {"C2": 2_000_000_000}))
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**36, 2**36))
    with pytest.raises(InputError, match=r"tables would take 186.3 GiB of a GPU.*'C2'"):
        JobRunner(job, ProcessGroup(), torch.device("cuda"))


def test_a_long_job_is_compiled_and_learns_as_much(job_with, on_cpu, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "MIN_ROWS_TO_COMPILE", 200_000)
    runner = JobRunner(job_with(), ProcessGroup(), gpu)
    assert logloss_of(runner.run()) == pytest.approx(logloss_of(on_cpu[1]), abs=5e-4)
    assert runner._trainer.dense_step.is_compiled


@pytest.mark.parametrize("backend", ["torch", "horovod"])
def test_two_ranks_train_over_nccl(backend, job_with, on_cpu):
    if backend == "horovod" and not find_spec("horovod"):
        pytest.skip("Horovod is not built")
    job = job_with(batch_size=2048)
    if torch.cuda.device_count() > 1:
        first, second = LocalLaunch.choose(2, backend, "cuda", PATIENT).run(
            partial(with_embeddings_sharded, job)
        )
        assert first.transport == f"{backend}/nccl"
    else:
        first, second = LocalLaunch.choose(2, backend, "cpu", PATIENT).run(partial(sharing_one_gpu, job))
    assert (first.device, first.workers, first.weights) == ("cuda", 2, second.weights)
    assert logloss_of(first) == pytest.approx(logloss_of(on_cpu[1]), abs=2e-3)


def test_the_benchmark_times_both_sides(device, tmp_path):
    job = replace(encoded_job(tmp_path, 2000, SECTIONS), model=ModelSettings(hidden=[8]))
    assert {line.ratio > 0 for line in benchmark.lines(job, 512, 1, device)} == {True}
