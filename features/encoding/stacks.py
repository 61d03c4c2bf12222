"""Groups features into stacks, whose columns are joined end to end and then read and encoded as one column.

A call to Arrow costs microseconds whatever its size, so a call for each feature would make a short request slow.
Nothing here parses or looks up a value: a stack and a single feature go through the same `read` and `Encoder`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache

import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features.encoding.rows import RawRows, RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Encoder, History
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.values import Values

# In a longer column, parsing only the distinct values saves more than stacking does.
MAX_STACKED_ROWS = 8192
CACHED_PARTS = 64
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_NUMBER_TYPES = (pa.int32(), pa.int64(), pa.float32(), pa.float64())
STACKABLE_TYPE_IDS = {type_.id for type_ in (pa.null(), pa.bool_(), *_TEXT_TYPES, *_NUMBER_TYPES)}


class FeatureGroup:
    """Features that share a `stack_key` and an encoder, or a single feature that has no such key.

    A stack is a group, or a part of one, that is read in one go.
    """

    def __init__(self, spec: Spec, names: list[str], encoder: Encoder) -> None:
        self.names = names
        self.encoder = encoder
        self._spec = spec
        self._first = spec.features[names[0]]
        self._is_stackable = self._first.stack_key is not None
        self._columns = [column for name in names for column in spec.columns_of(name)]
        self._parts = lru_cache(CACHED_PARTS + len(names))(self._make_part)

    def select(self, positions: tuple[int, ...]) -> "FeatureGroup":
        """Returns the group of the features at these positions, which must rise."""
        return self if len(positions) == len(self.names) else self._parts(positions)

    def _make_part(self, positions: tuple[int, ...]) -> "FeatureGroup":
        names = [self.names[position] for position in positions]
        return type(self)(self._spec, names, self.encoder.select(positions))

    def read(self, reader: RowReader) -> Iterator[tuple["FeatureGroup", Values]]:
        """Yields each feature's values once, in as few stacks as the columns' types allow."""
        raw = reader.raw
        stacked: list[str] = []
        is_short = raw.rows <= MAX_STACKED_ROWS
        columns = raw.columns
        if is_short and type(columns) is ListColumns and not self._spec.null:
            plain = self._first.read_plain(columns, self._columns)
            if plain is not None:
                yield self, plain
                return
        if self._is_stackable and is_short:
            for stack, column in self._join_columns(raw):
                if (values := stack._read_joined(column, raw)) is not None:
                    stacked += stack.names
                    yield stack, values
        if len(stacked) < len(self.names):
            for position, name in enumerate(self.names):
                if name not in stacked:
                    yield self.select((position,)), reader.values(name)

    def _join_columns(self, raw: RawRows) -> list[tuple["FeatureGroup", pa.Array]]:
        """Returns the parts whose columns are of one type, each with those columns end to end."""
        if isinstance(raw.columns, ListColumns) and (joined := raw.columns.join(self._columns)) is not None:
            return [(self, joined)]
        arrays = [raw.columns[column] for column in self._columns]
        by_type = defaultdict[tuple[int, bool], list[int]](list)
        for position, column in enumerate(self._columns):
            by_type[arrays[position].type.id, column in raw.typed].append(position)
        return [
            (self.select(tuple(positions)), pa.concat_arrays([arrays[position] for position in positions]))
            for (type_id, _), positions in by_type.items()
            if type_id in STACKABLE_TYPE_IDS
        ]

    def _read_joined(self, joined: pa.Array, raw: RawRows) -> Values | None:
        """Returns None if a value is bad. Reading the features singly then tells which one has it."""
        joined_raw = RawRows({self._columns[0]: joined}, None, None, raw.typed, raw.is_from_files)
        try:
            values = RowReader(self._spec, joined_raw, deduplicate=False).values(self.names[0])
        except InputError:
            return None
        return None if len(values.unreadable) else values


class HistoryGroup(FeatureGroup):
    """History features of one statistic. They have no columns to join: one lookup finds all their keys."""

    def read(self, reader: RowReader) -> Iterator[tuple[FeatureGroup, Values]]:
        history = self._spec.features[self.names[0]]
        assert isinstance(history, History)
        yield self, history.values_from(reader.history(self.names))


def group_features(spec: Spec, vocabularies: Mapping[str, pa.Array]) -> list[FeatureGroup]:
    """Returns groups that hold each of the spec's features once. Histories come last, after their members."""
    groups = defaultdict[Hashable, list[str]](list)
    for name, feature in spec.features.items():
        is_alone = feature.stack_key is None or any(
            spec.shapes[member] == "bag" for member in spec.members_of(name)
        )
        groups[name if is_alone else (type(feature), feature.stack_key)].append(name)
    histories = spec.histories

    def make_group(names: list[str]) -> FeatureGroup:
        features = [spec.features[name] for name in names]
        encoder = features[0].encoder(features, [vocabularies[name] for name in names])
        return (HistoryGroup if names[0] in histories else FeatureGroup)(spec, names, encoder)

    return list(map(make_group, sorted(groups.values(), key=lambda names: names[0] in histories)))
