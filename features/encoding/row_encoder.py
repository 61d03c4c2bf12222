"""Encodes raw rows: first the features, a stack at a time, and then the crosses."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickcross.common.dictionaries import LONG_COLUMN, gather
from clickcross.common.hashing import buckets_of
from clickcross.features import ragged
from clickcross.features.encoding.cross_hash import ScalarCrosses, Tokens, crossed
from clickcross.features.encoding.encoded import Encoded, Vectors
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.encoding.stacks import FeatureGroup, group_features
from clickcross.features.kinds.base import Shape
from clickcross.features.parsing.values import Values
from clickcross.features.parsing.vectors import matrix_in
from clickcross.features.ragged import Bag

# Callers decide how their columns are typed and which form the context, so what follows from that is kept in bounds.
CACHED_PLANS = 256


class _Targets(NamedTuple):
    """Where the results of a group's features go."""

    # Their rows in `Encoded.ids` or `Encoded.numbers`.
    places: slice | np.ndarray
    # Their rows in the matrix of tokens, or None if no cross uses any of them.
    token_rows: slice | np.ndarray | None


class _ContextPlan(NamedTuple):
    """The groups that a context decides alone, with their fields and those fields' crosses; and the other groups."""

    shared_groups: list[FeatureGroup]
    shared: frozenset[str]
    other_groups: list[FeatureGroup]
    # The context's sequences from the logs that other features are computed from.
    lent: list[str]


class _Work(NamedTuple):
    """One call's request and results."""

    encoded: Encoded
    bucketed: Collection[str]
    keyed: Collection[str]
    # What crosses hash: [features, rows] for single values, and by name for bags.
    tokens: np.ndarray
    bag_tokens: dict[str, Tokens]


class RowEncoder:
    """Implements `Encoding.encode`, which describes it."""

    def __init__(self, spec: Spec, vocabularies: Mapping[str, pa.Array]) -> None:
        self._spec = spec
        self._groups = group_features(spec, vocabularies)
        self.encoders = {
            name: group.encoder.select([position])
            for group in self._groups
            for position, name in enumerate(group.names)
        }
        counts = Counter[Shape]()
        self._layout: dict[str, tuple[Shape, int]] = {}
        for name, shape in spec.shapes.items():
            self._layout[name] = shape, counts[shape]
            counts[shape] += 1
        self._id_count = counts["id"]
        self._number_count = counts["number"]
        # These fix the order of the bags and the vectors, which are not encoded in that order.
        self._no_bags = {name: ragged.NO_BAG for name, shape in spec.shapes.items() if shape == "bag"}
        self._no_vectors = dict.fromkeys(spec.vector_dims, Vectors(np.empty((0, 0), np.float32)))
        self._token_rows = {name: row for row, name in enumerate(spec.features)}
        self._cross_members = {member for cross in spec.crosses.values() for member in cross.of}
        self._history_members = {member for name in spec.histories for member in spec.members_of(name)}
        self._bag_crosses = {name: cross for name, cross in spec.crosses.items() if name in self._no_bags}
        self._scalar_crosses = ScalarCrosses(
            {name: cross for name, cross in spec.crosses.items() if name not in self._no_bags},
            self._token_rows,
        )
        self._targets_of = lru_cache(CACHED_PLANS + 2 * len(spec.features))(self._find_targets)
        self._plan_for = lru_cache(CACHED_PLANS)(self._plan_context)

    def encode(
        self, raw: RawRows, bucketed: Collection[str], keyed: Collection[str], context: RawRows | None
    ) -> Encoded:
        rows = raw.rows
        reader = RowReader(self._spec, raw)
        encoded = Encoded(
            self._layout,
            np.empty((self._id_count, rows), np.int32),
            np.empty((self._number_count, rows), np.float32),
            self._no_bags.copy(),
            self._no_vectors.copy(),
            unweighted=self._spec.unweighted,
            key_hashes=reader.key_hashes,
        )
        keyed = self._history_members.union(keyed) if keyed else self._history_members
        work = _Work(encoded, bucketed, keyed, np.empty((len(self._token_rows), rows), np.uint64), {})
        groups = self._groups
        if context is not None:
            shared_groups, encoded.shared, groups, lent = self._plan_for(
                frozenset(context.columns), context.times is not None
            )
            context_reader = RowReader(self._spec, context)
            self._encode_groups(shared_groups, context_reader, work)
            reader.take_from(context_reader, lent)
        self._encode_groups(groups, reader, work)
        self._scalar_crosses.write_ids(work.tokens, encoded.ids)
        for name, cross in self._bag_crosses.items():
            members = [
                work.bag_tokens.get(member) or Tokens(work.tokens[self._token_rows[member]])
                for member in cross.of
            ]
            hashes, offsets, weights = crossed(name, members)
            encoded.bags[name] = _bag(offsets, buckets_of(hashes, cross.buckets), weights)
        return encoded

    def _encode_groups(self, groups: list[FeatureGroup], reader: RowReader, work: _Work) -> None:
        for group in groups:
            for stack, values in group.read(reader):
                # These occur only in a stack of one feature.
                if values.truncated:
                    work.encoded.truncated[stack.names[0]] = values.truncated
                if len(values.unreadable):
                    work.encoded.unreadable[stack.names[0]] = values.unreadable
                if stack.names[0] in self._no_vectors:
                    # A context's one vector fills all rows.
                    codes = np.broadcast_to(values.codes, work.encoded.rows)
                    work.encoded.vectors[stack.names[0]] = Vectors(matrix_in(values._replace(codes=codes)))
                elif values.offsets is None:
                    self._encode_scalars(stack, values, work)
                else:
                    self._encode_bag(stack, values, work)

    def _encode_scalars(self, stack: FeatureGroup, read: Values, work: _Work) -> None:
        """A context's one row fills all rows, by broadcasting."""
        values = read.distinct
        names = stack.names
        encoder = stack.encoder
        encoded = work.encoded
        places, token_rows = self._targets_of(stack)

        def by_feature(distinct: np.ndarray) -> np.ndarray:
            """Turns a result for each distinct value into a matrix of features by rows."""
            # A stack of several features has a value for each row already.
            return (distinct if len(names) > 1 else gather(distinct, read.codes)).reshape(len(names), -1)

        def store(distinct: np.ndarray, matrix: np.ndarray, matrix_rows: slice | np.ndarray) -> None:
            """A long column is gathered in place, which saves a copy."""
            if len(names) == 1 and len(read.codes) > LONG_COLUMN:
                gather(distinct, read.codes, out=matrix[matrix_rows][0])
            else:
                matrix[matrix_rows] = by_feature(distinct)

        numbers = encoder.numbers_of(values)
        if numbers is None or token_rows is not None or work.bucketed:
            ids = encoder.ids_of(values)
        if numbers is None:
            store(ids, encoded.ids, places)
        else:
            store(numbers, encoded.numbers, places)
            for name in set(names).intersection(work.bucketed) if work.bucketed else ():
                encoded.bucket_ids[name] = by_feature(ids)[names.index(name)]
        if token_rows is not None:
            store(encoder.tokens_of(ids), work.tokens, token_rows)
        if work.keyed and any(name in work.keyed for name in names):
            hashes = by_feature(encoder.key_hashes_of(values))
            if hashes.shape[1] != encoded.rows:
                hashes = hashes.repeat(encoded.rows, axis=1)
            for name, of_feature in zip(names, hashes, strict=True):
                if name in work.keyed:
                    encoded.key_hashes[name] = Tokens(of_feature)

    def _encode_bag(self, stack: FeatureGroup, values: Values, work: _Work) -> None:
        (name,) = stack.names
        encoded = work.encoded
        codes = values.codes
        offsets = values.offsets
        weights = self._spec.features[name].pooling_weights(values)
        if name in encoded.shared:
            assert offsets is not None and weights is not None
            offsets, items = ragged.take(offsets, np.zeros(encoded.rows, int))
            codes = codes[items]
            weights = weights[items]
        ids = stack.encoder.ids_of(values.distinct)
        encoded.bags[name] = _bag(offsets, ids.take(codes), weights)
        if name in self._cross_members:
            work.bag_tokens[name] = Tokens(stack.encoder.tokens_of(ids).take(codes), offsets, weights)
        if name in work.keyed:
            encoded.key_hashes[name] = Tokens(
                stack.encoder.key_hashes_of(values.distinct).take(codes), offsets
            )

    def _find_targets(self, stack: FeatureGroup) -> _Targets:
        is_crossed = not self._cross_members.isdisjoint(stack.names)
        return _Targets(
            _as_index([self._layout[name][1] for name in stack.names]),
            _as_index([self._token_rows[name] for name in stack.names]) if is_crossed else None,
        )

    def _plan_context(self, columns: frozenset[str], has_time: bool) -> _ContextPlan:
        spec = self._spec
        sequences = spec.log_sequences
        passed = spec.passed_columns

        def is_shared(name: str) -> bool:
            needs_time = name in spec.features and spec.features[name].needs_time
            # Only a short lag makes a sequence depend on its row's time.
            reads_time = name in passed if name in sequences else needs_time
            return (
                columns.issuperset([*spec.columns_of(name), *passed.get(name, ())])
                and (has_time or not reads_time)
                and all(map(is_shared, spec.members_of(name)))
            )

        shared = frozenset(filter(is_shared, spec.fields))
        members = {member for name in spec.features if name not in shared for member in spec.members_of(name)}
        plan = _ContextPlan([], shared, [], sorted(members.intersection(shared, sequences)))
        # One lookup for all histories costs less than two.
        early = plan.shared.difference(spec.histories)
        for group in self._groups:
            for groups, is_early in ((plan.shared_groups, True), (plan.other_groups, False)):
                positions = [index for index, name in enumerate(group.names) if (name in early) == is_early]
                if positions:
                    groups.append(group.select(tuple(positions)))
        return plan


def _as_index(rows: Sequence[int]) -> slice | np.ndarray:
    """Returns adjacent rows as a slice, which NumPy writes to several times as fast."""
    adjacent = range(rows[0], rows[0] + len(rows))
    return slice(adjacent.start, adjacent.stop) if list(adjacent) == rows else np.array(rows)


def _bag(offsets: np.ndarray | None, ids: np.ndarray, weights: np.ndarray | None) -> Bag:
    assert offsets is not None and weights is not None
    if weights.dtype != np.float32:
        weights = weights.clip(-1e30, 1e30, out=np.empty(len(weights), np.float32))
    return Bag(offsets, ids, weights)
