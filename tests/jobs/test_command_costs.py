"""The work that the commands beside the pipeline avoid: JVMs, imports, and repeated reads."""

import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
from support import CONFIG, Project, logs_of

from clickcross import jobs
from clickcross.etl.spark import tasks
from clickcross.etl.stages import on_driver
from clickcross.jobs.analysis.experiments import compare
from clickcross.jobs.config import schema

SECTIONS = {"model": CONFIG["model"] | {"name": "lr"}, "train": {"epochs": 1}}
USER = logs_of(0)["user_id"].mode().min()


class SparkStarted(Exception):
    pass


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"), **SECTIONS).deliver_days(range(2))
    with tasks.without_spark():
        jobs.run(project.config)
    return project


@pytest.fixture
def small(built, tmp_path, monkeypatch):
    """A copy of the project, in a process where Spark has yet to start."""

    def start():
        raise SparkStarted

    monkeypatch.setattr(on_driver, "is_running", lambda: False)
    monkeypatch.setattr(tasks, "spark_context", start)
    shutil.copytree(built.folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return Project(tmp_path, **SECTIONS)


def imported_by(script, folder):
    script += "\nimport sys; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(lambda config: jobs.forget(config, column="user_id", values=USER).rows, id="forget"),
        pytest.param(lambda config: jobs.importance(config).fields, id="importance"),
    ],
)
def test_spark_starts_only_for_many_rows(command, small, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SparkStarted):
        patch.setattr(on_driver, "MAX_ROWS", len(small.table("events")) - 1)
        command(small.config)
    assert command(small.config)


def test_a_spark_that_runs_already_is_used(small, monkeypatch):
    monkeypatch.setattr(on_driver, "is_running", lambda: True)
    with pytest.raises(SparkStarted):
        jobs.forget(small.config, column="user_id", values=USER)


def test_forgetting_a_value_without_weights_imports_no_torch(small):
    script = "from clickcross import jobs; jobs.forget(column='user_id', values='nobody')"
    assert imported_by(script, small.folder).isdisjoint({"torch", "pyspark"})


def test_importance_and_tune_import_no_triton(tmp_path):
    assert "triton" not in imported_by("from clickcross.jobs import importance, tune", tmp_path)


def test_evaluate_reads_the_config_once(small, monkeypatch):
    paths = []
    read_file = schema.read_file
    monkeypatch.setattr(schema, "read_file", lambda path: paths.append(path) or read_file(path))
    jobs.evaluate(small.folder / "logs", config=small.config)
    assert paths == [small.config]


def test_compare_times_rows_as_a_caller_would_pass_them(small, monkeypatch):
    types = set()
    monkeypatch.setattr(
        compare, "_latency_ms", lambda _, raw: types.update(column.type for column in raw.columns.values())
    )
    jobs.compare(["lr"], small.config)
    assert types == {pa.string()}
