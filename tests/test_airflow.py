import pytest
from support import BIN, CHECKOUT, clickcross, day

from clickcross.train.bundle import Manifest


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    env = {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(CHECKOUT / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }

    def run(*arguments, **more):
        return clickcross(*arguments, cwd=home, env=env | more, program=BIN / "airflow")

    assert run("db", "migrate").returncode == 0
    return run


def test_the_dag_ingests_builds_features_and_trains(airflow, project):
    project.deliver_days(range(2))
    done = airflow("dags", "test", "clickcross_daily", CLICKCROSS_CONFIG=str(project.config))
    assert done.returncode == 0, done.stdout[-4000:]
    assert list(Manifest.load(project.warehouse / "models/champion").days) == [day(0), day(1)]


def test_bad_input_fails_the_dag_with_its_cause_and_no_retry(airflow, project):
    done = airflow("dags", "test", "clickcross_daily", CLICKCROSS_CONFIG=str(project.config))
    assert done.returncode != 0
    assert "There is no log file" in done.stdout and "up_for_retry" not in done.stdout
