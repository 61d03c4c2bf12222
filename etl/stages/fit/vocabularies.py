"""The Spark tasks that fit vocabularies to the window's counts.

One task fits a vocabulary whole, unless it is of ids with many counts. Then a task takes each range of the values'
hashes, and writes the shortlist of those that might be kept. The shortlists are joined a few at a time.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import pyarrow as pa

from clickcross.common.batching import batches_of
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
from clickcross.features.kinds.id_vocabulary import VocabularyRule
from clickcross.features.stats.counts import UnreadableTexts, merged_shards

# The shortlists that one task joins.
JOINED_AT_ONCE = 8
# Fewer rows of counts are not worth a Spark task of their own. If that is all there is, the driver fits them.
BATCH_ROWS = 500_000


class _FitTask(NamedTuple):
    """A shard of the counts of the features that share one vocabulary."""

    owner: str
    feature: Feature
    shard: HashShard


class _FitResult(NamedTuple):
    """What a task has found. Its values are in a file, since they may be too many to return."""

    # The vocabulary if the task had all the values, or else their shortlist, whose totals follow.
    path: Path
    unreadable: dict[CountKey, UnreadableTexts]
    seen_once: int = 0
    impressions: int = 0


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
    sources = _sources(events, spec, names)
    with warehouse.scratch() as scratch:
        groups = count_groups(chain(*warehouse.counts.snapshot().paths(days).values()))
        removals = count_groups([])
        if holdout_from is not None:
            ranked = [sources[owner] for owner in sources if spec.features[owner].uses_clicks]
            holdout = CountWork(
                days[-1], events.groups_from(days, holdout_from), [*ChainMap(*ranked).values()]
            )
            removals = count_groups(count_clicks_to_remove(scratch, holdout, holdout_from))
        tasks = []
        for owner, keys in sources.items():
            feature = spec.features[owner]
            of_owner = {key: groups[key] + (removals[key] if feature.uses_clicks else []) for key in keys}
            # Numbers are rounded before they are counted, so they are few.
            is_split = isinstance(feature, Categorical)
            shards = hash_shards(of_owner) if is_split else [HashShard(ALL_HASHES, of_owner)]
            tasks += [_FitTask(owner, feature, shard) for shard in shards]
        results = _run(scratch, tasks)
        rows = sum(events.days[day].rows for day in days)
        for owner, of_owner_results in results.items():
            _require_readable(sources[owner].values(), of_owner_results, rows)
        paths = _join_shortlists(scratch, spec, results)
        fitted = {owner: single_array(read_parquet(path, ["value"])[0]) for owner, path in paths.items()}
    return {name: vocabulary for owner, vocabulary in fitted.items() for name in spec.sharing(owner)}


def _sources(events: Events, spec: Spec, names: Sequence[str]) -> dict[str, dict[CountKey, CountedFeature]]:
    """Returns the features whose counts each owner is fitted on. Those that read one column in one way are one."""
    features = counted_features(events, spec, names)
    return {
        owner: {
            counted.key: counted
            for counted in (features[spec.counted_by(name)] for name in spec.sharing(owner))
            if counted.feature.counted_as
        }
        for owner in names
        if not spec.features[owner].owner
    }


def _run(scratch: Path, tasks: list[_FitTask]) -> dict[str, list[_FitResult]]:
    """Returns the results of each owner's tasks."""
    batches = list(batches_of(tasks, lambda task: task.shard.rows, BATCH_ROWS))
    work = partial(_fit_batch, scratch)
    is_small = sum(task.shard.rows for task in tasks) <= BATCH_ROWS
    results = map(work, batches) if is_small else run_tasks("Fitting", work, batches)
    return _by_owner([task.owner for task in tasks], list(chain(*results)))


def _fit_batch(scratch: Path, tasks: list[_FitTask]) -> list[_FitResult]:
    return [_fit_task(scratch, task) for task in tasks]


def _fit_task(scratch: Path, task: _FitTask) -> _FitResult:
    unreadable = {key: UnreadableTexts() for key in task.shard.groups}
    of_keys = [map(texts.drop_from, merged_shards(task.shard.read(key))) for key, texts in unreadable.items()]
    shards = of_keys[0] if len(of_keys) == 1 else merged_shards(chain(*of_keys))
    if task.shard.hashes == ALL_HASHES:
        return _FitResult(_write(scratch, pa.table({"value": task.feature.fit(shards)})), unreadable)
    counts, seen_once, impressions = _rule_of(task.feature).shortlist(shards)
    return _FitResult(_write(scratch, counts), unreadable, seen_once, impressions)


def _require_readable(features: Iterable[CountedFeature], results: list[_FitResult], rows: int) -> None:
    for counted in features:
        total = UnreadableTexts()
        for result in results:
            total.add(result.unreadable[counted.key])
        total.require_few(counted.feature.expected, rows, f"the feature {counted.name!r}")


def _join_shortlists(scratch: Path, spec: Spec, results: dict[str, list[_FitResult]]) -> dict[str, Path]:
    """Returns the file of each owner's vocabulary. An owner with several results has shortlists."""
    paths = {owner: [result.path for result in of_owner] for owner, of_owner in results.items()}
    rules = {
        owner: _rule_of(spec.features[owner]).given(
            sum(result.seen_once for result in of_owner), sum(result.impressions for result in of_owner)
        )
        for owner, of_owner in results.items()
        if len(of_owner) > 1
    }
    while joins := [
        (owner, batch)
        for owner, of_owner in paths.items()
        if len(of_owner) > 1
        for batch in batched(of_owner, JOINED_AT_ONCE, strict=False)
    ]:
        joined = run_tasks("Ranking values", partial(_join_task, scratch, rules), joins)
        paths |= _by_owner([owner for owner, _ in joins], joined)
    return {owner: path for owner, (path,) in paths.items()}


def _join_task(scratch: Path, rules: dict[str, VocabularyRule], task: tuple[str, Sequence[Path]]) -> Path:
    owner, paths = task
    return _write(scratch, rules[owner].kept(map(read_parquet, paths)))


def _by_owner[Result](owners: list[str], results: list[Result]) -> dict[str, list[Result]]:
    grouped = defaultdict[str, list[Result]](list)
    for owner, result in zip(owners, results, strict=True):
        grouped[owner].append(result)
    return grouped


def _write(scratch: Path, rows: pa.Table) -> Path:
    path = scratch / uuid4().hex
    write_parquet(path, rows, use_dictionary=False, write_statistics=False, compression="none")
    return path


def _rule_of(feature: Feature) -> VocabularyRule:
    assert isinstance(feature, Categorical)
    return feature.vocabulary_rule
