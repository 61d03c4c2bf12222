"""Finds or starts Spark: the caller's session, spark-submit's, one on a cluster, or an embedded one."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from clickcross.common import progress
from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.resources import cpu_count, memory_bytes
from clickcross.common.settings import Settings
from clickcross.etl.spark.class_archive import ClassArchive
from clickcross.etl.spark.jars import Library, delta_library, java_program, spark_jars

if TYPE_CHECKING:
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import SparkSession

DEFAULT_SETTINGS = {
    "spark.app.name": "clickcross",
    "spark.ui.showConsoleProgress": "false",
    "spark.python.daemon.module": "clickcross.etl.spark.daemon",
}
EMBEDDED_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.sql.catalogImplementation": "in-memory",
    "spark.sql.shuffle.partitions": "8",
    # A GiB for each core and one more, but no more than half of the memory: the tasks work outside the JVM.
    "spark.driver.memory": f"{max(512, min((1 + cpu_count()) << 10, memory_bytes() // 2 >> 20))}m",
}
JAVA_OPTIONS = "-XX:+UseParallelGC -Xms128m -Dderby.stream.error.field=java.lang.System.err"
# A JVM that only schedules tasks has no hot loops, and the optimizing compiler would double its CPU time.
SCHEDULER_OPTIONS = "-XX:TieredStopAtLevel=1"
CLASS_PATH_VARIABLES = ("SPARK_CONF_DIR", "HADOOP_CONF_DIR", "YARN_CONF_DIR", "SPARK_DIST_CLASSPATH")
# A Unix socket's path holds about 100 bytes, of which Spark's file names take 43.
MAX_SOCKET_FOLDER_BYTES = 56
TASK_BYTES = 1 << 30


class SparkSettings(Settings):
    """The config's `spark` section."""

    master: str = "local[*]"
    settings: dict[str, str] = Field(default_factory=dict)

    @field_validator("master")
    @classmethod
    def _check_master(cls, master: str) -> str:
        if not re.fullmatch(r"local(\[(\*|\d+)(, ?\d+)?\])?|spark://.+:\d+|yarn|k8s://.+", master):
            raise ValueError(
                f"it should be local[*], local[N], spark://HOST:PORT, yarn or k8s://URL, not {master!r}."
            )
        return master

    @field_validator("settings", mode="before")
    @classmethod
    def _flatten(cls, settings: Any) -> Any:
        """Rejoins dotted names, which `--set` splits into nested sections."""
        flat: dict[str, Any] = {}
        for name, value in settings.items() if isinstance(settings, dict) else ():
            if isinstance(value, dict):
                flat |= cls._flatten({f"{name}.{key}": nested for key, nested in value.items()})
            elif not name.startswith("spark.") or name == "spark.master":
                raise ValueError(
                    f"{name!r} is not a setting: they begin with spark., and the master has its own key."
                )
            else:
                flat[name] = str(value).lower() if isinstance(value, bool) else value
        return flat if isinstance(settings, dict) else settings


_requested: ContextVar[SparkSettings | SparkSession | None] = ContextVar("spark")
# The context that this process started, if any, with its settings.
_started: dict[SparkContext, SparkSettings] = {}
# The libraries that source tables have needed so far.
_required_libraries: list[Library] = []


@contextmanager
def use_spark(requested: SparkSettings | SparkSession | None) -> Iterator[None]:
    """Selects the session, or the settings, that `session` uses inside the block. Starts nothing.

    Args:
        requested: The caller's session, settings for a new one, or None for whichever session exists.

    Raises:
        InputError: If `requested` is a Spark Connect session.
    """
    if requested and not isinstance(requested, SparkSettings) and not hasattr(requested, "sparkContext"):
        raise InputError(
            "`spark` must be a classic SparkSession. One of Spark Connect cannot run these tasks."
        )
    token = _requested.set(requested)
    try:
        yield
    finally:
        _requested.reset(token)


def spark_context(runs_sql: bool = False) -> SparkContext:
    """Returns the Spark context, starting it on first use. It runs tasks, and starts sooner than a session.

    The context is kept, because Spark allows one per process and starting it takes seconds.

    Args:
        runs_sql: Whether a JVM that has yet to start will compute in SQL, rather than only schedule tasks.

    Raises:
        InputError: If this process has already started Spark with different settings.
    """
    from pyspark import SparkContext

    requested = _requested.get(None) or next(iter(_started.values()), SparkSettings())
    if not isinstance(requested, SparkSettings):
        return requested.sparkContext
    if (context := SparkContext._active_spark_context) is None:
        _started.clear()
        context = _start(requested, runs_sql)
        _started[context] = requested
        if "PYSPARK_GATEWAY_PORT" in os.environ:
            # A submitted script may go on to use the active session.
            _session_of(context)
    if _started.get(context, requested) != requested:
        raise InputError(
            "Spark runs in this process under another `spark` section. Use a new process for this config."
        )
    return context


def is_running() -> bool:
    """Returns whether this process has a Spark context, be it the caller's or its own. Imports nothing."""
    return "pyspark" in sys.modules and sys.modules["pyspark"].SparkContext._active_spark_context is not None


def session() -> SparkSession:
    """Returns the SQL session of `spark_context`, whose errors it shares."""
    from pyspark.sql import SparkSession

    requested = _requested.get(None)
    if requested and not isinstance(requested, SparkSettings):
        return requested
    context = spark_context(runs_sql=True)
    return _session_of(context) if context in _started else SparkSession.builder.getOrCreate()


@cache
def _session_of(context: SparkContext) -> SparkSession:
    from pyspark.sql import SparkSession

    return SparkSession(context)


def started_by_clickcross(spark: SparkSession) -> bool:
    """Returns whether clickcross started the session, rather than the caller."""
    return spark.sparkContext in _started and spark is _session_of(spark.sparkContext)


def require_library(library: Library) -> None:
    """Makes sure that the JVM has a library.

    A JVM's class path is fixed, so one that clickcross started without the library is restarted.

    Raises:
        InputError: If the library is missing from a JVM that cannot be restarted.
    """
    from pyspark import SparkContext

    spark = session()
    loader = spark._jvm.org.apache.spark.util.Utils.getContextOrSparkClassLoader()  # type: ignore[union-attr]
    if loader.getResource(library.java_class.replace(".", "/") + ".class"):
        return
    if (
        not started_by_clickcross(spark)
        or "PYSPARK_GATEWAY_PORT" in os.environ
        or library in _required_libraries
    ):
        packages = ",".join(map(":".join, library.artifacts[:1]))
        raise InputError(
            f"This table needs {library.name}, which the session lacks: add --packages {packages}."
        )
    library.fetch()
    _required_libraries.append(library)
    settings = _started.pop(spark.sparkContext)
    gateway = SparkContext._gateway
    assert gateway
    spark.stop()
    gateway.shutdown()
    gateway.proc.stdin.close()
    gateway.proc.wait()
    SparkContext._gateway = SparkContext._jvm = None
    _started[_start(settings, runs_sql=True)] = settings


def _with_jars(settings: dict[str, str], is_local: bool) -> dict[str, str]:
    """Returns the settings with the cached JARs of the required libraries added."""
    libraries = list(_required_libraries)
    if is_local and not settings.keys() & {"spark.jars", "spark.jars.packages"}:
        # This may save a restart, and costs a local JVM nothing until it is used.
        libraries.append(delta_library())
    jars = dict.fromkeys(str(jar) for library in libraries for jar in library.cached())
    if not jars:
        return settings
    key, separator = ("spark.driver.extraClassPath", os.pathsep) if is_local else ("spark.jars", ",")
    return settings | {key: separator.join(filter(None, [settings.get(key), *jars]))}


def _start(requested: SparkSettings, runs_sql: bool) -> SparkContext:
    from pyspark import SparkConf, SparkContext

    progress.report("Starting Spark", 0, 1)

    if "PYSPARK_GATEWAY_PORT" in os.environ:
        # spark-submit started the JVM. Its master and settings take precedence.
        SparkContext._ensure_initialized()
        conf = SparkConf()
        gateway = SparkContext._gateway
        for name, value in (DEFAULT_SETTINGS | requested.settings).items():
            conf.setIfMissing(name, value)
    else:
        is_local = requested.master.partition("[")[0] == "local"
        if is_local:
            os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
        os.environ.setdefault(
            "PYSPARK_PYTHON", requested.settings.get("spark.pyspark.python", sys.executable)
        )
        scratch = Path(tempfile.mkdtemp(prefix="clickcross-spark-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        embedded = EMBEDDED_SETTINGS | _scratch_settings(scratch) if is_local else {}
        settings = _with_jars(DEFAULT_SETTINGS | embedded | requested.settings, is_local)
        conf = SparkConf(loadDefaults=False)
        conf.setMaster(_with_retries(requested.master)).setAll(list(settings.items()))
        gateway = SparkContext._gateway or _launch_jvm(conf, scratch, is_local, runs_sql)
    with explain_spark_errors(f"Starting Spark on {conf.get('spark.master')}"):
        context = SparkContext(conf=conf, gateway=gateway)
    progress.report("Starting Spark", 1, 1)
    return context


def _scratch_settings(scratch: Path) -> dict[str, str]:
    """Returns the settings that keep an embedded session's files in a folder that only this user can enter."""
    settings = {"spark.local.dir": str(scratch), "spark.sql.warehouse.dir": str(scratch / "catalog")}
    if len(os.fsencode(scratch)) <= MAX_SOCKET_FOLDER_BYTES:
        # Python's tasks answer sooner over these than over TCP.
        settings["spark.python.unix.domain.socket.enabled"] = "true"
        settings["spark.python.unix.domain.socket.dir"] = str(scratch)
    return settings


def _with_retries(master: str) -> str:
    """Returns the master URL with four attempts per task, as on a cluster. The local default is one."""
    local = re.fullmatch(r"local(?:\[(\*|\d+)\])?", master)
    if not local:
        return master
    # For *, a task for each core, as far as the memory has room for their Python workers.
    tasks = max(1, min(cpu_count(), memory_bytes() // TASK_BYTES)) if local[1] == "*" else local[1] or 1
    return f"local[{tasks},4]"


def _launch_jvm(conf: SparkConf, scratch: Path, is_local: bool, runs_sql: bool) -> Any:
    """Starts the JVM with its output in a file, and returns its gateway. Errors still arrive as exceptions."""
    from pyspark.errors import PySparkRuntimeError
    from pyspark.java_gateway import launch_gateway

    class_paths = [conf.get("spark.driver.extraClassPath"), *map(os.environ.get, CLASS_PATH_VARIABLES)]
    heap = conf.get("spark.driver.memory")
    archive = ClassArchive(java_program(), spark_jars(), (class_paths, heap, runs_sql), scratch)
    if is_local:
        options = [JAVA_OPTIONS, archive.java_options(), *([] if runs_sql else [SCHEDULER_OPTIONS])]
        conf.setIfMissing("spark.driver.extraJavaOptions", " ".join(options))
    log = scratch / "jvm.log"
    with log.open("wb") as file:
        try:
            gateway = launch_gateway(conf, {"stdout": file, "stderr": file})
        except PySparkRuntimeError:
            output = log.read_text(errors="replace")[-1500:]
            raise ClickcrossError(f"Spark, which needs Java 25, did not start:\n{output}") from None
    java_property = gateway.jvm.System.getProperty
    if conf.get("spark.driver.extraJavaOptions", "").startswith(JAVA_OPTIONS):
        archive.discard_if_refused(java_property("java.vm.info"))
    archive.build_at_exit([f"-Xmx{heap}", "-cp", java_property("java.class.path")])
    return gateway


@contextmanager
def explain_spark_errors(title: str) -> Iterator[None]:
    """Turns a Spark failure into a `ClickcrossError` that names its root cause."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        causes = re.findall(r"^(?:Caused by: |: )?[\w.$]+(?:Error|Exception): (.*)", str(error), re.MULTILINE)
        cause = causes[-1] if causes else str(error).partition(" SQLSTATE")[0]
        message = f"{title} failed in Spark: {cause}"
        if "stopped SparkContext" in str(error):
            message += " Is the master running, and can it reach this machine?"
        raise ClickcrossError(message) from error
