"""Training across two hosts, which are network namespaces joined by a cable."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from clusters import running, wait_until
from support import BIN, SHARDED_CROSSES, Project

from clickcross import jobs
from clickcross.serving.bundle import Manifest

pytestmark = pytest.mark.slow

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
TIMEOUT = 12
TRAIN = {"epochs": 8, "checkpoint_every": "0s", "device": "cpu", "timeout": f"{TIMEOUT}s"}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """For each host, the prefix that runs a command there. A user namespace around them makes root needless."""
    folder = tmp_path_factory.mktemp("hosts")

    def entering(process):
        wait_until(lambda: psutil.Process(process.pid).name() == "sleep", 10)
        return ["nsenter", "--target", str(process.pid), "--user", "--net", "--preserve-credentials"]

    with ExitStack() as stack:
        first = entering(stack.enter_context(running(["unshare", "-Urn", "sleep", "inf"], folder / "0.log")))
        other = stack.enter_context(running([*first, "unshare", "-n", "sleep", "inf"], folder / "1.log"))
        both = [first, entering(other)]
        cable = f"ip link add cable type veth peer name cable netns {other.pid}"
        subprocess.run([*first, *cable.split()], check=True)
        for host, address in zip(both, ADDRESSES, strict=True):
            setup = f"ip addr add {address}/24 dev cable && ip link set cable up && ip link set lo up"
            subprocess.run([*host, "sh", "-c", setup], check=True)
        yield both


@pytest.fixture
def ready(tmp_path):
    project = Project(tmp_path, train=TRAIN, crosses=SHARDED_CROSSES).deliver_days(range(2))
    jobs.ingest(project.config)
    jobs.features(project.config)
    return project


@contextmanager
def launched(launcher, hosts, project, command=(BIN / "clickcross", "train", "--json")):
    """Yields the launchers' processes. The first one's output is in `out`."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
    if launcher == "torchrun":
        meeting = ["--nnodes", 2, "--master-addr", ADDRESSES[0], "--master-port", 29500, "--no-python"]
        commands = [
            [*host, BIN / launcher, "--node-rank", index, *meeting, *command]
            for index, host in enumerate(hosts)
        ]
    else:
        # horovodrun reaches the other host by ssh, whose last argument is the command.
        ssh = project.folder / "bin/ssh"
        ssh.parent.mkdir()
        enter = [word for word in hosts[1] if word != "--user"]
        ssh.write_text(f'#!/bin/bash\nexec {shlex.join(enter)} bash -c "${{@: -1}}"\n')
        ssh.chmod(0o755)
        env["PATH"] = f"{ssh.parent}:{env['PATH']}"
        places = ["--gloo", "-np", 2, "-H", ",".join(f"{address}:1" for address in ADDRESSES)]
        commands = [
            [*hosts[0], BIN / launcher, *places, "--network-interfaces", "cable", "--disable-cache", *command]
        ]
    with ExitStack() as stack:
        out = stack.enter_context((project.folder / "out").open("ab"))
        yield [
            stack.enter_context(
                running(
                    host_command, project.folder / f"{index}.log", cwd=project.folder, env=env, stdout=out
                )
            )
            for index, host_command in enumerate(commands)
        ]


def ranks_of(launchers):
    found = [
        process for launcher in launchers for process in psutil.Process(launcher.pid).children(recursive=True)
    ]
    return [process for process in found if process.name() == "clickcross"]


def logs_in(project):
    return "".join(path.read_text() for path in project.folder.glob("*.log"))


@pytest.mark.parametrize(
    ("launcher", "transport"), [("torchrun", "torch/gloo"), ("horovodrun", "horovod/gloo")]
)
def test_a_launcher_trains_across_hosts_and_prints_one_result(hosts, ready, launcher, transport):
    with launched(launcher, hosts, ready) as launchers:
        assert [process.wait(120) for process in launchers] == [0] * len(launchers), logs_in(ready)
    lines = (ready.folder / "out").read_text().splitlines()
    result = json.loads("".join(line.rpartition("<stdout>:")[2] for line in lines))
    assert (result["workers"], result["transport"], result["promoted"]) == (2, transport, True)
    alone = jobs.train(jobs.load_config(ready.config, ["train.seed=1"]), promote=False)
    assert result["metrics"]["logloss"] == pytest.approx(alone.metrics["logloss"], abs=0.01)


@pytest.mark.parametrize(
    ("launcher", "frozen"), [("torchrun", True), ("horovodrun", True), ("torchrun", False)]
)
def test_a_frozen_or_dead_rank_ends_the_job_and_one_rank_resumes_it(hosts, ready, launcher, frozen):
    ready.configure(train=TRAIN | {"epochs": 40}, crosses=SHARDED_CROSSES)
    with launched(launcher, hosts, ready) as launchers:
        wait_until(lambda: any(ready.warehouse.glob("models/_training/*/checkpoint.safetensors")))
        first, other = sorted(
            ranks_of(launchers),
            key=lambda process: process.environ().get("RANK") or process.environ()["HOROVOD_RANK"],
        )
        other.send_signal(signal.SIGSTOP if frozen else signal.SIGKILL)
        try:
            started = time.monotonic()
            wait_until(lambda: not first.is_running(), 2 * TIMEOUT)
            assert (time.monotonic() - started > TIMEOUT - 2) == frozen
            assert launchers[0].wait(30) != 0
        finally:
            with suppress(psutil.NoSuchProcess):
                other.kill()
    assert "did not answer within train.timeout" in logs_in(ready)
    outcome = Manifest.load(jobs.train(ready.config).path).outcome
    assert (outcome.resumed, outcome.workers, len(outcome.curve)) == (True, 1, 40)


def test_every_rank_gets_each_calls_own_result_or_error(hosts, ready):
    (ready.folder / "sweep.py").write_text("""
import sys
from clickcross import jobs
from clickcross.jobs.pipeline import challenger

judge = challenger._judge
results = []
for model, rate in (("mlp", 1e30), ("fm", 0.001), ("dcn", 0.001)):
    challenger._judge = judge if model != "fm" else None
    try:
        config = jobs.load_config().with_values({"train.dense_rate": rate, "train.epochs": 1})
        results.append(jobs.train(config, model=model).model)
    except Exception as error:
        results.append(type(error).__name__)
sys.stdout.write(" ".join(results) + "\\n")
""")
    with launched("torchrun", hosts, ready, [sys.executable, "sweep.py"]) as launchers:
        assert [process.wait(120) for process in launchers] == [0, 0], logs_in(ready)
    results = sorted((ready.folder / "out").read_text().splitlines())
    assert results == ["NeedsAttention ClickcrossError dcn", "NeedsAttention TypeError dcn"]
