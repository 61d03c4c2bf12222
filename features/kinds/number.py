"""The `number` kind."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from clickcross.features.kinds.base import Shape
from clickcross.features.kinds.buckets import SIGNIFICANT_DIGITS, Bucket, RoundingEncoder, finite_counts
from clickcross.features.kinds.encoders import Encoder, floats_in
from clickcross.features.parsing.numbers import parse_numbers
from clickcross.features.parsing.values import NO_TEXTS, as_text

# Values are clipped to this many standard deviations, so that an outlier cannot spoil the weights.
MAX_Z_SCORE = 10


class Number(Bucket):
    """A number that the model gets as it is. In a cross it takes part by its bucket."""

    type: Literal["number"] = "number"  # type: ignore[assignment]
    log: bool = False
    standardize: bool = True

    always_stored = "log standardize"

    @model_validator(mode="after")
    def _refuse_boundaries(self) -> Self:
        self._refuse_unused(["boundaries"], "on a number; add a bucket feature of the same column")
        return self

    @property
    def shape(self) -> Shape:
        return "number"

    @property
    def stack_key(self) -> Hashable | None:
        key = super().stack_key
        return None if key is None else (key, self.log, self.standardize)

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """Returns the mean and the standard deviation, followed by the boundaries."""
        numbers, impressions = finite_counts(counts := pa.concat_tables(shards))
        if not len(numbers):
            return NO_TEXTS
        scaled = self.transform(numbers)
        mean = np.average(scaled, weights=impressions)
        std = np.sqrt(np.average((scaled - mean) ** 2, weights=impressions))
        # The counts cannot show a spread finer than their rounding.
        std = max(std, abs(mean) * 10.0**-SIGNIFICANT_DIGITS) or 1.0
        return pa.concat_arrays([as_text(pa.array([mean, std])), super().fit([counts])])

    def size(self, vocabulary: pa.Array) -> int:
        """Returns 2: a row that the number multiplies, and a row for missing."""
        return 2

    def starts(self, vocabulary: pa.Array) -> pa.Array:
        return vocabulary[2:]

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        return _NumberEncoder(features[0], vocabularies)

    def transform(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the numbers made finite, and with `log` as sign(x) ln(1 + |x|)."""
        bounded = numbers.clip(-1e30, 1e30)
        return np.sign(bounded) * np.log1p(np.abs(bounded)) if self.log else bounded


class _NumberEncoder(RoundingEncoder):
    def __init__(self, options: Number, vocabularies: Sequence[pa.Array]) -> None:
        super().__init__([options.starts(vocabulary) for vocabulary in vocabularies])
        self._options = options
        # A row of mean and standard deviation for each feature.
        self._moments = np.array(
            [
                parse_numbers(vocabulary[:2])[0] if len(vocabulary) else (0.0, 1.0)
                for vocabulary in vocabularies
            ]
        )

    def numbers_of(self, values: pa.Array) -> np.ndarray:
        raw = floats_in(values).reshape(len(self.selected), -1)
        mean, std = self._moments[self.selected].T[:, :, None]
        numbers = self._options.transform(raw)
        clipped = np.clip(numbers, mean - MAX_Z_SCORE * std, mean + MAX_Z_SCORE * std)
        if self._options.standardize:
            return ((clipped - mean) / std + 0.0).ravel()
        return (np.where(np.isinf(raw), clipped, numbers) + 0.0).ravel()
