"""The ASGI application: its routes, and the limits on a request."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from clickcross.serving.scorer import Scorer
from clickcross.serving.server.access import require_access
from clickcross.serving.server.batching import ScoringQueue
from clickcross.serving.server.bodies import body_parts, decompressed
from clickcross.serving.server.follower import Follower
from clickcross.serving.server.formats import arrow_rows, json_rows, open_inference
from clickcross.serving.server.formats.json_rows import LARGE_BODY_BYTES, Error, encode
from clickcross.serving.server.messages import (
    JSON_TYPE,
    STATUSES,
    Headers,
    Query,
    Refusal,
    Response,
    Scores,
    too_large,
)
from clickcross.serving.server.metrics import Metrics
from clickcross.serving.server.openapi import describe
from clickcross.serving.server.settings import ServerSettings

log = logging.getLogger(__name__)

LIVE_PATHS = ("/health/live", "/v2/health/live")
READY_PATHS = ("/health/ready", "/v2/health/ready")
MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
# The paths that need no token.
PROBES = re.compile(r"(/v2)?/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")
# The bodies that a worker holds at once take at most this many times the limit on one.
LARGEST_BODIES = 2
MIN_HELD_BYTES = 64 << 20
REFUSAL_HEADERS = {
    "overloaded": ((b"retry-after", b"1"),),
    "unauthorized": ((b"www-authenticate", b"Bearer"),),
}


class App:
    """Answers requests with the follower's model.

    Attributes:
        is_draining: Whether the worker is about to stop, so that it is not ready.
    """

    def __init__(self, settings: ServerSettings, follower: Follower, metrics: Metrics) -> None:
        self._settings = settings
        self._follower = follower
        self._metrics = metrics
        self._queue = ScoringQueue()
        self._held_bytes = 0
        self._max_held_bytes = max(LARGEST_BODIES * settings.max_body_bytes, MIN_HELD_BYTES)
        self.is_draining = False
        routes = [
            *(Route(f"{path}/infer", self._infer, methods=["POST"]) for path in MODEL_PATHS),
            # It is here to refuse other methods. A POST skips the router.
            Route("/predict", self, methods=["POST"]),
            *(Route(path, self._live) for path in LIVE_PATHS),
            *(Route(path, self._ready) for path in READY_PATHS),
            *(Route(f"{path}/ready", self._model_ready) for path in MODEL_PATHS),
            *(Route(path, self._model_metadata) for path in MODEL_PATHS),
            Route("/v2", self._server_metadata),
            Route("/metrics", self._show_metrics),
            Route("/openapi.json", self._openapi),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        headers = dict(scope["headers"])
        try:
            if not PROBES.fullmatch(path):
                require_access(headers, self._settings)
            if path == "/predict" and scope["method"] == "POST":
                response = await self._admit("predict", headers, receive, self._predict)
            else:
                # With an app in the scope, the router raises its refusals.
                await self._router(scope | {"app": self}, receive, send)  # type: ignore[operator]
                return
        except ClientDisconnect:
            return
        except Exception as error:
            response = self._refuse(error)
        await response(scope, receive, send)

    async def _admit(
        self,
        endpoint: str,
        headers: Headers,
        receive: Receive,
        answer: Callable[[bytes, Headers], Awaitable[Response]],
    ) -> Response:
        """Receives a body within the limits, and answers it."""
        start = time.perf_counter()
        metrics = self._metrics
        held = 0
        try:
            self._require_room(int(headers.get(b"content-length", 0)), 0)
            message = await receive()
            if message.get("more_body", True):
                parts = []
                async for part in body_parts(message, receive):
                    self._require_room(held + len(part), held)
                    parts.append(part)
                    held += len(part)
                    self._held_bytes += len(part)
                body = b"".join(parts)
                del parts
            else:
                body = message["body"]
            if b"content-encoding" in headers:
                body = await asyncio.to_thread(decompressed, body, headers, self._settings.max_body_bytes)
            self._require_room(len(body), held)
            self._held_bytes += len(body) - held
            held = len(body)
            metrics.in_flight += 1
            try:
                response = await answer(body, headers)
            finally:
                metrics.in_flight -= 1
        finally:
            self._held_bytes -= held
        metrics.counts.observe_latency(endpoint, time.perf_counter() - start)
        return response

    def _require_room(self, size: int, held: int) -> None:
        """Raises `Refusal` unless there is room for a body of this size, of which `held` bytes are counted already."""
        settings = self._settings
        if size > settings.max_body_bytes:
            raise too_large("The body", settings.max_body_bytes)
        if self._metrics.in_flight >= settings.max_queue:
            raise Refusal(
                "overloaded",
                f"{settings.max_queue:,} requests wait, which is the limit (--max-queue).",
            )
        if self._held_bytes - held + size > self._max_held_bytes:
            raise Refusal(
                "overloaded", "The requests that are waiting leave no room for a body of this size."
            )

    async def _predict(self, body: bytes, headers: Headers) -> Response:
        settings = self._settings
        if body.startswith(arrow_rows.MAGICS):
            query = await _run(body, arrow_rows.read_query, settings.max_rows, settings.max_body_bytes)
        else:
            query = await _run(body, json_rows.read_query, settings.max_rows)
        scorer = self._follower.scorer
        scores = await self._score(scorer, query)
        wants_arrow = arrow_rows.STREAM_TYPE in headers.get(b"accept", b"")
        return (arrow_rows if wants_arrow else json_rows).write_scores(scorer.manifest.id, scores)

    async def _infer(self, request: Request) -> Response:
        async def answer(body: bytes, headers: Headers) -> Response:
            scorer = self._named_model(request)
            inference, query = await _run(
                body,
                open_inference.read_request,
                headers,
                self._settings.max_rows,
                scorer.outputs,
                open_inference.vector_columns(scorer),
            )
            scores = await self._score(scorer, query)
            return open_inference.write_response(inference, self._settings.name, scorer.manifest.id, scores)

        return await self._admit("infer", dict(request.scope["headers"]), request.receive, answer)

    async def _score(self, scorer: Scorer, query: Query) -> Scores:
        scores = await self._queue.submit(scorer, query)
        counts = self._metrics.counts
        counts.rows += scores.rows - len(scores.errors)
        counts.bad_rows += len(scores.errors)
        return scores

    def _named_model(self, request: Request) -> Scorer:
        """Returns the model that serves. Raises `Refusal` if the path names another."""
        scorer = self._follower.scorer
        if (name := request.path_params["name"]) != self._settings.name:
            raise Refusal(
                "not_found", f"There is no model {name!r}. This one's --name is {self._settings.name!r}."
            )
        if (version := request.path_params.get("version")) not in (None, scorer.manifest.id):
            raise Refusal("not_found", f"The version {version!r} is not the one that serves.")
        return scorer

    async def _live(self, request: Request) -> Response:
        return Response(encode({"live": True}))

    async def _ready(self, request: Request) -> Response:
        return Response(encode({"ready": not self.is_draining}), status=503 if self.is_draining else 200)

    async def _model_ready(self, request: Request) -> Response:
        self._named_model(request)
        readiness = await self._ready(request)
        return readiness._replace(
            body=encode({"name": self._settings.name, "ready": readiness.status == 200})
        )

    async def _model_metadata(self, request: Request) -> Response:
        return Response(
            encode(open_inference.model_metadata(self._settings.name, self._named_model(request)))
        )

    async def _server_metadata(self, request: Request) -> Response:
        return Response(encode(open_inference.server_metadata()))

    async def _show_metrics(self, request: Request) -> Response:
        return self._metrics.response()

    async def _openapi(self, request: Request) -> Response:
        return Response(encode(describe(self._follower.scorer, self._settings)))

    def _refuse(self, error: Exception) -> Response:
        kind = "internal"
        message = str(error)
        if isinstance(error, Refusal):
            kind = error.kind
        elif isinstance(error, HTTPException):
            allowed = (error.headers or {}).get("Allow")
            kind = "wrong_method" if allowed else "not_found"
            message = (
                f"This path takes {allowed}."
                if allowed
                else "There is no such path. /openapi.json lists them."
            )
        else:
            log.warning("A request failed unexpectedly: %.500r", error, exc_info=error)
            message = f"The request failed: {error!r:.500}"
        self._metrics.counts.errors[kind] += 1
        body = encode(Error(message.encode(errors="replace").decode()))
        return Response(body, (JSON_TYPE, *REFUSAL_HEADERS.get(kind, ())), STATUSES[kind])


async def _run[Result](body: bytes, read: Callable[..., Result], *arguments: Any) -> Result:
    """Reads a body, on a thread if it is large enough to keep other requests waiting."""
    if len(body) > LARGE_BODY_BYTES:
        return await asyncio.to_thread(read, body, *arguments)
    return read(body, *arguments)
