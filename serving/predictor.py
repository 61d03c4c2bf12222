"""A trained network in torch, with the encoding that feeds it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from clickcross.common.kernels import kernel
from clickcross.features.encoding.encoded import Encoded, Field
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.matrices import FORWARD_ROWS, network_inputs
from clickcross.features.encoding.rows import RawRows
from clickcross.features.ragged import Bag
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.collate import collate
from clickcross.train.data.fields import Fields
from clickcross.train.nn.device_network import DeviceNetwork, Forward, scoring_device
from clickcross.train.nn.stored import load_network
from clickcross.train.settings import ModelSettings


class _CpuNetwork(NamedTuple):
    """A frozen network, with the members of `DeviceNetwork` that score."""

    logits: Forward
    label_logits: Forward
    batch_rows: int


class Predictor:
    """An encoding and the network that was trained on it. `weights` and `snapshot` are those of `load_network`."""

    def __init__(
        self, encoding: Encoding, model: ModelSettings, weights: Path, snapshot: bool = False
    ) -> None:
        self.encoding = encoding
        self.fields = Fields.of(encoding)
        self._model = model
        self.network = load_network(self.fields, model, weights, snapshot)
        frozen = self.network.frozen()
        batch_rows = min(FORWARD_ROWS, self.network.model.micro_batch_rows)
        self._active: _CpuNetwork | DeviceNetwork = _CpuNetwork(
            frozen, self.network.frozen_labels(frozen), batch_rows
        )

    @contextmanager
    def on_device(self, requested: str) -> Iterator[None]:
        """Predicts on the GPU inside the block, in large batches, if `scoring_device` finds one for this setting."""
        if (device := scoring_device(requested, self.network)) is None:
            yield
            return
        on_cpu = self._active
        self._active = DeviceNetwork(self.network, self.fields, self._model, device, on_cpu.label_logits)
        try:
            with closing(self._active):
                yield
        finally:
            self._active = on_cpu

    def logits(self, raw: RawRows) -> torch.Tensor:
        """Returns each raw row's logit."""
        return torch.from_numpy(_forward(self._active.logits, self.batches(raw)))

    def label_logits(self, raw: RawRows) -> torch.Tensor:
        """Returns the logits [rows, labels] of raw rows, the click first."""
        return torch.from_numpy(_forward(self._active.label_logits, self.batches(raw)))

    def batches(self, raw: RawRows) -> Iterator[Features]:
        """Encodes the rows, and yields them in batches for the network."""
        for rows in self.encoding.in_slices(raw):
            yield from self.batches_of(self.encoding.encode(rows))

    def batches_of(self, encoded: Encoded) -> Iterator[Features]:
        """Yields encoded rows in batches for the network."""
        for ids, numbers, bags, vectors in network_inputs(encoded, self._active.batch_rows):
            yield Features(
                self.fields.layout,
                torch.from_numpy(ids),
                None if numbers is None else torch.from_numpy(numbers),
                tuple(Items(*map(torch.from_numpy, items)) for items in bags),
                tuple(map(torch.from_numpy, vectors)),
            )

    def logits_of(self, fields: Mapping[str, Field]) -> torch.Tensor:
        """Returns the logits of rows that are given as encoded fields."""
        first = next(iter(fields.values()))
        rows = len(first.offsets) - 1 if isinstance(first, Bag) else len(first)
        edges = [*range(0, max(rows, 1), self._active.batch_rows), rows]
        batches = collate(self.fields.layout, [list(fields.values())], edges)
        return torch.from_numpy(_forward(self._active.logits, batches))

    def predict(self, encoded: Encoded) -> np.ndarray:
        """Returns the click probabilities of encoded rows."""
        return _sigmoid(_forward(self._active.logits, self.batches_of(encoded)))

    def predict_label_logits(self, encoded: Encoded) -> np.ndarray:
        """Returns the logits [rows, labels] of encoded rows, the click first."""
        return _forward(self._active.label_logits, self.batches_of(encoded))

    def predict_labels(self, encoded: Encoded) -> np.ndarray:
        """Returns the probabilities [rows, labels] of encoded rows, the click first."""
        logits = self.predict_label_logits(encoded)
        return _sigmoid(logits.ravel()).reshape(logits.shape)


def _forward(network: Forward, batches: Iterable[Features]) -> np.ndarray:
    with torch.inference_mode():
        parts = list(map(network, batches))
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


@kernel
def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(-logits))).astype(np.float32)
