"""What the training loop eats."""

from typing import NamedTuple

import torch


class Batch(NamedTuple):
    # int32 [rows, fields]: each field's own id, from 0.
    ids: torch.Tensor
    # float32 [rows].
    labels: torch.Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(self.ids.to(device, non_blocking=True), self.labels.to(device, non_blocking=True))
