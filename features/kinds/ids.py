"""Long-tail grouping: kept values are 0..K-1 by rank, the tail's buckets follow, and missing is last."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import Field, PositiveInt, model_validator

from clickcross.features.hashing import HashIndex, hash_texts
from clickcross.features.kinds.base import Encoder, Shape, tail_tokens
from clickcross.features.kinds.pooled import Pooled
from clickcross.features.lists import capped, read_lists, shared
from clickcross.features.rows import Rows
from clickcross.features.values import NO_TEXTS, Values, canonical_ids

LONG_TAIL_SHARE = 0.25
LONG_TAIL_MIN_COUNT = 5
LIST_OPTIONS = ("multi", "separator", "weight_separator")


class Id(Pooled):
    type: Literal["id"] = "id"
    min_count: PositiveInt | Literal["auto"] = "auto"
    top_k: int = Field(1_000_000, ge=1, le=50_000_000)
    rank_by: Literal["impressions", "clicks"] = "impressions"
    # Being kept for a click or two would tell the model those rows' own labels.
    min_clicks: int = Field(10, ge=1)
    tail_buckets: int = Field(1, ge=1, le=1 << 30)
    # Plain hashing, with no vocabulary.
    hash_buckets: int | None = Field(None, ge=2, le=1 << 30)
    multi: bool = False
    separator: str | None = Field(None, min_length=1)
    weight_separator: str | None = Field(None, min_length=1)
    hadamard: list[str] | None = Field(None, min_length=2, max_length=2)

    counted_as = "id"
    reading = frozenset([*LIST_OPTIONS, "max_length", "hadamard"])
    refreshed_daily = True

    @model_validator(mode="after")
    def _every_option_matters(self) -> Self:
        if self.hash_buckets:
            self._refuse_idle(["min_count", "top_k", "rank_by", "tail_buckets"], "with hash_buckets")
        if self.hadamard:
            self._refuse_idle(["column", *LIST_OPTIONS], "on a Hadamard product")
        if not self.uses_clicks:
            self._refuse_idle(["min_clicks"], "without rank_by: clicks")
        if self.shape != "bag":
            self._refuse_idle(["max_length", "pooling"], "on a single value; a list needs separator or multi")
        if self.weight_separator == (self.separator or ","):
            raise ValueError("separator and weight_separator must differ.")
        return self

    @property
    def shape(self) -> Shape:
        return "bag" if self.multi or self.separator or self.weight_separator or self.hadamard else "id"

    @property
    def uses_clicks(self) -> bool:
        return self.rank_by == "clicks"

    def columns(self, name: str) -> Sequence[str]:
        return [] if self.hadamard else [self.column or name]

    def members(self, crosses: Mapping[str, Any]) -> Sequence[str]:
        return self.hadamard or []

    def read(self, name: str, rows: Rows) -> Values:
        if self.hadamard:
            left, right = map(rows.values, self.hadamard)
            assert left.offsets is not None
            return capped(*shared(left, right), np.arange(len(left.offsets) - 1), self.max_length)
        if self.shape == "bag":
            column = rows.raw.columns[self.column or name]
            return read_lists(column, self.separator or ",", self.weight_separator, self.max_length)
        texts = rows.texts(self.column or name)
        return replace(texts, distinct=canonical_ids(texts.distinct))

    def fit(self, counts: pa.Table) -> pa.Array:
        if self.hash_buckets:
            return NO_TEXTS
        present = pl.DataFrame(counts).drop_nulls("value")
        min_count = _fitting_min_count(present["impressions"]) if self.min_count == "auto" else self.min_count
        kept = present.filter(pl.col("impressions") >= min_count)
        if self.uses_clicks:
            kept = kept.filter(pl.col("clicks") >= self.min_clicks)
        ranked = kept.sort([self.rank_by, "value"], descending=[True, False]).head(self.top_k)
        return ranked["value"].to_arrow().cast(pa.string())

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary) + (self.hash_buckets or self.tail_buckets) + 1

    def encoder(self, vocabulary: pa.Array) -> Encoder:
        return grouping(vocabulary, self.hash_buckets or self.tail_buckets)


def grouping(vocabulary: pa.Array, tail_buckets: int) -> Encoder:
    kept = hash_texts(vocabulary)
    index = HashIndex(kept)

    def ids_of(values: pa.Array) -> np.ndarray:
        hashes = hash_texts(values)
        ids = index.find(hashes)
        if tail_buckets > 1:
            ids += (ids == len(kept)) * (hashes % np.uint64(tail_buckets)).astype(np.int32)
        ids[values.is_null().to_numpy(zero_copy_only=False)] = len(kept) + tail_buckets
        return ids

    def tokens_of(ids: np.ndarray) -> np.ndarray:
        tokens, is_kept = tail_tokens(ids - len(kept), tail_buckets), ids < len(kept)
        tokens[is_kept] = kept[ids[is_kept]]
        return tokens

    return Encoder(ids_of, tokens_of)


def _fitting_min_count(impressions: pl.Series) -> int:
    """The share of rows whose value was seen once estimates the share of new values tomorrow (Good-Turing).

    Where that is large, rare values are pooled, so that the tail is learned. Elsewhere values come back, and
    each is kept from its first impression: a warm start never returns to the rows that it spent on the tail.
    """
    return LONG_TAIL_MIN_COUNT if (impressions == 1).sum() > LONG_TAIL_SHARE * int(impressions.sum()) else 1
