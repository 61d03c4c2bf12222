"""The `vector` kind."""

from collections.abc import Iterable, Sequence
from typing import Literal, Self

import pyarrow as pa
from pydantic import Field

from clickcross.common.errors import InputError
from clickcross.features.kinds.base import Shape
from clickcross.features.kinds.buckets import CountedAsNumbers, number_keys, round_significant
from clickcross.features.kinds.encoders import BucketEncoder, Encoder
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.unreadable import Expected
from clickcross.features.parsing.values import NO_TEXTS, Values
from clickcross.features.parsing.vectors import MAX_DIM, MIN_DIM, matrix_in, norms_of, read_vectors


class Vector(CountedAsNumbers):
    """A fixed number of floats, which the model projects to one embedding. It is counted by its norm."""

    type: Literal["vector"] = "vector"
    # The source column, if it is not the feature's name.
    column: str | None = None
    dim: int = Field(ge=MIN_DIM, le=MAX_DIM)

    counted_as = "vector"
    reading_options = frozenset(["dim"])

    @property
    def expected(self) -> Expected:
        advice = "A vector needs as many finite numbers as its `dim` says, or none."
        return Expected(f"vectors of {self.dim} numbers", advice, is_whole_cell=True)

    @property
    def shape(self) -> Shape:
        return "vector"

    @property
    def vector_dim(self) -> int:
        return self.dim

    def columns(self, name: str) -> Sequence[str]:
        return [self.column or name]

    def read(self, name: str, reader: Reader) -> Values:
        column = self.column or name
        try:
            return read_vectors(reader.column(column), self.dim, reader.null)
        except InputError as error:
            raise InputError(f"In column {column!r}, {error}") from None

    def count_keys(self, name: str, reader: Reader) -> Values:
        values = reader.values(name)
        norms = norms_of(matrix_in(values))
        return number_keys(Values.of_numbers(norms, values.unreadable), round_significant(norms))

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """It has no vocabulary, but reading the counts to their end reports the unreadable vectors."""
        for _ in shards:
            pass
        return NO_TEXTS

    def size(self, vocabulary: pa.Array) -> int:
        """Returns a row for each dimension, and one for missing."""
        return self.dim + 1

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        """A vector has no ids, so this is never asked for one."""
        return BucketEncoder(vocabularies)
