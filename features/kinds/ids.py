"""The `id` kind. Kept values are 0..K-1 by rank, the tail's buckets follow, and missing is last."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt, model_validator

from clickcross.features.kinds.base import Shape
from clickcross.features.kinds.encoders import Encoder, VocabularyEncoder
from clickcross.features.kinds.pooled import Pooled
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.lists import read_lists, shared_items, truncate_lists
from clickcross.features.parsing.plain_values import plain_id_hashes, plain_id_texts, plain_items
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.values import Values, as_booleans, canonical_ids, folded

LIST_OPTIONS = ("multi", "separator", "weight_separator")


class Id(Pooled):
    """A categorical value, or a list of them. Rare values are grouped into a tail."""

    type: Literal["id"] = "id"
    min_count: PositiveInt | Literal["auto"] = "auto"
    top_k: int = Field(1_000_000, ge=1, le=50_000_000)
    rank_by: Literal["impressions", "clicks"] = "impressions"
    # Keeping a value for one or two clicks would leak the labels of those rows.
    min_clicks: int = Field(10, ge=1)
    tail_buckets: int = Field(1, ge=1, le=1 << 30)
    # Plain hashing, with no vocabulary.
    hash_buckets: int | None = Field(None, ge=2, le=1 << 30)
    # Whether letter case and width are ignored.
    fold: bool = False
    # Whether t, yes, 1 and True are one value.
    boolean: bool = False

    multi: bool = False
    separator: str | None = Field(None, min_length=1)
    weight_separator: str | None = Field(None, min_length=1)
    hadamard: list[str] | None = Field(None, min_length=2, max_length=2)

    always_stored = (
        "min_count top_k rank_by min_clicks tail_buckets hash_buckets multi separator weight_separator "
        "hadamard"
    )

    counted_as = "id"
    reading_options = frozenset([*LIST_OPTIONS, "max_length", "hadamard", "fold", "boolean"])
    refreshed_daily = True

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        if self.hash_buckets:
            self._refuse_unused(["min_count", "top_k", "rank_by", "tail_buckets"], "with hash_buckets")
        if self.hadamard:
            self._refuse_unused(["column", "fold", "boolean", *LIST_OPTIONS], "on a Hadamard product")
        if not self.uses_clicks:
            self._refuse_unused(["min_clicks"], "without rank_by: clicks")
        if self.shape != "bag":
            self._refuse_unused(
                ["max_length", "pooling"], "on a single value; a list needs separator or multi"
            )
        if self.weight_separator == (self.separator or ","):
            raise ValueError("separator and weight_separator must differ.")
        return self

    @property
    def shape(self) -> Shape:
        return "bag" if self.multi or self.separator or self.weight_separator or self.hadamard else "id"

    @property
    def uses_clicks(self) -> bool:
        return self.rank_by == "clicks"

    @property
    def stores_raw_values(self) -> bool:
        return not self.hash_buckets

    @property
    def folds_case(self) -> bool:
        return self.fold

    @property
    def stack_key(self) -> Hashable | None:
        return (self.fold, self.boolean) if self.shape == "id" else None

    def columns(self, name: str) -> Sequence[str]:
        return [] if self.hadamard else [self.column or name]

    def id_column(self, name: str) -> str | None:
        return None if self.hadamard else self.column or name

    def members(self, crosses: Mapping[str, Sequence[str]]) -> Sequence[str]:
        return self.hadamard or []

    def read(self, name: str, reader: Reader) -> Values:
        if self.hadamard:
            left, right = map(reader.values, self.hadamard)
            assert left.offsets is not None
            rows = np.arange(len(left.offsets) - 1)
            return truncate_lists(*shared_items(left, right), rows, self.max_length)
        if self.shape == "bag":
            column = reader.column(self.column or name)
            separators = self.separator or ",", self.weight_separator
            return read_lists(column, *separators, self.max_length, self.canonical, reader.null)
        texts = reader.texts(self.column or name)
        return texts._replace(distinct=self.canonical(texts.distinct))

    def read_plain(self, columns: ListColumns, names: Sequence[str]) -> Values | None:
        values = columns.values_of(names)
        offsets = weights = None
        if self.shape == "bag":
            if self.hadamard or self.weight_separator:
                return None
            if not (items := plain_items(values, self.separator or ",", self.max_length)):
                return None
            values, offsets = items
            weights = np.full(len(values), np.nan)
        if not (spelled := plain_id_texts(values)):
            return None
        texts, are_texts = spelled
        if are_texts and offsets is None:
            columns.texts.update(names)
        hashes = plain_id_hashes(texts, len(values), self.fold, self.boolean)
        return None if hashes is None else Values(hashes, np.arange(len(values)), offsets, weights)

    def canonical(self, texts: pa.Array) -> pa.Array:
        """Returns each text as the vocabulary would spell it."""
        ids = canonical_ids(texts)
        if self.fold:
            ids = folded(ids)
        return as_booleans(ids) if self.boolean else ids

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        # Imported here because it needs Polars, which an install for serving lacks.
        from clickcross.features.kinds.id_vocabulary import VocabularyRule

        min_clicks = self.min_clicks if self.uses_clicks else None
        rule = VocabularyRule(
            self.min_count, 0 if self.hash_buckets else self.top_k, self.rank_by, min_clicks
        )
        return rule.fit(shards)

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary) + (self.hash_buckets or self.tail_buckets) + 1

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        tail_buckets = [feature.hash_buckets or feature.tail_buckets for feature in features]
        return VocabularyEncoder(vocabularies, tail_buckets)
