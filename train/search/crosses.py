"""The search for crosses that lower held-out logloss, on top of a linear model of the current fields.

The older rows are searched: a candidate's cell weights are fitted on one random half and judged on the other, both
ways round. The newest rows confirm the winners. They take no part in any fit or choice before that.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations
from math import prod, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

from clickcross.common import progress
from clickcross.features import ragged
from clickcross.features.encoding.definitions import MAX_CROSS_WIDTH
from clickcross.features.ragged import Bag
from clickcross.train.backends.cpu.kernels.search import cross_cells, disagreement_rate, held_out_gain
from clickcross.train.backends.cpu.memory import keep_freed_memory
from clickcross.train.data.batch import Items
from clickcross.train.optim.logistic_fit import FieldTerm, LogisticFit

CONFIRMING_SHARE = 0.25
# The best pairs, which are each tried with every other feature.
BEAM = 16
# The candidates that are measured again after each winner.
SHORTLIST = 60
MAX_FINALISTS = 24
# The chance that any useless finalist is confirmed.
FAMILY_ERROR_RATE = 0.01
# As a share of the logloss.
MIN_GAIN = 1e-4
# One feature determines another if, on this many rows, it leaves at most this share of the other's variation.
DETERMINING_ROWS = 100_000
DETERMINED = 0.05

Names = tuple[str, ...]


class Member(NamedTuple):
    """A feature as it takes part in a cross."""

    ids: np.ndarray | Bag
    size: int
    width: int
    # Ids from this one on are the tail or missing, which stand for no one value.
    kept: int


@dataclass(frozen=True)
class Winner:
    """A cross that was confirmed."""

    members: Names
    # The fall in logloss on the confirming rows, with the half-width of its 95% interval.
    gain: float
    margin: float


class SearchResult(NamedTuple):
    """The confirmed crosses, and what the search tried."""

    winners: list[Winner]
    tried: int
    # Each pair that was skipped, with the determining member first.
    determined: list[Names]
    logloss: float


class SearchRows:
    """The labels of rows in order of time: first those that are searched, then those that confirm."""

    def __init__(self, labels: np.ndarray, weights: np.ndarray, users: np.ndarray | None) -> None:
        self.searched = len(labels) - round(CONFIRMING_SHARE * len(labels))
        self.labels = torch.tensor(labels, dtype=torch.float32)
        self.weights = torch.tensor(weights / (weights.mean() or 1)).float()
        self._users = None if users is None else users[self.searched :]

    def new_fit(self, terms: Sequence[FieldTerm]) -> LogisticFit:
        """Returns a logistic regression that learns the searched rows only, before its first sweep."""
        return LogisticFit(
            self.labels, self.weights * (torch.arange(len(self.labels)) < self.searched), terms
        )

    def losses(self, fit: LogisticFit) -> torch.Tensor:
        """Returns the logloss of each confirming row."""
        logits, labels, weights = (part[self.searched :] for part in (fit.logits, self.labels, self.weights))
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")

    def gain(self, before: LogisticFit, after: LogisticFit) -> tuple[float, float]:
        """Returns the gain on the confirming rows, and its standard error. One user's rows count as one."""
        return self._mean_and_error(self.losses(before) - self.losses(after))

    def slope_toward(self, fit: LogisticFit, other: LogisticFit) -> tuple[float, float]:
        """Returns how fast the confirming rows' logloss falls as `fit` is mixed with `other`, and its standard error.

        It is positive if the other knows something more, even where it is the worse of the two.
        """
        residuals = self.weights * (self.labels - fit.logits.sigmoid())
        return self._mean_and_error((residuals * (other.logits - fit.logits))[self.searched :])

    def _mean_and_error(self, of_rows: torch.Tensor) -> tuple[float, float]:
        gains = of_rows.double().numpy()
        parts = (
            gains - gains.mean() if self._users is None else np.bincount(self._users, gains - gains.mean())
        )
        return float(gains.mean()), sqrt(parts @ parts) / len(gains)


class CrossSearch:
    """A greedy beam search over pairs and triples of features.

    Attributes:
        fit: The logistic regression of the current fields and the winners so far.
    """

    def __init__(self, terms: Sequence[FieldTerm], members: Mapping[str, Member], rows: SearchRows) -> None:
        """`terms` are those of the current fields."""
        # Each candidate takes a table of several megabytes, and frees it again.
        keep_freed_memory()
        self._members = members
        self._rows = rows
        self._searched = rows.searched
        # A list is searched by its first value, and confirmed whole.
        self._ids = {
            name: np.array((ids.ids[ids.offsets[:-1]] if isinstance(ids, Bag) else ids)[: self._searched])
            for name, (ids, *_) in members.items()
        }
        # In order of time, any feature would seem to determine the hour.
        sample = np.random.default_rng(1).permutation(self._searched)[:DETERMINING_ROWS]
        self._shuffled = {name: ids[sample] for name, ids in self._ids.items()}
        self._halves = np.random.default_rng(0).integers(2, size=self._searched, dtype=np.uint8)
        self.fit = rows.new_fit(terms)
        self.fit.sweep(8)

    def run(
        self, existing: Iterable[Sequence[str]], max_crosses: int, min_gain: float = MIN_GAIN
    ) -> SearchResult:
        """Returns up to `max_crosses` crosses that are not among the existing ones, best first."""
        logloss = self._rows.losses(self.fit).mean().item()
        determined = [
            pair for a, b in combinations(self._members, 2) for pair in [self._determining(a, b)] if pair
        ]
        barred = set(map(frozenset, determined))
        done = set(map(frozenset, existing))

        def allowed(candidates: Iterable[Iterable[str]]) -> list[Names]:
            ordered = dict.fromkeys(
                tuple(name for name in self._members if name in set(cross)) for cross in candidates
            )
            return [
                cross
                for cross in ordered
                if barred.isdisjoint(map(frozenset, combinations(cross, 2)))
                and prod(self._members[name].width for name in cross) <= MAX_CROSS_WIDTH
            ]

        gains = self._gains("Searching pairs", allowed(combinations(self._members, 2)))
        tried = set(gains)
        extended = set[Names]()
        winners = list[Winner]()
        finalists = 0
        # One-sided, and shared among as many finalists as there can be (Bonferroni).
        z_threshold = NormalDist().inv_cdf(1 - FAMILY_ERROR_RATE / MAX_FINALISTS)
        beam = [*_best(gains, BEAM), *(tuple(cross) for cross in done if len(cross) == 2)]
        while len(winners) < max_crosses and finalists < MAX_FINALISTS:
            if beam := [pair for pair in beam if pair not in extended]:
                triples = allowed(
                    (*pair, name) for pair in beam for name in self._members if name not in pair
                )
                gains |= self._gains("Searching triples", [cross for cross in triples if cross not in tried])
                tried |= set(triples)
                extended |= set(beam)
            gains = {cross: gain for cross, gain in gains.items() if frozenset(cross) not in done}
            best = next(iter(_best(gains, 1)), None)
            if best is None or gains[best] < min_gain * logloss:
                break
            done.add(frozenset(best))
            if len(best) > 2 and not self._beats_its_pairs(best, min_gain * logloss):
                continue
            finalists += 1
            trial = self.fit.with_terms([self.term(best)])
            gain, error = self._rows.gain(self.fit, trial)
            if gain > max(z_threshold * error, min_gain * logloss):
                winners.append(Winner(best, gain, 1.96 * error))
                self.fit = trial
                self.fit.sweep(1)
                # A cross can only lower what the others have left to gain, so only the best are measured again.
                pairs: dict[Names, float] = {cross: gain for cross, gain in gains.items() if len(cross) == 2}
                gains = self._gains(
                    "Searching again",
                    list(dict.fromkeys([*_best(gains, SHORTLIST), *_best(pairs, SHORTLIST)])),
                )
                beam = _best(
                    {cross: gain for cross, gain in gains.items() if len(cross) == 2 and gain > 0}, BEAM // 4
                )
        return SearchResult(winners, len(tried), determined, logloss)

    def _determining(self, a: str, b: str) -> Names | None:
        """Returns the pair with the determining feature first, or None if neither determines the other."""
        for first, second in ((a, b), (b, a)):
            if determines(self._shuffled[first], self._shuffled[second], self._members[first].kept):
                return first, second
        return None

    def _gains(
        self, title: str, candidates: Sequence[Names], fit: LogisticFit | None = None
    ) -> dict[Names, float]:
        residuals, curvatures = (part[: self._searched].numpy() for part in (fit or self.fit).derivatives())

        def gain(names: Names) -> float:
            ids = tuple(self._ids[name] for name in names)
            sizes = [self._members[name].size for name in names]
            return float(
                held_out_gain(*cross_cells(ids, np.array(sizes)), self._halves, residuals, curvatures)
            )

        return dict(zip(candidates, map_candidates(title, gain, candidates), strict=True))

    def _beats_its_pairs(self, triple: Names, min_gain: float) -> bool:
        """Returns whether a triple adds to its pairs. Otherwise it would only need a larger table."""
        with_pairs = self.fit.with_terms([self.term(pair) for pair in combinations(triple, 2)])
        return self._gains("Trying a triple", [triple], with_pairs)[triple] > min_gain

    def term(self, names: Names) -> FieldTerm:
        """Returns the cross of these features as a term that has not been fitted."""
        members = [self._members[name].ids for name in names]
        offsets, picks = ragged.combinations(
            [member.offsets if isinstance(member, Bag) else None for member in members]
        )
        picked = list(zip(members, picks, strict=True))
        ids = tuple(
            np.array((member.ids if isinstance(member, Bag) else member)[pick]) for member, pick in picked
        )
        cells = torch.from_numpy(cross_cells(ids, np.array([self._members[name].size for name in names]))[0])
        if offsets is None:
            return FieldTerm(cells, len(self._rows.labels))
        weights = np.prod(
            [member.weights[pick] for member, pick in picked if isinstance(member, Bag)], axis=0
        )
        return FieldTerm(
            Items(torch.from_numpy(ragged.rows_of(offsets)), cells, torch.from_numpy(weights)),
            len(self._rows.labels),
        )


def determines(ids: np.ndarray, others: np.ndarray, kept: int) -> bool:
    """Returns whether rows with one id below `kept` nearly always agree in `others`. The rows are in random order."""
    if (rate := disagreement_rate(ids, others, kept, DETERMINED)) > DETERMINED:
        return False
    shares = np.bincount(others) / len(others)
    return bool(rate <= DETERMINED * (1 - shares @ shares))


def map_candidates[Result](
    title: str, work: Callable[[Names], Result], keys: Sequence[Names]
) -> list[Result]:
    """Returns the result for each candidate, from torch's number of threads."""
    results = []
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for result in threads.map(work, keys):
            results.append(result)
            progress.report(title, len(results), len(keys))
    return results


def _best(gains: Mapping[Names, float], count: int) -> list[Names]:
    return sorted(gains, key=lambda names: -gains[names])[:count]
