"""The command line, where no command starts Spark."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from support import CONFIG, clickcross, logs_of

from clickcross import jobs

INIT = ["init", "logs", "--force", "--label", "clicked"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "-c", "absent.yaml"], "no config file absent.yaml"),
        (["run", "--set", "source.path=nowhere/*.csv"], "no log file at"),
        (["run", "--set", "source.label=click"], "no column 'click'"),
        (["run", "--set", "features.slots.type=id"], "Did you mean 'slot'?"),
        (["run", "--set", "features.clicked.type=id"], "cannot be a feature"),
        (["run", "--set", "train.batchsize=5"], "train: unknown key 'batchsize'. Did you mean 'batch_size'?"),
        (
            ["run", "--set", "features.age.min_cuont=5"],
            "features.age: unknown key 'min_cuont'. Did you mean 'min_count'?",
        ),
        (["run", "--set", "features.age.type=buckets"], "Did you mean 'bucket'?"),
        (["run", "--set", "crosses.x.of=[age, slots]"], "'slots', which is not a feature"),
        (["run", "--set", "train.epochs=0"], "train.epochs: it should be greater than 0, not 0."),
        (["run", "--set", "source.timezone=Asia/Shangai"], "Did you mean 'Asia/Shanghai'?"),
        (["run", "--set", "format=99"], "format version 99"),
        (["run", "--set", "epochs"], "key=value"),
        (["run", "--model", "widedeep"], "Did you mean 'wide_deep'?"),
        (["run", "--date", "yesterday"], "YYYY-MM-DD"),
        (["train"], "clickcross ingest"),
        (["score", "logs/a.csv", "--out", "out.csv"], "no champion"),
        (["init", "absent.csv", "--label", "x", "--force"], "no log file at"),
        (["init", "logs", "--label", "clicked"], "exists already"),
        (["init", "logs", "--force", "--label", "slot"], "label is not binary"),
        ([*INIT, "--exclude", "age,prize"], "Did you mean 'price'?"),
        ([*INIT, "--time", "slot"], "do not read as dates"),
    ],
)
def test_bad_input_exits_2_with_one_message(project, cli, arguments, cause):
    project.deliver("a.csv", logs_of(0, 100))
    result = cli(*arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("source: [", "not valid YAML"),
        ("a: 1\na: 2", "line 2: not valid YAML: 'a' appears twice"),
        ("", "is not a config"),
    ],
)
def test_a_broken_config_file_is_explained(project, cli, text, cause):
    project.config.write_text(text)
    result = cli("run", "--json")
    assert result.exit_code == json.loads(result.stdout)["exit_code"] == 2
    assert cause in result.stderr


def test_missing_java_names_the_command_that_installs_it(project):
    project.deliver_days([0], 100)
    done = clickcross("ingest", cwd=project.folder, env={"JAVA_HOME": "/nowhere"})
    assert done.returncode == 2 and "apt-get install" in done.stderr


def test_help_imports_nothing_heavy():
    script = "import sys, clickcross.jobs.cli; print({'numpy', 'pydantic', 'torch', 'pyspark'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "set()\n"


def test_init_tells_ids_from_quantities_and_leaves_out_what_cannot_help(project, cli):
    rng = np.random.default_rng(0)
    logs = logs_of(0, 5000)
    unusual = {
        "serial": np.arange(5000),
        "constant": pl.lit("x"),
        "no": rng.lognormal(3, 1.5, 5000).astype(int),
        "publisher: 网站 #1": rng.integers(10**6, 10**6 + 800, 5000),
        "click_time": pl.when(pl.col("clicked") == 1).then("time"),
        "dwell": logs["clicked"] * rng.exponential(30, 5000) + rng.exponential(1, 5000),
    }
    project.deliver("a.csv", logs.with_columns(**unusual))
    result = json.loads(cli(*INIT, "--time", "TIME", "--exclude", "country", "--json").stdout)
    kinds = {name: feature["type"] for name, feature in CONFIG["features"].items()}
    result["features"] = {name: feature["type"] for name, feature in result["features"].items()}
    assert result["features"] == kinds | {"no": "bucket", "publisher: 网站 #1": "id"}
    assert set(result["left_out"]) == {"country", "serial", "constant", "click_time", "dwell"}
    config = jobs.load_config(project.config)
    assert {name: feature.type for name, feature in config.features.items()} == result["features"]


def test_the_demo_stays_out_of_a_real_project(project, cli):
    before = project.config.read_text()
    assert cli("demo", ".").exit_code == 2
    assert project.config.read_text() == before
