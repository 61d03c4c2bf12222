"""What a sample of the logs says about each column: an id, a quantity, or something to leave out."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.features.counting import count_values, merge_counts
from clickcross.features.kinds import Id
from clickcross.features.kinds.buckets import MAX_UNREADABLE_SHARE
from clickcross.features.values import parse_numbers

ID_WORDS = {"id", "ids", "uid", "uuid", "code", "zip", "type", "category", "key", "hash"}
QUANTITY_WORDS = {
    *("age", "amount", "bid", "cnt", "cost", "count", "days", "duration", "height", "length", "ms", "num"),
    *("price", "rate", "ratio", "score", "seconds", "size", "total", "width"),
}
# With no more values than this, an id for each loses nothing against buckets.
FEW_VALUES = 32
# A value with fewer impressions says nothing sure about its click rate.
EVIDENCE = 20


class Verdict(NamedTuple):
    # A kind of feature, or None to leave the column out.
    kind: str | None
    why: str


def judge_column(name: str, column: pa.Array, labels: np.ndarray) -> Verdict:
    if pa.types.is_nested(column.type):
        return Verdict(None, "a list, map or struct")
    counts = merge_counts([count_values(Id(), column, labels)]).sort_by("value")
    present = counts.drop_null()
    impressions = present["impressions"].to_numpy()
    if counts.num_rows == 1:
        return Verdict(None, "constant" if present.num_rows else "always empty")
    if leak := _leak(counts):
        return Verdict(None, f"gives the label away: {leak}")
    missing = 1 - impressions.sum() / len(labels)
    described = f"{present.num_rows:,} values" + (f", {missing:.1%} missing" if missing else "")
    if _is_quantity(name, present["value"].combine_chunks(), impressions):
        return Verdict("bucket", described)
    if present.num_rows == len(labels) > 100:
        return Verdict(None, "a different value in every row")
    return Verdict("id", described)


def _is_quantity(name: str, texts: pa.Array, impressions: np.ndarray) -> bool:
    numbers, unreadable = parse_numbers(texts)
    finite = np.isfinite(numbers)
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if impressions[unreadable].sum() > MAX_UNREADABLE_SHARE / 2 * impressions.sum():
        return False
    if finite.sum() <= FEW_VALUES or words & ID_WORDS:
        return False
    ascending = np.argsort(numbers[finite])
    numbers, impressions = numbers[finite][ascending], impressions[finite][ascending]
    if words & QUANTITY_WORDS or (numbers != np.floor(numbers)).any():
        return True
    return _frequency_is_smooth(numbers, impressions) and not _is_flat(numbers)


def _frequency_is_smooth(numbers: np.ndarray, impressions: np.ndarray) -> bool:
    """Neighbouring quantities are about equally common; an id says nothing of the next id."""
    left, right = impressions[:-1], impressions[1:]
    surprise = np.abs(left - right) > 3 * np.sqrt(left + right) + 0.25 * (left + right)
    return bool(surprise.sum() <= max(4, 0.01 * len(numbers)))


def _is_flat(numbers: np.ndarray) -> bool:
    """Serial numbers and hashes fill their range evenly, and there are many of them."""
    low, middle, high = np.quantile(numbers, [0.01, 0.5, 0.99])
    return bool(len(numbers) > 200 and abs((middle - low) / (high - low) - 0.5) < 0.15)


def _leak(counts: pa.Table) -> str | None:
    """A high AUC is no sign, since honest ids reach 0.97. Values that all but guarantee a click are."""
    impressions, clicks = counts["impressions"].to_numpy(), counts["clicks"].to_numpy()
    rate = clicks.sum() / impressions.sum()
    if not 0 < rate < 0.8:
        return None
    is_present = counts["value"].is_valid().to_numpy()
    agreeing = clicks[is_present].sum() + (impressions - clicks)[~is_present].sum()
    errors = min(agreeing, impressions.sum() - agreeing)
    if impressions.sum() >= 5 * EVIDENCE and errors <= 0.02 * min(rate, 1 - rate) * impressions.sum():
        return "whether it is filled in equals the label"
    sure = (impressions >= EVIDENCE) & (clicks >= 0.95 * impressions)
    if clicks[sure].sum() >= clicks.sum() / 2:
        return "half the clicks fall in values that are at least 95% clicks"
    # An outcome such as watch time or a purchase: past some value, nearly every row is a click.
    numbers, unreadable = parse_numbers(counts["value"])
    if not unreadable.any():
        descending = np.argsort(-numbers)[: np.isfinite(numbers).sum()]
        rows_above, clicks_above = impressions[descending].cumsum(), clicks[descending].cumsum()
        enough = rows_above >= max(5 * EVIDENCE, 0.002 * impressions.sum())
        if (enough & (clicks_above >= max(0.9, 1 - (1 - rate) / 5) * rows_above)).any():
            return "its high values nearly always come with a click"
    return None
