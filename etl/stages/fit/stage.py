"""Planning a fit, and storing the encoding that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from clickcross.common.fingerprint import fingerprint
from clickcross.common.paths import atomically, remove
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.fit.vocabularies import fit_vocabularies
from clickcross.etl.stages.pretrained import with_pretrained_ids
from clickcross.etl.stages.sequence_sample import fit_on_sample, sampled_features
from clickcross.etl.stages.split import HoldoutSettings, Split, find_split
from clickcross.etl.storage.records import BoundaryBasis, VocabularyRecord
from clickcross.etl.storage.table import DataFile
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.automatic import Choice
from clickcross.features.encoding.encoding import VOCABULARY_SCHEMA, Encoding
from clickcross.features.encoding.files import VOCABULARY_FILE
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.values import NO_TEXTS

# Boundaries are fitted again once the window holds this many times the rows that they came from.
REFIT_GROWTH = 10
VOCABULARY_TABLE_SCHEMA = VOCABULARY_SCHEMA.append(pa.field("encoding", pa.string()))


class FittedEncoding(NamedTuple):
    """An encoding in the `vocabulary` table."""

    id: str
    # A fingerprint of the vocabularies that are not refreshed daily, such as bucket boundaries.
    boundaries: str


@dataclass(frozen=True)
class FitPlan:
    """An encoding that is yet to be fitted."""

    spec: Spec
    days: list[str]
    # With these the holdout is found, whose clicks must not count.
    holdout: HoldoutSettings
    champion_split: Split | None
    # A fingerprint of everything that decides the encoding.
    inputs: str
    # The encoding whose bucket boundaries stay; None to fit them anew. And the rows that they are fitted on.
    keep_boundaries_of: str | None
    basis: BoundaryBasis
    # The search's result, which the spec includes.
    choice: Choice | None
    # An encoding that was fitted on the same rows, and differs only in what a search added.
    copy_from: str | None = None


def current_encoding(vocabulary: VocabularyRecord, spec: Spec) -> FittedEncoding | None:
    """Returns the encoding that was fitted last, if it is of this spec."""
    if vocabulary["spec"] != spec.fingerprint:
        return None
    return FittedEncoding(vocabulary["current"], vocabulary["boundaries"])


def plan_fit(
    vocabulary: VocabularyRecord,
    day_checks: DayChecks,
    spec: Spec,
    days: Sequence[str],
    holdout: HoldoutSettings,
    champion_split: Split | None = None,
    refit: bool = False,
    choice: Choice | None = None,
) -> FittedEncoding | FitPlan:
    """Returns the current encoding if it was fitted on these very inputs, or else the plan for a new one.

    Args:
        refit: Fits anew in any case, the bucket boundaries too.
        choice: What to add to the spec.
    """
    spec = choice.added_to(spec) if choice else spec
    events = day_checks.events
    contents = {day: events.days[day].fingerprint for day in days}
    split = (_uses_clicks(spec) or spec.has_folds or bool(sampled_features(spec))) and (
        holdout.model_dump(),
        champion_split,
        events.label_watermark,
    )
    inputs = fingerprint(spec.fingerprint, contents, split)
    if vocabulary["inputs"] == inputs and vocabulary.get("automatic") == _dumped(choice) and not refit:
        return FittedEncoding(vocabulary["current"], vocabulary["boundaries"])
    rows = sum(events.days[day].rows for day in days)
    basis = vocabulary["basis"]
    if basis and not refit and _boundaries_hold(basis, day_checks, rows):
        return FitPlan(
            spec, list(days), holdout, champion_split, inputs, vocabulary["current"], basis, choice
        )
    basis = {"rows": rows, "days": {day: events.mature_content_ids(day) for day in days}}
    return FitPlan(spec, list(days), holdout, champion_split, inputs, None, basis, choice)


def apply_fit(warehouse: Warehouse, events: Events, plan: FittedEncoding | FitPlan) -> FittedEncoding:
    """Fits the planned encoding and makes it the current one. The holdout's labels play no part in it."""
    if isinstance(plan, FittedEncoding):
        return plan
    spec = plan.spec
    vocabularies = dict.fromkeys(spec.histories, NO_TEXTS)
    kept = {}
    if plan.keep_boundaries_of:
        kept = _boundaries(Encoding.load(warehouse.encoding_folder(plan.keep_boundaries_of)), spec)
    if plan.copy_from:
        vocabularies |= Encoding.load(warehouse.encoding_folder(plan.copy_from)).vocabularies
    else:
        vocabularies |= _fit_vocabularies(warehouse, events, plan)
        for name in spec.pretrained:
            extended = with_pretrained_ids(warehouse, events, spec, name, vocabularies[name], plan.days)
            vocabularies |= dict.fromkeys(spec.sharing(name), extended)
        for owner in {*spec.pretrained, *spec.owners.values()}:
            remembered = _without_forgotten(warehouse, spec, owner, vocabularies[owner])
            vocabularies |= dict.fromkeys(spec.sharing(owner), remembered)
        if sampled := [name for name in sampled_features(spec) if name not in kept]:
            holdout = find_split(events, plan.days, plan.holdout, plan.champion_split).holdout
            vocabularies |= fit_on_sample(warehouse, events, spec, sampled, plan.days, holdout)
    vocabularies |= kept
    # Validation rows are left out too, or early stopping could not see a model that works out its rows' labels.
    split = find_split(events, plan.days, plan.holdout, plan.champion_split) if spec.has_folds else None
    encoding = Encoding(spec, vocabularies, split.validation if split else None)

    added = []
    if encoding.id not in warehouse.vocabulary.snapshot().files():
        folder = warehouse.encoding_folder(encoding.id)
        remove(folder)
        with atomically(folder) as draft:
            encoding.save(draft)
        added = [DataFile(f"{folder.name}/{VOCABULARY_FILE}", sum(map(len, encoding.vocabularies.values())))]
    boundaries = fingerprint({name: values.tolist() for name, values in _boundaries(encoding, spec).items()})
    record = VocabularyRecord(
        current=encoding.id,
        boundaries=boundaries,
        spec=spec.fingerprint,
        inputs=plan.inputs,
        basis=plan.basis,
    )
    if automatic := _dumped(plan.choice):
        record["automatic"] = automatic
    warehouse.vocabulary.commit(VOCABULARY_TABLE_SCHEMA, added, [], record)
    return FittedEncoding(encoding.id, boundaries)


def fit(
    warehouse: Warehouse,
    events: Events,
    spec: Spec,
    days: Sequence[str],
    holdout: HoldoutSettings,
    champion_split: Split | None = None,
    choice: Choice | None = None,
    copy_from: str | None = None,
) -> FittedEncoding:
    """Plans and applies in one step."""
    vocabulary = warehouse.vocabulary.snapshot().record
    plan = plan_fit(
        vocabulary, DayChecks(warehouse, events), spec, days, holdout, champion_split, choice=choice
    )
    return apply_fit(
        warehouse, events, replace(plan, copy_from=copy_from) if isinstance(plan, FitPlan) else plan
    )


def _without_forgotten(warehouse: Warehouse, spec: Spec, owner: str, vocabulary: pa.Array) -> pa.Array:
    """A value whose rows are erased can still come from a pretrained file, or a column that shares its ids."""
    forgotten = warehouse.forgotten()
    for column in filter(None, (spec.features[name].id_column(name) for name in spec.sharing(owner))):
        vocabulary = vocabulary.filter(~forgotten.holds(column, vocabulary))
    return vocabulary


def _dumped(choice: Choice | None) -> dict[str, Any] | None:
    return choice.model_dump(mode="json") if choice else None


def _uses_clicks(spec: Spec) -> bool:
    return any(feature.uses_clicks for feature in spec.features.values())


def _boundaries_hold(basis: BoundaryBasis, day_checks: DayChecks, window_rows: int) -> bool:
    """Whether the boundaries came from enough rows, none of which were replaced or set aside since."""
    return window_rows < REFIT_GROWTH * basis["rows"] and all(
        day_checks.are_rows_valid(day, content_ids) for day, content_ids in basis["days"].items()
    )


def _boundaries(encoding: Encoding, spec: Spec) -> dict[str, pa.Array]:
    """Returns the encoding's vocabularies that are not refreshed daily, for the features that the spec shares."""
    return {
        name: encoding.vocabularies[name]
        for name, feature in spec.features.items()
        if not feature.refreshed_daily
        and encoding.spec.features.get(name) == feature
        and encoding.spec.counted_as(name) == spec.counted_as(name)
        and encoding.vocabularies[name]
    }


def _fit_vocabularies(warehouse: Warehouse, events: Events, plan: FitPlan) -> dict[str, pa.Array]:
    spec = plan.spec
    split = find_split(events, plan.days, plan.holdout, plan.champion_split) if _uses_clicks(spec) else None
    skipped = {*spec.histories, *sampled_features(spec)}
    names = [name for name in spec.features if name not in skipped]
    return fit_vocabularies(warehouse, events, spec, names, plan.days, split.holdout if split else None)
