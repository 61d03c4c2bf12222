"""The fit stage: merges the window's counts into an encoding, kept in the `vocabulary` table."""

import shutil
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.feather as feather

from clickcross.etl import spark
from clickcross.etl.count import Counted, counted_features
from clickcross.etl.cut import Holdout, find_cut
from clickcross.etl.deliveries import Day
from clickcross.etl.events import Events
from clickcross.etl.table import DataFile, Record
from clickcross.etl.warehouse import Warehouse
from clickcross.features.counting import merge_counts, without_clicks
from clickcross.features.encoding import VOCABULARY_FILE, VOCABULARY_SCHEMA, Encoding
from clickcross.features.files import atomically
from clickcross.features.fingerprint import fingerprint
from clickcross.features.rowgroups import RowGroup
from clickcross.features.spec import Spec

# Boundaries are fitted again once the window holds this many times the rows that they came from.
REFIT_GROWTH = 10


class FitTask(NamedTuple):
    name: str
    counted: Counted
    out: Path


class FitInputs(NamedTuple):
    count_files: list[str]
    # Where the holdout lies, for features that look at clicks.
    holdout_groups: list[RowGroup]
    holdout_from: int


def fit(
    warehouse: Warehouse,
    events: Events,
    spec: Spec,
    window: dict[str, Day],
    holdout: Holdout,
    refit: bool = False,
) -> str:
    """The id of the window's encoding, which becomes the current one."""
    vocabulary = warehouse.vocabulary.snapshot()
    record = vocabulary.record
    uses_clicks = any(feature.uses_clicks for feature in spec.features.values())
    days = {name: day.fingerprint for name, day in window.items()}
    inputs = fingerprint(spec.model_dump(), days, holdout.model_dump() if uses_clicks else None)
    if record.get("inputs") == inputs and not refit:
        return str(record["current"])

    basis = record.get("boundaries")
    if refit or not basis or _outgrown(basis, events, window):
        rows = sum(day.rows for day in window.values())
        basis, kept = {"rows": rows, "days": {name: day.parts for name, day in window.items()}}, {}
    else:
        kept = _lasting_vocabularies(Encoding.load(warehouse.encoding_folder(record["current"])), spec)

    shared = FitInputs(list(chain(*warehouse.counts.snapshot().paths(window).values())), [], 0)
    if uses_clicks:
        cut = find_cut(events, window, holdout).holdout
        groups = [group for group in chain(*events.row_groups(window).values()) if group.highest_order >= cut]
        shared = shared._replace(holdout_groups=groups, holdout_from=cut)
    encoding = Encoding(spec, _fitted(warehouse, counted_features(events, spec), shared) | kept)

    added = []
    if encoding.id not in vocabulary.files():
        folder = warehouse.encoding_folder(encoding.id)
        shutil.rmtree(folder, ignore_errors=True)
        with atomically(folder) as draft:
            encoding.save(draft)
        added = [DataFile(f"{folder.name}/{VOCABULARY_FILE}", sum(map(len, encoding.vocabularies.values())))]
    schema = VOCABULARY_SCHEMA.append(pa.field("encoding", pa.string()))
    warehouse.vocabulary.commit(
        schema, added, [], {"current": encoding.id, "inputs": inputs, "boundaries": basis}
    )
    return encoding.id


def _outgrown(basis: Record, events: Events, window: dict[str, Day]) -> bool:
    """Whether the boundaries came from far fewer rows than there are now, or from rows since replaced."""
    grown = sum(day.rows for day in window.values()) >= REFIT_GROWTH * basis["rows"]
    return grown or not all(events.still_holds(day, parts) for day, parts in basis["days"].items())


def _lasting_vocabularies(previous: Encoding, spec: Spec) -> dict[str, pa.Array]:
    return {
        name: previous.vocabularies[name]
        for name, feature in spec.features.items()
        if not feature.refreshed_daily
        and previous.spec.features.get(name) == feature
        and previous.vocabularies[name]
    }


def _fitted(warehouse: Warehouse, features: dict[str, Counted], shared: FitInputs) -> dict[str, pa.Array]:
    scratch = warehouse.vocabulary.path / "_fitting"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        tasks = [
            FitTask(name, counted, scratch / f"{at}.arrow")
            for at, (name, counted) in enumerate(features.items())
        ]
        spark.run_tasks("Fitting", partial(_fit_task, shared), tasks)
        return {
            task.name: feather.read_table(task.out, memory_map=False)[0].combine_chunks() for task in tasks
        }
    finally:
        shutil.rmtree(scratch)


def _fit_task(shared: FitInputs, task: FitTask) -> None:
    feature, parts = task.counted.feature, task.counted.stored(shared.count_files)
    if feature.uses_clicks:
        held_out = task.counted.from_events(shared.holdout_groups, shared.holdout_from)
        parts = chain(parts, map(without_clicks, held_out))
    counts = merge_counts(parts)
    feature.check(counts, f"the feature {task.name!r}")
    feather.write_feather(pa.table({"value": feature.fit(counts)}), task.out, compression="uncompressed")
