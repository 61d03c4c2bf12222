"""Tables that are sharded over four real ranks, on each backend, against one process."""

import shutil
from dataclasses import replace
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import shard_work
import torch
from safetensors.torch import load_file

from benchmarks.sharding import worst
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.local_launch import LocalLaunch
from clickcross.train.engine.checkpoint import SHARDS_FOLDER
from clickcross.train.engine.job import EVALUATED_FILE
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE
from clickcross.train.nn.network import Network
from clickcross.train.tensor_files import map_tensors

pytestmark = pytest.mark.slow

PATIENT = timedelta(minutes=5)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    group = ProcessGroup()
    jobs = shard_work.small_jobs(folder)
    return SimpleNamespace(
        folder=folder,
        steps=shard_work.steps_of_models(group, folder),
        jobs={name: shard_work.run_job(job, group) for name, job in jobs.items()},
        costs=shard_work.costs(group),
    )


@pytest.fixture(scope="module", params=["horovod", "torch"])
def sharded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    jobs = shard_work.small_jobs(folder)
    large = shard_work.large_job(folder / "large")
    copies = {
        name: replace(jobs["ensemble"], out=folder / name)
        for name in ("1 to 4", "4 to 4", "4 to 2", "4 to 1")
    }
    shard_work.run_job(copies["1 to 4"], ProcessGroup(), shard_work.DIES_AT)
    four = LocalLaunch.choose(4, request.param, "cpu", PATIENT).run(
        partial(shard_work.on_four_ranks, folder, jobs, copies, large)
    )
    two = LocalLaunch.choose(2, request.param, "cpu", PATIENT).run(
        partial(shard_work.on_two_ranks, copies["4 to 2"])
    )
    resumed = {"4 to 2": two[0]["resumed"], "4 to 1": shard_work.run_job(copies["4 to 1"], ProcessGroup())}
    yield SimpleNamespace(
        folder=folder, jobs=jobs, large=large, four=four, two=two, resumed=four[0]["resumed"] | resumed
    )
    shutil.rmtree(large.out)


def assert_same_tensors(path, expected):
    torch.testing.assert_close(load_file(path), load_file(expected), rtol=1e-3, atol=1e-5)


def test_each_model_takes_the_steps_of_one_process(sharded, alone):
    for case, (metrics, _) in alone.steps.items():
        assert_same_tensors(sharded.folder / f"{case}.safetensors", alone.folder / f"{case}.safetensors")
        for rank in sharded.four:
            assert rank["steps"][case][0] == pytest.approx(metrics, abs=1e-3)
            assert rank["steps"][case][1]


@pytest.mark.parametrize("name", ["pairs", "ensemble", "vectors", "warm"])
def test_a_job_writes_the_files_of_one_process(sharded, alone, name):
    job = sharded.jobs[name]
    for file in (EVALUATED_FILE, WEIGHTS_FILE, OPTIMIZER_FILE):
        assert_same_tensors(job.out / file, alone.folder / name / file)
    network = Network(job.fields, job.model)
    network.load_state_dict(load_file(job.out / WEIGHTS_FILE))
    assert {rank["jobs"][name].weights for rank in sharded.four} == {network.digest()}
    assert sharded.four[0]["jobs"][name].epochs == alone.jobs[name].epochs
    # Only the last checkpoint's shards are left.
    assert len(list(job.out.glob(f"{SHARDS_FOLDER}/*/*"))) == 4


@pytest.mark.parametrize("change", ["1 to 4", "4 to 4", "4 to 2", "4 to 1"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(sharded, alone, change):
    outcome = sharded.resumed[change]
    assert (outcome.resumed, outcome.workers) == (True, int(change[-1]))
    for file in (WEIGHTS_FILE, OPTIMIZER_FILE):
        assert_same_tensors(sharded.folder / change / file, alone.folder / "ensemble" / file)


def test_the_same_ranks_give_the_same_bits_even_if_killed(sharded):
    assert sharded.resumed["4 to 4"].weights == sharded.four[0]["jobs"]["ensemble"].weights


def test_a_rank_holds_a_quarter_and_its_work_hardly_grows(sharded, alone):
    two, four = (worst([rank["costs"] for rank in ranks]) for ranks in (sharded.two, sharded.four))
    assert four.table_bytes / alone.costs.table_bytes == pytest.approx(0.25, abs=0.001)
    assert 0 < four.bytes_sent <= 1.6 * two.bytes_sent
    assert 0 < four.rows_updated <= 1.6 * two.rows_updated


def test_a_model_trains_under_a_memory_cap_that_a_whole_copy_breaks(sharded):
    for outcome, fails_alone in (rank["capped"] for rank in sharded.four):
        assert fails_alone and outcome.curve[-1]["auc"] > 0.6
    assert map_tensors(sharded.large.out / WEIGHTS_FILE)["deep.weight"].nbytes > shard_work.ALLOWED_BYTES
