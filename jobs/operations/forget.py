"""`forget`: erases the rows that have some values in a column, such as a user's, from the whole warehouse."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.columns import find_column, match_column, require_column
from clickcross.common.errors import InputError
from clickcross.common.paths import children, remove
from clickcross.etl.ingest.commit import finish_commit
from clickcross.etl.maintenance import vacuum
from clickcross.etl.maintenance.erasure import Search, erase_rows, remember_rows
from clickcross.etl.stages.count import CountedFeature, CountStage, counted_features
from clickcross.etl.stages.cross_stats import CrossStatsStage
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.encode import EncodeStage
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.on_driver import on_driver_if_small
from clickcross.etl.storage.encodings import erase_from_encodings
from clickcross.etl.storage.forgotten import Forgotten
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.labels import label_columns
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature
from clickcross.features.kinds.ids import Id
from clickcross.features.parsing.values import canonical_ids, nulled
from clickcross.jobs.config.schema import Config, ConfigLike, load_config
from clickcross.jobs.operations.backfill import encoding_for_backfill
from clickcross.jobs.pipeline.automatic.encoding import current_spec
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse
from clickcross.jobs.pipeline.refresh_history import refresh_history
from clickcross.jobs.pipeline.retrain_policy import invalid_days
from clickcross.serving.bundle import SCORING_FILES, Manifest
from clickcross.serving.history_features import ServedHistory
from clickcross.serving.model_registry import Registry
from clickcross.train.engine.outcome import OPTIMIZER_FILE

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class ForgetResult:
    """What `forget` erased.

    Attributes:
        column: The column, as the logs spell it.
        values: The number of distinct values given.
        without_rows: The values that no row of `events` had.
        rows: The number of rows erased from `events`.
        days: Their days.
        rejects: The number of rejected rows whose text was blanked.
        models: The models that had weights for these values.
        retrain_due: Whether the champion learned erased rows, so that the next run retrains in full.
    """

    column: str
    values: int
    without_rows: list[str]
    rows: int
    days: list[str]
    rejects: int
    models: list[str]
    retrain_due: bool


def forget(
    config: ConfigLike = "clickcross.yaml",
    *,
    column: str,
    values: Iterable[str | int] | str | int = (),
    file: str | Path | None = None,
    spark: "SparkSession | None" = None,
) -> ForgetResult:
    """Erases every row that has one of the values in this column, now and in later deliveries. It cannot be undone.

    Args:
        config: The config, or the path of its file.
        column: A column of the logs that has one value in each row, such as the user's id.
        values: The values to forget.
        file: A file with more values: one on each line, or CSV with a header that has the column.
        spark: A Spark session to use; by default the config's.

    Raises:
        InputError: There are no values, the column is unknown or holds lists, or a bundle is damaged.
    """
    config = load_config(config)
    given = [values] if isinstance(values, str | int) else values
    texts = _as_ids([*map(_as_text, given), *(_read_values(Path(file), column) if file else ())], config)
    with locked_warehouse(config, spark) as warehouse, ExitStack() as stack:
        finish_commit(warehouse)
        events = Events(warehouse, config.source)
        stack.enter_context(on_driver_if_small(events))
        registry = Registry(warehouse.models)
        column = _id_column(column, events, config)
        bundles = _intact_bundles(registry)
        fold = any(feature.folds_case for feature in _id_features_of(config.spec, column).values())
        search = Search(Forgotten.of(column, texts, fold, in_logs=not config.source.sql), column)
        search.forgotten.add_to(warehouse.forgotten_path)

        # The models go first: once the rows are gone, a rerun could not tell which values only they had.
        groups = list(chain(*events.row_groups(events.days).values()))
        found = search.groups_in(groups)
        encodings = map(warehouse.encoding_folder, warehouse.vocabulary.snapshot().files())
        segments = {by for manifest in registry.manifests() for by in manifest.gate.segments}
        specs = [*map(Encoding.stored_spec, [*bundles, *encodings]), *map(_as_an_id, {column, *segments})]
        features = _features_with_values(events, specs)
        erasure = _Erasure(search, search.exclusive_values(features, found, groups))
        had_rows = Forgotten.of(column, erasure.of_column(column), fold).holds(column, texts)
        erase_from_encodings(warehouse, erasure.ids_in)
        models = [bundle.name for bundle in bundles if erasure.erase_from(bundle)]
        if config.source.sql:
            remember_rows(warehouse, events, search, found)
        erased = erase_rows(warehouse, events, search, found)

        events = Events(warehouse, config.source)
        # `checks` repeats why a file is held, which may have quoted a value.
        day_checks = DayChecks(warehouse, events)
        day_checks.save()
        _rebuild(config, warehouse, events, bundles, any(spec.log_sequences for spec in specs))
        for path in [registry.work_path, *registry.unfinished(), *children(registry.path, ".draft-*")]:
            remove(path)
        vacuum.purge(warehouse)
        champion = registry.champion_manifest()
        is_due = bool(champion and (champion.has_forgotten or invalid_days(champion, day_checks)))
    without_rows = texts.filter(~had_rows).tolist()
    return ForgetResult(
        column, len(texts), without_rows, erased.rows, erased.days, erased.rejects, models, is_due
    )


@dataclass(frozen=True)
class _Erasure:
    """Erases the forgotten values, and those that only their rows had, from encodings and bundles."""

    search: Search
    # By the definition of a feature: the values that only the forgotten rows have.
    exclusive: Mapping[str, pa.Array]

    def ids_in(self, encoding: Encoding) -> dict[str, np.ndarray]:
        """Returns the ids of the values to erase, for each feature that has any."""
        spec = encoding.spec
        forgotten, column = self.search
        found: dict[str, np.ndarray] = {}
        for name, vocabulary in encoding.vocabularies.items():
            erased = np.zeros(len(vocabulary), bool)
            if (values := self.exclusive.get(spec.definition_of(name))) is not None:
                erased |= np.asarray(pc.is_in(vocabulary, values))
            if name in _id_features_of(spec, column):
                erased |= forgotten.holds(column, vocabulary)
            for sharer in spec.sharing(name) if erased.any() else ():
                found[sharer] = np.union1d(found.get(sharer, np.empty(0, int)), np.flatnonzero(erased))
        return found

    def erase_from(self, bundle: Path) -> bool:
        """Returns whether it had weights of the values."""
        self._erase_segments(bundle)
        if ids := self.ids_in(encoding := Encoding.load(bundle)):
            # It imports torch, which takes seconds.
            from clickcross.serving.erasure import erase_values

            erase_values(bundle, encoding, ids)
        return bool(ids)

    def of_column(self, column: str) -> pa.Array:
        return self.exclusive[_as_an_id(column).definition_of("id")]

    def _erase_segments(self, bundle: Path) -> None:
        """Drops the gate's metrics of each erased value."""
        manifest = Manifest.load(bundle)
        kept = {
            column: {
                value: metrics for value, metrics in values.items() if not self._is_erased(column, value)
            }
            for column, values in manifest.gate.segments.items()
        }
        if kept != manifest.gate.segments:
            manifest.gate.segments = kept
            manifest.save(bundle)

    def _is_erased(self, column: str, value: str) -> bool:
        exclusive = self.of_column(column)
        return pa.scalar(value) in exclusive or bool(
            self.search.forgotten.holds(column, pa.array([value]))[0]
        )


def _as_an_id(column: str) -> Spec:
    """Returns a spec that reads the column as `metrics.by` does."""
    return Spec(features={"id": Id(column=column)})


def _read_values(path: Path, column: str) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file, strict=True) if "".join(row).strip()]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as CSV in UTF-8: {error}.") from None
    header = [cell.strip() for cell in rows[0]] if rows else []
    if name := match_column(column, header):
        return [cell for row in rows[1:] for cell in row[header.index(name) :][:1]]
    if any(len(row) > 1 or "\t" in row[0] or ";" in row[0] for row in rows):
        raise InputError(f"{path} needs one value on each line, or commas and a header that has {column!r}.")
    return [row[0] for row in rows]


def _as_text(value: object) -> str:
    if not isinstance(value, str | Integral):
        raise InputError(f"A value to forget must be text or a whole number, not {value!r}.")
    return str(value)


def _as_ids(texts: list[str], config: Config) -> pa.Array:
    ids = canonical_ids(nulled(pa.array(texts, pa.string()), config.source.null))
    if ids.null_count:
        raise InputError("One of the values is empty or a mark for missing, which stands for no one.")
    if not len(ids):
        raise InputError("There is nothing to forget. Give values, or --file.")
    return ids.unique()


def _id_features_of(spec: Spec, column: str) -> dict[str, Feature]:
    """Returns the id features that are read from this column."""
    return {
        name: feature
        for name, feature in spec.features.items()
        if (read := feature.id_column(name)) and find_column(column, [read])
    }


def _id_column(name: str, events: Events, config: Config) -> str:
    """Returns the logs' spelling of the column. Raises `InputError` unless its values could each name someone."""
    if not (types := events.deliveries.columns):
        raise InputError("The warehouse holds no events yet. Run `clickcross ingest` first.")
    column = require_column(name, list(types), "the logs")
    source = config.source
    roles = {source.label: "label", source.time: "time", source.weight: "weight"}
    roles |= dict.fromkeys(label_columns(config.labels).values(), "label")
    for other, role in roles.items():
        if other and match_column(other, [column]):
            raise InputError(
                f"The column {column!r} is each row's {role}, and names no one. `forget` needs a column of ids."
            )
    if types[column] != "string" or any(
        feature.shape == "bag" for feature in _id_features_of(config.spec, column).values()
    ):
        raise InputError(
            f"The column {column!r} holds lists. `forget` needs one that has a single value in a row."
        )
    return column


def _intact_bundles(registry: Registry) -> list[Path]:
    for model_id in registry.ids():
        if damage := registry.damage(model_id, [*SCORING_FILES, OPTIMIZER_FILE]):
            raise InputError(
                f"Nothing can be erased from {model_id}, since {damage.path.name} is damaged or missing. "
                f"Delete the folder {registry.path / model_id}, and run this again."
            )
    return [registry.path / model_id for model_id in registry.ids()]


def _features_with_values(events: Events, specs: Iterable[Spec]) -> dict[str, CountedFeature]:
    """Returns the features whose vocabularies hold raw values, by their definitions."""
    features = {}
    for spec in specs:
        counted = counted_features(events, spec, spec.features)
        for name, feature in spec.features.items():
            if feature.stores_raw_values:
                features[spec.definition_of(name)] = counted[spec.counted_by(name)]
    return features


def _rebuild(
    config: Config, warehouse: Warehouse, events: Events, bundles: Sequence[Path], has_sequences: bool
) -> None:
    """Rebuilds every day and history table that was built from erased rows."""
    remove(warehouse.history)
    CountStage(warehouse, events, config.spec).update([])
    if warehouse.features.exists() or warehouse.cross_stats.exists():
        fitted = encoding_for_backfill(config, warehouse, events, list(events.days))
        spec = current_spec(config, warehouse)
        EncodeStage(warehouse, events, spec, fitted.id).update([])
        # A sequence carries an erased value into the cells of later days, whose own rows have not changed.
        later = warehouse.cross_stats.snapshot().record["days"] if has_sequences else []
        CrossStatsStage(warehouse, events, spec, config.cross_stats.max_cells, fitted.id).update(later)
    for bundle in filter(ServedHistory.installed_in, bundles):
        refresh_history(config, warehouse, events, bundle, None)
        ServedHistory.load(bundle).remove_others(bundle)
