"""The ranks of an outside launch. All run one command: the first does its work, and the others join in to train."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch

from clickcross.features.errors import ClickcrossError, InputError
from clickcross.train.collectives import Group, HorovodGroup, TorchGroup
from clickcross.train.devices import device_of
from clickcross.train.outside import Place

Result = TypeVar("Result")

SIGNS_A_TIMEOUT = 10

# Set while the first rank does a command's work.
leading: ContextVar["Crew"] = ContextVar("crew")


class Crew:
    def __init__(self, place: Place, device: str, timeout: timedelta) -> None:
        self.workers, self._timeout = place.local_size, timeout
        self._device = device_of(device, place.local_rank, place.local_size)
        self._group: Group = (HorovodGroup if place.backend == "horovod" else TorchGroup)(
            self._device, timeout
        )
        # After a failure in the middle of training, the ranks no longer agree on which exchange is next.
        self._turn, self._in_step = threading.Lock(), True
        atexit.register(lambda: self._group.close() if self._in_step else None)

    def share(self, command: Callable[[], Result]) -> Result:
        """Every rank gets the result of the first one's `command`, or its error."""
        return self._follow() if self._group.rank else self._lead(command)

    def run(self, work: Callable[[Group, torch.device], Result]) -> list[Result]:
        """Within the command: `work` on all ranks. It returns this one's result."""
        with self._turn:
            self._tell("work", work)
            return [self._work(work)]

    def _lead(self, command: Callable[[], Result]) -> Result:
        finished, token = threading.Event(), leading.set(self)
        signs = threading.Thread(target=self._show_life, args=(finished,), daemon=True)
        signs.start()
        try:
            try:
                result = command()
            finally:
                finished.set()
                signs.join()
                leading.reset(token)
        except (ClickcrossError, OSError) as error:
            with suppress(ClickcrossError):
                self._tell("error", error)
            raise
        self._tell("result", result)
        return result

    def _show_life(self, finished: threading.Event) -> None:
        """Spark's stages and the gate may take longer than the time-out."""
        with suppress(ClickcrossError):
            while not finished.wait(self._timeout.total_seconds() / SIGNS_A_TIMEOUT):
                with self._turn:
                    self._tell("wait")

    def _tell(self, kind: str, content: object = None) -> None:
        if not self._in_step:
            raise ClickcrossError(
                "Another rank died, or did not answer within train.timeout. A rerun resumes."
            )
        self._in_step = False
        self._group.broadcast((kind, content))
        self._in_step = True

    def _follow(self) -> Any:
        while True:
            self._in_step = False
            kind, content = self._group.broadcast(None)
            self._in_step = True
            if kind == "result":
                return content
            if kind == "error":
                raise content
            try:
                if kind == "work":
                    self._work(content)
            except FileNotFoundError as error:
                raise InputError(
                    f"{error}. Every host needs the warehouse: on S3, or at the same path."
                ) from None

    def _work(self, work: Callable[[Group, torch.device], Result]) -> Result:
        self._in_step = False
        result = work(self._group, self._device)
        self._in_step = True
        return result


# A process can join its launch only once.
_joined: list[Crew] = []


def joined(place: Place, device: str, timeout: timedelta) -> Crew:
    if not _joined:
        _joined.append(Crew(place, device, timeout))
    return _joined[0]
