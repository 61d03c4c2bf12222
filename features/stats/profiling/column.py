"""One column of the sample."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.parsing.numbers import Spellings, floats_of, says_missing
from clickcross.features.parsing.python_values import column_of
from clickcross.features.parsing.unreadable import MAX_UNREADABLE_SHARE
from clickcross.features.parsing.values import Values, as_json, canonical_ids, flags_of
from clickcross.features.stats.counts import count_values, merge_counts
from clickcross.features.stats.profiling.counts import ValueCounts
from clickcross.features.stats.profiling.lists import could_be_lists


class Column:
    """A column of the sample, with the counts of its distinct texts as the logs spell them."""

    def __init__(self, name: str, array: pa.Array, labels: np.ndarray) -> None:
        self.name = name
        self.data_type = array.type
        if pa.types.is_nested(array.type):
            array = pa.array([as_json(value) if value else None for value in array.tolist()], pa.string())
        self.row_texts = array
        values = Values.of(array)
        self.codes = values.codes
        spelled = pc.if_else(
            canonical_ids(values.distinct).is_valid(), pc.utf8_trim_whitespace(values.distinct), None
        )
        self.counts = merge_counts([count_values(values._replace(distinct=spelled), labels)]).sort_by("value")
        present = self.counts.drop_null()
        self.texts = column_of(present["value"])
        self.impressions = present["impressions"].to_numpy()
        self.present = ValueCounts(pl.Series(self.texts), self.impressions, present["clicks"].to_numpy())
        self.spellings = Spellings(self.texts)
        plain = flags_of(floats_of(self.spellings.texts).is_valid())
        readable = plain | self.spellings.reads_with["."] | self.spellings.reads_with[","]
        # Which of the texts are neither a number nor a word for missing.
        self.is_stray = ~readable & ~says_missing(self.spellings.texts)
        self.stray_share = self.impressions[self.is_stray].sum() / max(self.impressions.sum(), 1)
        self.is_numeric = self.stray_share <= MAX_UNREADABLE_SHARE and not could_be_lists(
            name, self.present.values
        )

    @property
    def is_unique(self) -> bool:
        """Whether nearly every row has its own value."""
        return len(self.texts) >= 0.995 * len(self.row_texts) > 100

    def is_attribute_of(self, other: "Column") -> bool:
        """Returns whether the other column has more values, which recur and each determine this one's value."""
        values = other.counts.num_rows
        if not self.counts.num_rows < values <= len(self.codes) / 2:
            return False
        pairs = pl.Series(other.codes.astype(np.int64) << 32 | self.codes).n_unique()
        return pairs <= 1.02 * values
