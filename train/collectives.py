"""The two exchanges that ranks need, over Horovod or torch.distributed."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# How long a rank waits for the others. A rank that dies ends the job at once, whatever this is.
TIMEOUT = timedelta(minutes=10)


class Group:
    """One rank alone, and the interface of several."""

    rank, size, transport = 0, 1, "none"

    def sum_(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor by its sum over all ranks."""

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """All ranks' rows, in rank order. Each may bring any number, or none."""
        return rows

    def close(self) -> None:
        pass


class TorchGroup(Group):
    def __init__(self, rank: int, size: int, device: torch.device, meeting_file: Path) -> None:
        backend = "nccl" if device.type == "cuda" else "gloo"
        self.rank, self.size, self.transport = rank, size, f"torch/{backend}"
        # A file store, because the TCP store listens on every interface.
        store = dist.FileStore(str(meeting_file), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)

    def sum_(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        counts = torch.zeros(self.size, dtype=torch.int64, device=rows.device)
        counts[self.rank] = len(rows)
        dist.all_reduce(counts)
        lengths = counts.tolist()
        if not any(lengths):
            return rows
        padded = rows.new_zeros(max(lengths), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def close(self) -> None:
        dist.destroy_process_group()


class HorovodGroup(Group):
    """Joins the launch that the HOROVOD_* variables describe."""

    def __init__(self, device: torch.device) -> None:
        # Horovod's default cycle adds 3 ms to every exchange.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1")
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(TIMEOUT.seconds))
        import horovod.torch as hvd

        hvd.init()
        self._hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        self.transport = "horovod/nccl" if device.type == "cuda" and hvd.nccl_built() else "horovod/gloo"

    def sum_(self, tensor: torch.Tensor) -> None:
        # A name that recurs lets Horovod reuse what it negotiated last time.
        self._hvd.allreduce_(tensor, op=self._hvd.Sum, name=f"sum.{tensor.dtype}.{tensor.numel()}")

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return self._hvd.allgather(rows, name=f"gather.{rows.shape[1:].numel()}")

    def close(self) -> None:
        self._hvd.shutdown()
