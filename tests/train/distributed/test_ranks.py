"""Two real ranks, on each backend."""

from datetime import timedelta
from functools import partial

import numpy as np
import psutil
import pytest
import rank_work
import torch
from funnel import Funnel

from clickcross.common.errors import ClickcrossError, InputError
from clickcross.train import settings
from clickcross.train.distributed import local_launch
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.local_launch import LocalLaunch

pytestmark = pytest.mark.slow

PATIENT = timedelta(minutes=5)
# Row group sizes, the batch size, and whether there are any clicks.
CASES = {
    "uneven shards": ([300, 7, 41], 64, True),
    "fewer row groups than ranks": ([101], 32, True),
    "a last batch of one row": ([2, 1], 2, True),
    "one row in all": ([1], 8, True),
    "one class": ([20, 13], 16, False),
}


@pytest.fixture(scope="module", params=["horovod", "torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    cases = {
        name: (rank_work.write_row_groups(folder, sizes, clicks), batch)
        for name, (sizes, batch, clicks) in CASES.items()
    }
    job = Funnel.generate(4000).job(folder, {"heads": "esmm"}, epochs=2, negative_rate=0.5)
    return LocalLaunch.choose(2, backend, "cpu", PATIENT).run(partial(rank_work.step_and_epochs, cases, job))


def test_the_transport_is_the_one_asked_for(ranks, backend):
    assert [rank["transport"] for rank in ranks] == [f"{backend}/gloo"] * 2


def test_one_step_equals_a_single_process(ranks):
    for model, alone in rank_work.one_step(ProcessGroup()).items():
        start = rank_work.state_of(rank_work.new_trainer(model[0], ProcessGroup()))
        assert not np.allclose(alone["bias"], start["bias"])
        np.testing.assert_equal(ranks[0]["step"][model], ranks[1]["step"][model])
        for name, tensor in alone.items():
            np.testing.assert_allclose(
                ranks[0]["step"][model][name], tensor, rtol=1e-4, atol=1e-6, err_msg=name
            )


@pytest.mark.parametrize("case", CASES)
def test_no_row_is_lost_and_the_ranks_end_identical(ranks, case):
    (seen, state, metrics), (other_seen, other_state, other_metrics) = (
        rank["epochs"][case] for rank in ranks
    )
    rows = sum(CASES[case][0])
    assert sorted(seen + other_seen) == list(range(rows))
    assert np.flatnonzero(state["wide.weight"][:1000]).tolist() == list(range(rows))
    np.testing.assert_equal(state, other_state)
    assert metrics == other_metrics


def test_the_ranks_learn_further_labels_to_the_same_bits(ranks):
    first, second = (rank["job"] for rank in ranks)
    assert (first.weights, first.curve) == (second.weights, second.curve)
    assert first.curve[-1]["auc_hide"] > 0.65


@pytest.mark.parametrize(
    ("backend", "how", "error", "message"),
    [
        ("horovod", "killed", ClickcrossError, "status -9"),
        ("torch", "objects", InputError, "rank one objects"),
    ],
)
def test_a_failed_rank_ends_the_job(backend, how, error, message):
    before = set(psutil.Process().children())
    with pytest.raises(error, match=message):
        LocalLaunch.choose(2, backend, "cpu", PATIENT).run(partial(rank_work.fail_on_rank_one, how))
    assert set(psutil.Process().children()) <= before


def test_without_horovod_workers_use_torch_and_asking_says_how_to_get_it(monkeypatch):
    assert LocalLaunch.choose(2, "auto", "cpu", PATIENT).backend == "horovod"
    for module in (local_launch, settings):
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    assert LocalLaunch.choose(2, "auto", "cpu", PATIENT).backend == "torch"
    with pytest.raises(InputError, match="clickcross install horovod"):
        LocalLaunch.choose(2, "horovod", "cpu", PATIENT)


def test_each_rank_needs_its_own_gpu():
    with pytest.raises(InputError, match="GPU of its own"):
        LocalLaunch.choose(torch.cuda.device_count() + 1, "torch", "cuda", PATIENT)


def test_horovod_has_nccl_wherever_torch_has_cuda():
    import horovod.torch as hvd

    assert hvd.gloo_built()
    assert bool(hvd.nccl_built()) == (torch.version.cuda is not None)
