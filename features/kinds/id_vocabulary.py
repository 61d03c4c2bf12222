"""Chooses the values that an `id` feature keeps."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import polars as pl
import pyarrow as pa

from clickcross.common.parquet import single_array

LONG_TAIL_SHARE = 0.25
LONG_TAIL_MIN_COUNT = 5


class Shortlist(NamedTuple):
    """Of some values' merged counts, those that the vocabulary might keep; and the totals of all of them."""

    counts: pa.Table
    seen_once: int
    impressions: int


class VocabularyRule(NamedTuple):
    """The options of an `id` feature that decide its vocabulary. With `top_k` 0, it keeps no value."""

    min_count: int | Literal["auto"]
    top_k: int
    rank_by: str
    min_clicks: int | None

    def fit(self, shards: Iterable[pa.Table]) -> pa.Array:
        """Returns the kept values by rank, from one or more tables of merged counts that share no value."""
        counts, seen_once, impressions = self.shortlist(shards)
        return single_array(self.given(seen_once, impressions).kept([counts])["value"])

    def shortlist(self, shards: Iterable[pa.Table]) -> Shortlist:
        """Returns the shortlist of such tables, whose size is bounded by `top_k`."""
        # With `auto`, which minimum applies is known only once all values are seen.
        min_counts = [1, LONG_TAIL_MIN_COUNT] if self.min_count == "auto" else [self.min_count]
        candidates = list[pa.Table]()
        seen_once = total = 0
        for counts in shards:
            impressions = counts["impressions"].to_numpy() * counts["value"].is_valid().to_numpy()
            seen_once += int((impressions == 1).sum())
            total += int(impressions.sum())
            if sum(map(len, candidates)) > 2 * len(min_counts) * self.top_k:
                tops = pl.concat(self._top(pa.concat_tables(candidates), least) for least in min_counts)
                candidates = [tops.unique("value").to_arrow().cast(counts.schema)]
            is_eligible = (impressions >= min_counts[0]) & (self.top_k > 0)
            if self.min_clicks:
                is_eligible &= counts["clicks"].to_numpy() >= self.min_clicks
            candidates.append(counts.filter(is_eligible))
        return Shortlist(pa.concat_tables(candidates), seen_once, total)

    def given(self, seen_once: int, impressions: int) -> "VocabularyRule":
        """Returns the rule with a number as its `min_count`, from the totals of all the values' shortlists."""
        if self.min_count != "auto":
            return self
        return self._replace(min_count=LONG_TAIL_MIN_COUNT if _has_long_tail(seen_once, impressions) else 1)

    def kept(self, shards: Iterable[pa.Table]) -> pa.Table:
        """Returns the counts of the values that the rule from `given` keeps of these tables, by rank."""
        assert self.min_count != "auto"
        counts = self.shortlist(shards).counts
        return self._top(counts, self.min_count).to_arrow().cast(counts.schema) if len(counts) else counts

    def _top(self, counts: pa.Table, min_count: int) -> pl.DataFrame:
        kept = pl.DataFrame(counts).filter(pl.col("impressions") >= min_count)
        if len(kept) > self.top_k:
            kept = kept.filter(pl.col(self.rank_by) >= pl.col(self.rank_by).top_k(self.top_k).min())
        return kept.sort([self.rank_by, "value"], descending=[True, False]).head(self.top_k)


def _has_long_tail(seen_once: int, impressions: int) -> bool:
    """Returns whether many of tomorrow's values will be new, judging by the values seen once (Good-Turing).

    If so, rare values are grouped, so that the model learns the tail. If not, every value is kept from its
    first impression, because a warm start never trains again on rows that went to the tail.
    """
    return seen_once > LONG_TAIL_SHARE * impressions
