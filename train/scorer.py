"""Click probabilities for raw rows, from a bundle alone: no Spark and no warehouse."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from clickcross.features.columns import require_column
from clickcross.features.encoding import Encoding
from clickcross.features.errors import InputError
from clickcross.features.values import column_of
from clickcross.train.bundle import WEIGHTS_FILE, Manifest
from clickcross.train.network import Network

FORWARD_ROWS = 2048

# An Arrow table or batch, a pandas or Polars data frame, a mapping of columns, or a list of records.
Rows = Any


class Predictor:
    """An encoding and the weights that go with it."""

    def __init__(self, encoding: Encoding, model: Mapping[str, Any], weights: Path) -> None:
        self.encoding = encoding
        with torch.random.fork_rng(devices=[]):
            self._network = Network(encoding.sizes, encoding.spec.crosses, model)
        self._network.load_state_dict(load_file(weights), assign=True)

    @property
    def columns(self) -> list[str]:
        """The columns that a row must have. Others are ignored."""
        return self.encoding.spec.columns

    def ids(self, rows: Rows) -> dict[str, np.ndarray]:
        """Each feature's and cross's ids, as the `features` table has them under this encoding."""
        return self.encoding.encode(self.raw_columns(rows))

    def predict(self, rows: Rows) -> np.ndarray:
        """Each row's click probability."""
        return self.logits(rows).sigmoid().numpy()

    @torch.inference_mode()
    def logits(self, rows: Rows) -> torch.Tensor:
        ids = torch.from_numpy(np.stack(list(self.ids(rows).values()), axis=1))
        return torch.cat([self._network(part) for part in ids.split(FORWARD_ROWS)])

    def raw_columns(self, rows: Rows) -> dict[str, pa.Array]:
        if isinstance(rows, Sequence):
            keys = dict.fromkeys(key for record in rows for key in record) if rows else self.columns
            rows = {key: [record.get(key) for record in rows] for key in keys}
        names = list(
            rows if isinstance(rows, Mapping) else getattr(rows, "column_names", None) or rows.columns
        )
        spelled = {str(name): name for name in names}
        columns = {
            name: column_of(rows[spelled[require_column(name, list(spelled), "the rows to score")]])
            for name in self.columns
        }
        if len(set(map(len, columns.values()))) > 1:
            raise InputError("The columns to score differ in length.")
        return columns


class Scorer(Predictor):
    def __init__(self, bundle: str | Path) -> None:
        # Resolved once, so that a champion that moves meanwhile cannot mix two bundles.
        folder = Path(bundle).resolve()
        self.manifest = Manifest.load(folder)
        try:
            super().__init__(Encoding.load(folder), self.manifest.config["model"], folder / WEIGHTS_FILE)
        except (OSError, SafetensorError, pa.ArrowInvalid) as error:
            raise InputError(f"The model in {folder} is damaged: {error}") from None
