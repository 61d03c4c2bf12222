"""The search for features and crosses whose counts lower held-out logloss.

A key's counts are a few numbers for each row, from other rows' impressions and clicks. Keys join a logistic regression
one at a time: first single ids, then pairs and triples. Each must gain beyond chance on the searched rows, and gain on
the confirming rows too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from itertools import combinations, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from clickcross.features.kinds.reader import PastCounts
from clickcross.train.backends.cpu.kernels.search import counting_gain, counts_by_block, cross_cells
from clickcross.train.optim.logistic_fit import FieldTerm, LogisticFit, penalized_hessian
from clickcross.train.search.crosses import MIN_GAIN, Names, SearchRows, Winner, map_candidates

# An id with fewer values has rows enough for its weights to say all that its counts could.
MIN_VALUES = 30
ROUNDS = 4
# The candidates of a round whose counts are computed.
SHORTLIST = 56
# The newest searched rows, on which all candidates get a quick estimate.
SCREENED_ROWS = 130_000
# The least fall in the searched rows' summed logloss. A useless key gains about 1.5.
MIN_SINGLE_GAIN = 2
MIN_CROSS_GAIN = 8
# A round ends once it has lowered the logloss by this share, since its quadratic model holds no further.
TRUSTED_SHARE = 0.1


class Blocks(NamedTuple):
    """Which rows count for which. A block is a day or a fold."""

    # Each row's block.
    of_rows: np.ndarray
    # [blocks, blocks]: whether the rows of the first count those of the second.
    counted: np.ndarray


class CountSearch:
    """Greedy forward selection of the keys to count.

    Args:
        keys: For each feature that may take part, a hash of each row's value.
        statistics: Returns the numbers [statistics, rows] that a model gets from one key's counts. The first
            is the log of its impressions.
    """

    def __init__(
        self,
        keys: Mapping[str, np.ndarray],
        blocks: Blocks,
        statistics: Callable[[PastCounts], np.ndarray],
        rows: SearchRows,
    ) -> None:
        self._codes = {name: _numbered(hashes) for name, hashes in keys.items()}
        self.sizes = {name: int(codes.max()) + 1 for name, codes in self._codes.items()}
        self._statistics = statistics
        self._rows = rows
        # Only searched rows are counted, so that the confirming rows' labels decide no fit.
        is_searched = np.arange(len(rows.labels)) < rows.searched
        self._labels = np.stack([is_searched, is_searched * rows.labels.numpy()], 1).astype(np.int32)
        self._by_block = np.argsort(blocks.of_rows, kind="stable").astype(np.int32)
        self._block_starts = np.searchsorted(blocks.of_rows[self._by_block], range(len(blocks.counted) + 1))
        self._counted = blocks.counted
        self._totals = self._counts(np.zeros(len(rows.labels), np.int32))
        self._halves = np.random.default_rng(0).integers(2, size=SCREENED_ROWS, dtype=np.uint8)
        # A cell's impressions say most beside its members', so those are in every fit, whether or not they are kept.
        self._popularity = {
            name: np.log(
                np.bincount(codes[: rows.searched], minlength=self.sizes[name]).clip(1), dtype=np.float32
            )[codes]
            for name, codes in self._codes.items()
        }
        self._chosen: dict[Names, torch.Tensor] = {}
        self._impressions: dict[str, torch.Tensor] = {}
        self._winners: list[Winner] = []

    @property
    def numbers(self) -> torch.Tensor:
        """The statistics of the winners, as [numbers, rows]."""
        return torch.cat([*self._chosen.values(), torch.empty(0, len(self._rows.labels))])

    def run(
        self,
        base: LogisticFit,
        singles: Sequence[str],
        crosses: Iterable[Names],
        max_keys: int,
        max_new_crosses: int,
    ) -> list[Winner]:
        """Returns up to `max_keys` keys to count, in the order found.

        Args:
            base: The fit of all fields but `singles`, whose counts stand in for their weights.
            singles: The ids that may be counted alone.
            crosses: Crosses that exist already. Up to `max_new_crosses` others may be among the keys.
        """
        existing = {self._ordered(cross) for cross in crosses if set(cross) <= self._codes.keys()}
        max_singles = max_keys - min(max_keys // 2, max_new_crosses)
        for _ in range(ROUNDS):
            left: list[Names] = [(name,) for name in singles if (name,) not in self._chosen]
            if not self._select(self.fitted(base), left, MIN_SINGLE_GAIN, max_singles - len(self._chosen)):
                break
        # Pairs are always tried: their counts may pay where those of the ids add nothing.
        pairs = list(combinations(self._codes, 2)) if max_new_crosses else []
        pool = dict.fromkeys([*sorted(existing), *pairs])
        for _ in range(ROUNDS):
            fit = self.fitted(base)
            ranked = self._ranked(fit, singles, [key for key in pool if key not in self._chosen])
            free = max_new_crosses - sum(len(key) > 1 and key not in existing for key in self._chosen)
            candidates = [key for key in ranked if free or key in existing][:SHORTLIST]
            room = min(max_keys - len(self._chosen), free or max_keys)
            if not (found := self._select(fit, candidates, MIN_CROSS_GAIN, room)):
                break
            triples = (
                self._ordered((*key, name)) for key in found[:4] if len(key) == 2 for name in self._codes
            )
            pool = dict.fromkeys([*ranked[: 4 * SHORTLIST], *triples])
        return self._winners

    def _ordered(self, key: Iterable[str]) -> Names:
        return tuple(name for name in self._codes if name in key)

    def fitted(self, base: LogisticFit) -> LogisticFit:
        """Returns the fit with the winners' counts added."""
        fit = copy(base)
        fit.fit_numbers(torch.cat([self.numbers, *self._impressions_of(self._chosen), base.logits[None]]))
        return fit

    def _ranked(self, fit: LogisticFit, singles: Sequence[str], candidates: list[Names]) -> list[Names]:
        """Returns the candidates, the most promising first, in turn from two screens.

        Without the large ids' own weights, a cross seems promising for what one member does alone. With them, a
        cross of an id that has few rows for each value has no residual left to show.
        """
        terms = [FieldTerm(torch.from_numpy(self._codes[name]), len(fit.logits)) for name in singles]
        with_single = [key for key in candidates if not set(key).isdisjoint(singles)]
        screens = (
            self._screen(fit.with_terms(terms) if terms else fit, candidates),
            self._screen(fit, with_single),
        )
        rankings = [sorted(gains, key=gains.__getitem__, reverse=True) for gains in screens]
        return list(dict.fromkeys(key for keys in zip_longest(*rankings) for key in keys if key))

    def _screen(self, fit: LogisticFit, candidates: Sequence[Names]) -> dict[Names, float]:
        """Returns a quick estimate of each key's gain."""
        screened = slice(max(self._rows.searched - SCREENED_ROWS, 0), self._rows.searched)
        residuals, curvatures = (part[screened].numpy() for part in fit.derivatives())

        def gain(key: Names) -> float:
            codes = tuple(self._codes[name][screened] for name in key)
            cells = cross_cells(codes, np.array([self.sizes[name] for name in key]))
            popularity = np.stack([self._popularity[name][screened] for name in key])
            return counting_gain(*cells, self._halves, residuals, curvatures, popularity)

        return dict(zip(candidates, map_candidates("Searching counts", gain, candidates), strict=True))

    def _select(
        self, fit: LogisticFit, candidates: Sequence[Names], min_gain: float, room: int
    ) -> list[Names]:
        """Chooses among the candidates by a quadratic model of the loss around `fit`, and returns those chosen."""
        if not (candidates and room > 0):
            return []
        rows = self._rows
        columns = map_candidates("Counting candidates", self._numbers_of, candidates)
        width = len(columns[0])
        numbers = torch.cat(
            [
                *columns,
                self.numbers,
                *self._impressions_of([*self._chosen, *candidates]),
                fit.logits[None],
                torch.ones_like(fit.logits)[None],
            ]
        )
        predicted = fit.logits.sigmoid()
        residuals = rows.weights * (rows.labels - predicted)
        curvatures = rows.weights * predicted * (1 - predicted)
        (gradient, hessian), (confirming_gradient, confirming_hessian) = (
            (
                (numbers[:, part] @ residuals[part]).double(),
                penalized_hessian(numbers[:, part], curvatures[part]),
            )
            for part in (slice(rows.searched), slice(rows.searched, None))
        )

        def newton_step(active: list[int]) -> torch.Tensor:
            step = torch.zeros_like(gradient)
            step[active] = torch.linalg.solve(hessian[active][:, active], gradient[active])
            return step

        confirming_rows = len(rows.labels) - rows.searched
        loss = rows.losses(fit).mean().item() * rows.searched
        active = list(range(width * len(candidates), len(numbers)))
        left = {index: list(range(index * width, (index + 1) * width)) for index in range(len(candidates))}
        step = first_step = newton_step(active)
        found: list[Names] = []
        while left and len(found) < room and gradient @ (step - first_step) / 2 < TRUSTED_SHARE * loss:
            best = _best_addition(gradient - hessian @ step, hessian, active, left)
            trial = newton_step(active + left[best])
            if gradient @ (trial - step) / 2 < max(min_gain, MIN_GAIN * loss):
                break
            change = trial - step
            gain = float(change @ (confirming_gradient - confirming_hessian @ (trial + step) / 2))
            if gain > 0:
                error = float(change @ confirming_hessian @ change) ** 0.5
                self._winners.append(
                    Winner(candidates[best], gain / confirming_rows, 1.96 * error / confirming_rows)
                )
                self._chosen[candidates[best]] = columns[best]
                found.append(candidates[best])
                active += left[best]
                step = trial
            del left[best]
        return found

    def _impressions_of(self, keys: Iterable[Names]) -> list[torch.Tensor]:
        """Returns the first statistic of each member of the crosses among these keys, as [1, rows]."""
        features = dict.fromkeys(name for key in keys if len(key) > 1 for name in key)
        for name in features:
            if name not in self._impressions:
                self._impressions[name] = self._numbers_of((name,))[:1].clone()
        return [self._impressions[name] for name in features]

    def _numbers_of(self, key: Names) -> torch.Tensor:
        codes = self._codes[key[0]]
        for name in key[1:]:
            codes = _numbered(codes.astype(np.int64) * self.sizes[name] + self._codes[name])
        numbers = self._statistics(PastCounts(self._counts(codes), self._totals))
        return torch.from_numpy(numbers).float().nan_to_num_(0)

    def _counts(self, codes: np.ndarray) -> np.ndarray:
        return counts_by_block(codes, self._labels, self._by_block, self._block_starts, self._counted)[None]


def _best_addition(
    gradient: torch.Tensor, hessian: torch.Tensor, active: list[int], candidates: Mapping[int, list[int]]
) -> int:
    """Returns the candidate whose columns gain the most, once the active ones have adjusted to them."""
    across = hessian[active]
    remaining = hessian - across.T @ torch.linalg.solve(across[:, active], across)
    columns = torch.tensor(list(candidates.values()))
    steps = torch.linalg.solve(
        remaining[columns[:, :, None], columns[:, None]], gradient[columns][:, :, None]
    )
    return list(candidates)[int((gradient[columns] * steps[:, :, 0]).sum(1).argmax())]


def _numbered(values: np.ndarray) -> np.ndarray:
    return np.array(pa.array(values).dictionary_encode().indices)
