"""Signs, in a sequence's counts, that its column is read in the wrong way."""

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

# What commonly fills lists up to one length.
PADDINGS = ("0", "-1", "<pad>", "<PAD>", "[PAD]", "PAD")
OTHER_SEPARATORS = "|;^,\t "
MIN_PADDED_SHARE = 0.2
MIN_UNSPLIT_SHARE = 0.5


def misreading_in(shards: Iterable[pa.Table]) -> str | None:
    """Returns advice if many of the items look like padding, or most like whole lists."""
    items = 0
    paddings = Counter[str]()
    separators = Counter[str]()
    for counts in shards:
        counts = counts.drop_null()
        items += _impressions(counts)
        for padding in PADDINGS:
            paddings[padding] += _impressions(counts.filter(pc.equal(counts["value"], padding)))
        for separator in OTHER_SEPARATORS:
            separators[separator] += _impressions(
                counts.filter(pc.match_substring(counts["value"], separator))
            )
    for padding, count in paddings.most_common(1):
        if count > MIN_PADDED_SHARE * items:
            return f"{count / items:.0%} of its items are {padding!r}. If that is padding, set padding: {padding!r}"
    for separator, count in separators.most_common(1):
        if count > MIN_UNSPLIT_SHARE * items:
            return f"{count / items:.0%} of its items hold {separator!r}. If they are lists, set it as the separator"
    return None


def _impressions(counts: pa.Table) -> int:
    return pc.sum(counts["impressions"], min_count=0).as_py()
