"""What the training loop eats."""

from typing import Any, NamedTuple

import torch


class Items(NamedTuple):
    """One field that has several weighted ids in each row, kept flat."""

    rows: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


class Inputs(NamedTuple):
    # int32 [rows, fields with one id]: each field's own id, from 0.
    ids: torch.Tensor
    # float32 [rows, fields with one number], NaN for missing.
    numbers: torch.Tensor | None = None
    bags: tuple[Items, ...] = ()


class Batch(NamedTuple):
    inputs: Inputs
    # float32 [rows].
    labels: torch.Tensor
    weights: torch.Tensor | None = None

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else _moved(self, device)


def _moved(part: Any, device: torch.device) -> Any:
    if isinstance(part, tuple):
        parts = [_moved(one, device) for one in part]
        return type(part)(*parts) if hasattr(part, "_fields") else tuple(parts)
    return None if part is None else part.to(device, non_blocking=True)
