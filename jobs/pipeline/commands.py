"""`run`, and its stages one by one: `ingest`, `features` and `train`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from clickcross.common.errors import NeedsAttention
from clickcross.common.progress import timed
from clickcross.common.settings import as_timedelta
from clickcross.etl.ingest import retractions, stale_rows
from clickcross.etl.ingest.plan import DateRange
from clickcross.etl.ingest.run import ingest as ingest_logs
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.parsing.values import NO_TEXTS
from clickcross.jobs.config.schema import Config, ConfigLike, DateLike, as_date, load_config
from clickcross.jobs.pipeline.apply import build_features, train_model
from clickcross.jobs.pipeline.check_days import CheckResult, DayChecker
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse
from clickcross.jobs.pipeline.plan import RunOptions, RunPlan, plan_run
from clickcross.jobs.pipeline.results import FeaturesResult, IngestResult, RunResult
from clickcross.jobs.pipeline.state import read_state
from clickcross.train.distributed.rank_env import external_rank
from clickcross.train.nn.tables.memory import rank_bytes, require_room
from clickcross.train.settings import require_backend

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)


def ingest(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike | None = None,
    retract: Sequence[str] = (),
    restore: Sequence[str] = (),
    keep_old_rows: bool = False,
    spark: "SparkSession | None" = None,
) -> IngestResult:
    """Reads new and changed log files into `events`.

    Args:
        config: The config, or the path of its file.
        date: The last day whose files to read; by default all are read.
        retract: Log files whose rows to remove. Nothing is read then.
        restore: Retracted files to let in again.
        keep_old_rows: Accepts stale rows whose files cannot be read again.
        spark: A Spark session to use; by default the config's.

    Returns:
        The files and rows that were read, and the files that are waiting or held.

    Raises:
        InputError: The config is wrong, or stale rows cannot be read again.
        NeedsAttention: A file had to be held. The others are ingested.
    """
    config = load_config(config)
    span = DateRange(last=None if date is None else as_date(date))
    with locked_warehouse(config, spark) as warehouse:
        if retract:
            return IngestResult(retracted=retractions.retract(warehouse, config.logs, retract))
        restored = retractions.restore(warehouse, config.logs, restore) if restore else []
        kept = stale_rows.keep_old_rows(warehouse, config.logs) if keep_old_rows else []
        result = replace(ingest_span(config, warehouse, span), restored=restored, kept=kept)
    require_no_new_holds(result, f"Ingested {result.rows:,} other rows.")
    return result


def features(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike | None = None,
    refit: bool = False,
    spark: "SparkSession | None" = None,
) -> FeaturesResult:
    """Counts and checks the training window, then fits and encodes what training will need.

    Args:
        config: The config, or the path of its file.
        date: The last day of the window; by default the newest.
        refit: Fits the bucket boundaries anew.
        spark: A Spark session to use; by default the config's.

    Returns:
        The window, the encoding, and the days that each stage built.

    Raises:
        InputError: The config is wrong, or `events` has no rows.
        NeedsAttention: The newest day failed its checks.
    """
    config = load_config(config)
    options = _options(date, refit=refit)
    with locked_warehouse(config, spark) as warehouse:
        return build_features(warehouse, *_check_and_plan(config, warehouse, options))[0]


def train(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike | None = None,
    model: str | None = None,
    workers: int | None = None,
    backend: str | None = None,
    full: bool = False,
    promote: bool = True,
    spark: "SparkSession | None" = None,
) -> RunResult:
    """Does what `run` does, without ingest. The arguments, the result and the errors are those of `run`."""
    config = _training_config(config, model, workers, backend)
    options = _options(date, full=full)

    def command() -> RunResult:
        with locked_warehouse(config, spark) as warehouse:
            return _plan_and_apply(config, warehouse, options, promote)

    return _on_all_ranks(config, command)


def run(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike | None = None,
    model: str | None = None,
    workers: int | None = None,
    backend: str | None = None,
    full: bool = False,
    promote: bool = True,
    refit: bool = False,
    spark: "SparkSession | None" = None,
) -> RunResult:
    """Does all that is due: ingest, the day checks, features, training, the gate and promotion.

    It is safe to kill and to run again. With nothing to do it starts no JVM.

    Args:
        config: The config, or the path of its file.
        date: The last day to use; by default the newest.
        model: Overrides `model.name`.
        workers: Overrides `train.workers`.
        backend: Overrides `train.backend`.
        full: Retrains from scratch where a warm start would do.
        promote: Whether a model that passes the gate becomes the champion.
        refit: Fits the bucket boundaries anew.
        spark: A Spark session to use; by default the config's.

    Returns:
        The model, its metrics and the gate's decision, and what each stage did.

    Raises:
        InputError: The config or the logs cannot be used.
        NeedsAttention: A file is held, the newest day is quarantined, or a person must decide about the model.
    """
    config = _training_config(config, model, workers, backend)
    options = _options(date, full, refit)

    def command() -> RunResult:
        with locked_warehouse(config, spark) as warehouse:
            ingested = ingest_span(config, warehouse, DateRange(last=options.until))
            result = _plan_and_apply(config, warehouse, options, promote)
        require_no_new_holds(
            ingested, f"The other days are done, and the champion is {result.champion or 'none'}."
        )
        return replace(result, ingest=ingested, seconds=ingested.seconds | result.seconds)

    return _on_all_ranks(config, command)


def ingest_span(config: Config, warehouse: Warehouse, span: DateRange, force: bool = False) -> IngestResult:
    """Ingests the files of these days, and warns of held ones. The caller holds the write lock."""
    seconds: dict[str, float] = {}
    with timed(seconds, "ingest"):
        done = ingest_logs(warehouse, config.logs, span, force)
    for name, why in done.held.items():
        # The first alarm's reason comes with the error.
        log.warning("%s is held.%s", name, "" if name in done.alarming[:1] else f" {why}")
    return IngestResult(**vars(done), seconds=seconds)


def require_no_new_holds(ingested: IngestResult, done: str) -> None:
    """Raises `NeedsAttention` for newly held files. `done` says what the command has achieved all the same."""
    if ingested.alarming:
        name, *others = ingested.alarming
        more = f" and {len(others):,} more" if others else ""
        raise NeedsAttention(f"Held {name}{more}. {ingested.held[name]} {done}")


def _check_and_plan(config: Config, warehouse: Warehouse, options: RunOptions) -> tuple[RunPlan, CheckResult]:
    """The checks come first, since they decide which days the plan may use."""
    events = Events(warehouse, config.source)
    events.require_rows(options.until)
    events.stored_columns(config.metrics.columns)
    checked = DayChecker(config, warehouse, events).check(options.until)
    return plan_run(config, read_state(warehouse, events), options), checked


def _plan_and_apply(config: Config, warehouse: Warehouse, options: RunOptions, promote: bool) -> RunResult:
    plan, checked = _check_and_plan(config, warehouse, options)
    built, model = build_features(warehouse, plan, checked)
    return train_model(warehouse, plan, model, built, promote)


def _on_all_ranks(config: Config, command: Callable[[], RunResult]) -> RunResult:
    """Under `horovodrun` or `torchrun`, rank 0 runs the command and the others join it for training."""
    if (place := external_rank()) is None:
        return command()
    from clickcross.train.distributed.external_launch import join_launch

    return join_launch(place, config.train.device, as_timedelta(config.train.timeout)).run_on_rank_zero(
        command
    )


def _options(date: DateLike | None, full: bool = False, refit: bool = False) -> RunOptions:
    return RunOptions(None if date is None else as_date(date), full, refit)


def _training_config(
    config: ConfigLike, model: str | None, workers: int | None, backend: str | None
) -> Config:
    """Applies the overrides, and refuses at once a config that could never train on this machine."""
    options = {"model.name": model, "train.workers": workers, "train.backend": backend}
    config = load_config(config).with_values(options)
    require_backend(config.train.backend)
    # A lower bound, from the table sizes that are known before any row is read.
    known = {name: feature.size(NO_TEXTS) for name, feature in config.features.items()}
    known |= {name: cross.buckets for name, cross in config.crosses.items()}
    used = known if config.model.wide is None else [*config.model.wide, *(config.model.deep or ())]
    place = external_rank()
    ranks, workers_here = (place.size, place.local_size) if place else (config.train.workers,) * 2
    require_room(rank_bytes({name: known[name] for name in used}, 1, ranks), workers_here)
    return config
