"""`run`, and its stages one by one: `ingest`, `features` and `train`."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field

from clickcross.etl import ingest as ingestion
from clickcross.etl.count import count
from clickcross.etl.encode import encode
from clickcross.etl.events import Events
from clickcross.etl.fit import fit
from clickcross.etl.warehouse import Warehouse
from clickcross.features.errors import InputError
from clickcross.features.progress import timed
from clickcross.jobs.config import Config, ConfigLike, load_config
from clickcross.jobs.training import Trained, train_model
from clickcross.train.settings import require_backend

DateLike = datetime.date | str | None


@dataclass(frozen=True)
class IngestResult:
    files: int
    rows: int
    rejected: int
    days: list[str]
    retracted: list[str]
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FeaturesResult:
    encoding: str
    # The days of the training window, and those that needed each stage.
    days: list[str]
    counted: list[str]
    encoded: list[str]
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class RunResult(Trained):
    features: FeaturesResult
    ingest: IngestResult | None
    seconds: dict[str, float]


def ingest(
    config: ConfigLike = "clickcross.yaml", *, date: DateLike = None, retract: Sequence[str] = ()
) -> IngestResult:
    """Reads new and changed log files into `events`; or, with `retract`, removes those files' rows."""
    config, until = load_config(config), as_date(date)
    warehouse = config.open_warehouse()
    with warehouse.lease():
        if retract:
            return IngestResult(0, 0, 0, [], ingestion.retract(warehouse, config.source, retract))
        return _ingest(config, warehouse, until)


def features(
    config: ConfigLike = "clickcross.yaml", *, date: DateLike = None, refit: bool = False
) -> FeaturesResult:
    """Counts, fits and encodes the training window that ends at `date`."""
    config, until = load_config(config), as_date(date)
    warehouse = config.open_warehouse()
    with warehouse.lease():
        return _features(config, warehouse, Events(warehouse), until, refit)


def train(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike = None,
    model: str | None = None,
    workers: int | None = None,
    backend: str | None = None,
    promote: bool = True,
) -> RunResult:
    """Trains on the events already ingested, after whatever feature work is due."""
    return _run(_with_options(config, model, workers, backend), as_date(date), promote, with_ingest=False)


def run(
    config: ConfigLike = "clickcross.yaml",
    *,
    date: DateLike = None,
    model: str | None = None,
    workers: int | None = None,
    backend: str | None = None,
    promote: bool = True,
    refit: bool = False,
) -> RunResult:
    """Does all that is due up to `date`, by default the newest day: ingest, features and training."""
    return _run(
        _with_options(config, model, workers, backend), as_date(date), promote, with_ingest=True, refit=refit
    )


def as_date(date: DateLike) -> datetime.date | None:
    try:
        return datetime.date.fromisoformat(date) if isinstance(date, str) else date
    except ValueError:
        raise InputError(f"{date!r} is no date. Write it as YYYY-MM-DD.") from None


def _with_options(config: ConfigLike, model: str | None, workers: int | None, backend: str | None) -> Config:
    config = load_config(config).with_values(
        {"model.name": model, "train.workers": workers, "train.backend": backend}
    )
    require_backend(config.train.backend)
    return config


def _run(
    config: Config, until: datetime.date | None, promote: bool, with_ingest: bool, refit: bool = False
) -> RunResult:
    warehouse = config.open_warehouse()
    with warehouse.lease():
        ingested = _ingest(config, warehouse, until) if with_ingest else None
        events = Events(warehouse)
        built = _features(config, warehouse, events, until, refit)
        seconds = (ingested.seconds if ingested else {}) | built.seconds
        with timed(seconds, "train"):
            trained = train_model(config, warehouse, events, built.days, built.encoding, promote)
    return RunResult(**vars(trained), features=built, ingest=ingested, seconds=seconds)


def _ingest(config: Config, warehouse: Warehouse, until: datetime.date | None) -> IngestResult:
    seconds: dict[str, float] = {}
    with timed(seconds, "ingest"):
        done = ingestion.ingest(warehouse, config.source, config.source_path(), config.columns, until)
    return IngestResult(**vars(done), retracted=[], seconds=seconds)


def _features(
    config: Config, warehouse: Warehouse, events: Events, until: datetime.date | None, refit: bool
) -> FeaturesResult:
    spec, seconds = config.spec, dict[str, float]()
    window = events.window(until, config.train.window_days)
    with timed(seconds, "count"):
        counted = count(warehouse, events, spec, window)
    with timed(seconds, "fit"):
        encoding = fit(warehouse, events, spec, window, config.holdout, refit)
    with timed(seconds, "encode"):
        encoded = encode(warehouse, events, spec, encoding, window)
    return FeaturesResult(encoding, list(window), counted, encoded, seconds)
