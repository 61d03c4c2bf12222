"""Chooses the values that an `id` feature keeps."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import polars as pl
import pyarrow as pa

from clickcross.features.parsing.values import NO_TEXTS

LONG_TAIL_SHARE = 0.25
LONG_TAIL_MIN_COUNT = 5


class VocabularyRule(NamedTuple):
    """The options of an `id` feature that decide its vocabulary. With `top_k` 0, it keeps no value."""

    min_count: int | Literal["auto"]
    top_k: int
    rank_by: str
    min_clicks: int | None

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """Returns the kept values by rank, from tables of merged counts that share no value."""
        # With `auto`, which minimum applies is known only after the last shard.
        min_counts = [1, LONG_TAIL_MIN_COUNT] if self.min_count == "auto" else [self.min_count]
        candidates = list[pl.DataFrame]()
        seen_once = rows = 0
        for counts in shards:
            present = pl.DataFrame(counts).drop_nulls("value")
            seen_once += int((present["impressions"] == 1).sum())
            rows += int(present["impressions"].sum())
            if sum(map(len, candidates)) > 2 * len(min_counts) * self.top_k:
                tops = [self._top(candidates, min_count) for min_count in min_counts]
                candidates = [pl.concat(tops).unique("value")]
            if self.top_k:
                candidates.append(present.filter(pl.col("impressions") >= min_counts[0]))
        if not candidates:
            return NO_TEXTS
        min_count = min_counts[-1] if _has_long_tail(seen_once, rows) else min_counts[0]
        return self._top(candidates, min_count)["value"].to_arrow().cast(pa.string())

    def _top(self, candidates: list[pl.DataFrame], min_count: int) -> pl.DataFrame:
        kept = pl.concat(candidates).filter(pl.col("impressions") >= min_count)
        if self.min_clicks:
            kept = kept.filter(pl.col("clicks") >= self.min_clicks)
        return kept.sort([self.rank_by, "value"], descending=[True, False]).head(self.top_k)


def _has_long_tail(seen_once: int, rows: int) -> bool:
    """Returns whether many of tomorrow's values will be new, judging by the values seen once (Good-Turing).

    If so, rare values are grouped, so that the model learns the tail. If not, every value is kept from its
    first impression, because a warm start never trains again on rows that went to the tail.
    """
    return seen_once > LONG_TAIL_SHARE * rows
