"""The package as users get it: in an environment of its own, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from bundles import stored_registry, variant
from safetensors.torch import save_file
from servers import server_process
from support import BIN, CHECKOUT, clickcross, logs_of

from clickcross import jobs
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.values import NO_TEXTS
from clickcross.serving.bundle import Manifest, checksums_of
from clickcross.train.data.fields import Fields
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.nn.network import Network

pytestmark = pytest.mark.slow

SPELLINGS = {
    "time": ["2026-03-11T00:16:46Z", 1773300000, "12 Mar 2026 18:00", "2026-03-13 05:00:00 Asia/Tokyo"],
    "price": ["$1,234.5", "NA", 3.5, "1 234,5"],
    "tags": ["a|b", '["b", "c"]', None, "a"],
    "title": ["Red shoes", "ΟΔΟΣ, Straße", "", "红色"],
}


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reuse_kernels(venv):
    """Saves compiling Numba's kernels again. It ignores those whose source differs."""
    (package,) = venv.glob("lib/*/site-packages/clickcross")
    for cached in (
        path for name in ("common", "features", "serving") for path in (CHECKOUT / name).rglob("*.nb[ic]")
    ):
        (folder := package / cached.parent.relative_to(CHECKOUT)).mkdir(parents=True, exist_ok=True)
        shutil.copy(cached, folder)


def reuse_bytecode(venv):
    """Saves compiling the dependencies again. Python ignores bytecode whose source is absent or differs."""
    (packages,) = venv.glob("lib/*/site-packages")
    own_packages = Path(sysconfig.get_path("purelib"))
    # Hard links cannot cross file systems, and copies would cost more than they save.
    if packages.stat().st_dev != own_packages.stat().st_dev:
        return
    for folder, children, _ in os.walk(packages):
        children[:] = set(children) - {"clickcross", "__pycache__"}
        compiled = own_packages / Path(folder).relative_to(packages) / "__pycache__"
        cache = Path(folder, "__pycache__")
        if compiled.is_dir() and not cache.exists():
            shutil.copytree(compiled, cache, copy_function=os.link)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).splitlines():
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        call("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    call(BIN / "uv", "build", repository, "--python", sys.executable, "--out-dir", folder)
    return next(folder.glob("*.whl"))


def install(venv, *requirements):
    options = ["--python", venv, "--constraint", CHECKOUT / "constraints.txt"]
    call(BIN / "uv", "pip", "install", *options, *requirements, cwd=CHECKOUT)


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """Holds the wheel, with only the dependencies that it declares."""
    venv = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", venv)
    install(venv, wheel)
    reuse_bytecode(venv)
    yield venv / "bin"
    shutil.rmtree(venv)


@pytest.fixture(scope="module")
def light_environment(wheel, tmp_path_factory):
    """The light install, with its size in bytes."""
    venv = tmp_path_factory.mktemp("light")
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    install(venv, "--group", "serving")
    install(venv, "--no-deps", wheel)
    size = sum(path.lstat().st_size for path in venv.rglob("*"))
    reuse_bytecode(venv)
    yield venv / "bin", size
    shutil.rmtree(venv)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """The stored champion, with a list and a text beside its ids, numbers, time and histories."""
    folder = stored_registry(tmp_path_factory.mktemp("project"))[1].folder()
    stored = Encoding.load(folder)
    spec = stored.spec.model_dump()
    spec["features"] |= {
        "tags": {"type": "id", "separator": "|"},
        "title": {"type": "text", "hash_buckets": 64},
    }
    vocabularies = stored.vocabularies | {"tags": pa.array(["a", "b"]), "title": NO_TEXTS}
    encoding = Encoding(Spec.of_dump(spec), vocabularies)
    encoding.save(folder)
    manifest = Manifest.load(folder)
    manifest.config["model"] = {"name": "wide_deep", "hidden": [8], "embedding_dim": 4}
    save_file(Network(Fields.of(encoding), manifest.model).state_dict(), folder / WEIGHTS_FILE)
    manifest.checksums = checksums_of(folder)
    manifest.save(folder)
    return variant(folder, 1, noise=0.1)


def test_the_demo_runs_beside_a_users_own_modules(environment, tmp_path):
    for name in ("train.py", "features.py", "etl.py", "jobs.py"):
        (tmp_path / name).write_text("raise SystemExit('the user\\'s module was imported')")
    done = clickcross("demo", "--json", cwd=tmp_path, program=environment / "clickcross")
    assert (done.returncode, done.stderr) == (0, "")
    auc = {name: metrics["auc"] for name, metrics in json.loads(done.stdout)["next_day"].items()}
    assert auc["lr with crosses"] > auc["lr without crosses"] + 0.1
    assert auc["best possible"] - 0.02 < min(auc["wide_deep"], auc["lr with crosses"]) < auc["best possible"]
    assert "age_x_category" in (tmp_path / "clickcross-demo/report.html").read_text()


def test_an_install_from_git_has_the_wheels_files(environment, repository, tmp_path):
    call(
        environment / "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path,
        f"git+{repository.as_uri()}",
    )
    (installed,) = environment.parent.glob("lib/*/site-packages/clickcross")

    def files(folder):
        return {
            path.relative_to(folder): path.read_bytes()
            for path in folder.rglob("*.*")
            if "__pycache__" not in path.parts
        }

    assert files(tmp_path / "clickcross") == files(installed) != {}


def test_the_serving_group_repeats_the_projects_own_requirements():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    group = set(settings["dependency-groups"]["serving"])
    assert group - set(settings["project"]["dependencies"]) == {
        *settings["project"]["optional-dependencies"]["serve"],
        "python-dateutil",
    }


def test_the_light_install_is_under_600_mb_and_serves_every_kind_of_feature(
    light_environment, bundle, tmp_path
):
    programs, size = light_environment
    assert size < 600e6
    rows = logs_of(9, 4).to_dicts()
    rows = [
        row | {name: values[index] for name, values in SPELLINGS.items()} for index, row in enumerate(rows)
    ]
    expected = jobs.Scorer(bundle).predict(rows)
    assert np.diff(np.sort(expected)).min() > 1e-4
    export = jobs.export(tmp_path / "export", model=bundle).out
    jobs.Scorer(export).predict(rows)
    reuse_kernels(programs.parent)
    with server_process("--model", export, env={"PYTHONPATH": ""}, program=programs / "clickcross") as server:
        assert server.predict(rows=rows)["p_click"] == pytest.approx(expected, abs=1e-6)
        ranked = server.predict(context=rows[0], candidates=[{"tags": "a|b"}])
        assert ranked["p_click"] == pytest.approx(expected[:1], abs=1e-6)
        assert server.metrics()


def test_the_light_install_names_what_other_commands_lack(light_environment, bundle, tmp_path):
    for arguments, package in [
        (["serve", "--port", "0", "--model", bundle], "torch"),
        (["status"], "deltalake"),
    ]:
        done = clickcross(
            *arguments, cwd=tmp_path, env={"PYTHONPATH": ""}, program=light_environment[0] / "clickcross"
        )
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert f"needs the package {package}," in done.stderr
