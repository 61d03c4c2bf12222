"""`models`, `promote` and `rollback`."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.etl.storage.write_lock import LockHeld
from clickcross.features.encoding.encoding import Encoding
from clickcross.jobs.config.schema import Config, ConfigLike, load_config
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse
from clickcross.jobs.pipeline.refresh_history import refresh_history
from clickcross.jobs.pipeline.retrain_policy import invalid_days
from clickcross.serving.model_registry import Registry

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChampionResult:
    """The champion after `promote` or `rollback`.

    Attributes:
        champion: Its id.
        path: The path to serve from, which always leads to the champion's bundle.
        held: Whether a rollback keeps runs from promoting.
    """

    champion: str | None
    path: Path
    held: bool


@dataclass(frozen=True)
class ModelsResult(ChampionResult):
    """The champion, and every model that was trained.

    Attributes:
        models: The rows of the `runs` table, oldest first, each with its `standing`.
    """

    models: list[dict[str, Any]]


def models(config: ConfigLike = "clickcross.yaml") -> ModelsResult:
    """Lists every model that was trained, with its metrics, its lineage and the gate's decision.

    Args:
        config: The config, or the path of its file.
    """
    warehouse = load_config(config).open_warehouse()
    registry = Registry(warehouse.models)
    promotions = registry.promotion_history()
    kept = registry.ids()

    def standing(run: dict[str, Any]) -> str:
        if run["model_id"] not in kept:
            return "deleted"
        if run["model_id"] in promotions.champions:
            return "champion" if run["model_id"] == promotions.champions[-1] else "former"
        if run["model_id"] in promotions.rolled_back:
            return "rolled back"
        return "passed" if run["passed"] else "refused"

    runs = [run | {"standing": standing(run)} for run in warehouse.runs.snapshot().rows()]
    return ModelsResult(**vars(_champion(registry)), models=runs)


def promote(config: ConfigLike = "clickcross.yaml", *, model: str | None = None) -> ChampionResult:
    """Makes a model the champion, whatever the gate said, and releases the hold of a rollback.

    Args:
        config: The config, or the path of its file.
        model: A model's id; by default the newest that has passed the gate since the champion.

    Raises:
        InputError: There is no such model, or its bundle is damaged.
    """
    config = load_config(config)
    warehouse = config.open_warehouse()
    registry = Registry(warehouse.models)
    chosen = registry.folder(model or _next_in_line(config, warehouse, registry)).name
    with warehouse.champion_lock():
        registry.promote(chosen)
    return _refresh_champion(config, registry)


def rollback(config: ConfigLike = "clickcross.yaml", *, model: str | None = None) -> ChampionResult:
    """Brings back the previous champion at once, even during a run. No run promotes until `promote` is called.

    Args:
        config: The config, or the path of its file.
        model: The id of the champion to undo; by default the current one.

    Raises:
        InputError: There is no earlier champion to bring back.
    """
    config = load_config(config)
    warehouse = config.open_warehouse()
    registry = Registry(warehouse.models)
    undone = model or registry.champion() or registry.folder().name
    with warehouse.champion_lock():
        # If a killed rollback has just been finished, this command is its rerun.
        if not (registry.sync_link() and registry.promotion_history().held):
            registry.rollback(undone)
            log.info("Rolled back %s.", undone)
    return _refresh_champion(config, registry)


def _refresh_champion(config: Config, registry: Registry) -> ChampionResult:
    """Refreshes the new champion's history values, unless a run is under way and will do so."""
    if Encoding.stored_spec(registry.folder()).tables:
        with suppress(LockHeld), locked_warehouse(config, wait=False) as warehouse:
            refresh_history(config, warehouse, Events(warehouse, config.source), registry.folder(), None)
    return _champion(registry)


def _next_in_line(config: Config, warehouse: Warehouse, registry: Registry) -> str:
    """Returns the newest model that may succeed the champion, or else the champion."""
    promotions = registry.promotion_history()
    day_checks = DayChecks(warehouse, Events(warehouse, config.source))
    for manifest in reversed(registry.manifests()):
        if manifest.id == registry.champion() or manifest.id in promotions.rolled_back:
            break
        # Beating a champion that was then rolled back proves nothing, and a warm start carries its weights.
        is_proven = manifest.gate.passed and manifest.lineage.champion not in promotions.rolled_back
        if is_proven and not invalid_days(manifest, day_checks) and not registry.damage(manifest.id):
            return manifest.id
    return registry.folder().name


def _champion(registry: Registry) -> ChampionResult:
    return ChampionResult(registry.champion(), registry.champion_path, registry.promotion_history().held)
