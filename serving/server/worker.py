"""One worker: a model, its follower, and uvicorn on a socket that is already bound."""

import logging
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from clickcross.serving.server.app import App
from clickcross.serving.server.follower import Follower
from clickcross.serving.server.metrics import Metrics
from clickcross.serving.server.settings import ServerSettings

# Longer than the 60 seconds of most load balancers, so that they close an idle connection first.
KEEP_ALIVE_SECONDS = 75
# After SIGTERM: how long it still takes requests, closing each connection after one, and how long they may then take.
LAME_DUCK_SECONDS = 1
SHUTDOWN_SECONDS = 25
# uvicorn ticks ten times a second.
TICKS_PER_SNAPSHOT = 10


class Worker(uvicorn.Server):
    """Loads the model, and serves it until SIGTERM or SIGINT.

    Args:
        settings: The server's settings.
        on_ready: Called with the model's id once it takes requests.
        index: Which of the workers this is.
        metrics_folder: Where several workers share their metrics.
        is_orphaned: Says whether its supervisor has gone, which stops it too.

    Raises:
        InputError: The model does not load.
    """

    def __init__(
        self,
        settings: ServerSettings,
        on_ready: Callable[[str], None],
        index: int = 0,
        metrics_folder: Path | None = None,
        is_orphaned: Callable[[], bool] = lambda: False,
    ) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._is_orphaned = is_orphaned
        self._follower = Follower(settings.location, settings.threads)
        self._metrics = Metrics(self._follower, index, metrics_folder)
        self._app = App(settings, self._follower, self._metrics)
        config = uvicorn.Config(
            self._app,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            workers=1,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=LAME_DUCK_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    def serve_on(self, listener: socket.socket) -> None:
        """Serves, and follows the model's location meanwhile."""
        stop = threading.Event()
        arguments = (self._settings.poll_seconds, stop)
        threading.Thread(target=self._follower.follow, args=arguments, name="follower", daemon=True).start()
        try:
            self.run([listener])
        finally:
            stop.set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._share_metrics()
        self._on_ready(self._follower.scorer.manifest.id)

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SNAPSHOT == 0:
            self._share_metrics()
        return await super().on_tick(counter) or self._is_orphaned()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's, this does not raise the signal again afterwards: a clean stop exits with 0.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._app.is_draining = True

    def _share_metrics(self) -> None:
        if self._settings.workers > 1:
            self._metrics.publish()
