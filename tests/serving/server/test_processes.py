"""The command, as processes: promotions under load, signals, workers, and what stops it from starting."""

import json
import re
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from bundles import damage, stored_registry, variant
from clusters import is_listening, wait_until
from servers import answer_on, server_process
from support import listening_addresses, logs_of

from clickcross import jobs
from clickcross.jobs import Scorer
from clickcross.jobs.scoring import serve

pytestmark = pytest.mark.slow

ROWS = logs_of(9, 100).drop("time").with_columns(time=1773300000).to_dicts()


@contextmanager
def constant_load(server):
    """Yields the answers so far, each with its rows' slice. Leaving the block raises for any request that failed."""
    stop = threading.Event()
    answers = []

    def call(rows):
        with server.connect() as connection:
            while not stop.wait(0.002):
                connection.request("POST", "/predict", json.dumps({"rows": ROWS[rows]}), server.headers)
                answer = answer_on(connection)
                assert answer.status == 200, answer.body
                answers.append((rows, answer.json))

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call, rows) for rows in (slice(0, 1), slice(1, 3), slice(0, 100))]
        try:
            yield answers
        finally:
            stop.set()
            for caller in callers:
                caller.result()


def stop_during_a_request(server):
    """Sends SIGTERM while half of a body has been sent, and the rest once the port is closed."""
    body = json.dumps({"rows": ROWS}).encode()
    with server.connect() as connection:
        connection.request("POST", "/predict", body[:100], server.headers | {"Content-Length": len(body)})
        server.process.terminate()
        wait_until(lambda: server.request("/health/ready").status == 503, 10)
        wait_until(lambda: not is_listening(server.port), 10)
        connection.send(body[100:])
        assert len(answer_on(connection).json["p_click"]) == len(ROWS)
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log.read_text()


def test_no_request_fails_through_promotions_a_rollback_a_damaged_bundle_and_gc(tmp_path):
    project, registry = stored_registry(tmp_path)
    first = registry.folder()
    *promoted, damaged = (variant(first, number) for number in range(1, 22))
    expected = {folder.name: Scorer(folder).predict(ROWS) for folder in (first, *promoted)}
    with server_process("-c", project.config) as server:
        assert listening_addresses(psutil.Process(server.process.pid)) == {"127.0.0.1"}
        with constant_load(server) as answers:

            def await_answer_of(folder):
                seen = len(answers)
                wait_until(lambda: any(answer["model"] == folder.name for _, answer in answers[seen:]), 30)

            await_answer_of(first)
            for folder in promoted:
                registry.promote(folder.name)
                await_answer_of(folder)
            jobs.rollback(project.config)
            await_answer_of(promoted[-2])

            # `promote` refuses a damaged bundle, so it is damaged afterwards, while the server is paused.
            server.process.send_signal(signal.SIGSTOP)
            registry.promote(damaged.name)
            damage(damaged / "weights.safetensors")
            server.process.send_signal(signal.SIGCONT)
            wait_until(lambda: server.metrics()["reload_failures_total"] == {(): 1}, 30)
            assert server.metrics()["model_is_current"] == {("0",): 0}

            deleted = jobs.gc(jobs.load_config(project.config, ["retention.replaced=0h"])).models
            assert len(deleted) > 18
            shutil.rmtree(promoted[-2])
            await_answer_of(promoted[-2])
        assert server.metrics()["reloads_total"] == {(): 21}
        assert server.log.read_text().count("does not load") == 1
        stop_during_a_request(server)
    assert {answer["model"] for _, answer in answers} == set(expected)
    for rows, answer in answers:
        assert abs(expected[answer["model"]][rows] - answer["p_click"]).max() < 1e-6


def test_workers_serve_an_export_lightly_and_outlive_one_another(tmp_path):
    bundle = stored_registry(tmp_path)[1].folder()
    export = tmp_path / "export"
    (tmp_path / "token").write_text("secret\n")
    arguments = ["--model", export, "--workers", 2, "--token-file", tmp_path / "token"]
    with server_process(*arguments) as server:
        assert server.request("/metrics").status == 401
        server.headers = {"Authorization": "Bearer secret"}
        supervisor = psutil.Process(server.process.pid)

        def workers():
            return [child for child in supervisor.children() if "spawn_main" in " ".join(child.cmdline())]

        # With one paused, the other must answer.
        for paused in workers():
            paused.suspend()
            assert server.predict(rows=ROWS)["p_click"] == pytest.approx(
                Scorer(bundle).predict(ROWS), abs=1e-5
            )
            metrics = server.metrics()
            paused.resume()
        assert metrics["rows_total"] == {(): 200} and len(metrics["model_info"]) == 2
        for process in (supervisor, *workers()):
            libraries = " ".join(mapping.path for mapping in process.memory_maps())
            assert not re.findall("/(torch|polars|deltalake|duckdb)", libraries)

        killed, survivor = workers()
        killed.kill()
        killed.wait(30)
        survivor.suspend()
        server.predict(rows=ROWS)
        assert server.metrics()["rows_total"] == {(): 300}
        survivor.resume()
        last = workers()
        stop_during_a_request(server)
        assert not any(worker.is_running() for worker in last)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no champion model"),
        (["--model", "warehouse/models/champion"], "no champion model"),
        (["--model", "2026-01-01-lr-0"], "no model '2026-01-01-lr-0'"),
        (["--model", "logs"], "not a model bundle"),
        (["--model", "logs", "--workers", 2], "not a model bundle"),
        (["--host", "0.0.0.0"], "needs a token"),
        (["--token-file", "empty"], "not empty"),
        (["--max-rows", 0], "--max-rows must be above 0"),
    ],
)
def test_a_server_that_cannot_start_says_why_in_one_line(project, cli, arguments, cause):
    (project.folder / "empty").touch()
    result = cli("serve", "--port", 0, *arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert cause in result.stderr


def test_a_port_in_use_and_a_missing_extra_are_named(project, cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = cli("serve", "--port", port)
    assert refused.stderr == f"error: Cannot listen on 127.0.0.1, port {port}: Address already in use.\n"
    monkeypatch.setattr(serve, "find_spec", lambda name: name != "uvloop")
    assert "pip install '.[serve]'" in cli("serve").stderr
