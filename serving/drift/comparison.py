"""Comparing a tally of live rows with the distributions in training."""

from collections.abc import Mapping, Sequence
from math import log
from typing import NamedTuple

import numpy as np

from clickcross.features.encoding.encoding import Encoding
from clickcross.features.stats.distributions import QUANTILES, Distribution, scales_of
from clickcross.serving.drift.report import FeatureDrift
from clickcross.serving.drift.tally import CLUSTER_SQUARES, KNOWN, PRESENT, UNREADABLE, Tally

# The rows of `Comparison.distances`.
MISSING, UNSEEN, SHIFT = range(3)
# A server tests all day, so a flag needs a chance of one in a billion.
MIN_SURPRISE = log(1e9)
# However clean training was, chance is taken to make this many values missing, and this many unseen.
MIN_MISSING = 0.01
MIN_UNSEEN = 0.1
# New values are allowed for as if the model were at least this old, since most rows do not say when they are from.
MIN_AGE_DAYS = 7
# New values come in bursts, as when campaigns start, so a day may bring this many times as many as the last one.
TURNOVER_MARGIN = 3
# The share of the known values that is taken to last: where turnover was not measured, and at the least.
UNMEASURED_LASTING_SHARE = 0.25
MIN_LASTING_SHARE = 0.1
# One unknown value in more rows than this is no new user, but a placeholder such as `undefined`.
MAX_STUCK_ROWS = 2000
MAX_EXAMPLE_LENGTH = 60


class Finding(NamedTuple):
    """Why a feature is flagged: by which row of `Comparison.distances`, how far, and in which rows."""

    kind: int
    distance: float
    tally: Tally


class Comparison:
    """Judges tallies against the features' distributions.

    Args:
        encoding: The model's encoding.
        distributions: The distribution of each feature in `scales_of(encoding)`.
        are_measured: Whether they were measured in training. Otherwise they are only bounds, and are not shown.
        threshold: The distance past which a feature is flagged.

    Attributes:
        names: The features, in the order of a tally's.
    """

    def __init__(
        self,
        encoding: Encoding,
        distributions: Mapping[str, Distribution],
        are_measured: bool,
        threshold: float,
    ) -> None:
        self._encoding = encoding
        self._scales = scales_of(encoding)
        self._distributions = distributions
        self._are_measured = are_measured
        self._threshold = threshold
        self.names = list(self._scales)
        # An expected share of 0 cannot fall, which turns its test off.
        self._present = np.zeros(len(self.names))
        self._cdf = np.full((len(self.names), QUANTILES), np.nan)
        for index, name in enumerate(self.names):
            distribution = distributions[name]
            if distribution.missing is not None:
                self._present[index] = 1 - distribution.missing
            if not distribution.follows_time:
                self._cdf[index, : len(distribution.cdf)] = distribution.cdf
        self._age_days = -1
        self.set_age(0)

    def set_age(self, days: int) -> None:
        """Allows for the new values that a model of this age meets."""
        if days != self._age_days:
            self._age_days = days
            self._known = np.array([_least_known(self._distributions[name], days) for name in self.names])

    def distances(self, tally: Tally) -> np.ndarray:
        """Returns [3, features]: the parts of the present and of the known shares that are lost, and the shift.

        The shift is the Kolmogorov-Smirnov distance of the known values. What cannot be measured is NaN.
        """
        counts = tally.counts
        distances = np.empty((3, len(counts)))
        with np.errstate(all="ignore"):
            distances[MISSING] = 1 - counts[:, PRESENT] / tally.rows / self._present
            distances[UNSEEN] = 1 - counts[:, KNOWN] / counts[:, PRESENT] / self._known
            distances[SHIFT] = np.fmax.reduce(
                abs(counts[:, :QUANTILES] / counts[:, KNOWN, None] - self._cdf), 1
            )
        return distances

    def suspects(self, tally: Tally) -> list[int]:
        """Returns the features that are past the threshold, whether or not chance explains it."""
        return np.flatnonzero((self.distances(tally) > self._threshold).any(axis=0)).tolist()

    def findings(self, whole: Tally, last_parts: Sequence[Tally]) -> dict[int, Finding]:
        """Returns the flagged features. A shift counts only in the whole, since sorted rows shift in any part."""
        findings: dict[int, Finding] = {}
        for tally in (whole, *last_parts):
            distances = self.distances(tally)
            if tally is not whole:
                distances[SHIFT] = np.nan
            if (is_far := distances > self._threshold).any():
                is_sure = self.surprises(tally, distances) > MIN_SURPRISE
                for (feature, _), rows in tally.stuck.items():
                    is_sure[UNSEEN, feature] |= rows > MAX_STUCK_ROWS
                for kind, feature in np.argwhere(is_far & is_sure).tolist():
                    findings.setdefault(feature, Finding(kind, float(distances[kind, feature]), tally))
        return findings

    def surprises(self, tally: Tally, distances: np.ndarray) -> np.ndarray:
        """Returns minus the log of a bound on the chance of each distance: Chernoff's, and for a shift the DKW."""
        known, present = tally.counts[:, KNOWN], tally.counts[:, PRESENT]
        # Kish's effective sample size, for each row.
        independent = tally.rows / tally.counts[:, CLUSTER_SQUARES]
        surprises = np.empty_like(distances)
        with np.errstate(all="ignore"):
            # That values were missing in training does not explain unreadable ones.
            is_unreadable = 2 * tally.counts[:, UNREADABLE] > tally.rows - present
            expected = np.minimum(np.where(is_unreadable, 1, self._present), 1 - MIN_MISSING)
            surprises[MISSING] = tally.rows * _divergence(present / tally.rows, expected)
            surprises[UNSEEN] = present * _divergence(
                known / present, np.minimum(self._known, 1 - MIN_UNSEEN)
            )
            surprises[SHIFT] = 2 * known * distances[SHIFT] ** 2
        return surprises * independent

    def features(self, whole: Tally, findings: Mapping[int, Finding]) -> dict[str, FeatureDrift]:
        """Returns each feature's entry in a report."""
        distances = self.distances(whole)
        farthest = np.where(np.isfinite(distances), distances.clip(0), -1).max(axis=0).tolist()
        features = {}
        for index, name in enumerate(self.names):
            finding = findings.get(index)
            distance = finding.distance if finding else farthest[index]
            features[name] = FeatureDrift(
                live=self._live_shares(index, whole),
                expected=self._expected_shares(name),
                distance=distance if distance >= 0 else None,
                flagged=finding is not None,
                problem=self.problem(index, finding, whole) if finding else None,
            )
        return features

    def problem(self, feature: int, finding: Finding, whole: Tally) -> str:
        """Returns two sentences: what was found, and what is likely wrong."""
        name = self.names[feature]
        tally = finding.tally
        live = self._live_shares(feature, tally)
        expected = self._expected_shares(name)
        rows = f"{'' if tally is whole else 'the last '}{tally.rows:,} rows"
        values = "Its values"
        if feature in tally.examples:
            values += f", such as {_shown(tally.examples[feature])},"
        scale = self._scales[name]

        def share(kind: str) -> str:
            against = f", against {expected[kind]:.0%} expected" if kind in expected else ""
            return f"{name} is {kind} in {live[kind]:.0%} of {rows}{against}"

        if finding.kind == MISSING and live.get("unreadable", 0) > live["missing"] / 2:
            needed = self._encoding.spec.features[name].expected.values
            return f"{share('unreadable')}. {values} are not {needed}."
        if finding.kind == MISSING:
            return f"{share('missing')}. Its column may be renamed or empty."
        if finding.kind == UNSEEN and scale == "vocabulary":
            trained = _shown(self._encoding.vocabularies[name][0].as_py())
            return f"{share('unseen')}. {values} may be spelled unlike training's {trained}."
        if finding.kind == UNSEEN:
            return f"{name} lacks training's common values in {rows}. {values} may be spelled another way."
        cause = "be in another unit" if scale in ("bucket", "number") else "be numbered another way"
        return (
            f"{name} has shifted by {finding.distance:.0%} in {rows}. "
            f"{values} may {cause}, or the traffic has changed."
        )

    def _live_shares(self, feature: int, tally: Tally) -> dict[str, float]:
        counts = tally.counts[feature].tolist()
        return self._shares(
            self.names[feature],
            unseen=(counts[PRESENT] - counts[KNOWN]) / tally.rows,
            missing=max(1 - counts[PRESENT] / tally.rows, 0.0),
            unreadable=counts[UNREADABLE] / tally.rows,
        )

    def _expected_shares(self, name: str) -> dict[str, float]:
        distribution = self._distributions[name]
        missing = distribution.missing or 0.0
        unseen = (1 - missing) * (1 - (distribution.known or 0))
        return (
            self._shares(name, unseen=unseen, missing=missing, unreadable=0.0) if self._are_measured else {}
        )

    def _shares(self, name: str, **shares: float) -> dict[str, float]:
        """Keeps the shares that apply to the feature."""
        if self._scales[name] != "vocabulary":
            del shares["unseen"]
        if self._scales[name] not in ("bucket", "number") and not shares["unreadable"]:
            del shares["unreadable"]
        return shares


def _least_known(distribution: Distribution, age_days: int) -> float:
    """Returns the share of the present values that should still be known at this age."""
    if distribution.known is None or distribution.follows_time:
        return 0.0
    if distribution.retention is None:
        return distribution.known * UNMEASURED_LASTING_SHARE
    lasting = distribution.retention ** (TURNOVER_MARGIN * max(age_days, MIN_AGE_DAYS))
    return distribution.known * max(lasting, MIN_LASTING_SHARE)


def _divergence(live: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns the Kullback-Leibler divergence between two shares, or 0 where the live one is not lower."""
    live = np.minimum(live, expected).clip(1e-12)
    return live * np.log(live / expected) + (1 - live) * np.log((1 - live) / (1 - expected))


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_EXAMPLE_LENGTH else f"{text[:MAX_EXAMPLE_LENGTH]}..."
