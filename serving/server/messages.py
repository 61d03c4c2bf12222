"""What the parts of the server pass to each other."""

from typing import Any, NamedTuple

import pyarrow as pa
from starlette.types import Receive, Scope, Send

from clickcross.serving.outputs import CLICK_OUTPUT

Headers = dict[bytes, bytes]

JSON_TYPE = (b"content-type", b"application/json")
# Each kind of refusal, as /metrics labels it, with its HTTP status.
STATUSES = {
    "malformed": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "wrong_method": 405,
    "timeout": 408,
    "too_large": 413,
    "too_many_rows": 413,
    "unsupported": 415,
    "unscorable": 422,
    "internal": 500,
    "overloaded": 503,
}


class Refusal(Exception):
    """The failure of a whole request. `kind` is a key of `STATUSES`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Query(NamedTuple):
    """Rows to score. With a context they are candidates, which share its values."""

    rows: list[Any] | pa.Table
    context: dict[str, Any] | None = None


class Scores(NamedTuple):
    """Each row's probability under each output, and by index the message of each row that has none."""

    outputs: dict[str, list[float | None]]
    errors: dict[int, str]

    @property
    def rows(self) -> int:
        return len(self.outputs[CLICK_OUTPUT])

    def write(self, start: int, outputs: dict[str, list[float | None]]) -> None:
        """Fills in the probabilities of some rows, from this index on."""
        for name, probabilities in outputs.items():
            self.outputs[name][start : start + len(probabilities)] = probabilities


class Response(NamedTuple):
    """An HTTP response, which sends itself as an ASGI application. It is leaner than Starlette's."""

    body: bytes
    headers: tuple[tuple[bytes, bytes], ...] = (JSON_TYPE,)
    status: int = 200

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.headers, (b"content-length", b"%d" % len(self.body))]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


def require_few_rows(rows: int, limit: int) -> None:
    """Raises `Refusal` if a request has more rows than the limit."""
    if rows > limit:
        raise Refusal(
            "too_many_rows", f"The request has {rows:,} rows, and the limit is {limit:,} (--max-rows)."
        )


def too_large(what: str, limit: int) -> Refusal:
    """Returns the refusal of something that is past the limit on a body's size."""
    return Refusal(
        "too_large", f"{what} is over {limit / (1 << 20):g} MiB, which is the limit (--max-body-mb)."
    )
