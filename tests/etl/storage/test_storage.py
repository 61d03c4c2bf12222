"""What gc may delete, damaged files, and faults that pass."""

import errno
import os
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest
import time_machine
from deltalake import DeltaTable
from support import Project, day

from clickcross import jobs
from clickcross.etl.readers.base import explain_read_errors
from clickcross.etl.spark.tasks import run_tasks
from clickcross.jobs import ClickcrossError, InputError, Scorer

pytestmark = pytest.mark.slow

SECTIONS = {"train": {"epochs": 2, "window": "3d"}}
FOREVER = ["--set", "freshness={data: 99999d, champion: 99999d}"]


@pytest.fixture(scope="module")
def established(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("storage"), **SECTIONS).deliver_days(range(2))
    return project, [jobs.run(project.deliver_days([number]).config).model_id for number in (2, 3, 4)]


@pytest.fixture
def project(established, tmp_path):
    """Three champions in a row."""
    shutil.copytree(established[0].folder, tmp_path, symlinks=True, dirs_exist_ok=True)
    return Project(tmp_path, **SECTIONS)


@pytest.fixture
def ids(established):
    return established[1]


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (then := time.time() - days * 86_400, then))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def readers_work(cli):
    commands = [["sql", "SELECT max(slot) FROM features_decoded"], ["report"], ["status"], ["models"]]
    return [cli(*command).exit_code for command in commands] == [0] * len(commands)


def test_gc_deletes_nothing_that_is_in_use_or_not_ours_however_old(project, cli):
    (project.warehouse / f"events/dt={day(0)}/notes.txt").write_text("someone's")
    before = project.files().keys()
    age(project.warehouse, 15)
    jobs.gc(project.config)
    assert project.files().keys() >= before and readers_work(cli)


def test_lost_specs_come_back_from_the_bundles(project, cli):
    specs = {path: path.read_bytes() for path in project.warehouse.glob("vocabulary/*/_encoding.json")}
    for path in specs:
        path.unlink()
    assert len(specs) == 3 and readers_work(cli)
    assert not jobs.run(project.config).trained
    assert {path: path.read_bytes() for path in specs} == specs


def test_an_encoding_that_no_known_spec_fits_is_dropped_and_its_days_built_again(project, cli):
    project.configure(**SECTIONS, crosses={})
    (
        project.warehouse / f"vocabulary/encoding={jobs.features(project.config).encoding}/_encoding.json"
    ).unlink()
    project.configure(**SECTIONS)
    assert jobs.features(project.config).encoded == [*map(day, (2, 3, 4))] and readers_work(cli)


def test_replaced_files_last_the_retention_after_a_checkpoint(project):
    """Delta's checkpoint forgets a file that was replaced over 7 days ago."""
    events = project.warehouse / "events"
    (old,) = events.glob(f"dt={day(0)}/*")
    age(project.warehouse, 60)
    with time_machine.travel(time.time() - 10 * 86_400):
        jobs.ingest(project.deliver_days([0], 1900).config)
    DeltaTable(events).create_checkpoint()
    jobs.gc(jobs.load_config(project.config, ["retention=45d"]))
    properties = DeltaTable(events).metadata().configuration
    assert (
        properties["delta.logRetentionDuration"]
        == properties["delta.deletedFileRetentionDuration"]
        == "interval 45 days"
    )
    for number in (5, 6):
        jobs.run(project.deliver_days([number]).config)
    with time_machine.travel(time.time() + timedelta(3).total_seconds()):
        jobs.gc(project.config)
        assert old.exists()
        jobs.gc(jobs.load_config(project.config, ["retention=2d"]))
    assert not old.exists()


def test_a_damaged_bundle_never_goes_live(project, ids, cli):
    weights = project.warehouse / f"models/{ids[1]}/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"flip")
    assert (result := cli("promote", ids[1])).exit_code == 2 and str(weights) in result.stderr
    assert jobs.rollback(project.config).champion == ids[0]
    jobs.promote(project.config, model=ids[2])
    truncate(project.warehouse / f"models/{ids[0]}/vocabulary.parquet")
    assert (result := cli("rollback")).exit_code == 2 and "vocabulary.parquet is damaged" in result.stderr
    assert Scorer(project.warehouse / "models/champion").manifest.id == ids[2]


@pytest.mark.parametrize("name", ["weights.safetensors", "model.json", "_encoding.json"])
def test_status_finds_a_damaged_champion_and_the_next_run_replaces_it(project, cli, name):
    assert cli("status", "--check", *FOREVER).exit_code == 0
    truncate(project.warehouse / "models/champion" / name)
    assert (result := cli("status", "--check", *FOREVER)).exit_code == 3 and name in result.stderr
    with pytest.raises(InputError, match=f"{name} is damaged.*rollback"):
        Scorer(project.warehouse / "models/champion")
    assert jobs.run(project.config).promoted
    assert cli("status", "--check", *FOREVER).exit_code == cli("gc").exit_code == 0


def test_the_champion_outlives_its_record(project, ids, cli):
    record = project.warehouse / "models/_champions.json"
    record.unlink()
    assert jobs.gc(jobs.load_config(project.config, ["retention=0s"])).models == []
    assert jobs.status(project.config).champion == ids[2]

    record.write_text('{"champ')
    for command in ("run", "gc", "status", "rollback"):
        result = cli(command)
        assert result.exit_code == 2 and str(record) in result.stderr and f"promote {ids[2]}" in result.stderr
    assert cli("promote", ids[2]).exit_code == cli("run").exit_code == 0


@pytest.mark.parametrize(
    ("pattern", "remedy"),
    [
        ("events/_records/*", "backup"),
        (f"events/_deliveries/{day(4)}_{'?' * 16}.json", "backup"),
        ("_warehouse.json", "Replace its text"),
        ("counts/_records/*", "Delete the folder"),
        ("features/_delta_log/*.json", "Delete the folder"),
        (f"counts/dt={day(4)}/*", "Delete the folder"),
    ],
)
def test_a_damaged_file_is_named_with_a_remedy_that_works(project, cli, pattern, remedy):
    path = truncate(max(project.warehouse.glob(pattern)))
    project.deliver_days([5])
    assert (result := cli("run")).exit_code == 2 and str(path) in result.stderr and remedy in result.stderr
    if remedy == "Delete the folder":
        shutil.rmtree(project.warehouse / pattern.partition("/")[0])
        assert jobs.run(project.config).promoted


def test_all_that_a_run_commits_is_flushed(project, monkeypatch):
    before, flushed, fsync = project.files(), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (flushed.add(os.fstat(file).st_ino), fsync(file)))
    assert jobs.run(project.deliver_days([5]).config).promoted
    written = [path for path, written_at in project.files().items() if before.get(path) != written_at]
    assert len(written) > 20
    assert [path for path in written if {path.stat().st_ino, path.parent.stat().st_ino} - flushed] == []


@pytest.mark.parametrize(
    "fault", [TimeoutError(), OSError(errno.EBUSY, "SlowDown"), OSError(errno.ENOSPC, "full")]
)
def test_a_fault_of_the_storage_is_not_blamed_on_the_file(fault):
    with pytest.raises(OSError) as raised, explain_read_errors(Path("log.csv")):
        raise fault
    assert raised.value is fault


def test_spark_retries_a_passing_fault_and_a_lasting_one_exits_1(tmp_path):
    def flaky(path):
        if not path.exists():
            path.touch()
            raise TimeoutError("the store did not answer")
        return path.name

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert run_tasks("Reading", flaky, [tmp_path / "a"]) == ["a"]
    with pytest.raises(ClickcrossError, match="No space left") as raised:
        run_tasks("Writing", full, [1])
    assert raised.value.exit_code == 1
