"""The JVM's class-data-sharing archive, which spares each start the parsing and verifying of 10,000 classes.

A JVM that has no archive lists the classes that it loads. When its command ends, a process in the background turns
that list into an archive in the user's cache. A JVM ignores an archive that does not fit its build or its JARs.
"""

import atexit
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from clickcross.common.fingerprint import fingerprint
from clickcross.common.paths import atomically, cache_folder

# Each takes 100 to 200 MB. There is one for each install, and another for its SQL.
KEPT_ARCHIVES = 4
RETRY_SECONDS = 3600
# Without the checksum, a damaged archive crashes the JVM. Its log would call Spark's module options errors.
READ_OPTIONS = "-XX:+VerifySharedSpaces -Xlog:cds=off -Xlog:aot=off"


class ClassArchive:
    """The archive for one Java, one set of JARs and one kind of work.

    Args:
        java: The program that Spark starts.
        jars: Spark's folder of JARs.
        variant: Whatever else decides the class path, the heap, or which classes are loaded.
        scratch: A folder that lasts until this process exits.
    """

    def __init__(self, java: str, jars: Path, variant: object, scratch: Path) -> None:
        self._java = java
        files = [Path(java).resolve(), *jars.glob("*.jar")]
        versions = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        self.path = cache_folder() / "jvm" / f"{fingerprint(versions, variant)}.jsa"
        self._loaded_classes = scratch / "classes.txt"

    def java_options(self) -> str:
        """Returns the options that make a JVM use the archive, or list its classes if there is none yet."""
        if os.access(self.path, os.R_OK):
            return f'"-XX:SharedArchiveFile={self.path}" {READ_OPTIONS}'
        return f'"-XX:DumpLoadedClassList={self._loaded_classes}"'

    def discard_if_refused(self, vm_info: str) -> None:
        """Deletes an archive that the JVM with this `java.vm.info` has refused, so that it is built again."""
        if "sharing" not in vm_info and not self._loaded_classes.exists():
            with suppress(OSError):
                self.path.unlink()

    def build_at_exit(self, options: list[str]) -> None:
        """Arranges for the archive to be built from the running JVM's classes, if that JVM lists them.

        Args:
            options: That JVM's class path and heap size, which an archive must agree with.
        """
        if self._loaded_classes.exists():
            atexit.register(self.start_build, options)

    def start_build(self, options: list[str]) -> subprocess.Popen[bytes] | None:
        """Starts the build, unless one is done or has begun in the last hour, or the cache cannot be written."""
        class_list = self.path.with_suffix(".classes")
        with suppress(OSError):
            # Another process may have finished it while this one ran.
            if self.path.exists():
                return None
            class_list.parent.mkdir(parents=True, exist_ok=True)
            if class_list.exists() and time.time() - class_list.stat().st_mtime > RETRY_SECONDS:
                class_list.unlink()
                for draft in self.path.parent.glob(f".*{self.path.name}"):
                    draft.unlink()
            # Only one process can create the list. It stays if the build fails, so that the next runs do not retry.
            with class_list.open("xb") as file:
                # The JVM may be in the middle of a line.
                file.write(self._loaded_classes.read_bytes().rpartition(b"\n")[0] + b"\n")
            command = [sys.executable, "-P", "-m", __name__, str(self.path), self._java, *options]
            null = subprocess.DEVNULL
            return subprocess.Popen(
                command, stdin=null, stdout=null, stderr=null, cwd=class_list.parent, start_new_session=True
            )
        return None


def _build(archive: Path, java: list[str]) -> None:
    class_list = archive.with_suffix(".classes")
    with atomically(archive) as draft:
        options = ["-Xshare:dump", f"-XX:SharedClassListFile={class_list}", f"-XX:SharedArchiveFile={draft}"]
        subprocess.run([*java, *options], check=True)
    class_list.unlink()
    # A JVM that has mapped a file keeps it, so none is disturbed.
    archives = sorted(archive.parent.glob("[!.]*.jsa"), key=lambda file: -file.stat().st_mtime)
    for file in archives[KEPT_ARCHIVES:]:
        file.unlink(missing_ok=True)


if __name__ == "__main__":
    os.nice(19)
    _build(Path(sys.argv[1]), sys.argv[2:])
