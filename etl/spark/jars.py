"""Optional JARs for Spark, downloaded once from Maven Central into the user's cache."""

import logging
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.paths import atomically, cache_folder

log = logging.getLogger(__name__)

# Ivy's default resolver chain would also query a second repository.
IVY_SETTINGS = """<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers><ibiblio name="central" m2compatible="true"/></resolvers>
</ivysettings>"""


class Library(NamedTuple):
    """A JVM library that does not ship with pyspark."""

    name: str
    # A class whose presence shows that a JVM has the library.
    java_class: str
    # Maven coordinates: group, name and version.
    artifacts: list[tuple[str, str, str]]
    with_dependencies: bool = False

    @property
    def folder(self) -> Path:
        """The cache folder for the library's JARs."""
        return cache_folder() / "jars" / "-".join(self.artifacts[0][1:])

    def cached(self) -> list[Path]:
        """Returns the JARs that are already in the cache."""
        return sorted(self.folder.glob("*.jar"))

    def fetch(self) -> list[Path]:
        """Returns the JARs, downloading them first if they are not cached.

        Raises:
            ClickcrossError: If Maven Central cannot be reached, or the cache cannot be written.
        """
        if not self.cached():
            log.info("Fetching %s into %s.", self.name, self.folder)
            with tempfile.TemporaryDirectory(prefix="clickcross-") as scratch:
                for artifact in self.artifacts:
                    self._retrieve(artifact, Path(scratch))
                # Another process may have filled the cache first.
                with suppress(OSError), atomically(self.folder) as draft:
                    shutil.move(Path(scratch, "jars"), draft)
        if not self.cached():
            raise self._unavailable("the cache cannot be written")
        return self.cached()

    def _retrieve(self, artifact: tuple[str, str, str], scratch: Path) -> None:
        (scratch / "settings.xml").write_text(IVY_SETTINGS)
        command = [java_program(), "-jar", str(_spark_jar("ivy"))]
        command += ["-settings", "settings.xml", "-cache", "cache"]
        command += ["-dependency", *artifact, "-retrieve", "jars/[artifact]-[revision].[ext]"]
        command += ["-confs", "default"] if self.with_dependencies else ["-notransitive", "-confs", "master"]
        if subprocess.run(command, cwd=scratch, capture_output=True).returncode:
            raise self._unavailable("Maven Central cannot be reached")

    def _unavailable(self, reason: str) -> ClickcrossError:
        coordinates = " and ".join(map(":".join, self.artifacts))
        return ClickcrossError(
            f"This table needs {self.name}, and {reason}. Name your own JARs of {coordinates} in the config, as in "
            f"spark: {{settings: {{spark.jars: 'a.jar,b.jar'}}}}, or put them in {self.folder}."
        )


def delta_library() -> Library:
    """Returns the delta-spark library that matches the installed pyspark."""
    spark_version = ".".join(metadata.version("pyspark").split(".")[:2])
    delta_version = metadata.version("delta-spark")
    # These two are enough. Their dependencies would add 31 more JARs, including an older Hadoop.
    names = (f"delta-spark_{spark_version}_2.13", "delta-storage")
    artifacts = [("io.delta", name, delta_version) for name in names]
    return Library("delta-spark", "io.delta.sql.DeltaSparkSessionExtension", artifacts)


def s3_library() -> Library:
    """Returns the S3 client that matches the Hadoop version in pyspark."""
    version = _spark_jar("hadoop-client-api").stem.rpartition("-")[2]
    artifacts = [("org.apache.hadoop", "hadoop-aws", version)]
    return Library("Hadoop's S3 client (700 MB)", "org.apache.hadoop.fs.s3a.S3AFileSystem", artifacts, True)


def java_program() -> str:
    """Returns the path of the `java` that Spark starts. Raises `InputError` if there is none."""
    home = os.environ.get("JAVA_HOME")
    if (program := shutil.which(Path(home, "bin", "java") if home else "java")) is None:
        where = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise InputError(
            f"Spark needs Java 25, and there is none {where}. "
            "On Debian or Ubuntu: sudo apt-get install openjdk-25-jre-headless"
        )
    return str(program)


def spark_jars() -> Path:
    """Returns the folder of Spark's own JARs."""
    if home := os.environ.get("SPARK_HOME"):
        return Path(home, "jars")
    return Path(str(metadata.distribution("pyspark").locate_file("pyspark/jars")))


def _spark_jar(name: str) -> Path:
    return next(spark_jars().glob(f"{name}-*.jar"))
