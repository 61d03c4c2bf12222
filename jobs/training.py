"""The train stage: from the window's features to a published bundle."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from clickcross.etl.cut import find_cut
from clickcross.etl.events import Events
from clickcross.etl.warehouse import Warehouse
from clickcross.features.columns import stored_name
from clickcross.features.encoding import Encoding
from clickcross.features.errors import ClickcrossError, InputError
from clickcross.features.files import atomically
from clickcross.features.fingerprint import fingerprint
from clickcross.features.rowgroups import row_groups
from clickcross.jobs.config import Config
from clickcross.train.bundle import Manifest
from clickcross.train.registry import Registry
from clickcross.train.selection import Selection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model_id: str
    model: str
    path: Path
    # False when this very model existed already.
    trained: bool
    # Whether it is now the champion.
    promoted: bool
    rows: dict[str, int]
    holdout: str
    metrics: dict[str, float | None]
    epochs: int
    workers: int
    transport: str
    device: str
    precision: str
    rows_per_second: int


def train_model(
    config: Config, warehouse: Warehouse, events: Events, days: list[str], encoding_id: str, promote: bool
) -> Trained:
    """The id is a hash of all that decides the model, so the same run twice trains once."""
    registry = Registry(warehouse.models)
    settings = config.model_dump(include={"model", "train", "holdout"})
    inputs = fingerprint(encoding_id, {day: events.days[day].fingerprint for day in days}, settings)
    model_id = f"{days[-1]}-{config.model.name}-{inputs[:10]}"
    is_new = model_id not in registry.ids()
    if is_new:
        with atomically(registry.path / model_id) as draft:
            draft.mkdir()
            _train(config, warehouse, events, days, encoding_id, model_id, draft)
    champion = registry.champion()
    if promote and champion and max(Manifest.load(registry.folder()).days) > days[-1] in events.days:
        log.info("The champion %s has learned later days, so it stays.", champion)
    elif promote:
        registry.promote(model_id)
    manifest = Manifest.load(registry.folder(model_id))
    reported = manifest.outcome.model_dump(exclude={"curve", "weights", "evaluated_weights", "batch_size"})
    return Trained(
        model_id=model_id,
        model=config.model.name,
        path=registry.folder(model_id),
        trained=is_new,
        promoted=registry.champion() == model_id,
        rows=manifest.rows,
        holdout="newest" if config.source.time else "random",
        **reported,
    )


def _train(
    config: Config,
    warehouse: Warehouse,
    events: Events,
    days: list[str],
    encoding_id: str,
    model_id: str,
    out: Path,
) -> None:
    # torch takes seconds to import, which a run with nothing to do should not pay.
    from clickcross.train.launch import Launch
    from clickcross.train.recipe import TrainJob

    launch = Launch.choose(config.train.workers, config.train.backend, config.train.device)
    window = {day: events.days[day] for day in days}
    cut = find_cut(events, window, config.holdout)
    if not config.source.time:
        log.info("The logs have no time column, so the holdout is a seeded random sample of the newest rows.")
    features = warehouse.features.snapshot()
    groups = list(chain(*map(row_groups, features.paths(days).values())))
    parts = {
        "train": Selection.of(groups, stop=cut.validation),
        "validation": Selection.of(groups, cut.validation, cut.holdout),
        "holdout": Selection.of(groups, cut.holdout),
    }
    rows = {name: part.rows for name, part in parts.items()}
    expected = sum(day.rows for day in window.values())
    if sum(rows.values()) != expected:
        raise ClickcrossError(f"`features` holds {sum(rows.values()):,} of the window's {expected:,} rows.")
    if not rows["train"]:
        raise InputError("The holdout leaves no rows to train on. Lower holdout.max_share.")

    encoding = Encoding.load(warehouse.encoding_folder(encoding_id))
    columns, crosses = list(map(stored_name, encoding.spec.fields)), list(encoding.spec.crosses)
    outcome = launch.run(
        TrainJob(config.model, config.train, encoding.sizes, columns, crosses, **parts, out=out)
    )[0]
    encoding.save(out)
    Manifest(
        id=model_id,
        created=datetime.now(UTC),
        config=config.model_dump(mode="json"),
        columns=list(events.deliveries.columns),
        encoding=encoding_id,
        delta_versions={"events": events.version, "features": features.version},
        days={name: list(day.parts) for name, day in window.items()},
        cut=cut._asdict(),
        rows=rows,
        outcome=outcome,
    ).save(out)
