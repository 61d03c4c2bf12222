"""The `history` kind. It fits nothing, so no later label can change a row's value."""

from collections.abc import Hashable, Mapping, Sequence
from datetime import date, timedelta
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from clickcross.features import ragged
from clickcross.features.kinds.base import Feature, Shape
from clickcross.features.kinds.encoders import KEY_SEPARATOR, BucketEncoder, Encoder, key_texts
from clickcross.features.kinds.ranged import Ranged
from clickcross.features.kinds.reader import PastCounts, Reader
from clickcross.features.parsing.values import Values, as_text

MAX_DAYS = 366
# The buckets by which it takes part in a cross.
BOUNDARIES = np.arange(-4, 9, 0.25)


class History(Ranged):
    """The click rate, impressions or clicks of a value or a combination, on the days before the row's."""

    type: Literal["history"] = "history"
    # A feature, a cross, or a list of features.
    of: str | list[str] = Field(min_length=1)
    stat: Literal["ctr", "impressions", "clicks"] = "ctr"
    days: int = Field(7, ge=1, le=MAX_DAYS)
    # The last day counted is this many before the row's.
    lag: int = Field(1, ge=1, le=MAX_DAYS)
    top_k: int = Field(1_000_000, ge=1, le=50_000_000)
    # The weight, in impressions, of the prior at the overall click rate.
    smoothing: float = Field(50, gt=0)
    standardize: bool = True
    # In logs without a time, a day that has no earlier day to count counts itself, less each row's own fold.
    folds: int | None = Field(None, ge=2, le=32)
    # Whether the model gets it as a dense input, not through an embedding.
    dense: bool = False
    # Whether the scorer needs each row's time, so that it can refuse the rows of days that it has counted.
    check_time: bool = True

    always_stored = "stat days lag top_k smoothing standardize"

    counted_as = "history"
    reading_options = frozenset()
    combines_members = True

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        if self.stat != "ctr":
            self._refuse_unused(["smoothing"], f"on {self.stat}")
        return self

    @property
    def shape(self) -> Shape:
        return "number"

    @property
    def needs_time(self) -> bool:
        return self.check_time

    @property
    def stack_key(self) -> Hashable:
        """Histories of one statistic are computed together, from one lookup."""
        return self.stat, self.smoothing, self.standardize

    def members(self, crosses: Mapping[str, Sequence[str]]) -> Sequence[str]:
        if isinstance(self.of, list):
            return self.of
        return crosses.get(self.of, [self.of])

    def member_error(self, member: Feature) -> str | None:
        return "is a history itself" if isinstance(member, History) else None

    def days_for(self, day: date) -> list[date]:
        """Returns the days that count for a row of this day, oldest first."""
        return [day - timedelta(self.lag + back) for back in reversed(range(self.days))]

    def count_keys(self, name: str, reader: Reader) -> Values:
        """Returns the members' keys, joined. They do not depend on any vocabulary."""
        members = reader.member_keys(name)
        offsets, picks = ragged.combinations([member.offsets for member in members])
        parts = [
            key_texts(member.distinct).take(member.codes[pick])
            for member, pick in zip(members, picks, strict=True)
        ]
        keys = pc.binary_join_element_wise(*parts, KEY_SEPARATOR).dictionary_encode()
        return Values(keys.dictionary, keys.indices.to_numpy(), offsets)

    def read(self, name: str, reader: Reader) -> Values:
        return self.values_from(reader.history([name]))

    def values_from(self, past: PastCounts) -> Values:
        """Returns the statistic of each feature and row, end to end, as a struct of `scaled` and `plain`."""
        numbers = [part.ravel() for part in self.statistic(past)]
        return Values(pa.StructArray.from_arrays(numbers, ["scaled", "plain"]), np.arange(len(numbers[0])))

    def statistic(self, past: PastCounts) -> tuple[np.ndarray, np.ndarray]:
        """Returns it for each feature and row: scaled, and plain. It is NaN where nothing at all was counted."""
        all_impressions, all_clicks = past.totals[..., 0], past.totals[..., 1]
        known = np.where(all_impressions > 0, 1.0, np.nan)
        if self.stat != "ctr":
            plain = past.of_keys[..., int(self.stat == "clicks")] * known
            return np.log10(1 + plain), plain
        overall = known * (all_clicks + 0.5) / (all_impressions + 1)
        plain = (past.of_keys[..., 1] + self.smoothing * overall) / (past.of_keys[..., 0] + self.smoothing)
        return np.log(plain / (1 - plain) * (1 - overall) / overall), plain

    def size(self, vocabulary: pa.Array) -> int:
        return 2

    def starts(self, vocabulary: pa.Array) -> pa.Array:
        return as_text(pa.array(BOUNDARIES))

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        return _HistoryEncoder([features[0].starts(vocabularies[0])] * len(features), features[0].standardize)


class _HistoryEncoder(BucketEncoder):
    def __init__(self, boundaries: Sequence[pa.Array], standardize: bool) -> None:
        super().__init__(boundaries)
        self._standardize = standardize

    def numbers_to_bucket(self, values: pa.Array) -> np.ndarray:
        # Rounded, so that the last bit cannot decide the bucket of a value with no history.
        return values.field("scaled").to_numpy().round(9)

    def numbers_of(self, values: pa.Array) -> np.ndarray:
        return values.field("scaled" if self._standardize else "plain").to_numpy()
