"""The interface of a feature kind: how it reads, counts, fits and encodes its values."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.hashing import buckets_of, hash_texts
from clickcross.common.settings import StoredSettings
from clickcross.features.kinds.encoders import Encoder
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.numbers import Mark
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.unreadable import NUMBERS, Expected
from clickcross.features.parsing.values import NO_TEXTS, Values, bytes_of

TAIL_NAME = "(tail)"
MISSING_NAME = "(missing)"
RESERVED_NAMES = r"\\*\((?:tail|missing)\)"

COARSE_BINS = 32

# What the model gets for a row: one id, one number, several weighted ids, or a fixed number of floats.
Shape = Literal["id", "number", "bag", "vector"]


class Feature(StoredSettings, ABC):
    """The options and the behaviour of one kind of feature.

    A kind must define `read`, `size` and `encoder`. All else has a default that suits a single id.
    """

    type: str

    always_stored = "type"

    # Features with the same `counted_as`, columns and `reading_options` share their rows in the `counts` table.
    # A kind whose `counted_as` is None is not counted.
    counted_as: ClassVar[str | None]
    reading_options: ClassVar[frozenset[str]]
    # Whether each run fits the vocabulary again. Otherwise it is kept for as long as possible.
    refreshed_daily: ClassVar[bool] = False
    # Whether its values change with the spec's time zone.
    uses_timezone: ClassVar[bool] = False
    # Whether its values are a fixed few in an order, such as ranges or hours.
    is_ordered: ClassVar[bool] = False
    # Whether its vocabulary holds bucket boundaries, so that a new fit changes how values are grouped.
    has_boundaries: ClassVar[bool] = False
    # Whether it reads every combination of its members' items, as a cross does.
    combines_members: ClassVar[bool] = False

    @classmethod
    def among(cls, features: Mapping[str, "Feature"]) -> dict[str, Self]:
        """Returns those of the features that are of this kind."""
        return {name: feature for name, feature in features.items() if isinstance(feature, cls)}

    # What the options imply.

    @property
    def shape(self) -> Shape:
        """What the model gets for a row."""
        return "id"

    @property
    def width(self) -> int:
        """The largest number of ids that a row can have."""
        return 1

    @property
    def vector_dim(self) -> int:
        """The number of floats in a row, for the shape `vector`; otherwise 0."""
        return 0

    @property
    def needs_time(self) -> bool:
        """Whether every row must come with its time."""
        return False

    @property
    def uses_clicks(self) -> bool:
        """Whether labels affect the vocabulary."""
        return False

    @property
    def stores_raw_values(self) -> bool:
        """Whether the vocabulary holds values from the logs, which `forget` must erase."""
        return False

    @property
    def folds_case(self) -> bool:
        """Whether ids that differ only in letter case or width are the same id."""
        return False

    @property
    def expected(self) -> Expected:
        """What its values must be, for messages about those that it cannot read."""
        return NUMBERS

    @property
    def has_items(self) -> bool:
        """Whether its values are ids or tokens that `inner` and `hadamard` can match with another feature's."""
        return False

    @property
    def owner(self) -> str | None:
        """The feature whose vocabulary and embeddings it shares, if any."""
        return None

    @property
    def inherited_options(self) -> dict[str, Sequence[str]]:
        """The options that it takes from other features, by feature. A spec fills them in."""
        return {}

    @property
    def stack_key(self) -> Hashable | None:
        """Equal for features of this kind whose columns can be joined end to end and read as one column.

        Such a feature reads one value a row from one column. None says that it must be read alone.
        """
        return None

    def columns(self, name: str) -> Sequence[str]:
        """Returns the source columns that it reads directly, not through its members."""
        return []

    def id_column(self, name: str) -> str | None:
        """Returns the source column that it reads as ids, if any."""
        return None

    def number_columns(self, name: str) -> dict[str, Mark | None]:
        """Returns the source columns that it reads as numbers, each with its decimal mark."""
        return {}

    def members(self, crosses: Mapping[str, Sequence[str]]) -> Sequence[str]:
        """Returns the features that it is computed from. `crosses` has the members of each cross."""
        return []

    def member_error(self, member: "Feature") -> str | None:
        """Returns why it cannot be computed from this feature, or None if it can."""
        return None if member.has_items else "is not an id, a list or text column, or a sequence"

    def members_error(self, members: Sequence["Feature"]) -> str | None:
        """Returns why it cannot be computed from these features together, though it can from each; or None."""
        return None

    def owner_error(self, owner: "Feature") -> str | None:
        """Returns why it cannot share this feature's vocabulary and embeddings, or None if it can."""
        return None

    # Reading and counting.

    @abstractmethod
    def read(self, name: str, reader: Reader) -> Values:
        """Returns its values in the reader's rows. A row's values must not depend on any other row."""

    def read_plain(self, columns: ListColumns, names: Sequence[str]) -> Values | None:
        """A shortcut of `read` for Python values that need no parsing, in these columns end to end; or None.

        Its `distinct` is a NumPy array that only the kind's encoder understands. A subclass that changes `read` must
        override this too.
        """
        return None

    def count_keys(self, name: str, reader: Reader) -> Values:
        """Returns the texts under which the rows are counted. Missing is null."""
        return reader.values(name)

    def key_numbers(self, keys: pa.Array) -> np.ndarray | None:
        """Returns the number that each of the `count_keys` stands for, or None if they are not numbers."""
        return None

    def key_hashes(self, keys: pa.Array, encoder: Encoder) -> np.ndarray:
        """Returns the hash under which a history table finds each of the `count_keys`."""
        return hash_texts(keys)

    def coarse_bins(self, keys: pa.Array) -> np.ndarray:
        """Returns for each of the `count_keys` one of the `COARSE_BINS` that day checks compare; -1 if missing."""
        bins = buckets_of(hash_texts(keys), COARSE_BINS)
        bins[keys.is_null().to_numpy(zero_copy_only=False)] = -1
        return bins

    # Fitting and encoding.

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """Returns the vocabulary as texts, from tables of merged counts that share no value."""
        return NO_TEXTS

    @abstractmethod
    def size(self, vocabulary: pa.Array) -> int:
        """Returns the number of rows that it takes in an embedding table."""

    @classmethod
    @abstractmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        """Returns the encoder of one feature, or of several that share a `stack_key`."""

    def pooling_weights(self, values: Values) -> np.ndarray | None:
        """Returns the weight of each item of a bag. Other shapes have none."""
        return None

    # Showing ids to people.

    def names(self, vocabulary: pa.Array, ids: pa.Array) -> pa.Array:
        """Returns what each id stands for: a vocabulary value, a tail bucket, or missing."""
        missing_id = self.size(vocabulary) - 1
        is_kept = pc.less(ids, len(vocabulary))
        bucket = pc.subtract(ids, len(vocabulary)).cast(pa.string())
        has_one_bucket = missing_id == len(vocabulary) + 1
        tail = TAIL_NAME if has_one_bucket else pc.binary_join_element_wise("(tail ", bucket, ")", "")
        others = pc.if_else(pc.equal(ids, missing_id), MISSING_NAME, tail)
        return pc.if_else(is_kept, _escape(vocabulary.take(pc.if_else(is_kept, ids, None))), others)

    def ordered_names(self, vocabulary: pa.Array) -> list[str] | None:
        """Returns all its readable values in order, or None if sorting the values gives their order."""
        return None

    def readable(self, values: pa.Array, vocabulary: pa.Array, encoder: Encoder) -> pa.Array:
        """Returns the values as `cross_stats` stores them: raw, whether or not the vocabulary keeps them."""
        return _escape(values).fill_null(MISSING_NAME)

    def ids_of_readable(self, texts: pa.Array, vocabulary: pa.Array, encoder: Encoder) -> pa.Array:
        """Returns the id of each text from `readable`, or null where it stands for several ids."""
        values = pc.replace_substring_regex(texts, rf"^\\({RESERVED_NAMES})$", r"\1")
        ids = encoder.ids_of(pc.if_else(pc.equal(texts, MISSING_NAME), None, values))
        return pc.if_else(pc.equal(texts, TAIL_NAME), None, ids)

    def _refuse_unused(self, options: Sequence[str], because: str) -> None:
        for option in options:
            if getattr(self, option) != type(self).model_fields[option].default:
                raise ValueError(f"{option} has no effect {because}.")


def _escape(values: pa.Array) -> pa.Array:
    """Puts a backslash before each value that looks like `TAIL_NAME` or `MISSING_NAME`."""
    if b"(" not in bytes_of(values):
        return values
    return pc.replace_substring_regex(values, f"^({RESERVED_NAMES})$", r"\\\1")
