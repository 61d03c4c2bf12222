"""The models that are served: today's bundle and its export, and the bundle that an earlier commit trains."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

from safetensors import safe_open

from benchmarks.inputs.projects import with_table_of, write_project
from clickcross.common.paths import atomically
from clickcross.train.engine.outcome import WEIGHTS_FILE

BASELINE = "b065e0b"
CHECKOUT = Path(__file__).resolve().parents[2]
# The command line of whichever clickcross is first on the import path.
CLICKCROSS = [sys.executable, "-P", "-c", "from clickcross.jobs.cli import main; main()"]


@dataclass
class Models:
    """Makes each model when it is first asked for. What is trained stays in `folder`, and is reused."""

    folder: Path
    scratch: Path
    name: str
    rows: int

    @cached_property
    def bundle(self) -> Path:
        return self._trained(self.folder / "project", self.folder / self.name / "bundle", {})

    @cached_property
    def export(self) -> Path:
        """It is never kept, since its graph is the work of today's code."""
        out = self.scratch / "export"
        _command("export", "--model", self.bundle, "--out", out, env={})
        return out

    @cached_property
    def baseline_bundle(self) -> Path:
        """The earlier commit cannot read today's bundles, so it trains its own from the same logs and config."""
        bundle = self._trained(
            self.folder / "baseline/project", self.folder / self.name / "baseline", self.baseline_env
        )
        if _parameters(bundle) != _parameters(self.bundle):
            raise SystemExit(
                f"{BASELINE} builds a {self.name} of another size, so it would not do the same work."
            )
        return bundle

    @cached_property
    def baseline_env(self) -> dict[str, str]:
        """The variables with which a process imports the earlier commit."""
        if not (package := self.folder / "baseline/clickcross").exists():
            archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", BASELINE])
            with tarfile.open(fileobj=io.BytesIO(archive)) as files, atomically(package) as draft:
                files.extractall(draft, filter="data")
        env = {"PYTHONPATH": str(package.parent)}
        # Today's code opens the earlier bundle too, so nothing else would show a mix-up.
        probe = [sys.executable, "-P", "-c", "import clickcross.jobs as jobs; print(jobs.__file__)"]
        if not subprocess.check_output(probe, env=os.environ | env, text=True).startswith(str(package)):
            raise SystemExit(f"The installed clickcross hides the one in {package}.")
        return env

    def _trained(self, project: Path, bundle: Path, env: dict[str, str]) -> Path:
        if not bundle.exists():
            config = write_project(project, self.rows, 0, with_table_of(900_000))
            result = _command("run", "-c", config, "--model", self.name, "--no-promote", env=env)
            with atomically(bundle) as draft:
                shutil.copytree(result["path"], draft)
        return bundle


def _command(*arguments: object, env: dict[str, str]) -> dict[str, str]:
    return json.loads(subprocess.check_output([*CLICKCROSS, *arguments, "--json"], env=os.environ | env))


def _parameters(bundle: Path) -> int:
    with safe_open(bundle / WEIGHTS_FILE, "np") as weights:
        return sum(prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
