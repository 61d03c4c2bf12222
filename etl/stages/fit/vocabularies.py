"""The Spark tasks that fit vocabularies to the window's counts.

One task fits a vocabulary whole, unless it is of ids with many counts. Then a task takes each range of the values'
hashes, and writes the shortlist of those that might be kept. The shortlists are joined a few at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import pyarrow as pa

from clickcross.common.parquet import read_parquet, single_array, write_parquet
from clickcross.etl.spark.tasks import run_tasks
from clickcross.etl.stages.count.features import CountedFeature, counted_features
from clickcross.etl.stages.count.files import ALL_HASHES, CountKey, HashShard, count_groups, hash_shards
from clickcross.etl.stages.count.tasks import CountWork, count_clicks_to_remove
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature
from clickcross.features.kinds.categorical import Categorical
from clickcross.features.kinds.id_vocabulary import Shortlist, VocabularyRule
from clickcross.features.stats.counts import UnreadableTexts, merged_shards

# The shortlists that one task joins. The driver joins the last few.
JOINED_AT_ONCE = 8
# Up to this many rows of counts are fitted on the driver, in less time than a Spark job takes to start.
DRIVER_ROWS = 500_000


class _FitTask(NamedTuple):
    """A shard of the counts of the features that share one vocabulary."""

    owner: str
    feature: Feature
    shard: HashShard


class _Stored(NamedTuple):
    """A vocabulary, or a shortlist with its totals. It is in a file, since it may be too large for a task to return."""

    path: Path
    seen_once: int = 0
    impressions: int = 0

    @classmethod
    def of(cls, scratch: Path, rows: pa.Table, *totals: int) -> _Stored:
        path = scratch / uuid4().hex
        write_parquet(path, rows, use_dictionary=False, write_statistics=False, compression="none")
        return cls(path, *totals)

    def shortlist(self) -> Shortlist:
        return Shortlist(read_parquet(self.path), self.seen_once, self.impressions)


def fit_vocabularies(
    warehouse: Warehouse,
    events: Events,
    spec: Spec,
    names: Sequence[str],
    days: Sequence[str],
    holdout_from: int | None,
) -> dict[str, pa.Array]:
    """Returns the vocabularies of these features, fitted to the days' counts.

    Args:
        holdout_from: The row order from which clicks do not count. It is needed if a feature ranks by clicks.

    Raises:
        InputError: Too many of a feature's values are unreadable.
    """
    features = counted_features(events, spec, names)
    # Features that read one column in one way have the same counts.
    sources = {
        owner: {
            counted.key: counted
            for counted in (features[spec.counted_by(name)] for name in spec.sharing(owner))
            if counted.feature.counted_as
        }
        for owner in names
        if not spec.features[owner].owner
    }
    with warehouse.scratch() as scratch:
        groups = count_groups(chain(*warehouse.counts.snapshot().paths(days).values()))
        removals = count_groups([])
        if holdout_from is not None:
            ranked = {
                key: counted
                for owner in sources
                for key, counted in sources[owner].items()
                if spec.features[owner].uses_clicks
            }
            holdout = CountWork(days[-1], events.groups_from(days, holdout_from), list(ranked.values()))
            removals = count_groups(count_clicks_to_remove(scratch, holdout, holdout_from))
        tasks = []
        for owner, keys in sources.items():
            feature = spec.features[owner]
            of_owner = {key: groups[key] + (removals[key] if feature.uses_clicks else []) for key in keys}
            # Numbers are rounded before they are counted, so they are few.
            is_split = isinstance(feature, Categorical)
            shards = hash_shards(of_owner) if is_split else [HashShard(ALL_HASHES, of_owner)]
            tasks += [_FitTask(owner, feature, shard) for shard in shards]
        results = _run(partial(_fit_task, scratch), tasks)
        rows = sum(events.days[day].rows for day in days)
        _require_readable(sources, tasks, [texts for _, texts in results], rows)
        fitted = _finish(scratch, tasks, [stored for stored, _ in results])
    return {name: vocabulary for owner, vocabulary in fitted.items() for name in spec.sharing(owner)}


def _run[Result](work: Callable[[_FitTask], Result], tasks: list[_FitTask]) -> list[Result]:
    if sum(task.shard.rows for task in tasks) <= DRIVER_ROWS:
        return list(map(work, tasks))
    return run_tasks("Fitting", work, tasks)


def _fit_task(scratch: Path, task: _FitTask) -> tuple[_Stored, dict[CountKey, UnreadableTexts]]:
    """Returns the vocabulary if the task has all values, or else their shortlist; and what was unreadable."""
    unreadable = {key: UnreadableTexts() for key in task.shard.groups}
    of_keys = [map(texts.drop_from, merged_shards(task.shard.read(key))) for key, texts in unreadable.items()]
    shards = of_keys[0] if len(of_keys) == 1 else merged_shards(chain(*of_keys))
    if task.shard.hashes == ALL_HASHES:
        return _Stored.of(scratch, pa.table({"value": task.feature.fit(shards)})), unreadable
    rule = _rule_of(task)
    return _Stored.of(scratch, *rule.joined(map(rule.shortlist, shards))), unreadable


def _require_readable(
    sources: dict[str, dict[CountKey, CountedFeature]],
    tasks: list[_FitTask],
    unreadable: list[dict[CountKey, UnreadableTexts]],
    rows: int,
) -> None:
    totals = defaultdict[tuple[str, CountKey], UnreadableTexts](UnreadableTexts)
    for task, by_key in zip(tasks, unreadable, strict=True):
        for key, texts in by_key.items():
            totals[task.owner, key].add(texts)
    for (owner, key), texts in totals.items():
        counted = sources[owner][key]
        texts.require_few(counted.feature.expected, rows, f"the feature {counted.name!r}")


def _finish(scratch: Path, tasks: list[_FitTask], results: list[_Stored]) -> dict[str, pa.Array]:
    """Returns each owner's vocabulary: as its one task wrote it, or from the shortlists of its many."""
    vocabularies = {}
    rules = {}
    shortlists = defaultdict[str, list[_Stored]](list)
    for task, stored in zip(tasks, results, strict=True):
        if task.shard.hashes == ALL_HASHES:
            vocabularies[task.owner] = single_array(read_parquet(stored.path)["value"])
        else:
            rules[task.owner] = _rule_of(task)
            shortlists[task.owner].append(stored)
    while many := [owner for owner, stored in shortlists.items() if len(stored) > JOINED_AT_ONCE]:
        joins = [
            (owner, batch)
            for owner in many
            for batch in batched(shortlists.pop(owner), JOINED_AT_ONCE, strict=False)
        ]
        joined = run_tasks("Fitting", partial(_join_task, scratch, rules), joins)
        for (owner, _), stored in zip(joins, joined, strict=True):
            shortlists[owner].append(stored)
    for owner, rule in rules.items():
        vocabularies[owner] = rule.choose(rule.joined(map(_Stored.shortlist, shortlists[owner])))
    return vocabularies


def _join_task(
    scratch: Path, rules: dict[str, VocabularyRule], task: tuple[str, Sequence[_Stored]]
) -> _Stored:
    owner, shortlists = task
    return _Stored.of(scratch, *rules[owner].joined(map(_Stored.shortlist, shortlists)))


def _rule_of(task: _FitTask) -> VocabularyRule:
    assert isinstance(task.feature, Categorical)
    return task.feature.vocabulary_rule
