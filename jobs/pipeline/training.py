"""The train stage: from the window's features to weights in a working folder."""

from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clickcross.common.errors import ClickcrossError, InputError
from clickcross.common.row_groups import RowGroup, row_groups
from clickcross.common.settings import as_timedelta
from clickcross.etl.spark.tasks import map_row_groups
from clickcross.etl.stages.encode import EncodeStage
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.pretrained import pretrained_vectors
from clickcross.etl.stages.split import Split, find_split
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.encoding import Encoding
from clickcross.jobs.config.schema import Config
from clickcross.serving.bundle import Manifest
from clickcross.serving.model_registry import Registry
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.distributed.external_launch import active_launch
from clickcross.train.distributed.local_launch import LocalLaunch
from clickcross.train.engine.job import TrainJob
from clickcross.train.engine.outcome import Outcome
from clickcross.train.engine.warm_start import WarmStart
from clickcross.train.nn.network import bytes_by_field
from clickcross.train.nn.tables.memory import require_room


class TrainedWeights(NamedTuple):
    """What went into the weights in a working folder."""

    encoding: Encoding
    split: Split
    rows: dict[str, int]
    holdout_clicks: int
    base_rate: float
    outcome: Outcome


def train_weights(
    config: Config,
    warehouse: Warehouse,
    events: Events,
    window: list[str],
    days: list[str],
    encoding_id: str,
    work: Path,
    champion_split: Split | None = None,
    parent: Manifest | None = None,
    learn_holdout: bool = True,
) -> TrainedWeights:
    """Trains a model on the `features` table, and leaves its weights in `work`.

    Args:
        window: The days that the split and the click rate are taken from.
        days: Those of them to read.
        champion_split: The champion's split.
        parent: The model to warm-start from.
        learn_holdout: Whether to learn the holdout too.

    Raises:
        InputError: There are no rows to train on, or the model does not fit in memory.
        NeedsAttention: Training diverged.
    """
    settings = config.train
    launch = active_launch.get(None) or LocalLaunch.choose(
        settings.workers, settings.backend, settings.device, as_timedelta(settings.timeout)
    )
    encoding = Encoding.load(warehouse.encoding_folder(encoding_id))
    fields = Fields.of(encoding)
    require_room(bytes_by_field(fields, config.model, launch.ranks), launch.workers)
    features = EncodeStage(warehouse, events, encoding.spec, encoding_id, training_days=days)
    if stale := [day for day in days if features.freshness(day).due]:
        raise ClickcrossError(f"The features of {stale[0]} are not encoded under {encoding_id}.")
    split = find_split(events, window, config.holdout, champion_split)
    parts = _select_parts(warehouse, events, days, split, parent)
    if not parts["train"].rows and not parent:
        raise InputError("The holdout leaves no rows to train on. Lower holdout.max_share.")

    before, whole = (events.totals(window, before=order) for order in (split.holdout, split.end))
    # Rounded to float32, so that summation error cannot leak the holdout's labels.
    mean_weight = float(np.float32(before.weight / max(before.rows, 1))) or 1.0
    # Smoothed by half a click, so that it is never 0 or 1.
    base_rate = float(np.float32((before.clicked_weight / mean_weight + 0.5) / (before.rows + 1)))
    warm_start = WarmStart.between(Registry(warehouse.models).folder(parent.id), encoding) if parent else None
    job = TrainJob(
        model=config.model,
        settings=config.train,
        fields=fields,
        columns=features.columns,
        **parts,
        epoch_rows=whole.rows,
        base_rate=base_rate,
        click_share=before.clicks / max(before.rows, 1),
        mean_weight=mean_weight if config.source.weight else None,
        warm_start=warm_start,
        out=work,
        learn_holdout=learn_holdout,
        pretrained=pretrained_vectors(encoding, config.spec),
        label_columns=features.label_columns,
        ranks=launch.ranks,
    )
    rows = {name: part.rows for name, part in parts.items()}
    return TrainedWeights(encoding, split, rows, whole.clicks - before.clicks, base_rate, launch.run(job)[0])


def require_all_rows(stored: list[RowGroup], events: Events, days: list[str]) -> None:
    """Raises `ClickcrossError` unless these row groups of `features` hold as many rows as the days' events."""
    found = sum(row_group.rows for row_group in stored)
    expected = sum(events.days[day].rows for day in days)
    if found != expected:
        raise ClickcrossError(
            f"`features` holds {found:,} of these days' {expected:,} rows. Rebuild it with `backfill --force`."
        )


def _select_parts(
    warehouse: Warehouse, events: Events, days: list[str], split: Split, parent: Manifest | None
) -> dict[str, Selection]:
    stored = list(chain(*map(row_groups, warehouse.features.snapshot().paths(days).values())))
    require_all_rows(stored, events, days)
    # A warm start makes one pass from where its parent ended, so it has no use for validation rows.
    starts = [parent.split["end"], split.holdout] if parent else [0, split.validation]
    orders = pairwise([*starts, split.holdout, split.end])
    return {
        name: Selection.of(stored, start, stop, partial(map_row_groups, "Splitting the window"))
        for name, (start, stop) in zip(("train", "validation", "holdout"), orders, strict=True)
    }
