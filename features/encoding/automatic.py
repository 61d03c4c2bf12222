"""Automatic crosses and counts: the `auto` section of the config, and what a search has added to a spec."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from clickcross.common.columns import distinct_names
from clickcross.common.settings import Settings
from clickcross.features.encoding.definitions import Cross
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import History

# The history features of a counted key, by the end of their names. One rate follows few rows, and one needs many.
COUNT_STATISTICS: dict[str, dict[str, object]] = {
    "impressions": {"stat": "impressions"},
    "ctr": {"smoothing": 2},
    "ctr_smooth": {"smoothing": 20},
}
# These two bound what each addition takes in memory and in a bundle.
MAX_COUNTED_KEYS = 200_000
MAX_BUCKETS = 1 << 18


class AutoSettings(Settings):
    """The `auto` section: the most that a full retrain may add."""

    crosses: int = Field(0, ge=0, le=64)
    # Features and crosses to count.
    counts: int = Field(0, ge=0, le=128)

    @property
    def is_on(self) -> bool:
        return bool(self.crosses or self.counts)


@dataclass(frozen=True)
class Addition:
    """A cross that a search added, or a feature that it counts.

    Attributes:
        name: The name of the cross or the feature.
        of: The cross's members, or the feature alone.
        buckets: The size of the cross's table; None for a feature, and for a cross that the config has already.
        counts: The names of the history features that count it, if any.
        gain: The fall in logloss on the search's validation rows, over the additions before it.
        margin: The half-width of that gain's 95% interval.
    """

    name: str
    of: list[str]
    buckets: int | None
    counts: list[str]
    gain: float
    margin: float


class Choice(Settings):
    """The result of a search, which stays until the next full retrain."""

    # Fingerprints: of the settings that it was made for, and of the rows that it was made on.
    settings: str
    rows: str
    additions: list[Addition]
    # The options that all its history features share.
    history: dict[str, int | bool | None]

    def added_to(self, spec: Spec) -> Spec:
        """Returns the spec with the additions."""
        crosses = {new.name: Cross(of=new.of, buckets=new.buckets) for new in self.additions if new.buckets}
        histories = {
            name: History.model_validate({"of": new.name, **self.history, **options})
            for new in self.additions
            for name, options in zip(new.counts, COUNT_STATISTICS.values(), strict=False)
        }
        return Spec(
            features=spec.features | histories,
            crosses=spec.crosses | crosses,
            timezone=spec.timezone,
            null=spec.null,
            automatic=[*histories, *crosses],
            labels=spec.labels,
        )


def cross_name(members: Sequence[str], taken: Sequence[str]) -> str:
    """Returns a name for the cross of these features that is not among `taken`."""
    return next(distinct_names(["_x_".join(re.sub(r"\W+", "_", member) for member in members)], taken))


def count_names(name: str, taken: Sequence[str]) -> list[str]:
    """Returns names for the history features that count a feature or a cross."""
    stem = re.sub(r"\W+", "_", name)
    return list(distinct_names([f"{stem}_{statistic}" for statistic in COUNT_STATISTICS], taken))
