"""The device that a rank trains on, and bringing its batches there."""

import ctypes
import platform
from collections.abc import Iterable, Iterator
from operator import methodcaller

import torch

from clickcross.features.errors import InputError
from clickcross.features.threads import ahead
from clickcross.train.batch import Batch

# glibc's options, and the largest block that it can keep.
TRIM_THRESHOLD, MMAP_THRESHOLD, LARGEST_KEPT_BYTES = -1, -3, 32 << 20


def device_type(asked: str, workers: int) -> str:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    kind = ("cuda" if gpus else "cpu") if asked == "auto" else asked
    if kind == "cuda" and workers > gpus:
        raise InputError(
            f"Each worker needs a GPU of its own: {workers} asked for, {gpus} found. "
            "Use fewer workers, or set train.device to cpu."
        )
    return kind


def device_of(asked: str, local_rank: int, workers: int) -> torch.device:
    """It becomes the process's current device."""
    if device_type(asked, workers) == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def keep_freed_memory() -> None:
    """glibc would hand a step's or a block's arrays back to the kernel, and the next would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, LARGEST_KEPT_BYTES)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, 16 * LARGEST_KEPT_BYTES)


def on_device(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """For a GPU, a thread pins the next batch and copies it on a stream of its own, while the last is in use."""
    if device.type != "cuda":
        yield from batches
        return
    copier = torch.cuda.Stream(device)

    def sent(batch: Batch) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(copier):
            return batch.mapped(
                lambda own: own.pin_memory().to(device, non_blocking=True)
            ), copier.record_event()

    for batch, copied in ahead(map(sent, batches)):
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copied)
        # Otherwise the copier could reuse this memory before the step has read it.
        batch.mapped(methodcaller("record_stream", stream))
        yield batch
