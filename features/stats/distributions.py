"""Each feature's distribution in training, which live rows are compared with. It holds no id and no text."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from clickcross.features.encoding.encoded import Field as EncodedField
from clickcross.features.encoding.encoded import Vectors
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.kinds.buckets import round_significant
from clickcross.features.parsing.vectors import norms_of
from clickcross.features.ragged import Bag

QUANTILES = 7
# A larger vocabulary gets no quantiles: candidates are less popular than impressions, by nature.
MAX_RANKED_VALUES = 50
MAX_COMMON_BUCKETS = 1000
# Common buckets are at most this share of all, so that values spelled another way seldom land in them.
MAX_COMMON_SHARE = 1 / 64
# A feature follows time if, from one row to the next, it changes less than this share as often as by chance.
MAX_CHANGE_RATIO = 0.25

# What a feature's encoded values stand for.
Scale = Literal["vocabulary", "hash", "bucket", "number"]


class Distribution(BaseModel):
    """The distribution of one feature's encoded values. A list counts by its first item, and a vector by its norm.

    A value is known if it is in the vocabulary or, for a hashed feature, in one of the common buckets.
    """

    missing: float | None = None
    # The share of the present values that will be known on the day after training.
    known: float | None = None
    # The factor by which that share falls each day, or None if the window is too short to tell.
    retention: float | None = None
    # Quantiles of the known values, and the share of them at or below each.
    quantiles: list[float] = Field([], max_length=QUANTILES)
    cdf: list[float] = Field([], max_length=QUANTILES)
    common_buckets: list[int] = []
    # Whether rows of one moment share a value, as with an hour or a date. Live values then differ by nature.
    follows_time: bool = False


def scales_of(encoding: Encoding) -> dict[str, Scale]:
    """Returns the scale of each feature that is compared. Times are not, nor is what the bundle looks up."""
    scales: dict[str, Scale] = {}
    for name, feature in encoding.spec.features.items():
        if feature.needs_time or encoding.spec.tables_of([name]):
            continue
        if feature.shape in ("number", "vector"):
            scales[name] = "number"
        elif feature.is_ordered:
            scales[name] = "bucket"
        else:
            scales[name] = "vocabulary" if feature.stores_raw_values else "hash"
    return scales


def first_items(field: EncodedField, rows: slice = slice(None)) -> np.ndarray:
    """Returns one value for each of these rows of an encoded field. An empty list has one item, which is missing."""
    if isinstance(field, Vectors):
        # Rounded, or vectors of unit length would seem to vary by how they were stored.
        return round_significant(norms_of(field.matrix[rows])).astype(np.float32)
    return field.ids.take(field.offsets[:-1][rows]) if isinstance(field, Bag) else field[rows]


def distribution_of(
    encoding: Encoding,
    name: str,
    values: np.ndarray,
    known_shares: Callable[[], tuple[float, float | None]],
) -> Distribution:
    """Returns a feature's distribution.

    Args:
        encoding: The model's encoding.
        name: A feature in `scales_of(encoding)`.
        values: The `first_items` of a sample of the newest rows, in order of time.
        known_shares: Returns `known` and `retention`. It is called only for a feature with a vocabulary.
    """
    scale = scales_of(encoding)[name]
    present = values[~np.isnan(values) if scale == "number" else values != encoding.sizes[name] - 1]
    distribution = Distribution(missing=1 - len(present) / len(values))
    if len(present) < 2:
        return distribution
    distribution.follows_time = _follows_time(present)
    if scale == "hash":
        # Chosen on half of the rows and measured on the others, since the choice flatters its own rows.
        buckets, counts = np.unique(present[::2], return_counts=True)
        limit = min(MAX_COMMON_BUCKETS, int(MAX_COMMON_SHARE * encoding.sizes[name]))
        common = np.sort(buckets[np.argsort(-counts, kind="stable")[:limit]])
        distribution.common_buckets = common.tolist()
        distribution.known = float(np.isin(present[1::2], common).mean())
        return distribution
    if scale == "vocabulary":
        distribution.known, distribution.retention = known_shares()
        kept = len(encoding.vocabularies[name])
        present = present[present < (kept if kept <= MAX_RANKED_VALUES else 0)]
    if len(present):
        quantiles = np.quantile(present, np.arange(1, QUANTILES + 1) / (QUANTILES + 1), method="lower")
        # Where the highest value is a quantile, the edge goes just below it, so that a fall shows too.
        if len(lower := present[present < present.max()]):
            quantiles = np.minimum(quantiles, lower.max())
        distribution.quantiles = np.unique(quantiles).astype(float).tolist()
        distribution.cdf = [float((present <= edge).mean()) for edge in distribution.quantiles]
    return distribution


def _follows_time(values: np.ndarray) -> bool:
    """A constant counts too, since a window of one day cannot tell it from a date."""
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return bool((values[1:] != values[:-1]).mean() <= MAX_CHANGE_RATIO * (1 - shares @ shares))
