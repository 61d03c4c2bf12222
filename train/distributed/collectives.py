"""The collective operations that ranks need, over Horovod or torch.distributed."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from clickcross.common.errors import ClickcrossError, InputError
from clickcross.train.distributed.sharding import Shard


class ProcessGroup:
    """The interface of a process group, and the group of a single rank."""

    rank = 0
    size = 1
    transport = "none"
    # The bytes that this rank has sent to the others.
    bytes_sent = 0

    @property
    def shard(self) -> Shard:
        """This rank's rows of a sharded table."""
        return Shard(self.rank, self.size)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor by its sum over all ranks."""

    def any(self, condition: bool) -> bool:
        """Returns whether the condition holds on any rank."""
        self.all_reduce(count := torch.tensor([int(condition)]))
        return bool(count)

    def all_to_all(
        self,
        messages: Sequence[Sequence[torch.Tensor]],
        lengths: list[int] | None = None,
        summed: torch.Tensor | None = None,
    ) -> Sequence[torch.Tensor]:
        """Sends each rank a message, and returns the one that each rank sent to this one.

        Args:
            messages: For each rank, flat tensors that arrive there joined. All have one type.
            lengths: Those of the messages to come. Knowing them, on every rank, can save an exchange.
            summed: A tensor to all-reduce meanwhile.
        """
        sent = torch.cat([part for message in messages for part in message])
        sizes = [sum(map(len, message)) for message in messages]
        self.bytes_sent += (len(sent) - sizes[self.rank]) * sent.element_size()
        with self._communicating(summed):
            received, lengths = self._all_to_all(sent, sizes, lengths, summed)
        return received.split(lengths)

    def broadcast(self, message: Any) -> Any:
        """Returns rank 0's `message` on every rank."""
        return message

    def close(self) -> None:
        """Leaves the group."""

    def _all_to_all(
        self, sent: torch.Tensor, sizes: list[int], lengths: list[int] | None, summed: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[int]]:
        """Takes the joined messages with their sizes, and returns those that came with theirs."""
        return sent, sizes

    @contextmanager
    def _communicating(self, summed: torch.Tensor | None = None) -> Iterator[None]:
        if summed is not None:
            # An all-reduce sends each other rank's share twice: once to add it, and once with its sum.
            self.bytes_sent += summed.nbytes * 2 * (self.size - 1) // self.size
        try:
            yield
        except RuntimeError as error:
            reason = re.sub(r"\[[^]]*\.(cc|h):\d+\] ", "", str(error).strip().partition("\n")[0])
            raise ClickcrossError(
                f"Another rank died, or did not answer within train.timeout. A rerun resumes. ({reason[:300]})"
            ) from None


class TorchProcessGroup(ProcessGroup):
    """Joins the launch that RANK and WORLD_SIZE describe."""

    def __init__(self, device: torch.device, timeout: timedelta, store_file: Path | None = None) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.transport = "torch/nccl" if device.type == "cuda" else "torch/gloo"
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # A file store on one machine, because the TCP store listens on every interface.
        store = dist.FileStore(str(store_file), self.size) if store_file else None
        with self._communicating(), _batch_scheduling():
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )

    def all_reduce(self, tensor: torch.Tensor) -> None:
        with self._communicating(tensor):
            dist.all_reduce(tensor)

    def _all_to_all(
        self, sent: torch.Tensor, sizes: list[int], lengths: list[int] | None, summed: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[int]]:
        reduction = None if summed is None else dist.all_reduce(summed, async_op=True)
        if lengths is None:
            # On the host, so that reading them waits for no GPU.
            dist.all_to_all_single(counts := torch.empty(self.size, dtype=torch.int64), torch.tensor(sizes))
            lengths = counts.tolist()
        dist.all_to_all_single(received := sent.new_empty(sum(lengths)), sent, lengths, sizes)
        if reduction is not None:
            reduction.wait()
        return received, lengths

    def broadcast(self, message: Any) -> Any:
        with self._communicating():
            dist.broadcast_object_list(messages := [message], 0, device=torch.device("cpu"))
        return messages[0]

    def close(self) -> None:
        dist.destroy_process_group()


class HorovodProcessGroup(ProcessGroup):
    """Joins the launch that the HOROVOD_* variables describe."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        seconds = int(timeout.total_seconds())
        # Each exchange waits for the next cycle, in milliseconds. On CPUs the cycles also take cores from training.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1" if device.type == "cuda" else "1")
        # Gloo's timeout catches a frozen process. The stall settings catch a live rank that never joins a collective.
        os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(seconds)
        os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = str(seconds)
        os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = str(max(seconds // 4, 1))
        try:
            import horovod.torch as hvd
        except ImportError as error:
            raise InputError(
                f"Horovod was not built for this torch ({error}). Run `clickcross install horovod`."
            ) from None
        with self._communicating(), _batch_scheduling():
            hvd.init()
        self._hvd = hvd
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.transport = "horovod/nccl" if device.type == "cuda" and hvd.nccl_built() else "horovod/gloo"

    def all_reduce(self, tensor: torch.Tensor) -> None:
        with self._communicating(tensor):
            self._hvd.synchronize(self._all_reduce_async(tensor))

    def _all_to_all(
        self, sent: torch.Tensor, sizes: list[int], lengths: list[int] | None, summed: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[int]]:
        reduction = None if summed is None else self._all_reduce_async(summed)
        splits = torch.tensor(sizes, dtype=torch.int32)
        received, counts = self._hvd.synchronize(self._hvd.alltoall_async(sent, splits, name="all_to_all"))
        if reduction is not None:
            self._hvd.synchronize(reduction)
        return received, counts.tolist()

    def _all_reduce_async(self, tensor: torch.Tensor) -> int:
        # A name that recurs lets Horovod reuse what it negotiated last time.
        name = f"sum.{tensor.device.type}.{tensor.dtype}.{tensor.shape}"
        return int(self._hvd.allreduce_async_(tensor, op=self._hvd.Sum, name=name))

    def broadcast(self, message: Any) -> Any:
        with self._communicating():
            return self._hvd.broadcast_object(message, 0, name="message")

    def close(self) -> None:
        self._hvd.shutdown()


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Starts new threads under SCHED_BATCH, so that they do not preempt others when they wake.

    Gloo's would preempt the thread whose lock they need, and then spin, which doubles an exchange's time.
    """
    with ExitStack() as stack:
        # Some sandboxes allow no other policy.
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
