"""The JVM's class archive in the user's cache."""

import shlex
import subprocess

import pytest

from clickcross.etl.spark.class_archive import ClassArchive
from clickcross.etl.spark.jars import java_program


@pytest.fixture
def archive_for(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    (tmp_path / "spark.jar").write_text("1")
    (tmp_path / "classes.txt").write_text("java/lang/Object\njava/util/Hash")
    return lambda java: ClassArchive(java, tmp_path, "tasks", tmp_path)


@pytest.mark.slow
def test_one_process_builds_it_java_takes_it_and_an_upgrade_needs_another(archive_for, tmp_path):
    archive = archive_for(java := java_program())
    assert "DumpLoadedClassList" in archive.java_options()
    build = archive.start_build([])
    assert archive_for(java).start_build([]) is None
    assert build.wait() == 0
    assert list(archive.path.parent.iterdir()) == [archive.path]
    assert shlex.split(archive.java_options())[0] == f"-XX:SharedArchiveFile={archive.path}"
    subprocess.run([java, "-Xshare:on", *shlex.split(archive.java_options()), "-version"], check=True)
    (tmp_path / "spark.jar").write_text("20")
    assert "DumpLoadedClassList" in archive_for(java).java_options()


@pytest.mark.slow
def test_a_damaged_archive_stops_no_jvm_and_is_discarded(archive_for, tmp_path):
    archive = archive_for(java := java_program())
    archive.start_build([]).wait()
    (tmp_path / "classes.txt").unlink()

    def start():
        command = [java, *shlex.split(archive.java_options()), "-version"]
        archive.discard_if_refused(subprocess.run(command, check=True, capture_output=True, text=True).stderr)

    start()
    content = archive.path.read_bytes()
    archive.path.unlink()
    archive.path.write_bytes(content[:100_000] + bytes(500_000) + content[600_000:])
    start()
    assert not archive.path.exists()


def test_a_failed_build_leaves_no_archive_and_is_not_repeated_at_once(archive_for):
    archive = archive_for("/bin/false")
    assert archive.start_build([]).wait() != 0
    assert not list(archive.path.parent.glob("*.jsa"))
    assert archive.start_build([]) is None


def test_a_cache_that_cannot_be_written_is_no_error(archive_for, tmp_path):
    (tmp_path / "a cache").touch()
    assert archive_for("/bin/false").start_build([]) is None
