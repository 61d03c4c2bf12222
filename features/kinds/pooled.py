"""The base of the kinds that can hold several values in a row."""

from typing import Literal

import numpy as np
from pydantic import Field

from clickcross.features import ragged
from clickcross.features.kinds.base import Feature
from clickcross.features.parsing.values import Values

MAX_LENGTH = 4096


class Pooled(Feature):
    """A feature whose values in a row the model pools into one weighted sum."""

    # The source column, if it is not the feature's name.
    column: str | None = None
    max_length: int = Field(64, ge=1, le=MAX_LENGTH)
    # `auto` uses the weights that a row gives as they are, and averages a row that gives none.
    pooling: Literal["auto", "mean", "sum"] = "auto"

    always_stored = "column max_length pooling"

    @property
    def width(self) -> int:
        return self.max_length if self.shape == "bag" else 1

    @property
    def has_items(self) -> bool:
        return True

    def pooling_weights(self, values: Values) -> np.ndarray | None:
        if values.offsets is None or values.weights is None:
            return None
        weights = np.nan_to_num(values.weights, nan=1)
        if self.pooling == "sum":
            return weights
        rows = ragged.rows_of(values.offsets)
        totals = np.bincount(rows, np.abs(weights))
        is_averaged = (np.bincount(rows, ~np.isnan(values.weights)) == 0) | (self.pooling == "mean")
        return weights / np.where(is_averaged & (totals > 0), totals, 1)[rows]
