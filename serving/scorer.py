"""Click probabilities for raw rows, from a bundle or an export alone: no Spark and no warehouse."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError, needing_full_install
from clickcross.common.resources import limit_thread_pools
from clickcross.features.encoding.rows import RawRows
from clickcross.serving.model_registry import Registry
from clickcross.serving.onnx_network import ONNX_FILE, OnnxNetwork
from clickcross.serving.outputs import output_names
from clickcross.serving.preparer import Preparer, Problems, in_bundle
from clickcross.serving.row_selector import Rows
from clickcross.train.engine.outcome import WEIGHTS_FILE

if TYPE_CHECKING:
    from clickcross.serving.predictor import Predictor

BASE_COLUMN = "(base)"


class Scorer(Preparer):
    """Predicts clicks for raw rows, with no Spark and no warehouse.

    Args:
        bundle: The folder or S3 URL of a bundle, such as `warehouse/models/champion`; or of an export, which runs on
            ONNX Runtime and needs no torch.
        threads: The most threads for a forward pass; by default one for each core. For a bundle this sets torch's
            number, which holds for the whole process.
        snapshot: Whether the large tables of a bundle outside a warehouse are mapped from a copy in the temporary
            folder. Without the copy, overwriting the bundle in place can end the process.

    Attributes:
        outputs: `p_click`, and `p_NAME` for each further label.

    Raises:
        InputError: There is no bundle there, or it is damaged.
    """

    def __init__(self, bundle: str | Path, threads: int | None = None, snapshot: bool = True) -> None:
        limit_thread_pools()
        super().__init__(bundle)
        self.outputs = output_names(self.encoding.spec.labels)
        self._network: OnnxNetwork | Predictor
        if (self.folder / ONNX_FILE).exists():
            self._network = OnnxNetwork(self.folder, threads)
            return
        # An export is served without torch.
        with needing_full_install():
            import torch

        from clickcross.serving import predictor

        if threads:
            torch.set_num_threads(threads)
        # In a warehouse a file is only ever replaced by a rename. Elsewhere people copy one model over another.
        snapshot = snapshot and not Registry(self.folder.parent).has_promotion_history()
        with in_bundle():
            self._network = predictor.Predictor(
                self.encoding, self.manifest.model, self.folder / WEIGHTS_FILE, snapshot
            )

    def predict(self, rows: Rows) -> np.ndarray:
        """Returns each row's click probability.

        Args:
            rows: An Arrow table, a pandas or Polars data frame, a mapping of columns, or a list of records.

        Raises:
            InputError: A column is missing, or its values cannot be read.
        """
        return self.probabilities(self.raw(rows), Problems())

    def rank(self, context: Mapping[str, Any], candidates: Rows) -> np.ndarray:
        """Returns each candidate's click probability in one context, in the candidates' order.

        The result is that of `predict` on the merged rows, but what the context decides is computed once.

        Args:
            context: A record of the columns that all candidates share, such as the user's and the request's.
            candidates: The other columns, in any form that `predict` takes. A candidate's own value overrides the
                context's.

        Raises:
            InputError: A column is missing, or its values cannot be read.
        """
        shared, raw = self.raw_candidates(context, candidates)
        return self.probabilities(raw, Problems(), shared)

    def predict_labels(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns what `predict` does for every label, under the names in `outputs`.

        Each is a probability among all impressions, so a label that follows the click is never above the click.

        Raises:
            InputError: A column is missing, or its values cannot be read.
        """
        return self.label_probabilities(self.raw(rows), Problems())

    def rank_labels(self, context: Mapping[str, Any], candidates: Rows) -> dict[str, np.ndarray]:
        """Returns what `rank` does for every label, under the names in `outputs`.

        Raises:
            InputError: A column is missing, or its values cannot be read.
        """
        shared, raw = self.raw_candidates(context, candidates)
        return self.label_probabilities(raw, Problems(), shared)

    def explain(self, rows: Rows) -> pa.Table:
        """Returns what each feature and cross adds to each row's logit of a click.

        Args:
            rows: As for `predict`.

        Returns:
            A table with the column `(base)` and one for each feature and cross. Each row sums to its logit.

        Raises:
            InputError: A column is missing, or its values cannot be read; or the model is an export.
        """
        predictor = self.predictor
        from clickcross.serving.explanation import contributions

        parts = [
            contributions(predictor.network, features).numpy()
            for encoded in self.checked(self.raw(rows), Problems())
            for features in predictor.batches_of(encoded)
        ]
        return pa.table(list(np.concatenate(parts).T), [BASE_COLUMN, *self.encoding.spec.fields])

    @property
    def is_export(self) -> bool:
        """Whether the model is an export, which runs on ONNX Runtime."""
        return isinstance(self._network, OnnxNetwork)

    @property
    def predictor(self) -> "Predictor":
        """The network in torch. Raises `InputError` for an export, which has none."""
        if isinstance(self._network, OnnxNetwork):
            raise InputError(
                f"{self.folder} is an export, which only scores. Use the bundle {self.manifest.id}."
            )
        return self._network

    def probabilities(self, raw: RawRows, problems: Problems, context: RawRows | None = None) -> np.ndarray:
        """Returns the click probabilities of rows that `raw` has read, and adds to `problems`."""
        parts = list(map(self._network.predict, self.checked(raw, problems, context)))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def label_probabilities(
        self, raw: RawRows, problems: Problems, context: RawRows | None = None
    ) -> dict[str, np.ndarray]:
        """Returns what `probabilities` does for every label, under the names in `outputs`."""
        if len(self.outputs) == 1:
            return {self.outputs[0]: self.probabilities(raw, problems, context)}
        parts = map(self._network.predict_labels, self.checked(raw, problems, context))
        return dict(zip(self.outputs, np.concatenate(list(parts)).T.copy(), strict=True))

    def label_logits(self, raw: RawRows, problems: Problems) -> np.ndarray:
        """Returns the logits [rows, labels] of rows that `raw` has read, and adds to `problems`."""
        return np.concatenate(list(map(self._network.predict_label_logits, self.checked(raw, problems))))
