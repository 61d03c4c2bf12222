"""`serve`: a model behind an HTTP endpoint. With a model's folder, it imports neither the config nor the warehouse."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from clickcross.common.errors import InputError
from clickcross.common.paths import is_remote, parse_path
from clickcross.common.resources import cpu_count
from clickcross.serving.server import settings as defaults
from clickcross.serving.server.settings import ServerSettings
from clickcross.serving.server.supervisor import bind, run_server

if TYPE_CHECKING:
    from clickcross.jobs.config.schema import ConfigLike

EXTRA_MODULES = ("uvicorn", "httptools", "uvloop", "starlette", "msgspec", "prometheus_client")
# More threads than this do not speed up the batches that a server scores.
MAX_THREADS = 4
LOCAL_POLL_SECONDS = 1.0
REMOTE_POLL_SECONDS = 10.0


@dataclass(frozen=True)
class ServerInfo:
    """A server that has begun to take requests.

    Attributes:
        url: Where it listens.
        model_id: The model that it began with.
        workers: The number of its processes that score.
    """

    url: str
    model_id: str
    workers: int


def serve(
    *,
    model: str | Path | None = None,
    config: "ConfigLike" = "clickcross.yaml",
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    workers: int = 1,
    threads: int | None = None,
    token: str | None = None,
    no_auth: bool = False,
    name: str = defaults.MODEL_NAME,
    max_body_mb: float = defaults.MAX_BODY_MB,
    max_rows: int = defaults.MAX_ROWS,
    max_queue: int = defaults.MAX_QUEUE,
    poll_seconds: float | None = None,
    on_ready: Callable[[ServerInfo], None] = lambda server: None,
) -> None:
    """Serves a model over HTTP, and follows its replacements. It returns after SIGTERM or SIGINT.

    Call it on the main thread. With several workers, a script needs the guard `if __name__ == "__main__"`.

    Args:
        model: A model id, or the folder of a bundle or an export. The default is the champion.
        config: A config file, or a loaded config. A folder needs none.
        host: The address to listen on. Any but loopback needs a token, or `no_auth`.
        port: The port, or 0 for a free one.
        workers: The number of processes, each with a copy of the model, or 0 for one on each core.
        threads: Each worker's threads for the forward pass. By default the workers share the cores.
        token: The bearer token that callers must send. The default is `CLICKCROSS_TOKEN`.
        no_auth: Whether anyone may call a server that has no token.
        name: The model's name in the Open Inference Protocol.
        max_body_mb: The limit on a request's body, in MiB.
        max_rows: The limit on a request's rows.
        max_queue: The limit on the requests that wait in one worker.
        poll_seconds: How often to look for a new model. By default every second, or every ten on S3.
        on_ready: Called once every worker takes requests.

    Raises:
        InputError: The serve extra is missing, the model does not load, or the address cannot be used.
    """
    if missing := [module for module in EXTRA_MODULES if not find_spec(module)]:
        raise InputError(f"serve needs the serve extra, for {missing[0]}: in a clone, pip install '.[serve]'")
    positive = {"threads": threads, "max-body-mb": max_body_mb, "max-rows": max_rows, "max-queue": max_queue}
    for option, value in (positive | {"poll-seconds": poll_seconds}).items():
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"--{option} must be above 0, not {value}.")
    if workers < 0 or not 0 <= port < 1 << 16:
        raise InputError("--workers must be 0 or more, and --port from 0 to 65535.")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"--name must be of letters, digits, dots and hyphens, not {name!r}.")
    location = _location_of(model, config)
    cores = cpu_count()
    settings = ServerSettings(
        location=str(location),
        name=name,
        workers=workers or cores,
        threads=threads or max(1, min(cores // (workers or cores), MAX_THREADS)),
        token=_checked_token(os.environ.get(defaults.TOKEN_VARIABLE) if token is None else token),
        no_auth=no_auth,
        max_body_bytes=int(max_body_mb * (1 << 20)),
        max_rows=max_rows,
        max_queue=max_queue,
        poll_seconds=poll_seconds or (REMOTE_POLL_SECONDS if is_remote(location) else LOCAL_POLL_SECONDS),
    )
    with bind(host, port, settings) as listener:
        address, bound_port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{bound_port}"
        run_server(listener, settings, lambda model_id: on_ready(ServerInfo(url, model_id, settings.workers)))


def _location_of(model: str | Path | None, config: "ConfigLike") -> Path:
    """Returns the path to follow. Its links are not resolved, since they may move."""
    if model and (Path(model).is_dir() or os.sep in str(model)):
        return parse_path(model, Path.cwd())
    from clickcross.jobs.config.schema import load_config
    from clickcross.serving.model_registry import Registry

    registry = Registry(load_config(config).open_warehouse().models)
    is_champion = not model or model == registry.champion_path.name
    return registry.champion_path if is_champion else registry.folder(str(model))


def _checked_token(token: str | None) -> str | None:
    """An empty token is refused, since a secret that failed to load would otherwise leave the server open."""
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InputError("The token must be one word of ASCII, and not empty.")
    return token
