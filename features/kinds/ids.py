"""Long-tail grouping: kept values are 0..K-1 by rank, all others share K, and missing is K+1."""

from typing import Literal

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import Field, PositiveInt

from clickcross.features.hashing import HashIndex, hash_text, hash_texts
from clickcross.features.kinds.base import COARSE_BINS, MISSING, TAIL, Encoder, Feature
from clickcross.features.values import canonical_ids

LONG_TAIL_SHARE = 0.25
LONG_TAIL_MIN_COUNT = 5


class Id(Feature):
    type: Literal["id"] = "id"
    min_count: PositiveInt | Literal["auto"] = "auto"
    top_k: int = Field(1_000_000, ge=1, le=50_000_000)
    rank_by: Literal["impressions", "clicks"] = "impressions"
    # Being kept for a click or two would tell the model those rows' own labels.
    min_clicks: int = Field(10, ge=1)

    counted_as = "id"
    refreshed_daily = True

    @property
    def uses_clicks(self) -> bool:
        return self.rank_by == "clicks"

    def counted_values(self, texts: pa.Array) -> pa.Array:
        return canonical_ids(texts)

    def coarse_bins(self, values: pa.Array) -> np.ndarray:
        bins = (hash_texts(values) % np.uint64(COARSE_BINS)).astype(np.int64)
        return np.where(values.is_null().to_numpy(zero_copy_only=False), -1, bins)

    def fit(self, counts: pa.Table) -> pa.Array:
        present = pl.DataFrame(counts).drop_nulls("value")
        min_count = _fitting_min_count(present["impressions"]) if self.min_count == "auto" else self.min_count
        kept = present.filter(pl.col("impressions") >= min_count)
        if self.uses_clicks:
            kept = kept.filter(pl.col("clicks") >= self.min_clicks)
        ranked = kept.sort([self.rank_by, "value"], descending=[True, False]).head(self.top_k)
        return ranked["value"].to_arrow().cast(pa.string())

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary) + 2

    def encoder(self, vocabulary: pa.Array) -> Encoder:
        kept = hash_texts(vocabulary)
        index = HashIndex(kept)

        def ids_of(texts: pa.Array) -> np.ndarray:
            values = canonical_ids(texts)
            ids = index.find(hash_texts(values))
            ids[values.is_null().to_numpy(zero_copy_only=False)] = len(kept) + 1
            return ids

        return Encoder(ids_of, np.append(kept, [hash_text(TAIL), hash_text(MISSING)]))


def _fitting_min_count(impressions: pl.Series) -> int:
    """The share of rows whose value was seen once estimates the share of new values tomorrow (Good-Turing).

    Where that is large, rare values are pooled, so that the tail is learned. Elsewhere values come back, and
    each is kept from its first impression: a warm start never returns to the rows that it spent on the tail.
    """
    return LONG_TAIL_MIN_COUNT if (impressions == 1).sum() > LONG_TAIL_SHARE * int(impressions.sum()) else 1
