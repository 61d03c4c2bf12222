"""The `time` kind."""

from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from clickcross.features.kinds.base import Feature
from clickcross.features.kinds.encoders import Encoder, VocabularyEncoder
from clickcross.features.kinds.reader import Reader
from clickcross.features.parsing.values import Values
from clickcross.features.parsing.zones import HOUR

NAMES = {
    "hour": pa.array([str(hour) for hour in range(24)]),
    "weekday": pa.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
}
HOURS_A_WEEK = 7 * 24
# Each part in the first hours of 1970, which began on a Thursday.
BY_HOUR = {"hour": np.arange(HOURS_A_WEEK) % 24, "weekday": (np.arange(HOURS_A_WEEK) // 24 + 3) % 7}


class Time(Feature):
    """The hour or the weekday of the impression's local time."""

    type: Literal["time"] = "time"
    part: Literal["hour", "weekday"]

    counted_as = None
    reading_options = frozenset(["part"])
    uses_timezone = True
    is_ordered = True

    @property
    def needs_time(self) -> bool:
        return True

    def read(self, name: str, reader: Reader) -> Values:
        hours = reader.local_times() // HOUR
        return Values(NAMES[self.part], BY_HOUR[self.part][hours % HOURS_A_WEEK])

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        return NAMES[self.part]

    def size(self, vocabulary: pa.Array) -> int:
        return len(vocabulary)

    @classmethod
    def encoder(cls, features: Sequence[Self], vocabularies: Sequence[pa.Array]) -> Encoder:
        return VocabularyEncoder(vocabularies, [1] * len(features))

    def ordered_names(self, vocabulary: pa.Array) -> list[str] | None:
        return vocabulary.tolist() if self.part == "weekday" else None
