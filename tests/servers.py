"""`clickcross serve` on loopback, in a process of its own or on a thread, and a client of it."""

import http.client
import json
import os
import subprocess
import threading
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from clusters import running, wait_until
from prometheus_client.parser import text_string_to_metric_families
from support import BIN

from clickcross.serving.server.settings import ServerSettings
from clickcross.serving.server.supervisor import bind
from clickcross.serving.server.worker import Worker


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, port, process=None, log=None):
        self.port, self.process, self.log = port, process, log
        self.headers = {}

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, path, body=None, **headers):
        """A GET, or with a body a POST. A dict is sent as JSON, and an iterator in chunks."""
        headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        with self.connect() as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, headers)
            return answer_on(connection)

    def predict(self, **body):
        answer = self.request("/predict", body)
        assert answer.status == 200, answer.body
        return answer.json

    def metrics(self):
        """For each name, without its prefix, the value under each tuple of labels, sorted by their names."""
        samples = defaultdict(dict)
        for family in text_string_to_metric_families(self.request("/metrics").body.decode()):
            for sample in family.samples:
                labels = tuple(value for _, value in sorted(sample.labels.items()))
                samples[sample.name.removeprefix("clickcross_")][labels] = sample.value
        return samples


def answer_on(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read())


@contextmanager
def server_process(*arguments, env=None, program=BIN / "clickcross"):
    """Yields a client of the command. `client.log` is the file of its stderr."""
    command = [program, "serve", "--port", 0, "--poll-seconds", 0.02, "--json", *arguments]
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        # It is killed in the end, and then cannot remove its own temporary files.
        env = os.environ | {"TMPDIR": folder} | (env or {})
        with running(command, log, stdout=subprocess.PIPE, env=env) as process:
            started = json.loads(process.stdout.readline() or "{}")
            assert "url" in started, log.read_text()
            yield Client(int(started["url"].rpartition(":")[2]), process, log)


@contextmanager
def server_thread(location, **settings):
    """Yields a client of a worker in this process, which has its imports already."""
    settings = ServerSettings(str(location), poll_seconds=0.02, **settings)
    worker = Worker(settings, lambda model_id: None)
    worker.config.timeout_lame_duck = 0
    with bind("127.0.0.1", 0, settings) as listener:
        thread = threading.Thread(target=worker.serve_on, args=[listener])
        thread.start()
        try:
            wait_until(lambda: worker.started)
            yield Client(listener.getsockname()[1])
        finally:
            worker.should_exit = True
            thread.join()
