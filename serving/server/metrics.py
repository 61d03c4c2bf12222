"""Prometheus metrics. A request only adds to plain numbers, and the workers share theirs through small files."""

import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec

from clickcross.serving.drift.report import DriftReport
from clickcross.serving.server.follower import Follower
from clickcross.serving.server.messages import STATUSES, Response

ENDPOINTS = ("predict", "infer")
LATENCY_BOUNDS = (*(digit / 10**power for power in (4, 3, 2, 1, 0) for digit in (1, 2.5, 5)), 10.0)
COUNTERS = {
    "rows": "Rows that got a score.",
    "bad_rows": "Rows that got an error in place of a score.",
    "reloads": "Switches to a new model, or to new history values, summed over the workers.",
    "reload_failures": "Changes that could not be loaded, summed over the workers.",
}
GAUGES = {
    "model_info": "The model that serves.",
    "model_age_seconds": "The time since that model was trained.",
    "model_is_current": "0 while the model that should serve cannot be loaded.",
    "requests_in_flight": "Requests that are being decoded or scored, or wait for that.",
    "history_days_behind": "By how many days the history values are behind.",
    "history_is_stale": "1 if that is more than a daily run explains.",
    "feature_share": "The share of a feature's recent values that are unseen, missing or unreadable.",
    "feature_expected_share": "The same share in healthy traffic.",
    "feature_drift": "The share of a feature's values that have moved since training.",
    "feature_flagged": "1 if a feature has drifted past the threshold.",
}


class Counts(msgspec.Struct):
    """What a worker has done. Its replacement carries on from these, so that no counter falls."""

    rows: int = 0
    bad_rows: int = 0
    reloads: int = 0
    reload_failures: int = 0
    errors: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    # For each endpoint, the requests in each latency bucket, and then their seconds in all.
    latencies: dict[str, list[float]] = msgspec.field(
        default_factory=lambda: {endpoint: [0.0] * (len(LATENCY_BOUNDS) + 2) for endpoint in ENDPOINTS}
    )

    def observe_latency(self, endpoint: str, seconds: float) -> None:
        """Counts one request."""
        buckets = self.latencies[endpoint]
        buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        buckets[-1] += seconds


class Snapshot(msgspec.Struct):
    """One worker's state."""

    worker: int
    counts: Counts
    model_id: str
    created: float
    is_current: bool
    in_flight: int
    drift: DriftReport


class Metrics:
    """A worker's counts. `folder` is where the workers share theirs, or None if this is the only one."""

    def __init__(self, follower: Follower, worker: int, folder: Path | None) -> None:
        self._follower = follower
        self._worker = worker
        self._path = folder and folder / f"{worker}.msgpack"
        self.counts = _read(self._path).counts if self._path and self._path.exists() else Counts()
        self._earlier_reloads = self.counts.reloads
        self._earlier_failures = self.counts.reload_failures
        self.in_flight = 0

    def publish(self) -> Snapshot:
        """Returns this worker's state, and leaves it for the others."""
        follower = self._follower
        scorer = follower.scorer
        self.counts.reloads = self._earlier_reloads + follower.reloads
        self.counts.reload_failures = self._earlier_failures + follower.failures
        snapshot = Snapshot(
            self._worker,
            self.counts,
            scorer.manifest.id,
            scorer.manifest.created.timestamp(),
            follower.failure is None,
            self.in_flight,
            scorer.monitor.report(),
        )
        if self._path:
            # Not `atomically`, which would keep the event loop waiting for the disk.
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(msgspec.msgpack.encode(snapshot, enc_hook=lambda number: number.item()))
            draft.replace(self._path)
        return snapshot

    def response(self) -> Response:
        """Returns the metrics of all the workers, in Prometheus's text format."""
        # Imported here, since it would delay the first answer.
        from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

        snapshots = [self.publish()]
        if self._path:
            snapshots = list(map(_read, sorted(self._path.parent.glob("*.msgpack"))))
        body = generate_latest(_Collector(snapshots))
        return Response(body, ((b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode()),))


def _read(path: Path) -> Snapshot:
    return msgspec.msgpack.decode(path.read_bytes(), type=Snapshot)


class _Collector:
    """Sums the workers' counters. Gauges keep a label for the worker."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._snapshots = snapshots

    def collect(self) -> Iterable[Any]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

        counts = [snapshot.counts for snapshot in self._snapshots]
        latency = HistogramMetricFamily(
            "clickcross_request_duration_seconds",
            "From a request's headers to its response.",
            labels=["endpoint"],
        )
        for endpoint in ENDPOINTS:
            *buckets, seconds = map(sum, zip(*(count.latencies[endpoint] for count in counts), strict=True))
            bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
            latency.add_metric([endpoint], list(zip(bounds, accumulate(buckets), strict=True)), seconds)
        yield latency
        errors = CounterMetricFamily(
            "clickcross_errors", "Requests that were refused or failed.", labels=["kind"]
        )
        for kind in STATUSES:
            errors.add_metric([kind], sum(count.errors[kind] for count in counts))
        yield errors
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(
                f"clickcross_{name}", description, sum(getattr(count, name) for count in counts)
            )
        gauges = {
            name: Metric(f"clickcross_{name}", description, "gauge") for name, description in GAUGES.items()
        }
        for snapshot in self._snapshots:
            for name, labels, value in _gauges_of(snapshot):
                if value is not None:
                    gauges[name].add_sample(
                        gauges[name].name, {"worker": str(snapshot.worker), **labels}, value
                    )
        yield from gauges.values()


def _gauges_of(snapshot: Snapshot) -> Iterator[tuple[str, dict[str, str], float | None]]:
    yield "model_info", {"model": snapshot.model_id}, 1
    yield "model_age_seconds", {}, time.time() - snapshot.created
    yield "model_is_current", {}, snapshot.is_current
    yield "requests_in_flight", {}, snapshot.in_flight
    yield "history_days_behind", {}, snapshot.drift.history_days_behind
    yield "history_is_stale", {}, snapshot.drift.history_is_stale
    for feature, drift in snapshot.drift.features.items():
        for name, shares in (("feature_share", drift.live), ("feature_expected_share", drift.expected)):
            for kind, share in shares.items():
                yield name, {"feature": feature, "kind": kind}, share
        yield "feature_drift", {"feature": feature}, drift.distance
        yield "feature_flagged", {"feature": feature}, drift.flagged
