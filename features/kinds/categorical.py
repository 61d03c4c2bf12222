"""The base of the kinds with a vocabulary. Kept values are 0..K-1 by rank, the tail follows, and missing is last."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, Self, final

import pyarrow as pa
from pydantic import Field, PositiveInt, model_validator

from clickcross.features.kinds.base import Feature
from clickcross.features.kinds.encoders import Encoder, VocabularyEncoder
from clickcross.features.kinds.pooled import Pooled
from clickcross.features.parsing.values import as_booleans, canonical_ids, folded

if TYPE_CHECKING:
    from clickcross.features.kinds.id_vocabulary import VocabularyRule

# They decide which values are kept, so only a vocabulary's owner has them.
RANKING_OPTIONS = ("min_count", "top_k", "rank_by")
# They decide a value's id, so all the features of one vocabulary have the same.
SHARED_OPTIONS = ("tail_buckets", "hash_buckets", "fold", "boolean")


class Categorical(Pooled):
    """A feature whose values are categories. Rare ones are grouped into a tail."""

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
    # The feature whose vocabulary and embeddings it uses.
    shares: str | None = None

    always_stored = "min_count top_k rank_by min_clicks tail_buckets hash_buckets"

    refreshed_daily = True

    @model_validator(mode="after")
    def _refuse_unused_vocabulary_options(self) -> Self:
        if self.shares:
            self._refuse_unused(RANKING_OPTIONS, f"with shares; set it on {self.shares!r}")
        if self.hash_buckets:
            self._refuse_unused([*RANKING_OPTIONS, "tail_buckets"], "with hash_buckets")
        if not self.uses_clicks:
            self._refuse_unused(["min_clicks"], "without rank_by: clicks")
        return self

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
    def owner(self) -> str | None:
        return self.shares

    @property
    def inherited_options(self) -> dict[str, Sequence[str]]:
        return {self.owner: SHARED_OPTIONS} if self.owner else {}

    def owner_error(self, owner: Feature) -> str | None:
        if not isinstance(owner, Categorical):
            return "has no vocabulary of ids"
        return f"shares those of {owner.owner!r} itself" if owner.owner else None

    def canonical(self, texts: pa.Array) -> pa.Array:
        """Returns each text as the vocabulary would spell it."""
        return self.respelled(canonical_ids(texts))

    def respelled(self, ids: pa.Array) -> pa.Array:
        """Returns the result of `canonical_ids` under the options `fold` and `boolean`."""
        if self.fold:
            ids = folded(ids)
        return as_booleans(ids) if self.boolean else ids

    @property
    def vocabulary_rule(self) -> "VocabularyRule":
        """The options that decide which values are kept."""
        # Imported here because it needs Polars, which an install for serving lacks.
        from clickcross.features.kinds.id_vocabulary import VocabularyRule

        top_k = 0 if self.hash_buckets else self.top_k
        return VocabularyRule(
            self.min_count, top_k, self.rank_by, self.min_clicks if self.uses_clicks else None
        )

    @final
    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """Applies `vocabulary_rule`. Where the counts are many, the fit stage applies it in parts instead."""
        return self.vocabulary_rule.fit(shards)

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary) + (self.hash_buckets or self.tail_buckets) + 1

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        tail_buckets = [feature.hash_buckets or feature.tail_buckets for feature in features]
        return VocabularyEncoder(vocabularies, tail_buckets)
