"""Matching a spec's features with their columns in `events` and their rows in `counts`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from clickcross.common.columns import TIME
from clickcross.common.row_groups import RowGroup
from clickcross.common.row_order import NEWEST
from clickcross.etl.stages.count.files import CountKey, read_key
from clickcross.etl.stages.events import Events, read_raw
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature
from clickcross.features.stats.counts import count_feature


class CountedFeature(NamedTuple):
    """A feature, with what is needed to count it in `events` or to find its rows in `counts`."""

    spec: Spec
    name: str
    # The name in `events` of each column that it reads.
    columns: dict[str, str]
    key: CountKey

    @property
    def feature(self) -> Feature:
        return self.spec.features[self.name]

    def count_in(self, groups: Iterable[RowGroup], from_order: int = 0) -> Iterator[pa.Table]:
        """Yields unmerged counts of these row groups of `events`, from this row order on."""
        for group in groups:
            raw, labels = read_raw(group, self.columns, self.feature.needs_time, range(from_order, NEWEST))
            yield from count_feature(self.spec, self.name, raw, labels)

    def read_counts(self, paths: Iterable[Path]) -> Iterator[pa.Table]:
        """Yields its rows in these files of `counts`."""
        return read_key(self.key, paths)


def counted_features(events: Events, spec: Spec, names: Iterable[str]) -> dict[str, CountedFeature]:
    """Matches these features with their columns in `events`.

    Raises:
        InputError: The logs lack a column that the spec reads.
    """
    stored = events.stored_columns(spec.columns)
    features = {}
    for name in names:
        columns = {column: stored[column] for column in spec.columns_of(name)}
        key = CountKey(",".join(columns.values()) or TIME, spec.counted_as(name))
        features[name] = CountedFeature(spec, name, columns, key)
    return features
