"""What the day checks need to know of a feature's counts. It adds up over shards that share no value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.features.kinds.base import COARSE_BINS, Feature
from clickcross.features.parsing.python_values import column_of
from clickcross.features.stats.counts import UnreadableTexts
from clickcross.features.stats.day_health import ColumnSummary
from clickcross.features.stats.profiling.leaks import ClickSpread


class ShardSummary(NamedTuple):
    """The summary of some of a day's values."""

    # The impressions of missing values, followed by those in each of the feature's coarse bins.
    histogram: np.ndarray
    spread: ClickSpread

    @classmethod
    def of(cls, feature: Feature, counts: pa.Table) -> "ShardSummary":
        """Returns the summary of a shard of the feature's merged counts."""
        counts = UnreadableTexts().drop_from(counts)
        keys = column_of(counts["value"])
        histogram = np.bincount(
            feature.coarse_bins(keys) + 1, counts["impressions"].to_numpy(), COARSE_BINS + 1
        )
        return cls(histogram, ClickSpread.of(counts, feature.key_numbers(keys)))


def summarize(shards: Sequence[ShardSummary]) -> ColumnSummary:
    """Returns the summary that day checks use, from those of all the day's shards."""
    impressions = np.sum([shard.histogram for shard in shards], axis=0)
    missing, *histogram = (impressions / impressions.sum()).tolist()
    spread = ClickSpread.joined([shard.spread for shard in shards])
    return ColumnSummary(missing, [round(share, 4) for share in histogram], spread.pooled().leak())
