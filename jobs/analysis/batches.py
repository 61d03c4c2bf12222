"""`batches`: the training window as a torch dataset, for users' own models and loops."""

from dataclasses import replace
from typing import Literal, get_args

from clickcross.common.columns import ENCODING, LABEL
from clickcross.common.errors import InputError, suggestion
from clickcross.common.row_groups import RowGroup, row_groups
from clickcross.etl.spark.tasks import without_spark
from clickcross.etl.stages.encode import EncodeStage
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.split import find_split
from clickcross.features.encoding.encoding import Encoding
from clickcross.jobs.config.schema import ConfigLike, DateLike, as_date, load_config
from clickcross.jobs.pipeline.retrain_policy import RetrainPolicy
from clickcross.jobs.pipeline.state import read_state
from clickcross.jobs.pipeline.training import require_all_rows
from clickcross.train.data.dataset import BatchDataset
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.data.stream import StreamOptions

Part = Literal["train", "validation", "holdout", "all"]


def batches(
    config: ConfigLike = "clickcross.yaml",
    *,
    part: Part = "train",
    rank: int = 0,
    ranks: int = 1,
    batch_size: int | None = None,
    date: DateLike | None = None,
) -> BatchDataset:
    """Returns the encoded rows of the training window as a torch `IterableDataset` of shuffled batches.

    It only reads the warehouse. A batch has `features` and `labels` by name, and `weights` if source.weight is set.
    The click is named as in source.label. A further label is -1 where it is unknown.

    Args:
        config: A config file, or a loaded config.
        part: Which rows of the window, split as `run` splits them.
        rank: This process's number, from 0.
        ranks: How many processes share the rows. Each gets equally many batches.
        batch_size: The rows in a step of all ranks together. The default is train.batch_size.
        date: The window's last day. The default is the newest.

    Raises:
        InputError: An argument is out of range, or `features` has not encoded the window under one encoding.
    """
    if part not in get_args(Part):
        raise InputError(f"There is no part {part!r}. {suggestion(str(part), get_args(Part))}")
    if not 0 <= rank < ranks:
        raise InputError(f"rank must be at least 0 and below ranks, not {rank} of {ranks}.")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    config = load_config(config)
    until = None if date is None else as_date(date)
    warehouse = config.open_warehouse()
    events = Events(warehouse, config.source)
    events.require_rows(until)
    state = read_state(warehouse, events)
    window = state.day_checks.window(until, config.train.window_days)
    if not window:
        raise InputError("There is no usable day to read. `clickcross status` says why.")

    stage = EncodeStage(warehouse, events, config.spec_in(state.vocabulary))
    if due := [day for day in window if stage.freshness(day).due]:
        raise InputError(
            f"The features of {len(due)} of the window's days, from {due[0]}, are missing or stale. "
            "Run `clickcross features` first."
        )
    by_day = {day: row_groups(paths) for day, paths in warehouse.features.snapshot().paths(window).items()}
    stored = [row_group for of_day in by_day.values() for row_group in of_day]
    require_all_rows(stored, events, window)
    encoding = Encoding.load(warehouse.encoding_folder(_common_encoding(by_day)))

    champion_split = RetrainPolicy(config, state, window).champion_split
    with without_spark():
        split = find_split(events, window, config.holdout, champion_split)
    orders = {
        "train": (0, split.validation),
        "validation": (split.validation, split.holdout),
        "holdout": (split.holdout, split.end),
        "all": (0, split.end),
    }
    options = StreamOptions(
        # Without the vocabularies, which a DataLoader would pickle to each worker.
        fields=replace(Fields.of(encoding), tokens=None),
        columns=stage.columns,
        batch_size=batch_size or config.train.batch_size_for(sum(group.rows for group in stored), ranks),
        mean_weight=1.0 if config.source.weight else None,
        labels={config.source.label: LABEL, **stage.label_columns},
    )
    return BatchDataset(Selection.of(stored, *orders[part]), options, config.train.seed, rank, ranks)


def _common_encoding(by_day: dict[str, list[RowGroup]]) -> str:
    """Returns the id of the encoding that all these days are under. Ids of two encodings would not match."""
    ids = {groups[0].read([ENCODING])[ENCODING][0].as_py() for groups in by_day.values()}
    if len(ids) > 1:
        raise InputError(
            f"The window's days are under {len(ids)} encodings, since a warm start encodes only its new days. "
            f"`clickcross backfill --from {min(by_day)} --to {max(by_day)} --force` brings them under one, "
            "and so does `clickcross train --full`."
        )
    return str(ids.pop())
