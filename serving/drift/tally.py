"""Counting a block of encoded rows into a few bins for each feature, with one NumPy call for all features."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any

import numpy as np

from clickcross.features.encoding.encoded import Encoded, Vectors
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.stats.distributions import QUANTILES, Distribution, first_items, scales_of

# The columns of `Tally.counts`. The values at or below each quantile come first.
KNOWN, PRESENT, UNREADABLE, CLUSTER_SQUARES = range(QUANTILES, QUANTILES + 4)
# This many adjacent rows may be one request, in which equal values are a single observation.
REQUEST_ROWS = 200
# The same for one long call, or a block of a file, that has no context.
CALL_ROWS = 1000
ONLY_ROW = slice(1)
# Single precision compares twice as fast, and holds ids up to this exactly.
MAX_FLOAT32_ID = 2**24


# One call to a scorer: its encoded rows, its raw rows, its context, and which rows are sampled.
# A plain tuple, since making a named one would take a fifth of what a row may cost.
Call = tuple[Encoded, RawRows | None, RawRows | None, slice]


@dataclass(frozen=True, slots=True)
class Tally:
    """The counts of some rows. Tallies add up.

    Attributes:
        rows: The number of rows.
        counts: [features, columns], scaled up from the sampled rows.
            `CLUSTER_SQUARES` sums the squared sizes of the clusters of equal values.
        examples: By feature, a raw value that looked wrong.
        stuck: For a feature and an unknown value that filled most of a block, its rows. A call counts up to a limit.
    """

    rows: int
    counts: np.ndarray
    examples: dict[int, Any]
    stuck: Counter[tuple[int, Hashable]]

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Returns the sum of one or more tallies."""
        stuck = sum((tally.stuck for tally in tallies), Counter[tuple[int, Hashable]]())
        return cls(
            sum(tally.rows for tally in tallies),
            np.add.reduce([tally.counts for tally in tallies]),
            {feature: value for tally in tallies for feature, value in tally.examples.items()},
            Counter(dict(stuck.most_common(len(tallies[0].counts)))),
        )


class Block:
    """Calls that wait to be counted. Adjacent small calls form one span, as they may come from one request."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.rows = 0
        self.sampled = 0
        # Where each span begins among the sampled rows.
        self._span_starts = [0]
        self._span_end = REQUEST_ROWS

    def add(self, call: Call, rows: int, sampled: int) -> None:
        """Adds a call that stands for this many rows, of which this many are sampled."""
        if self.rows >= self._span_end:
            self._span_starts.append(self.sampled)
            self._span_end = self.rows + REQUEST_ROWS
        self.calls.append(call)
        self.rows += rows
        self.sampled += sampled

    @property
    def weight(self) -> float:
        """The number of rows that a sampled row stands for."""
        return self.rows / self.sampled

    def capped_rows(self) -> int:
        """Returns the number of rows, with each call counted as no more than one request may have."""
        return sum(
            min(encoded.rows, CALL_ROWS if context is None else REQUEST_ROWS)
            for encoded, _, context, _ in self.calls
        )

    def span_sizes(self) -> list[int]:
        """Returns the number of sampled rows in each span."""
        return [end - start for start, end in pairwise([*self._span_starts, self.sampled])]

    def cluster_sizes(self, keys: Sequence[Hashable], is_missing: Sequence[bool]) -> Iterable[int]:
        """Returns the sizes of the clusters among the sampled rows, given a key for the value of each.

        A cluster is a run of equal values. The calls of a span may be interleaved, so their runs are joined.
        """
        sizes = Counter[Hashable]()
        position = 0
        for encoded, _, context, sampled in self.calls:
            span = bisect_right(self._span_starts, position)
            runs: dict[Hashable, int] = {}
            previous = None
            for row in range(encoded.rows)[sampled]:
                key = keys[position]
                if is_missing[position]:
                    # Missing values cannot be told apart, so a long call is taken to hold several requests.
                    key = (row // REQUEST_ROWS if context is None else 0,)
                if key != previous:
                    runs[key] = runs.get(key, 0) + 1
                sizes[span, key, runs[key]] += 1
                previous = key
                position += 1
        return sizes.values()


class Binner:
    """Counts blocks into the bins that the features' distributions define."""

    def __init__(self, encoding: Encoding, distributions: Mapping[str, Distribution]) -> None:
        spec = encoding.spec
        scales = scales_of(encoding)
        sizes = encoding.sizes
        self._names = list(scales)
        self._columns = [spec.columns_of(name)[0] for name in scales]
        self._bags = [name for name in scales if spec.shapes[name] == "bag"]
        self._vectors = [name for name in scales if spec.shapes[name] == "vector"]
        self._has_numbers = "number" in scales.values()
        # `_values` stacks all id fields, all number fields if any is compared, and the compared bags and vectors.
        shapes = ("id", "number") if self._has_numbers else ("id",)
        stacked = [name for shape in shapes for name in spec.fields if spec.shapes[name] == shape]
        self._places = np.array([[*stacked, *self._bags, *self._vectors].index(name) for name in scales], int)
        self._hashed = [index for index, scale in enumerate(scales.values()) if scale == "hash"]
        # One sorted array holds the common buckets of all hashed features, each in a range of its own.
        self._hash_offsets = np.arange(len(self._hashed))[:, None] * 2.0**31
        common = [distributions[self._names[index]].common_buckets for index in self._hashed]
        self._common = np.concatenate([*map(np.add, common, self._hash_offsets), [np.inf]])

        dtype = np.float32 if all(sizes[name] <= MAX_FLOAT32_ID for name in scales) else np.float64
        self._edges = np.full((len(scales), PRESENT + 1, 1), -np.inf, dtype)
        for edges, (name, scale) in zip(self._edges[..., 0], scales.items(), strict=True):
            quantiles = distributions[name].quantiles
            edges[: len(quantiles)] = quantiles
            edges[PRESENT] = np.inf if scale == "number" else sizes[name] - 2
            last_known = {"vocabulary": len(encoding.vocabularies[name]) - 1, "hash": -1}
            edges[KNOWN] = last_known.get(scale, edges[PRESENT])

    def tally(self, block: Block) -> Tally:
        """Counts a block, with each span as one cluster. `refine` looks closer."""
        counts = np.zeros((len(self._names), CLUSTER_SQUARES + 1))
        at_or_below = self._values(block)[:, None] <= self._edges
        # A block has a few thousand rows at most, and narrow sums are several times as fast.
        counts[:, : PRESENT + 1] = at_or_below.view(np.uint8).sum(axis=2, dtype=np.uint16)
        examples = {}
        for encoded, _, _, sampled in (call for call in block.calls if call[0].unreadable):
            for name, texts in encoded.unreadable.items():
                share = 1 if name in encoded.shared else min(len(texts) / encoded.rows, 1)
                feature = self._names.index(name)
                counts[feature, UNREADABLE] += share * len(range(encoded.rows)[sampled])
                examples[feature] = texts[0].as_py()
        counts *= block.weight
        counts[:, CLUSTER_SQUARES] = sum(size * size for size in block.span_sizes()) * block.weight**2
        return Tally(block.rows, counts, examples, Counter())

    def refine(self, tally: Tally, block: Block, features: Sequence[int]) -> None:
        """Finds these features' clusters and examples among the raw values, where unseen ones can be told apart."""
        values = self._values(block)
        for feature in features:
            is_missing = ~(values[feature] <= self._edges[feature, PRESENT])
            raw_values = [
                value for call in block.calls for value in _raw_values(call, self._columns[feature])
            ]
            has_raw = len(raw_values) == block.sampled
            keys = list(map(repr, raw_values)) if has_raw else values[feature].tolist()
            squares = sum(size * size for size in block.cluster_sizes(keys, is_missing.tolist()))
            tally.counts[feature, CLUSTER_SQUARES] = squares * block.weight**2
            if has_raw and not is_missing.all():
                is_unknown = values[feature] > self._edges[feature, KNOWN]
                tally.examples.setdefault(feature, raw_values[((1 + is_unknown) * ~is_missing).argmax()])
                for key, count in Counter(compress(keys, is_unknown & ~is_missing)).most_common(1):
                    if 2 * count > block.sampled:
                        tally.stuck[feature, key] = (
                            count * min(block.rows, block.capped_rows()) // block.sampled
                        )

    def _values(self, block: Block) -> np.ndarray:
        """Returns [features, sampled rows]. A common bucket is -1, and a missing number NaN."""
        calls = block.calls
        ids = [call.ids if rows is ONLY_ROW else call.ids[:, rows] for call, _, _, rows in calls]
        parts = [np.concatenate(ids, axis=1)]
        if self._has_numbers:
            numbers = [
                call.numbers if rows is ONLY_ROW else call.numbers[:, rows] for call, _, _, rows in calls
            ]
            parts.append(np.concatenate(numbers, axis=1))
        for name in self._bags:
            items = [
                call.bags[name].ids[:1] if rows is ONLY_ROW else first_items(call.bags[name], rows)
                for call, _, _, rows in calls
            ]
            parts.append(np.concatenate(items)[None])
        for name in self._vectors:
            sampled = Vectors.joined([Vectors(call.vectors[name].matrix[rows]) for call, _, _, rows in calls])
            parts.append(first_items(sampled)[None])
        values = np.concatenate(parts, dtype=self._edges.dtype)[self._places]
        if self._hashed:
            buckets = values[self._hashed]
            keys = buckets + self._hash_offsets
            values[self._hashed] = np.where(
                self._common[self._common.searchsorted(keys)] == keys, -1, buckets
            )
        return values


def _raw_values(call: Call, column: str) -> Sequence[Any]:
    """Returns the column's value in each sampled row, or none if the raw rows were not given."""
    encoded, raw, context, sampled = call
    if context is not None and column in context.columns:
        return [*_raw_values((encoded, context, None, ONLY_ROW), column)] * len(range(encoded.rows)[sampled])
    if raw is None:
        return []
    if isinstance(raw.columns, ListColumns):
        return raw.columns.lists[column][sampled]
    return raw.columns[column].take(np.arange(raw.rows)[sampled]).to_pylist()
