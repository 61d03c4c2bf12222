"""What a feature kind may ask about the rows that it reads. `features/encoding/` implements it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from clickcross.features.parsing.numbers import Mark
from clickcross.features.parsing.values import Values


class PastCounts(NamedTuple):
    """What some history features know of some rows. Each array has impressions and clicks on its last axis."""

    # [features, rows, 2]: for each row's key.
    of_keys: np.ndarray
    # [features, rows or 1, 2]: for all keys together.
    totals: np.ndarray


class Reader(Protocol):
    """Some raw rows, and the other features' values in them."""

    @property
    def null(self) -> Sequence[str]:
        """The texts that stand for a missing value."""

    def column(self, name: str) -> pa.Array:
        """Returns a source column as it is."""

    def columns_of(self, feature: str) -> list[str]:
        """Returns the names of the source columns that a feature reads: its own, and then its members'."""

    def texts(self, column: str) -> Values:
        """Returns a column of single values as texts. Raises `InputError` if it holds lists or maps."""

    def numbers(self, column: str, decimal: Mark | None) -> Values:
        """Returns a column as float64, with NaN for missing. Raises `InputError` if a number is ambiguous."""

    def local_times(self) -> np.ndarray:
        """Returns what the clocks of the spec's time zone show at each row, as int64 microseconds since 1970."""

    def values(self, feature: str) -> Values:
        """Returns the result of a feature's `read`."""

    def member_keys(self, feature: str) -> list[Values]:
        """Returns the `count_keys` of each of a feature's members."""

    def history(self, features: Sequence[str]) -> PastCounts:
        """Returns what these history features know of the rows."""

    def log_sequence(self, main: str) -> Mapping[str, Values]:
        """Returns the rows' values of a main list that is built from the logs, and of its side lists."""
