"""The `text` kind."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from clickcross.features import ragged
from clickcross.features.kinds.base import Shape
from clickcross.features.kinds.encoders import Encoder, VocabularyEncoder
from clickcross.features.kinds.pooled import Pooled
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.lists import truncate_lists
from clickcross.features.parsing.values import Values
from clickcross.features.parsing.words import characters_of, words_of

DEFAULT_NGRAM = {"word": 1, "char": 2}


class Text(Pooled):
    """Free text, which the model gets as a bag of hashed word or character n-grams."""

    type: Literal["text"] = "text"
    unit: Literal["word", "char"] = "word"
    # The number of units in an n-gram.
    ngram: int | None = Field(None, ge=1, le=8)
    hash_buckets: int = Field(65_536, ge=2, le=1 << 30)

    always_stored = "unit ngram hash_buckets"

    counted_as = "text"
    reading_options = frozenset(["unit", "ngram", "max_length"])

    @property
    def shape(self) -> Shape:
        return "bag"

    def columns(self, name: str) -> Sequence[str]:
        return [self.column or name]

    def read(self, name: str, reader: Reader) -> Values:
        texts = reader.texts(self.column or name)
        unit_offsets, flat = (words_of if self.unit == "word" else characters_of)(texts.distinct)
        span = self.ngram or DEFAULT_NGRAM[self.unit]
        lengths = np.diff(unit_offsets)
        # A text shorter than an n-gram is one n-gram.
        ngram_offsets = ragged.offsets_of(np.where(lengths > 0, np.maximum(lengths - span + 1, 1), 0))
        rows = ragged.rows_of(ngram_offsets)
        starts = unit_offsets[rows] + ragged.positions_of(ngram_offsets)
        parts = [
            flat.take(pa.array(starts + step, mask=starts + step >= unit_offsets[rows + 1]))
            for step in range(span)
        ]
        ngrams = pc.binary_join_element_wise(*parts, " " if self.unit == "word" else "", null_handling="skip")
        return truncate_lists(rows, ngrams, np.full(len(rows), np.nan), texts.codes, self.max_length)

    def size(self, vocabulary: pa.Array) -> int:
        return self.hash_buckets + 1

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        return VocabularyEncoder(vocabularies, [feature.hash_buckets for feature in features])
