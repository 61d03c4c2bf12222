"""The distributions that a bundle records, and what stands in for them in a bundle that has none."""

import logging
from collections.abc import Mapping
from pathlib import Path

from pydantic import RootModel

from clickcross.common.errors import DamagedFile, reading_stored
from clickcross.common.paths import write_text
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.kinds.ids import Id
from clickcross.features.stats.distributions import Distribution, scales_of
from clickcross.serving.bundle import Manifest

log = logging.getLogger(__name__)

DISTRIBUTIONS_FILE = "distributions.json"
# A smaller vocabulary may be one of dates or hours, whose values are all unseen by nature.
MIN_VOCABULARY = 1000
# In formats 1 to 3, `min_count: auto` meant this minimum, or else that at least this share of the values recurred.
AUTO_MIN_COUNT = 5
AUTO_KNOWN_SHARE = 0.75

_Stored = RootModel[dict[str, Distribution]]


def save_distributions(folder: Path, distributions: Mapping[str, Distribution]) -> None:
    """Writes the features' distributions into a bundle's folder."""
    write_text(
        folder / DISTRIBUTIONS_FILE, _Stored(dict(distributions)).model_dump_json(exclude_defaults=True)
    )


def load_distributions(folder: Path, encoding: Encoding) -> dict[str, Distribution] | None:
    """Returns the distribution of each feature that is compared, or None if the bundle has none.

    A damaged file only brings a warning, since the model can score without it.
    """
    if not (path := folder / DISTRIBUTIONS_FILE).exists():
        return None
    try:
        with reading_stored(path, "Drift is judged by the vocabularies alone."):
            stored = _Stored.model_validate_json(path.read_bytes()).root
            return {name: stored[name] for name in scales_of(encoding)}
    except DamagedFile as error:
        log.warning("%s", error)
        return None


def bound_distributions(manifest: Manifest, encoding: Encoding) -> dict[str, Distribution]:
    """Returns what the vocabularies alone imply: for each large one, a lower bound on the share that is known."""
    # A warm start states only its new rows, which are about a day's.
    rows = sum(manifest.rows.values()) * (len(manifest.days) if manifest.lineage.mode == "warm" else 1)
    distributions = {}
    for name in scales_of(encoding):
        feature = encoding.spec.features[name]
        size = len(encoding.vocabularies[name])
        known = None
        if isinstance(feature, Id) and size >= MIN_VOCABULARY:
            known = _least_known_share(feature, size, rows * feature.width)
        distributions[name] = Distribution(known=known)
    return distributions


def _least_known_share(feature: Id, size: int, values: int) -> float:
    # Each kept value was seen at least `min_count` times. With no minimum, at most `size` were seen only once.
    if feature.uses_clicks or size == feature.top_k:
        return 0.0
    if feature.min_count == 1:
        return max(1 - size / values, 0.0)
    min_count = AUTO_MIN_COUNT if feature.min_count == "auto" else feature.min_count
    return min(min_count * size / values, AUTO_KNOWN_SHARE)
