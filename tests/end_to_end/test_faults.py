import json
import resource
import subprocess
import time

import psutil
import pytest
from faults import Scenario, disturb, start_run
from support import BIN, Project

from clickcross import jobs
from clickcross.serving.bundle import Manifest
from clickcross.train.data import stream
from clickcross.train.engine.checkpoint import Checkpoints

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    return Scenario(tmp_path_factory.mktemp("faults"))


def test_kills_at_seeded_moments_change_nothing(scenario):
    stages = ["events", "features", "models/_training", "runs"]
    assert disturb(scenario, stages, seed=0)[:3] == stages[:3]


def test_writes_that_fail_lose_nothing(scenario):
    project = scenario.copy("full disk")

    def fails(stage):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

        done = subprocess.run(
            [BIN / "clickcross", stage], cwd=project.folder, preexec_fn=limit, capture_output=True, text=True
        )
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        scenario.assert_as_before_or_after(project)
        return done.stderr

    assert "error" in fails("ingest")
    jobs.ingest(project.config)
    assert "File too large" in fails("features")
    jobs.features(project.config)
    assert "File too large" in fails("train")
    scenario.assert_rerun_finishes(project)


@pytest.mark.parametrize("saves", [1, 4, 9, 14])
def test_training_resumes_from_its_block_to_the_same_weights(scenario, monkeypatch, saves):
    monkeypatch.setattr(stream, "BLOCK_ROWS", 2500)
    project = scenario.start
    settings = [
        "train.epochs=auto",
        "train.linear_rate=0.2",
        "train.linear_l2=0",
        "train.seed=7",
        "model.name=dcn",
    ]
    config, save, positions = (
        jobs.load_config(project.config, [*settings, "warehouse=../blocks"]),
        Checkpoints.save,
        [],
    )

    def save_and_maybe_die(self, position, *states):
        save(self, position, *states)
        positions.append((position.part, len(position.curve), position.groups))
        if len(positions) == dies_at:
            raise KeyboardInterrupt

    def train():
        manifest = Manifest.load(path := jobs.run(config, promote=False).path)
        path.rename(path.with_name(f"kept-{time.time_ns()}"))
        return manifest.outcome

    monkeypatch.setattr(Checkpoints, "save", save_and_maybe_die)
    dies_at = None
    whole, all_positions = train(), positions.copy()
    positions.clear()
    dies_at = min(saves, len(all_positions))
    with pytest.raises(KeyboardInterrupt):
        train()
    resumed = train()
    assert (resumed.resumed, whole.resumed) == (True, False)
    assert positions == all_positions
    assert (resumed.weights, resumed.evaluated_weights, resumed.curve) == (
        whole.weights,
        whole.evaluated_weights,
        whole.curve,
    )


def test_a_killed_rank_ends_the_run_and_the_rerun_resumes(tmp_path):
    train = {"epochs": 12, "checkpoint_every": "0s", "workers": 2, "device": "cpu"}
    calm, hit = (Project(tmp_path / name, train=train).deliver_days(range(2)) for name in ("calm", "hit"))
    expected = Manifest.load(jobs.run(calm.config).path)
    jobs.ingest(hit.config)
    jobs.features(hit.config)
    with start_run(hit) as process:
        while not list(hit.warehouse.glob("models/_training/*/checkpoint.safetensors")):
            assert process.poll() is None
            time.sleep(0.005)
        ranks = psutil.Process(process.pid).children()
        ranks[1].kill()
        assert process.wait(30) == 1
    assert not any(rank.is_running() for rank in ranks)
    outcome = Manifest.load(jobs.run(hit.config).path).outcome
    assert (outcome.resumed, outcome.transport, outcome.weights) == (
        True,
        "horovod/gloo",
        expected.outcome.weights,
    )


def test_a_second_command_waits_and_doubles_nothing(scenario):
    project = scenario.copy("together")
    command = [BIN / "clickcross", "run", "--json"]
    with jobs.load_config(project.config).open_warehouse().write_lock():
        pair = [
            subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
            for _ in "ab"
        ]
        assert all(b"Waiting for another clickcross command" in process.stderr.readline() for process in pair)
    results = [json.loads(process.communicate()[0]) for process in pair]
    assert sorted((result["ingest"]["files"], result["trained"]) for result in results) == [
        (0, False),
        (2, True),
    ]
    scenario.assert_rerun_finishes(project)
