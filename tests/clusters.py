"""Real servers on loopback: S3, and a standalone Spark master with two workers."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import s3fs
from support import BIN, CHECKOUT, JAVA_OPTIONS


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, log, **options):
    with log.open("wb") as file:
        options = {"stdout": file, "stderr": file} | options
        with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def self_signed(folder):
    """Returns moto's options for HTTPS on loopback. The second is its certificate."""
    key, certificate = folder / "s3.key", folder / "s3.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
    options = ["-addext", "basicConstraints=critical,CA:FALSE", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return ["-c", certificate, "-k", key]


@contextmanager
def s3_server(folder, bucket, https=False):
    """Yields the variables that lead to it, and to nothing else. It logs each request in s3.log."""
    port, tls = free_port(), self_signed(folder) if https else []
    url, bundle = f"{'https' if https else 'http'}://127.0.0.1:{port}", str(tls[1]) if https else None
    variables = {
        **({"AWS_ENDPOINT_URL_S3": url, "AWS_CA_BUNDLE": bundle} if https else {"AWS_ENDPOINT_URL": url}),
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-tests",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with running(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, *tls], folder / "s3.log"
    ):
        wait_until(lambda: is_listening(port))
        options = {"key": "tests", "secret": "tests", "client_kwargs": {"verify": bundle}}
        s3fs.S3FileSystem(endpoint_url=url, **options).mkdir(bucket)
        # A cached client would still lead to an earlier server's port.
        s3fs.S3FileSystem.clear_instance_cache()
        yield variables


@contextmanager
def spark_cluster(folder):
    """Yields the master's URL. The workers know nothing of S3: they learn it from the driver."""
    port, deploy = free_port(), "org.apache.spark.deploy"
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(folder),
        "SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false",
        "JAVA_TOOL_OPTIONS": f"{JAVA_OPTIONS} -XX:+UseSerialGC",
        "AWS_EC2_METADATA_DISABLED": "true",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT / "tests")])),
        "PYSPARK_PYTHON": sys.executable,
        "PYSPARK_DRIVER_PYTHON": sys.executable,
    }
    url, local = f"spark://127.0.0.1:{port}", ["--host", "127.0.0.1", "--webui-port", 0]
    with ExitStack() as stack:
        master = [BIN / "spark-class", f"{deploy}.master.Master", *local, "--port", port]
        stack.enter_context(running(master, folder / "master.log", env=env))
        wait_until(lambda: is_listening(port))
        # Two addresses, since Spark runs a speculative attempt only on another host.
        for name, host in (("a", "127.0.0.1"), ("b", "127.0.0.2")):
            size = ["--cores", 1, "--memory", "1g", "--work-dir", folder / name]
            worker = [BIN / "spark-class", f"{deploy}.worker.Worker", "--host", host, *local[2:], *size, url]
            stack.enter_context(running(worker, folder / f"{name}.log", env=env | {"SPARK_LOCAL_IP": host}))
        wait_until(lambda: (folder / "master.log").read_text().count("Registering worker") == 2)
        yield url
