"""The search for automatic crosses and counts, on a sample of the rows before the holdout."""

from dataclasses import replace

import numpy as np

from clickcross.features.encoding.automatic import (
    COUNT_STATISTICS,
    MAX_BUCKETS,
    Addition,
    count_names,
    cross_name,
)
from clickcross.features.kinds import History
from clickcross.features.kinds.reader import PastCounts
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.automatic.sample import SearchSample
from clickcross.train.search.counts import MIN_VALUES, CountSearch
from clickcross.train.search.crosses import CrossSearch, Winner

# The rest of `auto.crosses` is left to the search for counts.
MAX_CROSSES_BEFORE_COUNTS = 6
# As a share of the logloss. No person looks at these crosses, so they need more than a suggestion does.
MIN_CROSS_GAIN = 3e-4
# Counts are kept if, all together, they add to the weights by this many standard errors.
MIN_COUNTS_Z = 4
BASE_SWEEPS = 3


def countable(config: Config) -> list[str]:
    """Returns the features that may be part of a counted key: those with a single value in each row."""
    if not config.auto.counts or config.automatic_history["days"] < 1:
        return []
    return [
        name
        for name, kind in config.features.items()
        if kind.shape in ("id", "number") and not config.tables_of([name])
    ]


def search(config: Config, sample: SearchSample) -> list[Addition]:
    """Returns the crosses and counts that pay."""
    declared = {frozenset(cross.of): name for name, cross in config.crosses.items()}
    cross_search = sample.cross_search()
    room = min(config.auto.crosses, MAX_CROSSES_BEFORE_COUNTS) if sample.key_hashes else config.auto.crosses
    crosses = cross_search.run(map(list, declared), room, MIN_CROSS_GAIN).winners if room else []
    counts = _search_counts(config, sample, cross_search, crosses) if sample.key_hashes else []

    additions: dict[frozenset[str], Addition] = {}
    taken = config.fields
    for winner in [*crosses, *counts]:
        members = frozenset(winner.members)
        if members not in additions:
            name = winner.members[0] if len(members) == 1 else declared.get(members)
            buckets = None
            if name is None:
                taken.append(name := cross_name(winner.members, taken))
                _, buckets = sample.table_size(name, winner.members, MAX_BUCKETS)
            additions[members] = Addition(name, list(winner.members), buckets, [], winner.gain, winner.margin)
    for members in (frozenset(winner.members) for winner in counts):
        names = count_names(additions[members].name, taken)
        taken += names
        additions[members] = replace(additions[members], counts=names)
    return list(additions.values())


def _search_counts(
    config: Config, sample: SearchSample, cross_search: CrossSearch, crosses: list[Winner]
) -> list[Winner]:
    histories = [
        History.model_validate({"of": "key", **config.automatic_history, **options})
        for options in COUNT_STATISTICS.values()
    ]

    def statistics(past: PastCounts) -> np.ndarray:
        return np.concatenate([history.statistic(past)[0] for history in histories])

    rows = sample.rows
    search = CountSearch(sample.key_hashes, sample.blocks(histories[0]), statistics, rows)
    singles = [
        name
        for name, size in search.sizes.items()
        if size >= MIN_VALUES and not config.features[name].is_ordered
    ]
    # A large table's weights have learned the searched rows' own labels, which would hide what counts can add.
    base = rows.new_fit(sample.terms(skip=[*singles, *config.crosses]))
    base.sweep(BASE_SWEEPS)
    existing = [
        *(tuple(cross.of) for cross in config.crosses.values()),
        *(winner.members for winner in crosses),
    ]
    winners = search.run(base, singles, existing, config.auto.counts, config.auto.crosses - len(crosses))
    if not winners:
        return []
    slope, error = rows.slope_toward(cross_search.fit, search.fitted(base))
    if slope <= MIN_COUNTS_Z * error:
        return []
    # A deeper model makes more of a confirmed cross's counts than the search's linear one can.
    counted = {frozenset(winner.members) for winner in winners}
    others = [
        cross
        for cross in crosses
        if frozenset(cross.members) not in counted and sample.key_hashes.keys() >= set(cross.members)
    ]
    return [*winners, *others][: config.auto.counts]
