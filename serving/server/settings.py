"""The server's settings, and their defaults. The command line imports this, so it must stay light."""

from dataclasses import dataclass, field

HOST = "127.0.0.1"
PORT = 8000
MODEL_NAME = "clickcross"
TOKEN_VARIABLE = "CLICKCROSS_TOKEN"
MAX_BODY_MB = 64
MAX_ROWS = 100_000
MAX_QUEUE = 1024


@dataclass(frozen=True)
class ServerSettings:
    """What each worker needs. `jobs.serve` describes the fields."""

    location: str
    name: str = MODEL_NAME
    workers: int = 1
    threads: int = 1
    token: str | None = field(default=None, repr=False)
    no_auth: bool = False
    max_body_bytes: int = MAX_BODY_MB << 20
    max_rows: int = MAX_ROWS
    max_queue: int = MAX_QUEUE
    poll_seconds: float = 1.0
