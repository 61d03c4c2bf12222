"""Each serving comparison, and its lines of the table. The sides take turns, since a machine's speed drifts."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.serving import traffic
from benchmarks.serving.load import Load, encoded
from benchmarks.serving.models import BASELINE, Models
from benchmarks.serving.processes import Server, on_first_core, resident_mb, scorer, server
from benchmarks.serving.traffic import CANDIDATES, Body
from benchmarks.speed.lines import Line, timed

PEER = "FastAPI"
MANY_CONNECTIONS = 16
CHECKED_BODIES = 50
TOLERANCE = 1e-5


@dataclass
class Comparisons:
    """Each public method runs one comparison, and yields its lines."""

    models: Models
    rounds: int
    seconds: float
    requests: int

    def http(self) -> Iterator[Line]:
        models = self._ours | {PEER: self.models.export}
        with on_first_core(), ExitStack() as stack:
            servers = {
                side: stack.enter_context(server(model, self._one_row[0], side == PEER))
                for side, model in models.items()
            }
            _require_equal_answers(servers, self._one_row[:CHECKED_BODIES] + self._rankings[:CHECKED_BODIES])
            for work, bodies, target in (
                (f"{CANDIDATES} candidates", self._rankings, 2),
                ("one row", self._one_row, 1.5),
            ):
                for connections in (1, MANY_CONNECTIONS):
                    loads = self._load_in_turns(servers, bodies, connections)
                    peer = loads.pop(PEER)
                    for side, load in loads.items():
                        name = f"{work}, {connections} connection{'s' * (connections > 1)}, {side}"
                        yield Line(
                            name, _summary(load), f"{PEER}: {_summary(peer)}", load.rate / peer.rate, target
                        )
                        if bodies is self._rankings:
                            yield Line("its p99", _p99(load), f"{PEER}: {_p99(peer)}", peer.p99 / load.p99, 1)

    def in_process(self) -> Iterator[Line]:
        files = {
            "one": self._written("one", self._one_row),
            "many": self._written("many", traffic.many_rows()),
            "rank": self._written("rank", self._rankings),
        }
        sides = {side: (model, None) for side, model in self._ours.items()} | {BASELINE: self._baseline}
        times = {(work, side): [] for work in files for side in sides if (work, side) != ("rank", BASELINE)}
        with on_first_core(), ExitStack() as stack:
            scorers = {
                side: stack.enter_context(scorer(model, self._one_row[0], env))
                for side, (model, env) in sides.items()
            }
            for work, side in times:
                scorers[side].time_calls(files[work], self.seconds / 2)
            for _ in range(self.rounds):
                for (work, side), calls in times.items():
                    calls += scorers[side].time_calls(files[work], self.seconds)
        medians = {key: median(calls) for key, calls in times.items()}
        for work, name in (("one", "1 record"), ("many", f"{CANDIDATES} records")):
            for side in self._ours:
                yield timed(
                    f"`predict`, {name}, {side}", medians[work, side], BASELINE, medians[work, BASELINE], 2
                )
        for side in self._ours:
            name = f"`rank`, {CANDIDATES} candidates, {side}"
            yield timed(name, medians["rank", side], BASELINE, medians["many", BASELINE], None)

    def start(self) -> Iterator[Line]:
        record = self._one_row[0]
        model, env = self._baseline
        sides = {
            "`serve`": partial(server, self.models.export, record),
            "`Scorer`": partial(scorer, self.models.export, record),
            BASELINE: partial(scorer, model, record, env),
        }
        samples = {side: [] for side in sides}
        with on_first_core():
            for _ in range(1 + self.rounds):
                for side, start in sides.items():
                    began = perf_counter()
                    with start() as started:
                        samples[side].append((perf_counter() - began, resident_mb(started.process)))
        # The first round fills the caches of the disk, Python and Numba.
        medians = {side: np.median(rounds[1:], axis=0) for side, rounds in samples.items()}
        peer_seconds, peer_mb = medians.pop(BASELINE)
        for side, (seconds, mb) in medians.items():
            work = f"start to the first answer, {side} of an export"
            yield Line(
                work, f"{seconds:.2f} s", f"{BASELINE}: {peer_seconds:.2f} s", peer_seconds / seconds, 3
            )
            yield Line("its memory", f"{mb:,.0f} MB", f"{BASELINE}: {peer_mb:,.0f} MB", peer_mb / mb, 3)

    def memory(self) -> Iterator[Line]:
        model = self.models.export
        requests = _with_new_ids(self._one_row, self._rankings)
        with on_first_core(), server(model, self._one_row[0]) as running:
            sizes = [resident_mb(running.process)]
            for part in (self.requests // 10, self.requests - self.requests // 10):
                Load(running.port, islice(requests, part), MANY_CONNECTIONS).run()
                sizes.append(resident_mb(running.process))
        summary = "{:,.1f} MB at the start, {:,.1f} after a tenth, {:,.1f} at the end".format(*sizes)
        yield Line(f"memory over {self.requests:,} requests, export", summary, "", None, None)

    def _load_in_turns(
        self, servers: dict[str, Server], bodies: list[Body], connections: int
    ) -> dict[str, Load]:
        requests = list(map(encoded, bodies))
        for running in servers.values():
            Load(running.port, cycle(requests), connections).run(self.seconds / 2)
        loads = {side: Load(running.port, cycle(requests), connections) for side, running in servers.items()}
        for _ in range(self.rounds):
            for load in loads.values():
                load.run(self.seconds)
        return loads

    def _written(self, name: str, bodies: list[Body]) -> Path:
        path = self.models.scratch / f"{name}.json"
        path.write_text(json.dumps(bodies))
        return path

    @property
    def _ours(self) -> dict[str, Path]:
        return {"bundle": self.models.bundle, "export": self.models.export}

    @property
    def _baseline(self) -> tuple[Path, dict[str, str]]:
        return self.models.baseline_bundle, self.models.baseline_env

    @cached_property
    def _one_row(self) -> list[Body]:
        return traffic.one_row()

    @cached_property
    def _rankings(self) -> list[Body]:
        return traffic.rankings()


def _require_equal_answers(servers: dict[str, Server], bodies: list[Body]) -> None:
    for body in bodies:
        expected = servers[PEER].answer(body)["p_click"]
        for side in servers.keys() - {PEER}:
            answer = servers[side].answer(body)["p_click"]
            np.testing.assert_allclose(answer, expected, rtol=0, atol=TOLERANCE, err_msg=side, strict=True)


def _summary(load: Load) -> str:
    return f"{load.rate:,.0f} requests/s, p99 {_p99(load)}"


def _p99(load: Load) -> str:
    return f"{load.p99 * 1000:.2f} ms"


def _with_new_ids(rows: list[Body], rankings: list[Body]) -> Iterator[bytes]:
    """Yields requests without end, one in 200 of them a ranking. Each has a new id, so that a cache would grow."""
    placeholder = "?" * 12
    new_id = {traffic.IDS[0]: placeholder}
    row_requests = cycle([encoded({"rows": [body["rows"][0] | new_id]}) for body in rows])
    ranking_requests = cycle([encoded(body | {"context": body["context"] | new_id}) for body in rankings])
    for number in count(1):
        request = next(row_requests if number % 200 else ranking_requests)
        yield request.replace(placeholder.encode(), b"%012x" % number)
