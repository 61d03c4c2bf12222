"""The load generator. Each connection sends its next request, which is encoded already, as soon as it has an answer."""

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from time import perf_counter

import numpy as np
import uvloop

HOST = "127.0.0.1"
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)\r\n(?:.+\r\n)*\r\n", re.IGNORECASE)


def encoded(body: object) -> bytes:
    """Returns the whole HTTP request that posts this body to /predict."""
    content = json.dumps(body, separators=(",", ":")).encode()
    headers = f"Host: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    return f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content


@dataclass
class Load:
    """The requests that one server has answered, over one or more turns."""

    port: int
    requests: Iterator[bytes]
    connections: int = 1
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0
    last_answer: bytes = b""

    @property
    def rate(self) -> float:
        """Requests a second."""
        return len(self.latencies) / self.seconds

    @property
    def p99(self) -> float:
        """The 99th percentile of the latencies, in seconds."""
        return float(np.quantile(self.latencies, 0.99))

    def run(self, seconds: float = inf) -> "Load":
        """Sends requests for this long, or until there are no more. Any status but 200 is a `RuntimeError`."""
        uvloop.run(self._run(seconds))
        return self

    async def _run(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        opened = [
            await loop.create_connection(lambda: _Connection(self), HOST, self.port)
            for _ in range(self.connections)
        ]
        started = perf_counter()
        await asyncio.gather(*(connection.start(started + seconds) for _, connection in opened))
        self.seconds += perf_counter() - started
        for transport, _ in opened:
            transport.close()


class _Connection(asyncio.Protocol):
    def __init__(self, load: Load) -> None:
        self.load = load
        self.received = b""
        self.finished = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def start(self, deadline: float) -> asyncio.Future:
        self.deadline = deadline
        self._send()
        return self.finished

    def data_received(self, data: bytes) -> None:
        self.received += data
        header = CONTENT_LENGTH.search(self.received)
        if not header or len(self.received) < header.end() + int(header[1]):
            return
        self.load.latencies.append(perf_counter() - self.sent)
        self.load.last_answer = self.received[header.end() :]
        if self.received.startswith(b"HTTP/1.1 200"):
            self.received = b""
            self._send()
        else:
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.finished.done():
            self.finished.set_exception(RuntimeError(f"A request failed: {error or self.received}"))

    def _send(self) -> None:
        if perf_counter() < self.deadline and (request := next(self.load.requests, None)):
            self.sent = perf_counter()
            self.transport.write(request)
        else:
            self.finished.set_result(None)
