"""Logging to MLflow, against a store in SQLite."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from clusters import s3_server
from support import logs_of, released_project

from clickcross import jobs
from clickcross.common.paths import children, copy_file, files_under, parse_path
from clickcross.jobs.pipeline.tracking import pending
from clickcross.jobs.pipeline.tracking.pending import log_pending, mark_pending
from clickcross.serving.mlflow_model import redacted
from clickcross.serving.model_registry import Registry

# Runs in the process that logs. It refuses and records any use of the network, and any further process of Python.
GUARD = """
import atexit, pathlib, sys

def guard(event, arguments):
    starts_python = event == "subprocess.Popen" and sys.executable in arguments[1]
    if starts_python or event in ("socket.connect", "socket.getaddrinfo"):
        pathlib.Path("guard.txt").write_text(event)
        raise PermissionError(event)

def report():
    pathlib.Path("telemetry.txt").write_text(str(sys.modules["mlflow.telemetry"].get_telemetry_client()))

sys.addaudithook(guard)
atexit.register(report)
"""


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """MLflow keeps artifacts in the working folder, and writes to the environment."""
    monkeypatch.chdir(tmp_path)
    env = {name: value for name, value in os.environ.items() if "MLFLOW" not in name}
    with mock.patch.dict(os.environ, env, clear=True, MLFLOW_DISABLE_TELEMETRY="true"):
        yield


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "mlflow.db"


@pytest.fixture
def mlflow(isolated, empty_store, tmp_path):
    import mlflow

    # Making a store's tables takes seconds.
    mlflow.MlflowClient(f"sqlite:///{empty_store}").search_experiments()
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{shutil.copy(empty_store, tmp_path)}"
    return mlflow


@pytest.fixture
def registry(tmp_path):
    """Two bundles with history features, of which the champion has a curve and a password in a URL."""
    registry = Registry(released_project(tmp_path, "format-3").warehouse / "models")
    path = registry.folder() / "model.json"
    stored = json.loads(path.read_text())
    stored["config"]["source"]["path"] = "s3://key:made-up/secret@bucket/logs"
    stored["config"]["spark"] = {"settings": {"spark.hadoop.fs.s3a.secret.key": "made-up/secret"}}
    stored["outcome"]["curve"] = [{"logloss": 0.5, "auc": None}, {"logloss": 0.25, "auc": 0.75}]
    path.write_text(json.dumps(stored))
    return registry


def runs_in(mlflow, experiment="clickcross"):
    return mlflow.search_runs(experiment_names=[experiment], output_format="list", order_by=["start_time"])


def waiting(registry):
    return sorted(path.name for path in children(registry.path / pending.PENDING_FOLDER))


def assert_predicts_as(mlflow, run, bundle):
    rows = logs_of(5, 50).to_pandas().astype({"user_id": str})
    rows.loc[:2, "user_id"] = ["007", "7", None]
    model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    np.testing.assert_array_equal(model.predict(rows), jobs.Scorer(bundle).predict(rows))


@pytest.mark.slow
def test_a_run_has_the_model_and_no_secret_and_nothing_else_is_contacted(mlflow, registry, tmp_path):
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard/sitecustomize.py").write_text(GUARD)
    for name in ("uv.lock", "pyproject.toml"):
        (tmp_path / name).write_text("# made-up/secret")
    manifest = registry.champion_manifest()
    mark_pending(registry, manifest.id)
    # MLflow turns its telemetry off by itself where it sees signs of CI or pytest.
    env = {name: os.environ[name] for name in ("PATH", "MLFLOW_TRACKING_URI")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path / "guard"), os.environ.get("PYTHONPATH")]))
    with mlflow.start_run() as callers:
        with mock.patch.dict(os.environ, env, clear=True, MLFLOW_EXPERIMENT_NAME="Bob's ads"):
            log_pending(registry)
        assert mlflow.active_run() is callers
    assert not mlflow.get_run(callers.info.run_id).data.params
    assert not Path("guard.txt").exists()
    assert Path("telemetry.txt").read_text() == "None"

    (run,) = runs_in(mlflow, "Bob's ads")
    assert (run.info.run_name, run.info.status, waiting(registry)) == (manifest.id, "FINISHED", [])
    assert run.data.params["model.hidden"] == "[16, 8]"
    assert run.data.params["source.path"] == "s3://***@bucket/logs"
    assert run.data.metrics["auc"] == manifest.gate.metrics["auc"]
    assert run.data.metrics["champion_logloss"] == manifest.gate.baseline_metrics["logloss"]
    curve = mlflow.MlflowClient().get_metric_history(run.info.run_id, "validation_logloss")
    assert [(point.step, point.value) for point in curve] == [(1, 0.5), (2, 0.25)]
    files = files_under(tmp_path / "mlruns")
    assert not [file for file in files if file.suffix == ".pkl" or file.stem == "optimizer"]
    assert not [file for file in [*files, tmp_path / "mlflow.db"] if b"made-up" in file.read_bytes()]
    assert_predicts_as(mlflow, run, registry.folder())


@pytest.mark.slow
def test_a_rerun_completes_the_run_that_was_interrupted(mlflow, registry, tmp_path, monkeypatch):
    from clickcross.jobs.pipeline.tracking.mlflow_run import log_run

    for step in ("log_batch", "finalize_logged_model", "set_terminated"):
        with monkeypatch.context() as patch, pytest.raises(TypeError, match="not callable"):
            patch.setattr(mlflow.MlflowClient, step, None)
            log_run(registry.folder(), tmp_path / step)
    for scratch in ("completes", "finds it complete"):
        log_run(registry.folder(), tmp_path / scratch)
    (run,) = runs_in(mlflow)
    (model,) = mlflow.MlflowClient().search_logged_models([run.info.experiment_id])
    assert (run.info.status, model.status) == ("FINISHED", "READY")
    assert [output.model_id for output in mlflow.get_run(run.info.run_id).outputs.model_outputs] == [
        model.model_id
    ]
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "auc")) == 1


@pytest.mark.slow
def test_a_bundle_on_s3_is_logged(mlflow, registry, tmp_path):
    with s3_server(tmp_path, "tracked") as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        remote = Registry(parse_path("s3://tracked/models"))
        for file in [*files_under(registry.folder()), registry.path / "_champions.json"]:
            copy_file(file, remote.path / str(file.relative_to(registry.path)))
        mark_pending(remote, registry.champion())
        log_pending(remote)
        assert waiting(remote) == []
    assert_predicts_as(mlflow, *runs_in(mlflow), registry.folder())


@pytest.mark.slow
def test_each_trained_model_is_logged_once_even_if_the_server_was_down(mlflow, project, caplog):
    project.deliver_days(range(3))
    with socket.socket() as down, pytest.MonkeyPatch.context() as patch:
        down.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://user:made-up@127.0.0.1:{down.getsockname()[1]}")
        first = jobs.run(project.config)
    assert first.promoted
    assert "was not logged to MLflow" in caplog.text
    assert "made-up" not in caplog.text

    overrides = ["model.wide=[price]", "gate.max_refusals=1"]
    with pytest.raises(jobs.NeedsAttention, match="refused"):
        jobs.run(jobs.load_config(project.config, overrides))
    files = project.files()
    assert not jobs.run(project.config).trained
    assert project.files() == files
    tags = [run.data.tags for run in runs_in(mlflow)]
    assert [tag["clickcross.model_id"] for tag in tags] == [
        manifest.id for manifest in Registry(project.warehouse / "models").manifests()
    ]
    decisions = [(tag["clickcross.passed"], tag["clickcross.promoted"]) for tag in tags]
    assert decisions == [("true", "true"), ("false", "false")]


@pytest.mark.slow
def test_a_server_that_never_answers_costs_one_time_limit(registry, monkeypatch, caplog):
    monkeypatch.setattr(pending, "BASE_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        for model_id in registry.ids():
            mark_pending(registry, model_id)
        log_pending(registry)
    assert len(caplog.messages) == 1
    assert "took over 1 seconds" in caplog.text
    assert waiting(registry) == registry.ids()


def test_without_the_extra_there_is_one_warning_and_the_models_wait(registry, monkeypatch, caplog):
    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for model_id in [*registry.ids(), "2026-03-07-never-finished"]:
        mark_pending(registry, model_id)
    log_pending(registry)
    assert len(caplog.messages) == 1
    assert "mlflow extra" in caplog.text
    assert waiting(registry) == registry.ids()


def test_without_the_variable_nothing_waits(registry):
    mark_pending(registry, registry.champion())
    assert waiting(registry) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://token@host/a, twice", "at https://***@host/a, twice"),
        ("postgresql://:p@ss/word@host:5432/db", "postgresql://***@host:5432/db"),
        ('{"a": "https://host/a?sig=1&b=2", "b": "c@d"}', '{"a": "https://host/a?***", "b": "c@d"}'),
        ("s3://bucket/day=??/me@home.csv", "s3://bucket/day=??/me@home.csv"),
    ],
)
def test_only_the_secrets_of_urls_are_redacted(text, expected):
    assert redacted(text) == expected
