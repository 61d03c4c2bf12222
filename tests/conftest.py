import gc
import os
from pathlib import Path

import pytest
import torch
from support import CHECKOUT, JAVA_OPTIONS, Project
from typer.testing import CliRunner

from clickcross import jobs
from clickcross.etl.spark.jars import delta_library
from clickcross.etl.spark.table_sessions import delta_session
from clickcross.etl.spark.tasks import without_spark
from clickcross.jobs.cli.app import app

# Each worker takes a whole file at a time. These start first, so that the workers end together.
LONGEST_FILES = [
    "airflow",
    "real_logs",
    "faults",
    "cluster",
    "install",
    "hosts",
    "every_model",
    "simulation",
    "tutorial",
]


def pytest_configure(config):
    # Before the shared JVM starts, which would otherwise have to start again.
    if config.option.markexpr != "not slow":
        delta_library().fetch()
    os.environ.setdefault("JAVA_TOOL_OPTIONS", JAVA_OPTIONS)
    # Some tests import ONNX Runtime themselves.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Spare threads would only compete for the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Triton reads this when it is imported, which may be before tests/gpu is collected.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    # Or every test's model would go to the developer's own server.
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    # Otherwise every full collection of garbage would go through all that is imported by now.
    gc.freeze()


def pytest_unconfigure():
    # Triton would report its frozen types as leaks.
    gc.unfreeze()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def without_jvm():
    """Runs Spark's tasks in this process."""
    with without_spark():
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A project after one run over three days, with the run's result. Tests only read it."""
    project = Project(tmp_path_factory.mktemp("trained")).deliver_days(range(3))
    return project, jobs.run(project.config, model="wide_deep")


@pytest.fixture(scope="session")
def delta_spark():
    """A session with delta-spark, in the JVM that the pipeline uses."""
    session = delta_session()
    session.conf.set("spark.sql.session.timeZone", "UTC")
    return session


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command line in this process, which shares its Spark session."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="session")
def real_logs():
    folder = Path(os.environ.get("CLICKCROSS_REAL_LOGS", CHECKOUT.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("there is no folder of real logs; CLICKCROSS_REAL_LOGS names one")
    return folder.resolve()
