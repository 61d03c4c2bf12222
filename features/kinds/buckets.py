"""The `bucket` kind. Buckets are 0..B-1 from low to high, and missing is B."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import count, pairwise
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from clickcross.common.dictionaries import gather
from clickcross.common.kernels import kernel
from clickcross.features.kinds.base import COARSE_BINS, Feature
from clickcross.features.kinds.encoders import BucketEncoder, Encoder, floats_in
from clickcross.features.kinds.ranged import Ranged
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.lists import shared_items
from clickcross.features.parsing.numbers import Mark, parse_numbers
from clickcross.features.parsing.plain_values import plain_floats
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.values import Values, as_text, flags_of
from clickcross.features.parsing.vectors import holds_vectors, matrix_in, norms_of, row_products

SIGNIFICANT_DIGITS = 4
POWERS = np.array([float(10**power) for power in range(301)])


class CountedAsNumbers(Feature):
    """A feature whose `count_keys` are numbers."""

    def key_numbers(self, keys: pa.Array) -> np.ndarray:
        return parse_numbers(keys, ".")[0]

    def coarse_bins(self, keys: pa.Array) -> np.ndarray:
        """Returns bins by order of magnitude, so that a change of unit shows."""
        numbers = self.key_numbers(keys)
        magnitudes = np.floor(np.arcsinh(np.nan_to_num(numbers).clip(-1e30, 1e30) * 100)) % COARSE_BINS
        return np.where(np.isnan(numbers), -1, magnitudes.astype(np.int64))


class Bucket(CountedAsNumbers, Ranged):
    """A number that the model gets as the id of its range."""

    type: Literal["bucket"] = "bucket"
    # Where the number comes from, if not the column of the feature's name.
    column: str | None = None
    product: list[str] | None = Field(None, min_length=2)
    inner: list[str] | None = Field(None, min_length=2, max_length=2)
    cosine: list[str] | None = Field(None, min_length=2, max_length=2)
    decimal: Mark | None = None
    method: Literal["quantile", "log"] = "quantile"
    buckets: int = Field(32, ge=2, le=10_000)
    boundaries: list[float] | None = Field(None, min_length=1, max_length=10_000)

    always_stored = "column product inner decimal method buckets boundaries"

    counted_as = "number"
    reading_options = frozenset(["product", "inner", "cosine", "decimal", "boundaries"])
    has_boundaries = True

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        if self.inner:
            self._refuse_unused(["column", "product", "decimal", "cosine"], "on an inner product")
        if self.cosine:
            self._refuse_unused(["column", "product", "decimal"], "on a cosine")
        if self.product:
            self._refuse_unused(["column"], "on a product")
        if self.boundaries:
            self._refuse_unused(["method", "buckets"], "with boundaries")
            if any(low >= high for low, high in pairwise(self.boundaries)):
                raise ValueError("the boundaries must rise.")
        return self

    @property
    def stack_key(self) -> Hashable | None:
        # Under a decimal comma, a joined column of texts could no longer tell the number 1.234 from the text.
        if self.inner or self.cosine or self.product or self.decimal == ",":
            return None
        return self.decimal, bool(self.boundaries)

    def columns(self, name: str) -> Sequence[str]:
        return [] if self.inner or self.cosine else self.product or [self.column or name]

    def number_columns(self, name: str) -> dict[str, Mark | None]:
        return dict.fromkeys(self.columns(name), self.decimal)

    def members(self, crosses: Mapping[str, Sequence[str]]) -> Sequence[str]:
        return self.inner or self.cosine or []

    def member_error(self, member: Feature) -> str | None:
        if member.shape == "vector":
            return None
        return "is not a vector" if self.cosine else super().member_error(member)

    def members_error(self, members: Sequence[Feature]) -> str | None:
        dims = [member.vector_dim for member in members]
        sides = [f"a vector of {dim:,} numbers" if dim else "made of ids" for dim in dims]
        return f"the first is {sides[0]}, and the second {sides[1]}" if len(set(sides)) > 1 else None

    def read(self, name: str, reader: Reader) -> Values:
        if self.inner:
            return _inner_product(*map(reader.values, self.inner))
        if self.cosine:
            return _cosine(*map(matrix_in, map(reader.values, self.cosine)))
        factors = [reader.numbers(column, self.decimal) for column in self.columns(name)]
        if len(factors) == 1:
            return factors[0]
        with np.errstate(all="ignore"):
            product = np.prod([factor.distinct.to_numpy()[factor.codes] for factor in factors], axis=0)
        return Values.of_numbers(product, pa.concat_arrays([factor.unreadable for factor in factors]))

    def read_plain(self, columns: ListColumns, names: Sequence[str]) -> Values | None:
        numbers = plain_floats(columns.values_of(names)) if self.stack_key else None
        return None if numbers is None else Values(numbers, np.arange(len(numbers)))

    def count_keys(self, name: str, reader: Reader) -> Values:
        values = reader.values(name)
        if self.boundaries:
            # Rounding could move a number across a boundary, so it is counted under its bucket's lowest value.
            buckets = BucketEncoder([as_text(pa.array(self.boundaries))]).ids_of(values.distinct)
            numbers = np.array([-np.inf, *self.boundaries, np.nan])[buckets]
        else:
            numbers = round_significant(values.distinct.to_numpy())
        return number_keys(values, numbers)

    def key_hashes(self, keys: pa.Array, encoder: Encoder) -> np.ndarray:
        """Returns the token of each key's bucket, since a history counts numbers by bucket."""
        return encoder.key_hashes_of(pa.array(self.key_numbers(keys)))

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """Returns the lowest value of each bucket but the first."""
        numbers, impressions = finite_counts(pa.concat_tables(shards))
        if self.boundaries:
            starts = np.array(self.boundaries) + 0.0
        elif self.method == "log":
            starts = _log_starts(numbers, self.buckets)
        else:
            starts = numbers[_quantile_starts(impressions, self.buckets)]
        return as_text(pa.array(starts, pa.float64()))

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary) + 2

    def starts(self, vocabulary: pa.Array) -> pa.Array:
        return vocabulary

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        return BucketEncoder(vocabularies) if features[0].boundaries else RoundingEncoder(vocabularies)


class RoundingEncoder(BucketEncoder):
    """Rounds numbers as they were rounded for counting, where the boundaries were fitted to the counts."""

    def numbers_to_bucket(self, values: pa.Array) -> np.ndarray:
        return round_significant(floats_in(values))


def number_keys(values: Values, numbers: np.ndarray) -> Values:
    """Returns the values with the text of a number in place of each entry of `distinct`."""
    keys, codes = np.unique(numbers, return_inverse=True)
    return values._replace(
        distinct=as_text(pa.array(keys)), codes=gather(codes.astype(np.int32), values.codes)
    )


def finite_counts(counts: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Returns the finite numbers in ascending order, and their impressions."""
    numbers, _ = parse_numbers(counts["value"])
    finite = np.flatnonzero(np.isfinite(numbers))
    ascending = finite[np.argsort(numbers[finite])]
    return numbers[ascending], counts["impressions"].to_numpy()[ascending]


@kernel
def round_significant(numbers: np.ndarray) -> np.ndarray:
    """Rounds to a few significant digits, which bounds the number of distinct values to count."""
    rounded = numbers + 0.0
    for row, number in enumerate(numbers):
        if np.isfinite(number) and (abs(number) >= POWERS[SIGNIFICANT_DIGITS] or number != np.rint(number)):
            decimals = int(SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(abs(number))))
            # Positive powers of ten are exact in binary and negative ones are not.
            scale = POWERS[min(abs(decimals), len(POWERS) - 1)]
            rounded[row] = (
                np.rint(number * scale) / scale if decimals >= 0 else np.rint(number / scale) * scale
            ) + 0.0
    return rounded


def _inner_product(left: Values, right: Values) -> Values:
    """Returns each row's inner product, which is missing if either side is."""
    if holds_vectors(left):
        return Values.of_numbers(row_products(matrix_in(left), matrix_in(right)))
    rows, _, products = shared_items(left, right)
    missing = ~(_has_value(left) & _has_value(right))
    return Values.of_numbers(np.where(missing, np.nan, np.bincount(rows, products, left.rows)))


def _cosine(left: np.ndarray, right: np.ndarray) -> Values:
    """Returns each row's cosine, which is missing if either vector is missing or zero."""
    with np.errstate(invalid="ignore"):
        return Values.of_numbers((row_products(left, right) / norms_of(left) / norms_of(right)).clip(-1, 1))


def _has_value(values: Values) -> np.ndarray:
    """Returns whether each row has a value that is not missing."""
    present = flags_of(values.distinct.is_valid())[values.codes]
    if values.offsets is None or not values.rows:
        return present
    return np.logical_or.reduceat(present, values.offsets[:-1])


def _log_starts(numbers: np.ndarray, buckets: int) -> np.ndarray:
    """Returns the power of 2 at or below each number; or of 4, 8 and so on if those would be too many."""
    with np.errstate(all="ignore"):
        for step in count(1):
            exponents = np.floor(np.sign(numbers) * np.log2(np.abs(numbers)) / step) * step
            starts = np.where(numbers == 0, 0, np.sign(numbers) * 2.0 ** (np.sign(numbers) * exponents))
            starts = np.unique(round_significant(starts))[1:]
            if len(starts) < buckets or step == 64:
                break
    return starts[: buckets - 1]


def _quantile_starts(impressions: np.ndarray, buckets: int) -> list[int]:
    """Returns where each bucket begins. Each takes an equal share of what is left, so a heavy value uses just one."""
    before = np.concatenate([[0], np.cumsum(impressions)])
    starts = []
    start = 0
    for buckets_left in range(buckets, 1, -1) if len(impressions) else ():
        share = (before[-1] - before[start]) / buckets_left
        last = int(np.searchsorted(before, before[start] + share)) - 1
        start = last if last > start and impressions[last] >= share else last + 1
        if start >= len(impressions):
            break
        starts.append(start)
    return starts
