"""`models`, `promote` and `rollback`, and the `runs` table that lists every model trained."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import pyarrow as pa

from clickcross.etl.events import Events
from clickcross.etl.verdicts import Verdicts
from clickcross.etl.warehouse import Warehouse
from clickcross.features.encoding import Encoding
from clickcross.jobs.config import Config, ConfigLike, load_config
from clickcross.jobs.serving import refresh_history
from clickcross.jobs.training_plan import tainted_days
from clickcross.jobs.writing import leased
from clickcross.train.bundle import Manifest
from clickcross.train.registry import Registry

METRICS = ("auc", "logloss", "normalized_entropy", "calibration")
RUNS_SCHEMA = pa.schema(
    [
        ("model_id", pa.string()),
        ("created", pa.timestamp("us", "UTC")),
        ("day", pa.date32()),
        *((name, pa.string()) for name in ("model", "mode", "why", "challenged", "encoding", "gate")),
        ("passed", pa.bool_()),
        *(
            (name, pa.int64())
            for name in ("events_version", "features_version", "rows_learned", "holdout_rows")
        ),
        ("gauc", pa.float64()),
        *((prefix + name, pa.float64()) for prefix in ("", "champion_") for name in METRICS),
    ]
)


@dataclass(frozen=True)
class Champion:
    champion: str | None
    # Serve from here: it always leads to the champion's bundle.
    path: Path
    # Whether a rollback keeps runs from promoting.
    held: bool


@dataclass(frozen=True)
class Models(Champion):
    # The rows of `runs`, oldest first, each with its `standing`.
    models: list[dict[str, Any]]


def models(config: ConfigLike = "clickcross.yaml") -> Models:
    """Every model trained, with its metrics, its lineage and what the gate said."""
    warehouse = load_config(config).open_warehouse()
    registry = Registry(warehouse.models)
    reign, kept = registry.reign(), registry.ids()

    def standing(run: dict[str, Any]) -> str:
        if run["model_id"] not in kept:
            return "deleted"
        if run["model_id"] in reign.champions:
            return "champion" if run["model_id"] == reign.champions[-1] else "former"
        if run["model_id"] in reign.rolled_back:
            return "rolled back"
        return "passed" if run["passed"] else "refused"

    runs = [run | {"standing": standing(run)} for run in warehouse.runs.snapshot().rows()]
    return Models(**vars(_champion(registry)), models=runs)


def promote(config: ConfigLike = "clickcross.yaml", *, model: str | None = None) -> Champion:
    """Makes a model the champion and releases any hold. By default: the newest that has passed since."""
    config = load_config(config)
    with leased(config) as warehouse:
        registry = Registry(warehouse.models)
        registry.promote(model or _next_in_line(config, warehouse, registry))
        return _served(config, warehouse, registry)


def rollback(config: ConfigLike = "clickcross.yaml") -> Champion:
    """Brings back the champion before this one. No run promotes until `promote` releases the hold."""
    config = load_config(config)
    with leased(config, settle=False) as warehouse:
        registry = Registry(warehouse.models)
        # If a killed rollback has just been finished, this command is its rerun.
        if not (registry.settle() and registry.reign().held):
            registry.rollback()
        return _served(config, warehouse, registry)


def record_runs(warehouse: Warehouse) -> None:
    """Lists any bundle that `runs` lacks. Rows stay after `gc` deletes their bundles."""
    registry, runs = Registry(warehouse.models), warehouse.runs.snapshot()
    listed = runs.record.get("models", [])
    if new := sorted(set(registry.ids()).difference(listed)):
        rows = [*runs.rows(), *(_row(Manifest.load(registry.folder(model_id))) for model_id in new)]
        rows.sort(key=lambda row: row["created"])
        warehouse.runs.replace(pa.Table.from_pylist(rows, RUNS_SCHEMA), {"models": [*listed, *new]})


def _served(config: Config, warehouse: Warehouse, registry: Registry) -> Champion:
    """The champion has moved already, so that nothing here can hold up a rollback."""
    if Encoding.stored_spec(registry.folder()).histories:
        refresh_history(config, warehouse, Events(warehouse, config.source), registry.folder(), None)
    return _champion(registry)


def _next_in_line(config: Config, warehouse: Warehouse, registry: Registry) -> str:
    events, reign = Events(warehouse, config.source), registry.reign()
    verdicts = Verdicts(warehouse, events)
    for manifest in reversed(registry.manifests()):
        if manifest.id == registry.champion() or manifest.id in reign.rolled_back:
            break
        # Beating a champion that was then rolled back proves nothing, and a warm start carries its weights.
        is_proven = manifest.gate.passed and manifest.lineage.champion not in reign.rolled_back
        if is_proven and not tainted_days(manifest, verdicts):
            return manifest.id
    return registry.folder().name


def _champion(registry: Registry) -> Champion:
    return Champion(registry.champion(), registry.champion_path, registry.reign().held)


def _row(manifest: Manifest) -> dict[str, Any]:
    return {
        "model_id": manifest.id,
        "created": manifest.created,
        "day": date.fromisoformat(manifest.day),
        "model": manifest.config["model"]["name"],
        "mode": manifest.lineage.mode,
        "why": manifest.lineage.why,
        "challenged": manifest.lineage.champion,
        "encoding": manifest.encoding,
        "gate": manifest.gate.reason,
        "passed": manifest.gate.passed,
        **{f"{table}_version": version for table, version in manifest.delta_versions.items()},
        "rows_learned": sum(manifest.rows.values()),
        "holdout_rows": manifest.rows["holdout"],
        **manifest.gate.metrics,
        **{f"champion_{name}": value for name, value in (manifest.gate.champion_metrics or {}).items()},
    }
