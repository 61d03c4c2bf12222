"""Quantile buckets: 0..B-1 from low to high, and B for missing."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from clickcross.features.errors import InputError
from clickcross.features.hashing import hash_text, hash_texts
from clickcross.features.kinds.base import COARSE_BINS, MISSING, Encoder, Feature
from clickcross.features.values import as_text, parse_numbers

SIGNIFICANT_DIGITS = 4
MAX_UNREADABLE_SHARE = 0.01


class Bucket(Feature):
    type: Literal["bucket"] = "bucket"
    buckets: int = Field(32, ge=2, le=10_000)

    counted_as = "number"
    refreshed_daily = False
    can_refuse = True

    def counted_values(self, texts: pa.Array) -> pa.Array:
        numbers, unreadable = parse_numbers(texts)
        return pc.if_else(unreadable, texts, as_text(pa.array(on_grid(numbers))))

    def check(self, counts: pa.Table, where: str) -> None:
        _, unreadable = parse_numbers(counts["value"])
        impressions = counts["impressions"].to_numpy()
        bad = impressions * unreadable
        if bad.sum() > MAX_UNREADABLE_SHARE * impressions.sum():
            example = counts["value"][int(bad.argmax())].as_py()
            raise InputError(
                f"In {where}, {bad.sum():,} of {impressions.sum():,} values are not numbers, such as "
                f"{example!r}. A bucket needs plain numbers like 1234.5; for categories, use type id."
            )

    def coarse_bins(self, values: pa.Array) -> np.ndarray:
        """By order of magnitude, so that a change of unit shows."""
        numbers, _ = parse_numbers(values)
        magnitudes = np.floor(np.arcsinh(np.nan_to_num(numbers).clip(-1e30, 1e30) * 100)) % COARSE_BINS
        return np.where(np.isnan(numbers), -1, magnitudes.astype(np.int64))

    def fit(self, counts: pa.Table) -> pa.Array:
        """The lowest value of each bucket but the first."""
        numbers, _ = parse_numbers(counts["value"])
        finite = np.flatnonzero(np.isfinite(numbers))
        ascending = finite[np.argsort(numbers[finite])]
        starts = _bucket_starts(counts["impressions"].to_numpy()[ascending], self.buckets)
        return as_text(pa.array(numbers[ascending][starts], pa.float64()))

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary) + 2

    def encoder(self, vocabulary: pa.Array) -> Encoder:
        boundaries, _ = parse_numbers(vocabulary)

        def ids_of(texts: pa.Array) -> np.ndarray:
            numbers = on_grid(parse_numbers(texts)[0])
            ids = np.searchsorted(boundaries, numbers, side="right").astype(np.int32)
            ids[np.isnan(numbers)] = len(boundaries) + 1
            return ids

        return Encoder(
            ids_of, np.concatenate([[hash_text("-inf")], hash_texts(vocabulary), [hash_text(MISSING)]])
        )


def on_grid(numbers: np.ndarray) -> np.ndarray:
    """Rounds to a few significant digits, which bounds how many distinct values there are to count."""
    with np.errstate(all="ignore"):
        places = np.clip(SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(np.abs(numbers))), -300, 300)
        # Positive powers of ten are exact in binary and negative ones are not.
        scale = 10.0 ** np.abs(places)
        return (
            np.where(places >= 0, np.round(numbers * scale) / scale, np.round(numbers / scale) * scale) + 0.0
        )


def _bucket_starts(impressions: np.ndarray, buckets: int) -> list[int]:
    """Shares out what is left after each bucket, so a heavy value costs one bucket and no more."""
    before = np.concatenate([[0], np.cumsum(impressions)])
    starts, start = [], 0
    for left in range(buckets, 1, -1) if len(impressions) else ():
        share = (before[-1] - before[start]) / left
        filler = int(np.searchsorted(before, before[start] + share)) - 1
        start = filler if filler > start and impressions[filler] >= share else filler + 1
        if start >= len(impressions):
            break
        starts.append(start)
    return starts
