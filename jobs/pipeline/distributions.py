"""Measuring each feature's distribution in training, from a sample of the newest days and from `counts`."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.etl.stages.count import CountedFeature, counted_features
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature
from clickcross.features.kinds.categorical import Categorical
from clickcross.features.kinds.id_vocabulary import LONG_TAIL_MIN_COUNT
from clickcross.features.stats.distributions import Distribution, distribution_of, first_items, scales_of

SAMPLED_DAYS = 3
DAY_ROWS = 5_000
DAY_ROW_GROUPS = 4
# In each part of the past, no further day of a feature's counts is opened once this many values have been read.
MAX_COUNTED_VALUES = 2_000_000
# Turnover is measured over half the window, up to this many days, since one day may be a quiet one.
TURNOVER_DAYS = 7


class _Past(NamedTuple):
    """The files of `counts` for each day of the window: the older days, the recent ones, and the newest."""

    older: list[list[Path]]
    recent: list[list[Path]]
    newest: list[Path]
    # After a short past nearly every value is new, which says nothing of tomorrow.
    shows_turnover: bool

    @classmethod
    def of(cls, warehouse: Warehouse, events: Events, days: list[str]) -> _Past:
        paths = warehouse.counts.snapshot().paths(days)
        *earlier, newest = (paths[day] for day in days)
        older = len(days) - min(TURNOVER_DAYS, ceil(len(days) / 2))
        older_rows = sum(events.days[day].rows for day in days[:older])
        return cls(earlier[:older], earlier[older:], newest, 2 * older_rows >= events.days[days[-1]].rows)


def measure_distributions(
    warehouse: Warehouse, events: Events, window: Sequence[str], encoding: Encoding
) -> dict[str, Distribution]:
    """Returns the distribution of each feature in `scales_of(encoding)`, which was fitted on the window."""
    names = list(scales_of(encoding))
    if not names:
        return {}
    spec = encoding.spec
    compared = Spec(features={name: spec.features[name] for name in names}, null=spec.null)
    samples = _sample(events, window, Encoding(compared, encoding.vocabularies))
    counted = counted_features(events, spec, names)
    newest = list(samples)[-1]
    past = _Past.of(warehouse, events, [day for day in window if day <= newest])
    distributions = {}
    for name in names:
        values = np.concatenate([sample[name] for sample in samples.values()])
        known_shares = partial(_known_shares, encoding, counted[name], samples[newest][name], past)
        distributions[name] = distribution_of(encoding, name, values, known_shares)
    return distributions


def _sample(events: Events, window: Sequence[str], encoding: Encoding) -> dict[str, dict[str, np.ndarray]]:
    """Returns a sample of each feature's values in order of time, for each of the newest days with mature rows."""
    samples: dict[str, dict[str, np.ndarray]] = {}
    for day in reversed(window):
        orders = []
        fields = []
        for part in events.sample(day, DAY_ROWS, encoding.spec.columns, DAY_ROW_GROUPS):
            if len(part.orders):
                orders.append(part.orders)
                fields.append(encoding.encode(part.raw).fields)
        if orders:
            by_time = np.argsort(np.concatenate(orders))
            samples[day] = {
                name: np.concatenate([first_items(part[name]) for part in fields])[by_time]
                for name in fields[0]
            }
        if len(samples) == SAMPLED_DAYS:
            break
    return dict(reversed(samples.items()))


def _known_shares(
    encoding: Encoding, counted: CountedFeature, sample: np.ndarray, past: _Past
) -> tuple[float, float | None]:
    """Returns the share of tomorrow's values that the vocabulary will hold, and the factor by which it falls daily.

    The vocabulary has seen the newest day's `sample`. So a row counts as known only if its value would have been kept
    without the recent days, without the newest day, or without the row itself (the Good-Turing estimate).
    """
    vocabulary = encoding.vocabularies[counted.name]
    present = sample[sample != encoding.sizes[counted.name] - 1]
    ids, rows = np.unique(present[present < len(vocabulary)], return_counts=True)
    if not len(ids):
        return 0.0, None
    min_count = _min_count(counted.feature, len(vocabulary), has_tail=int(rows.sum()) < len(present))
    impressions = np.zeros(len(ids))
    shares = []
    for days, needed in ((past.older, min_count), (past.recent, min_count), ([past.newest], min_count + 1)):
        values_read = 0
        for files in reversed(days):
            rare = np.flatnonzero(impressions < needed)
            if not len(rare) or values_read > MAX_COUNTED_VALUES:
                break
            for counts in counted.read_counts(files):
                impressions[rare] += _impressions_of(vocabulary.take(ids[rare]), counts)
                values_read += counts.num_rows
        shares.append(float(rows[impressions >= needed].sum() / len(present)))
    without_recent, without_day, without_row = shares
    if not (past.shows_turnover and without_row):
        return without_row, None
    return without_day, min(without_recent / without_row, 1) ** (1 / (len(past.recent) + 1))


def _min_count(feature: Feature, kept: int, has_tail: bool) -> int:
    """Returns the impressions that a value needed to be kept. Under `auto`, a tail shows which minimum applied."""
    if not isinstance(feature, Categorical):
        return 1
    if feature.min_count != "auto":
        return feature.min_count
    return LONG_TAIL_MIN_COUNT if has_tail and kept < feature.top_k else 1


def _impressions_of(values: pa.Array, counts: pa.Table) -> np.ndarray:
    positions = pc.index_in(counts["value"], values).fill_null(len(values)).to_numpy()
    return np.bincount(positions, counts["impressions"].to_numpy(), len(values) + 1)[:-1]
