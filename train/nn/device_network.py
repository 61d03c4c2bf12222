"""Scoring many rows on a GPU, with the scores that the CPU would give."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch

from clickcross.train.backends.base import matmul_precision
from clickcross.train.data.batch import Batch, Features
from clickcross.train.data.fields import Fields
from clickcross.train.nn.network import Network
from clickcross.train.nn.stored import network_with
from clickcross.train.settings import ModelSettings

log = logging.getLogger(__name__)

# A GPU's batch is this many times a model's micro-batch on the CPU, which is smaller where its activations are large.
BATCH_FACTOR = 16
# The weights may take this share of the GPU's free memory. The rest is for a batch.
WEIGHTS_SHARE = 0.8

Forward = Callable[[Features], np.ndarray]


def scoring_device(requested: str, network: Network) -> torch.device | None:
    """Returns the GPU to score on; or None if train.device is cpu, there is no GPU, or the network does not fit."""
    if requested == "cpu" or not torch.cuda.is_available():
        return None
    device = torch.device("cuda", torch.cuda.current_device())
    # What training in this process has left behind would not count as free.
    gc.collect()
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    needed = sum(tensor.nbytes for tensor in chain(network.parameters(), network.buffers()))
    if needed <= free * WEIGHTS_SHARE:
        return device
    log.info(
        "Scoring on the CPU: the model takes %.1f GiB, and the GPU has %.1f free.",
        needed / 2**30,
        free / 2**30,
    )
    return None


class DeviceNetwork:
    """A copy of a network on a device. It takes features on the host, and returns logits there.

    Batches that run out of memory are halved. If the device cannot score at all, it warns and leaves that to the CPU.

    Args:
        network: The trained network, on the CPU. It is not changed.
        fields: The fields that it was built from.
        settings: Its model.
        device: Where to score.
        on_cpu: The network's `frozen_labels`.

    Attributes:
        batch_rows: The most rows that go to the device at once.
    """

    def __init__(
        self, network: Network, fields: Fields, settings: ModelSettings, device: torch.device, on_cpu: Forward
    ) -> None:
        self._device = device
        self._on_cpu = on_cpu
        self._cpu_rows = network.model.micro_batch_rows
        self.batch_rows = BATCH_FACTOR * self._cpu_rows
        self._network: Network | None = None
        try:
            # Mapped tables go straight from the file to the device.
            self._network = network_with(fields, settings, network.state_dict()).to(device)
        except RuntimeError as error:
            self._give_up(error)

    def logits(self, features: Features) -> np.ndarray:
        """Returns the click's logits [rows]."""
        return self.label_logits(features)[:, 0].copy()

    def label_logits(self, features: Features) -> np.ndarray:
        """Returns the logits [rows, labels], the click first."""
        batch = Batch(features, {})
        while self._network and features.rows:
            try:
                return self._on_device(self._network, batch)
            except RuntimeError as error:
                self.batch_rows = min(self.batch_rows, features.rows) // 2
                # A user's model that was trained on a CPU may not run anywhere else.
                if not isinstance(error, torch.OutOfMemoryError) or self.batch_rows < self._cpu_rows:
                    self._give_up(error)
        with torch.inference_mode():
            return np.concatenate([self._on_cpu(part.features) for part in batch.split(self._cpu_rows)])

    def close(self) -> None:
        """Frees the device's memory, for whatever trains next."""
        self._network = None
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _on_device(self, network: Network, batch: Batch) -> np.ndarray:
        with torch.inference_mode(), _exact_products(self._device):
            parts = (part.to(self._device).features for part in batch.split(self.batch_rows))
            return torch.cat(list(map(network.label_logits, parts))).cpu().numpy()

    def _give_up(self, error: RuntimeError) -> None:
        log.warning("Scoring on the CPU, since the GPU failed: %s", str(error).partition("\n")[0])
        self._network = None
        self.batch_rows = self._cpu_rows


@contextmanager
def _exact_products(device: torch.device) -> Iterator[None]:
    """Multiplies in full fp32 and reproducibly, whatever training or the caller has set for the process."""
    with (
        matmul_precision("highest"),
        torch.autocast(device.type, enabled=False),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False),
    ):
        yield
