"""The ranks of `horovodrun` or `torchrun`. All run one command: rank 0 does it, and the others help to train."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch

from clickcross.common.errors import ClickcrossError, InputError, NeedsAttention
from clickcross.train.backends.devices import select_device
from clickcross.train.distributed.collectives import HorovodProcessGroup, ProcessGroup, TorchProcessGroup
from clickcross.train.distributed.rank_env import RankInfo, joined_ranks

HEARTBEATS_PER_TIMEOUT = 10

# Set while rank 0 does a command's work.
active_launch: ContextVar["ExternalLaunch"] = ContextVar("active_launch")
_launches: dict[RankInfo, "ExternalLaunch"] = {}


class ExternalLaunch:
    """This process's membership of a launch."""

    def __init__(self, rank_info: RankInfo, device: str, timeout: timedelta) -> None:
        # The ranks on this host, and on all hosts.
        self.workers = rank_info.local_size
        self.ranks = rank_info.size
        self._timeout = timeout
        self._device = select_device(device, rank_info.local_rank, rank_info.local_size)
        group_class = HorovodProcessGroup if rank_info.backend == "horovod" else TorchProcessGroup
        self._group: ProcessGroup = group_class(self._device, timeout)
        self._lock = threading.Lock()
        # After a failure in the middle of training, the ranks no longer agree on which exchange is next.
        self._in_sync = True
        atexit.register(lambda: self._group.close() if self._in_sync else None)

    def run_on_rank_zero[Result](self, command: Callable[[], Result]) -> Result:
        """Runs `command` on rank 0. Every rank returns its result, or raises its error."""
        return self._follow() if self._group.rank else self._lead(command)

    def run[Result](self, work: Callable[[ProcessGroup, torch.device], Result]) -> list[Result]:
        """Runs `work` on all ranks, from within the command. Returns rank 0's result, in a list."""
        with self._lock:
            self._broadcast(("work", work))
            return [self._work(work)]

    def _lead[Result](self, command: Callable[[], Result]) -> Result:
        finished = threading.Event()
        token = active_launch.set(self)
        heartbeat = threading.Thread(target=self._heartbeat, args=(finished,), daemon=True)
        heartbeat.start()
        try:
            try:
                result = command()
            finally:
                finished.set()
                heartbeat.join()
                active_launch.reset(token)
        except BaseException as error:
            is_known = isinstance(error, ClickcrossError)
            with suppress(ClickcrossError):
                self._broadcast(
                    ("error", error if is_known else ClickcrossError(f"The first rank failed: {error!r}"))
                )
            raise
        self._broadcast(("result", result))
        return result

    def _heartbeat(self, finished: threading.Event) -> None:
        """Keeps the other ranks waiting, since Spark's stages and the gate may take longer than the time-out."""
        with suppress(ClickcrossError):
            while not finished.wait(self._timeout.total_seconds() / HEARTBEATS_PER_TIMEOUT):
                with self._lock:
                    self._broadcast(("wait", None))

    def _broadcast(self, message: tuple[str, Any] | None) -> tuple[str, Any]:
        if not self._in_sync:
            raise ClickcrossError(
                "Another rank failed, or did not answer within train.timeout. A new launch resumes."
            )
        self._in_sync = False
        kind, content = self._group.broadcast(message)
        # No rank may hang up before all have the message.
        self._group.all_reduce(torch.zeros(1))
        self._in_sync = True
        return kind, content

    def _follow(self) -> Any:
        while True:
            kind, content = self._broadcast(None)
            if kind == "result":
                return content
            if kind == "error":
                raise content
            try:
                if kind == "work":
                    with suppress(NeedsAttention):
                        self._work(content)
            except FileNotFoundError as error:
                raise InputError(
                    f"{error}. Every host needs the warehouse: on S3, or at the same path."
                ) from None

    def _work[Result](self, work: Callable[[ProcessGroup, torch.device], Result]) -> Result:
        self._in_sync = False
        try:
            result = work(self._group, self._device)
        except NeedsAttention:
            # All ranks see a divergence at the same step.
            self._in_sync = True
            raise
        self._in_sync = True
        return result


def join_launch(rank_info: RankInfo, device: str, timeout: timedelta) -> ExternalLaunch:
    """Joins the launch and returns it. A process can join only once, so the first call's device and time-out stay."""
    if rank_info not in _launches:
        _launches[rank_info] = ExternalLaunch(rank_info, device, timeout)
        joined_ranks.add(rank_info)
    return _launches[rank_info]
