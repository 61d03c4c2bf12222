"""Signs that a column was filled in after the click."""

from collections.abc import Iterable, Sequence
from math import exp, lgamma, log
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.features.stats.profiling.counts import FEW_VALUES

# A value with fewer impressions says nothing sure about its click rate.
MIN_IMPRESSIONS = 20
MANY_VALUES = 100_000
# The chance that `rare_outcome_in` reports a column that has nothing to do with the label.
SIGNIFICANCE = 0.001
RARE_SHARE = 0.02


class Totals(NamedTuple):
    """The impressions and clicks of some values."""

    impressions: int
    clicks: int

    @classmethod
    def sum(cls, parts: Iterable["Totals"]) -> "Totals":
        """Returns the sum of one or more totals."""
        return cls(*map(sum, zip(*parts, strict=True)))


class ClickSpread(NamedTuple):
    """How a column's clicks spread over its values: all that is needed to see a leak."""

    values: int
    total: Totals
    missing: Totals
    # Of the values that are present, but have too few impressions to judge one by one.
    rare: Totals
    # Of the most shown value.
    usual: Totals
    # The clicks of the values that nearly guarantee one.
    sure_clicks: int
    # A numeric column's number, impressions and clicks for each value; otherwise no rows.
    by_number: np.ndarray

    @classmethod
    def of(cls, counts: pa.Table, numbers: np.ndarray | None) -> "ClickSpread":
        """Returns the spread of merged counts. `numbers` has the number of each value, if the column is numeric."""
        impressions = counts["impressions"].to_numpy()
        clicks = counts["clicks"].to_numpy()
        is_missing = counts["value"].is_null().to_numpy()
        is_rare = (impressions < MIN_IMPRESSIONS) & ~is_missing
        most_shown = int(impressions.max(initial=0))
        return cls(
            len(impressions),
            Totals(int(impressions.sum()), int(clicks.sum())),
            Totals(int(impressions[is_missing].sum()), int(clicks[is_missing].sum())),
            Totals(int(impressions @ is_rare), int(clicks @ is_rare)),
            Totals(most_shown, int(clicks[impressions == most_shown].max(initial=0))),
            int(clicks[_guarantee_clicks(impressions, clicks)].sum()),
            np.empty((0, 3)) if numbers is None else np.column_stack([numbers, impressions, clicks]),
        )

    @classmethod
    def joined(cls, shards: Sequence["ClickSpread"]) -> "ClickSpread":
        """Returns the spread of all the values of one or more shards that share none."""
        values, total, missing, rare, usual, sure_clicks, by_number = zip(*shards, strict=True)
        return cls(
            sum(values),
            Totals.sum(total),
            Totals.sum(missing),
            Totals.sum(rare),
            max(usual),
            sum(sure_clicks),
            np.concatenate(by_number),
        )

    def pooled(self) -> "ClickSpread":
        """Returns the spread in which, among many values, the rare ones count as one."""
        if self.values <= MANY_VALUES:
            return self
        return self._replace(
            usual=max(self.usual, self.rare),
            sure_clicks=self.sure_clicks + self.rare.clicks * _guarantee_clicks(*self.rare),
        )

    def leak(self) -> str | None:
        """Returns a description of how the column gives the label away, or None.

        A high AUC is no sign of a leak, since legitimate ids reach 0.97. Values that nearly guarantee a click are.
        """
        impressions, clicks = self.total
        rate = clicks / max(impressions, 1)
        if not 0 < rate < 0.8:
            return None
        agreeing = clicks + self.missing.impressions - 2 * self.missing.clicks
        errors = min(agreeing, impressions - agreeing)
        if impressions >= 5 * MIN_IMPRESSIONS and errors <= 0.02 * min(rate, 1 - rate) * impressions:
            return "whether it is filled in equals the label"
        if self.sure_clicks >= clicks / 2:
            return "half the clicks fall in values that are at least 95% clicks"

        # An outcome such as a like: any value but the usual one. One well-clicked value among others is no sign.
        rows = impressions - self.usual.impressions
        clicked = clicks - self.usual.clicks
        enough = 5 * MIN_IMPRESSIONS if clicked < clicks / 2 else MIN_IMPRESSIONS
        if enough <= rows < self.usual.impressions and clicked >= max(0.8, 1 - (1 - rate) / 3) * rows:
            return "its rare values nearly always come with a click"
        # Or such as watch time: past some value, nearly every row is a click.
        if len(self.by_number) > FEW_VALUES:
            numbers = self.by_number[:, 0]
            descending = np.argsort(-numbers)[: np.isfinite(numbers).sum()]
            rows_above, clicks_above = self.by_number[descending, 1:].cumsum(axis=0).T
            has_support = rows_above >= max(5 * MIN_IMPRESSIONS, 0.002 * impressions)
            if (has_support & (clicks_above >= max(0.9, 1 - (1 - rate) / 5) * rows_above)).any():
                return "its high values nearly always come with a click"
        return None


def leak_in(counts: pa.Table, numbers: np.ndarray | None) -> str | None:
    """Returns `ClickSpread.leak` for all of a column's merged counts."""
    return ClickSpread.of(counts, numbers).leak()


def _guarantee_clicks(impressions: Any, clicks: Any) -> Any:
    """Returns whether a value, or each of an array, is shown often and nearly always clicked."""
    return (impressions >= MIN_IMPRESSIONS) & (clicks >= 0.95 * impressions)


def rare_outcome_in(counts: pa.Table) -> str | None:
    """Returns a description of an outcome, such as a purchase, with too few rows for `leak_in`; or None.

    Only for `init`, whose result a person reads: at this significance, daily checks would raise false alarms.
    """
    impressions = counts["impressions"].to_numpy()
    clicks = counts["clicks"].to_numpy()
    rate = clicks.sum() / impressions.sum()
    if not 0 < rate < 0.8:
        return None
    # Missing may be the usual value, or stand beside it in rows whose outcome was not joined.
    for among in (np.ones(len(clicks), bool), counts["value"].is_valid().to_numpy()):
        usual = (impressions * among).argmax()
        rows = int(impressions[among].sum() - impressions[usual])
        clicked = int(clicks[among].sum() - clicks[usual])
        # A like can come without a click. A legitimate value can reach that rate too, so it must be rare.
        is_rare = rows <= RARE_SHARE * impressions.sum()
        needed = max(0.75, 1 - (1 - rate) / 2.5) if is_rare else 1 - (1 - rate) / 20
        if (
            0 < rows < impressions[usual]
            and clicked >= needed * rows
            and _binomial_tail(clicked, rows, rate) < SIGNIFICANCE / 2
        ):
            return f"{clicked:,} of the {rows:,} rows with its rare values are clicks"
    return None


def _binomial_tail(clicks: int, rows: int, rate: float) -> float:
    """Returns the probability of at least this many clicks."""
    return sum(
        exp(
            lgamma(rows + 1)
            - lgamma(k + 1)
            - lgamma(rows - k + 1)
            + k * log(rate)
            + (rows - k) * log(1 - rate)
        )
        for k in range(clicks, rows + 1)
    )
