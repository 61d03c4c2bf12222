"""What every kind of feature does: count, fit, encode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.features.settings import Settings

# No UTF-8 text holds the byte 0xFF, so no value can share these tokens.
TAIL = b"\xfftail"
MISSING = b"\xffmissing"

COARSE_BINS = 32


class Encoder(NamedTuple):
    # From distinct texts to int32 ids.
    ids_of: Callable[[pa.Array], np.ndarray]
    # For each id, the hash of what it stands for. Crosses hash these, so they outlive a renumbering.
    tokens: np.ndarray


class Feature(Settings, ABC):
    type: str
    # The source column, if it is not the feature's name.
    column: str | None = None

    # Kinds with the same word here share their rows in the `counts` table.
    counted_as: ClassVar[str]
    # Whether each run fits the vocabulary anew, or keeps it for as long as it can.
    refreshed_daily: ClassVar[bool]
    # Whether `check` has anything to check.
    can_refuse: ClassVar[bool] = False

    @property
    def uses_clicks(self) -> bool:
        return False

    @abstractmethod
    def counted_values(self, texts: pa.Array) -> pa.Array:
        """The value under which each text is counted; null for missing."""

    def check(self, counts: pa.Table, where: str) -> None:
        """Refuses a column whose values do not suit this kind."""

    @abstractmethod
    def coarse_bins(self, values: pa.Array) -> np.ndarray:
        """For each counted value one of `COARSE_BINS` bins, by which days are compared; -1 for missing."""

    @abstractmethod
    def fit(self, counts: pa.Table) -> pa.Array:
        """The vocabulary, as texts, from merged counts."""

    @abstractmethod
    def size(self, vocabulary: pa.Array) -> int:
        """How many ids there are."""

    @abstractmethod
    def encoder(self, vocabulary: pa.Array) -> Encoder: ...
