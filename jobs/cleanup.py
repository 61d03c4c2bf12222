"""`gc`: frees what is past the retention, except what the champion or its predecessor needs."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from clickcross.etl import upkeep
from clickcross.features.files import children, files_under, remove
from clickcross.features.settings import as_timedelta
from clickcross.jobs.champions import record_runs
from clickcross.jobs.config import ConfigLike, load_config
from clickcross.jobs.writing import leased
from clickcross.train.bundle import MANIFEST_FILE
from clickcross.train.registry import Registry


@dataclass(frozen=True)
class Collected:
    compacted_days: list[str]
    models: list[str]
    encodings: list[str]
    files: int
    bytes: int


def gc(config: ConfigLike = "clickcross.yaml") -> Collected:
    """Compacts small files, and deletes old bundles, encodings, checkpoints and replaced files."""
    config = load_config(config)
    retention = as_timedelta(config.retention)
    with leased(config) as warehouse:
        registry = Registry(warehouse.models)
        record_runs(warehouse)
        protected, oldest = registry.reign().champions[-2:], datetime.now(UTC) - retention
        manifests = registry.manifests()
        kept = [manifest for manifest in manifests if manifest.id in protected or manifest.created > oldest]
        expired = [manifest.id for manifest in manifests if manifest not in kept]

        days = upkeep.compact(warehouse.events)
        for model_id in expired:
            # First, so that no one finds half a bundle.
            remove(registry.path / model_id / MANIFEST_FILE)
        encodings = upkeep.unused_encodings(warehouse, {manifest.encoding for manifest in kept}, retention)
        upkeep.drop_encodings(warehouse, encodings)

        dead = [
            *registry.unfinished(),
            *children(registry.path, ".draft-*"),
            *children(warehouse.vocabulary.path, ".draft-*"),
        ]
        caches = [*children(registry.work_path), *children(warehouse.history)]
        dead += [work for work in caches if upkeep.is_older(work, retention)]
        for table in warehouse.tables:
            pinned = {
                one.delta_versions[table.path.name] for one in kept if table.path.name in one.delta_versions
            }
            dead += upkeep.dead_files(table, retention, pinned)
        sizes = [size for path in dead for size in _delete(path)]
    return Collected(days, expired, encodings, len(sizes), sum(sizes))


def _delete(path: Path) -> list[int]:
    """Returns the size of each file deleted."""
    sizes = [file.stat().st_size for file in files_under(path)]
    remove(path)
    return sizes
