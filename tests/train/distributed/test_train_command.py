"""`clickcross train --workers 2`, on each backend."""

import json
import subprocess
import time
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
from support import BIN, SHARDED_CROSSES, Project, listening_addresses

from clickcross import jobs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ranks"), crosses=SHARDED_CROSSES).deliver_days(range(2))
    return project, jobs.run(project.config, model="dcn", promote=False)


@pytest.mark.parametrize("backend", ["horovod", "torch"])
def test_the_command_trains_on_two_ranks_and_listens_only_on_loopback(ready, backend):
    project, alone = ready
    command = [
        BIN / "clickcross",
        "train",
        "--model",
        "dcn",
        "--workers",
        "2",
        "--backend",
        backend,
        "--json",
    ]
    addresses = set()
    with subprocess.Popen(
        [*command, "--set", "train.device=cpu", "--set", "train.checkpoint_every=0s"],
        cwd=project.folder,
        stdout=subprocess.PIPE,
    ) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            addresses |= listening_addresses(watched)
            time.sleep(0.02)
        result = json.load(process.stdout)
    assert (result["workers"], result["transport"], result["rows"]) == (2, f"{backend}/gloo", alone.rows)
    assert result["metrics"]["logloss"] == pytest.approx(alone.metrics["logloss"], abs=0.02)
    assert {file.name for file in Path(result["path"]).iterdir()} == {
        file.name for file in alone.path.iterdir()
    }
    assert addresses and all(ip_address(address).is_loopback for address in addresses)
