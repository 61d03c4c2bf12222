"""`gc`: frees what is past the retention, except what the champion or its predecessor needs."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from pathlib import Path

from clickcross.common.paths import children, files_under, remove
from clickcross.common.settings import as_timedelta
from clickcross.etl.maintenance import vacuum
from clickcross.etl.maintenance.retention import expire
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.sequences import plan_table
from clickcross.etl.storage.encodings import drop_encodings
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.jobs.config.schema import Config, ConfigLike, load_config
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse
from clickcross.jobs.pipeline.runs_table import record_runs
from clickcross.serving.bundle import MANIFEST_FILE, Manifest
from clickcross.serving.model_registry import Registry


@dataclass(frozen=True)
class GcResult:
    """What `gc` freed.

    Attributes:
        compacted_days: The days of `events` whose small files were merged.
        expired_days: The days that were dropped, by table.
        models: The bundles that were deleted.
        encodings: The encodings that were deleted.
        files: The number of files deleted.
        bytes: Their total size.
    """

    compacted_days: list[str]
    expired_days: dict[str, list[str]]
    models: list[str]
    encodings: list[str]
    files: int
    bytes: int


def gc(config: ConfigLike = "clickcross.yaml") -> GcResult:
    """Compacts small files, and deletes old days, bundles, encodings, checkpoints and replaced files.

    The config's `retention` says what is old. The champion and its predecessor always stay.

    Args:
        config: The config, or the path of its file.
    """
    config = load_config(config)
    retention = as_timedelta(config.retention.replaced)
    with locked_warehouse(config) as warehouse:
        registry = Registry(warehouse.models)
        record_runs(warehouse)
        kept, expired = _expire_bundles(warehouse, registry, retention)
        expired_days = _expire_days(config, warehouse)
        days = vacuum.compact(warehouse.events)
        encodings = vacuum.unused_encodings(warehouse, {manifest.encoding for manifest in kept}, retention)
        drop_encodings(warehouse, encodings)

        champions = registry.promotion_history().champions
        dead = [
            # A champion that has lost its manifest is damaged, not unfinished.
            *(folder for folder in registry.unfinished() if folder.name not in champions[-1:]),
            *children(registry.path, ".draft-*"),
            *children(warehouse.vocabulary.path, ".draft-*"),
        ]
        needed = _needed_sequence_tables(config, warehouse)
        spare = [
            *children(registry.work_path),
            *(path for path in children(warehouse.history) if path.name not in needed),
            *vacuum.unlisted_files(warehouse),
        ]
        dead += [path for path in spare if vacuum.is_older(path, retention)]
        for table in warehouse.tables:
            name = table.path.name
            pinned = {model.delta_versions[name] for model in kept if name in model.delta_versions}
            dead += vacuum.dead_files(table, retention, pinned)
            vacuum.declare_retention(table, retention)
        sizes = [size for path in dead for size in _delete(path)]
    return GcResult(days, expired_days, expired, encodings, len(sizes), sum(sizes))


def _expire_days(config: Config, warehouse: Warehouse) -> dict[str, list[str]]:
    """Only usable days count, up to the newest that was checked, so that no gap or stray date empties a table."""
    if not config.retention.days:
        return {}
    events = Events(warehouse, config.source)
    day_checks = DayChecks(warehouse, events)
    days = [day for day in events.days if day_checks.is_usable(day) and events.mature_rows(day)]
    while days and day_checks.of(days[-1]).state == "unchecked":
        days.pop()
    return expire(warehouse, config.retention, days, config.history_reach) if days else {}


def _needed_sequence_tables(config: Config, warehouse: Warehouse) -> set[str]:
    """The next run encodes the window again, and builds its new day's table from the newest one."""
    spec = config.spec_without_files
    if not spec.log_sequences:
        return set()
    day_checks = DayChecks(warehouse, Events(warehouse, config.source))
    window = list(map(date.fromisoformat, day_checks.window(None, config.train.window_days)))
    days = [*window, *(day + timedelta(1) for day in window[-1:])]
    return {
        plan_table(day_checks, spec, name, day).file
        for name in spec.tables_of(spec.log_sequences)
        for day in days
    }


def _expire_bundles(
    warehouse: Warehouse, registry: Registry, retention: timedelta
) -> tuple[list[Manifest], list[str]]:
    """Removes the manifests of expired bundles, so that no one finds half of one. Returns the kept and the expired."""
    with warehouse.champion_lock():
        manifests = registry.manifests()
        oldest = datetime.now(UTC) - retention
        champions = registry.promotion_history().champions
        intact = (model for model in reversed(champions) if not registry.damage(model, quick=True))
        protected = {*champions[-1:], *islice(intact, 2)}
        if not registry.has_promotion_history():
            # Any of these may be the champion's predecessor.
            protected |= {manifest.id for manifest in manifests if manifest.gate.passed}
        kept = [manifest for manifest in manifests if manifest.id in protected or manifest.created > oldest]
        expired = [manifest.id for manifest in manifests if manifest not in kept]
        for model_id in expired:
            remove(registry.path / model_id / MANIFEST_FILE)
    return kept, expired


def _delete(path: Path) -> list[int]:
    """Returns the size of each file deleted."""
    sizes = [file.stat().st_size for file in files_under(path)]
    remove(path)
    return sizes
