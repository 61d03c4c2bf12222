"""The Delta Lake JARs that Spark needs: fetched once into the cache, or supplied by the user."""

import logging
import os
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from clickcross.features.errors import ClickcrossError, InputError
from clickcross.features.files import atomically, cache_folder

log = logging.getLogger(__name__)

# Ivy's default chain asks a second repository too.
IVY_SETTINGS = """<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers><ibiblio name="central" m2compatible="true"/></resolvers>
</ivysettings>"""


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(Path(home, "bin", "java") if home else "java")
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise InputError(
            f"Spark needs Java 17 or later, and there is none {where}. "
            "On Debian or Ubuntu: sudo apt-get install default-jre-headless"
        )
    return str(java)


def delta_jars() -> list[Path]:
    if own := os.environ.get("CLICKCROSS_JARS"):
        if jars := sorted(Path(own).resolve().glob("*.jar")):
            return jars
        raise InputError(f"CLICKCROSS_JARS names {own}, which holds no .jar file.")
    spark = ".".join(metadata.version("pyspark").split(".")[:2])
    version = metadata.version("delta-spark")
    # These two are enough. Their dependencies would add 31 more, an older Hadoop among them.
    return [_cached(name, version) for name in (f"delta-spark_{spark}_2.13", "delta-storage")]


def _cached(artifact: str, version: str) -> Path:
    jar = cache_folder() / "jars" / f"{artifact}-{version}.jar"
    if not jar.exists():
        log.info("Fetching %s, once.", jar.name)
        with atomically(jar) as draft, tempfile.TemporaryDirectory() as scratch:
            shutil.copyfile(_fetch(artifact, version, Path(scratch)), draft)
    return jar


def _fetch(artifact: str, version: str, scratch: Path) -> Path:
    ivy = next(Path(str(metadata.distribution("pyspark").locate_file("pyspark/jars"))).glob("ivy-*.jar"))
    (scratch / "settings.xml").write_text(IVY_SETTINGS)
    command = [find_java(), "-jar", str(ivy), "-settings", "settings.xml", "-cache", "cache", "-notransitive"]
    command += [
        "-dependency",
        "io.delta",
        artifact,
        version,
        "-confs",
        "master",
        "-retrieve",
        "[artifact].[ext]",
    ]
    subprocess.run(command, cwd=scratch, capture_output=True)
    fetched = scratch / f"{artifact}.jar"
    if not fetched.exists():
        raise ClickcrossError(
            f"Could not fetch io.delta:{artifact}:{version} from Maven Central. Without access to it, put "
            "the delta-spark and delta-storage JARs in a folder and name that folder in CLICKCROSS_JARS."
        )
    return fetched
