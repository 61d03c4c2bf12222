"""Chooses the values that an `id` feature keeps."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import polars as pl
import pyarrow as pa

from clickcross.features.parsing.values import NO_TEXTS, texts_of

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
        return self.choose(self.joined(map(self.shortlist, shards)))

    def shortlist(self, counts: pa.Table) -> Shortlist:
        """Returns the shortlist of a table of merged counts."""
        impressions = counts["impressions"].to_numpy() * counts["value"].is_valid().to_numpy()
        is_eligible = (impressions >= self._min_counts[0]) & (self.top_k > 0)
        if self.min_clicks:
            is_eligible &= counts["clicks"].to_numpy() >= self.min_clicks
        return Shortlist(counts.filter(is_eligible), int((impressions == 1).sum()), int(impressions.sum()))

    def joined(self, shortlists: Iterable[Shortlist]) -> Shortlist:
        """Returns one shortlist for one or more that share no value. Its size is bounded by `top_k`."""
        candidates = list[pa.Table]()
        seen_once = impressions = 0
        for shortlist in shortlists:
            candidates.append(shortlist.counts)
            seen_once += shortlist.seen_once
            impressions += shortlist.impressions
            if sum(map(len, candidates)) > 2 * len(self._min_counts) * self.top_k:
                counts = pa.concat_tables(candidates)
                tops = pl.concat(self._top(counts, min_count) for min_count in self._min_counts)
                candidates = [tops.unique("value").to_arrow().cast(counts.schema)]
        return Shortlist(pa.concat_tables(candidates), seen_once, impressions)

    def choose(self, shortlist: Shortlist) -> pa.Array:
        """Returns the kept values by rank, from the shortlist of all values."""
        if not shortlist.counts.num_rows:
            return NO_TEXTS
        is_long = _has_long_tail(shortlist.seen_once, shortlist.impressions)
        return texts_of(self._top(shortlist.counts, self._min_counts[-1 if is_long else 0])["value"])

    @property
    def _min_counts(self) -> list[int]:
        """With `auto`, which minimum applies is known only once all values are seen."""
        return [1, LONG_TAIL_MIN_COUNT] if self.min_count == "auto" else [self.min_count]

    def _top(self, counts: pa.Table, min_count: int) -> pl.DataFrame:
        kept = pl.DataFrame(counts.filter(counts["impressions"].to_numpy() >= min_count))
        if len(kept) > self.top_k:
            kept = kept.filter(pl.col(self.rank_by) >= pl.col(self.rank_by).top_k(self.top_k).min())
        return kept.sort([self.rank_by, "value"], descending=[True, False]).head(self.top_k)


def _has_long_tail(seen_once: int, impressions: int) -> bool:
    """Returns whether many of tomorrow's values will be new, judging by the values seen once (Good-Turing).

    If so, rare values are grouped, so that the model learns the tail. If not, every value is kept from its
    first impression, because a warm start never trains again on rows that went to the tail.
    """
    return seen_once > LONG_TAIL_SHARE * impressions
