"""Choosing the device that a rank trains on."""

from collections.abc import Mapping

import torch

from clickcross.common.errors import ClickcrossError, InputError

# More of a GPU's memory than CUDA and NCCL take for themselves.
CROWDED_SHARE = 0.25
# The most of it that tables may take.
TABLES_SHARE = 0.9


def device_type(requested: str, workers: int) -> str:
    """Returns "cpu" or "cuda" for the setting train.device. Raises `InputError` if there are too few GPUs."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    chosen = ("cuda" if gpus else "cpu") if requested == "auto" else requested
    if chosen == "cuda" and workers > gpus:
        raise InputError(
            f"Each worker needs a GPU of its own: {workers} asked for, {gpus} found. "
            "Use fewer workers, or set train.device to cpu."
        )
    return chosen


def select_device(requested: str, local_rank: int, workers: int) -> torch.device:
    """Returns this rank's device, and makes it the process's current one."""
    if device_type(requested, workers) == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def require_gpu_room(needs: Mapping[str, int], device: torch.device) -> None:
    """Raises `InputError` if the device is a GPU that cannot hold these bytes of each field's rows."""
    if device.type != "cuda":
        return
    needed = sum(needs.values())
    _, total = torch.cuda.mem_get_info(device)
    if needed > total * TABLES_SHARE:
        raise InputError(
            f"The model's tables would take {needed / 2**30:,.1f} GiB of a GPU that has {total / 2**30:,.1f}, and "
            f"steps need a tenth. The largest is that of {max(needs, key=needs.__getitem__)!r}: lower its buckets or "
            "top_k, or model.embedding_dim; or train on more GPUs, or set train.device to cpu."
        )


def out_of_memory_error(device: torch.device) -> ClickcrossError:
    """Returns the error for a GPU that ran out of memory. A retry can help only if other programs hold it."""
    free, total = torch.cuda.mem_get_info(device)
    held_by_others = total - free - torch.cuda.memory_reserved(device)
    message = f"The GPU ran out of memory: it has {total / 2**30:,.1f} GiB"
    if held_by_others > total * CROWDED_SHARE:
        return ClickcrossError(f"{message}, of which other programs hold {held_by_others / 2**30:,.1f}.")
    return InputError(
        f"{message}. Lower train.batch_size, model.embedding_dim, or the largest features' buckets or top_k; "
        "or set train.device to cpu."
    )
