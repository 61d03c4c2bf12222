"""What every kind of feature does: read, count, fit, encode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.features.hashing import hash_text, hash_texts
from clickcross.features.rows import Rows
from clickcross.features.settings import Settings
from clickcross.features.values import NO_TEXTS, Values

if TYPE_CHECKING:
    from clickcross.features.spec import Cross

# No UTF-8 text holds the byte 0xFF, so no value can share these tokens.
TAIL = b"\xfftail"
MISSING = b"\xffmissing"

COARSE_BINS = 32

# What the model gets for a row: one id, one number, or several weighted ids.
Shape = Literal["id", "number", "bag"]


class Encoder(NamedTuple):
    # From distinct values to int32 ids.
    ids_of: Callable[[pa.Array], np.ndarray]
    # From ids to hashes of what they stand for. Crosses hash these, so they outlive a renumbering.
    tokens_of: Callable[[np.ndarray], np.ndarray]
    # For a number: from distinct values to what the model gets. Its ids then serve crosses alone.
    numbers_of: Callable[[pa.Array], np.ndarray] | None = None


class Feature(Settings, ABC):
    type: str

    # Features with the same word, columns and `reading` options share their rows in `counts`. None is not counted.
    counted_as: ClassVar[str | None]
    reading: ClassVar[frozenset[str]]
    # Whether each run fits the vocabulary anew, or keeps it for as long as it can.
    refreshed_daily: ClassVar[bool] = False
    needs_time: ClassVar[bool] = False

    @property
    def shape(self) -> Shape:
        return "id"

    @property
    def width(self) -> int:
        """The most ids that a row can have."""
        return 1

    @property
    def uses_clicks(self) -> bool:
        return False

    def columns(self, name: str) -> Sequence[str]:
        """The source columns that it reads itself."""
        return []

    def members(self, crosses: Mapping[str, "Cross"]) -> Sequence[str]:
        """The features that it is made from."""
        return []

    def unfit_member(self, member: "Feature") -> str | None:
        """Why it cannot be made from this feature."""
        return None if member.shape == "bag" and not member.members({}) else "is no list or text column"

    @abstractmethod
    def read(self, name: str, rows: Rows) -> Values: ...

    def counted(self, name: str, rows: Rows) -> Values:
        """The texts under which the rows are counted; null for missing."""
        return rows.values(name)

    def coarse_bins(self, values: pa.Array) -> np.ndarray:
        """For each counted value one of `COARSE_BINS` bins, by which days are compared; -1 for missing."""
        return hashed(values, COARSE_BINS, missing=-1)

    def fit(self, counts: pa.Table) -> pa.Array:
        """The vocabulary, as texts, from merged counts."""
        return NO_TEXTS

    @abstractmethod
    def size(self, vocabulary: pa.Array) -> int:
        """How many rows it takes in an embedding table."""

    @abstractmethod
    def encoder(self, vocabulary: pa.Array) -> Encoder: ...

    def _refuse_idle(self, options: Sequence[str], because: str) -> None:
        for option in options:
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"{option} has no effect {because}.")


def hashed(values: pa.Array, buckets: int, missing: int) -> np.ndarray:
    ids = (hash_texts(values) % np.uint64(buckets)).astype(np.int32)
    ids[values.is_null().to_numpy(zero_copy_only=False)] = missing
    return ids


def tail_tokens(buckets: np.ndarray, count: int) -> np.ndarray:
    """The tokens of `count` hashed buckets, and of missing, which comes after them."""
    return np.where(buckets == count, hash_text(MISSING), hash_text(TAIL) + buckets.astype(np.uint64))
