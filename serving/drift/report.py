"""What a drift monitor reports."""

from dataclasses import dataclass

# A feature is flagged once this share of its values has moved.
DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class FeatureDrift:
    """How one feature's values compare with those in training.

    Attributes:
        live: The shares of its values that are `unseen`, `missing` and `unreadable`, of those that apply to it.
        expected: The same shares in healthy traffic, as far as the bundle records them.
        distance: The share of its values that have moved, from 0 to 1, or None if that is unknown.
        flagged: Whether it has moved by more than the threshold, and by more than chance explains.
        problem: If it is flagged, what was found and what is likely wrong.
    """

    live: dict[str, float]
    expected: dict[str, float]
    distance: float | None
    flagged: bool
    problem: str | None


@dataclass(frozen=True)
class DriftReport:
    """How the rows that a model has scored compare with those in training.

    Attributes:
        rows: The number of rows observed in all. A scorer's shares are of the recent ones.
        features: The comparison of each feature. It is empty until a row is observed.
        history_days_behind: By how many days the history values are behind, or None if there is no telling.
        history_is_stale: Whether that is more than a daily run explains.
    """

    rows: int
    features: dict[str, FeatureDrift]
    history_days_behind: int | None
    history_is_stale: bool

    @property
    def flagged(self) -> list[str]:
        """The names of the features that are flagged."""
        return [name for name, feature in self.features.items() if feature.flagged]
