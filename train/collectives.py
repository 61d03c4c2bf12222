"""The exchanges that ranks need, over Horovod or torch.distributed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from clickcross.features.errors import ClickcrossError, InputError


class Group:
    """One rank alone, and the interface of several."""

    rank, size, transport = 0, 1, "none"
    # The bytes that this rank has put into exchanges.
    sent = 0

    def sum_(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor by its sum over all ranks."""

    def gather(self, numbers: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's flat tensor, of any length."""
        return [numbers]

    def broadcast(self, message: Any) -> Any:
        """The first rank's."""
        return message

    def close(self) -> None:
        pass

    @contextmanager
    def _exchange(self, tensor: torch.Tensor | None = None) -> Iterator[None]:
        self.sent += 0 if tensor is None else tensor.nbytes
        try:
            yield
        except RuntimeError as error:
            said = re.sub(r"\[[^]]*\.(cc|h):\d+\] ", "", str(error).strip().partition("\n")[0])
            raise ClickcrossError(
                f"Another rank died, or did not answer within train.timeout. A rerun resumes. ({said[:300]})"
            ) from None

    def _lengths(self, numbers: torch.Tensor) -> list[int]:
        """Exchanged between the hosts, so that no GPU is waited for."""
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(numbers)
        self.sum_(lengths)
        return lengths.tolist()


class TorchGroup(Group):
    """Joins the launch that RANK and WORLD_SIZE describe."""

    def __init__(self, device: torch.device, timeout: timedelta, meeting_file: Path | None = None) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.transport = "torch/nccl" if device.type == "cuda" else "torch/gloo"
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # A file store on one machine, because the TCP store listens on every interface.
        store = dist.FileStore(str(meeting_file), self.size) if meeting_file else None
        with self._exchange():
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )

    def sum_(self, tensor: torch.Tensor) -> None:
        with self._exchange(tensor):
            dist.all_reduce(tensor)

    def gather(self, numbers: torch.Tensor) -> list[torch.Tensor]:
        parts = [numbers.new_empty(length) for length in self._lengths(numbers)]
        parts[self.rank] = numbers
        # A broadcast from each rank needs neither padding nor the copies that Gloo's gather makes.
        with self._exchange(numbers):
            for work in [
                dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(parts) if len(part)
            ]:
                work.wait()
        return parts

    def broadcast(self, message: Any) -> Any:
        with self._exchange():
            dist.broadcast_object_list(messages := [message], 0, device=torch.device("cpu"))
        return messages[0]

    def close(self) -> None:
        dist.destroy_process_group()


class HorovodGroup(Group):
    """Joins the launch that the HOROVOD_* variables describe."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        seconds = int(timeout.total_seconds())
        # Horovod's default cycle adds 3 ms to every exchange.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.5")
        # The first ends the wait for a process that is frozen, and the others for one that is only stuck.
        os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = str(
            seconds
        )
        os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = str(max(seconds // 4, 1))
        try:
            import horovod.torch as hvd
        except ImportError as error:
            raise InputError(
                f"Horovod was not built for this torch ({error}). Run `clickcross install horovod`."
            ) from None
        with self._exchange():
            hvd.init()
        self._hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        self.transport = "horovod/nccl" if device.type == "cuda" and hvd.nccl_built() else "horovod/gloo"

    def sum_(self, tensor: torch.Tensor) -> None:
        # A name that recurs lets Horovod reuse what it negotiated last time.
        with self._exchange(tensor):
            self._hvd.allreduce_(
                tensor, op=self._hvd.Sum, name=f"sum.{tensor.device.type}.{tensor.dtype}.{tensor.numel()}"
            )

    def gather(self, numbers: torch.Tensor) -> list[torch.Tensor]:
        with self._exchange(numbers):
            waiting = self._hvd.allgather_async(numbers, name="gather")
            lengths = self._lengths(numbers)
            return list(self._hvd.synchronize(waiting).split(lengths))

    def broadcast(self, message: Any) -> Any:
        with self._exchange():
            return self._hvd.broadcast_object(message, 0, name="message")

    def close(self) -> None:
        self._hvd.shutdown()
