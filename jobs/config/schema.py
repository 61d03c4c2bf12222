"""The config: its sections, loading it, and the messages for its mistakes."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from math import ceil
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, field_validator, model_validator

from clickcross.common.columns import find_column
from clickcross.common.errors import InputError, require_format, suggestion
from clickcross.common.fingerprint import fingerprint
from clickcross.common.settings import Duration, Settings, as_timedelta
from clickcross.etl.ingest.log_config import LogConfig
from clickcross.etl.ingest.sources.arrival import Arrival
from clickcross.etl.ingest.sources.discovery import SourcePath
from clickcross.etl.ingest.sources.side_tables import SideTables
from clickcross.etl.maintenance.retention import RetentionSettings
from clickcross.etl.spark.session import SparkSettings
from clickcross.etl.stages.cross_stats import CrossStatsSettings
from clickcross.etl.stages.pretrained import with_file
from clickcross.etl.stages.split import HoldoutSettings
from clickcross.etl.storage.records import VocabularyRecord
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.automatic import MAX_COUNTED_KEYS, AutoSettings, Choice
from clickcross.features.encoding.definitions import Definitions
from clickcross.features.encoding.inheritance import with_inherited_options
from clickcross.features.encoding.labels import Label, Labels, label_columns, parents_first
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature, LogSequence
from clickcross.features.kinds.history import MAX_DAYS
from clickcross.features.source import Source
from clickcross.features.stats.day_health import CheckSettings
from clickcross.jobs.config.file import WAREHOUSE, assign, override, read_file, warehouse_path
from clickcross.train.models import NEED_ATTENTION
from clickcross.train.settings import (
    GateSettings,
    MetricSettings,
    ModelSettings,
    RetrainSettings,
    TrainSettings,
)

FORMAT = 4
DEFAULT_FOLDS = 10


class FreshnessSettings(Settings):
    """How long after their newest day has ended the data and the champion count as too old."""

    data: Duration = "2d"
    champion: Duration = "3d"


class Config(Definitions):
    """A validated config, with an attribute for each section. `load_config` reads one from a file."""

    format: int = FORMAT
    warehouse: str = WAREHOUSE
    spark: SparkSettings = SparkSettings()
    source: Source
    labels: Labels = Field(default_factory=dict, exclude_if=lambda labels: not labels)
    auto: AutoSettings = AutoSettings()
    cross_stats: CrossStatsSettings = CrossStatsSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    holdout: HoldoutSettings = HoldoutSettings()
    retrain: RetrainSettings = RetrainSettings()
    gate: GateSettings = GateSettings()
    metrics: MetricSettings = MetricSettings()
    arrival: Arrival = Arrival()
    checks: CheckSettings = CheckSettings()
    freshness: FreshnessSettings = FreshnessSettings()
    retention: RetentionSettings = RetentionSettings()

    _file: Path | None = PrivateAttr(None)

    @field_validator("labels")
    @classmethod
    def _parents_first(cls, labels: dict[str, Label], info: ValidationInfo) -> dict[str, Label]:
        return parents_first(labels, info.data["source"].label) if "source" in info.data else labels

    @model_validator(mode="after")
    def _labels_are_only_labels(self) -> Self:
        for name, column in label_columns(self.labels).items():
            if find_column(name, self.fields) or find_column(column, self.columns):
                raise ValueError(f"the label {name!r} cannot be a feature too.")
            if find_column(column, self.source.roles):
                raise ValueError(f"the label {name!r} cannot be read from {column!r}, which `source` uses.")
        return self

    @model_validator(mode="after")
    def _consistent_sections(self) -> Self:
        if find_column(self.source.label, self.columns):
            raise ValueError(f"the label {self.source.label!r} cannot be a feature too.")
        # With a lag of whole days, the dates in the files' paths will do.
        by_day = {*self.histories, *self.log_sequences} - self.passed_columns.keys()
        for name, feature in self.features.items():
            if feature.needs_time and not self.source.time and name not in by_day:
                raise ValueError(f"the feature {name!r} needs source.time.")
        for name, columns in self.passed_columns.items():
            sequence = self.log_sequences[name]
            delay = self.source.label_delay
            if sequence.events == "clicks" and as_timedelta(str(sequence.lag)) < as_timedelta(delay):
                raise ValueError(f"{name!r} needs a lag of at least {delay}, which is source.label_delay.")
            if find_column(str(self.source.time), columns):
                raise ValueError(
                    f"a caller passes the newest items of {name!r} in {self.source.time!r}, which is source.time. "
                    "Rename the sequence."
                )
        for name, history in self.histories.items():
            if history.folds and (self.source.time or history.lag > 1):
                raise ValueError(
                    f"{name!r} cannot have folds: with source.time or a lag, a history counts only earlier days."
                )
            if history.lag <= (days := as_timedelta(self.source.label_delay).days):
                raise ValueError(
                    f"{name!r} needs a lag of over {days}, as source.label_delay is that many days."
                )
        for side, names in (("wide", self.model.wide), ("deep", self.model.deep)):
            for name in names or ():
                if name not in self.fields:
                    raise ValueError(
                        f"model.{side}: {name!r} is not a feature or cross. {suggestion(name, self.fields)}"
                    )
        if self.model.name in NEED_ATTENTION and not self.attended:
            raise ValueError(
                f"{self.model.name} needs a sequence that attention pools, with a candidate to compare its items to. "
                "Add a feature such as {type: sequence, of: item_id, by: user_id}, or one with `shares: item_id`."
            )
        if self.retention.days:
            self.retention.require_enough(self.train.window_days, self.history_reach)
        dense = [name for name, history in self.histories.items() if history.dense]
        embedded = self.model.deep or [name for name in self.features if name not in dense]
        for option, name in self.model.embedded_fields_named():
            if name not in embedded:
                raise ValueError(f"model.{option}: {name!r} is not embedded. {suggestion(name, embedded)}")
        return self

    @property
    def file(self) -> Path | None:
        """The file that it was read from, if any."""
        return self._file

    @property
    def _base(self) -> Path:
        """The folder that relative paths start from."""
        return self._file.parent if self._file else Path.cwd()

    @property
    def spec(self) -> Spec:
        """The features, crosses and further labels that it declares. It reads any files of pretrained vectors."""
        return self._spec_with(
            {name: with_file(name, kind, self._base) for name, kind in self.pretrained.items()}
        )

    @property
    def spec_without_files(self) -> Spec:
        """The same for work that neither fits nor trains, and so can go on while such a file is missing."""
        return self._spec_with({})

    def _spec_with(self, pretrained: Mapping[str, Feature]) -> Spec:
        """Fits each history and sequence to the source."""
        histories = {
            name: history.model_copy(update=self._history_options(history.lag, history.folds))
            for name, history in self.histories.items()
        }
        features = {**self.features, **histories, **self._fitted_sequences(), **pretrained}
        return Spec.of(
            self.model_copy(update={"features": features}),
            self.source.timezone,
            self.source.null,
            self.labels,
        )

    def least_lag(self, uses_clicks: bool = True) -> int:
        """Returns how many days before a row's day the newest whole day lies that serving can know."""
        return 1 + (ceil(as_timedelta(self.source.label_delay) / timedelta(1)) if uses_clicks else 0)

    def _fitted_sequences(self) -> dict[str, LogSequence]:
        """Those with a lag of whole days, which is raised as a history's is."""
        check_time = {} if self.source.time else {"check_time": False}
        return {
            name: sequence.model_copy(
                update={"lag": max(sequence.lag, self.least_lag(sequence.events == "clicks")), **check_time}
            )
            for name, sequence in LogSequence.among(with_inherited_options(self.features)).items()
            if isinstance(sequence.lag, int)
        }

    def _history_options(self, lag: int = 1, folds: int | None = None) -> dict[str, Any]:
        """The lag is raised so that a history counts only mature rows. Without times, it may need folds."""
        lag = max(lag, self.least_lag())
        if self.source.time:
            return {"lag": lag}
        # With a longer lag, serving would not have the day that training counted by folds.
        return {"lag": lag, "folds": (folds or DEFAULT_FOLDS) if lag == 1 else None, "check_time": False}

    @property
    def automatic_history(self) -> dict[str, Any]:
        """The options of automatic counts. They cover a window's worth of days, as far as the retention allows."""
        options = self._history_options() | {"top_k": MAX_COUNTED_KEYS, "dense": True, "check_time": False}
        window = self.train.window_days
        kept = [days for table, days in self.retention.days.items() if table in ("events", "counts")]
        return options | {
            "days": min(window, MAX_DAYS, *(days - window - options["lag"] + 1 for days in kept))
        }

    @property
    def search_fingerprint(self) -> str:
        """A digest of the settings that decide what a search may add."""
        return fingerprint(
            self.spec.without_labels.fingerprint, self.auto.model_dump(), self.automatic_history
        )

    def choice_in(self, vocabulary: VocabularyRecord) -> Choice | None:
        """Returns the automatic crosses and counts of a warehouse's encoding, if they were found for this config."""
        stored = vocabulary.get("automatic")
        return (
            Choice.model_validate(stored)
            if stored and stored["settings"] == self.search_fingerprint
            else None
        )

    def spec_in(self, vocabulary: VocabularyRecord) -> Spec:
        """Returns `spec` with what `choice_in` adds."""
        choice = self.choice_in(vocabulary)
        return choice.added_to(self.spec) if choice else self.spec

    @property
    def history_reach(self) -> int:
        """How many days before a row its history features and sequences may reach."""
        spec = self.spec_without_files
        reaches = [history.lag + history.days - 1 for history in spec.histories.values()]
        reaches += [sequence.reach for sequence in spec.log_sequences.values()]
        if self.auto.counts and (automatic := self.automatic_history)["days"] > 0:
            reaches.append(automatic["lag"] + automatic["days"] - 1)
        return max(reaches, default=0)

    def open_warehouse(self) -> Warehouse:
        """Returns the warehouse, without locking or creating it."""
        return Warehouse(warehouse_path(self._base, self.warehouse))

    @property
    def logs(self) -> LogConfig:
        """Where the logs are, and which of their columns are needed."""
        return LogConfig(
            self.source,
            SourcePath.of(self.source, self._base),
            SideTables(self.source, self._base),
            self.arrival,
            [*self.columns, *label_columns(self.labels).values(), *self.metrics.columns],
            self.retention.days.get("events"),
            list(label_columns(self.labels).values()),
        )

    def today(self) -> str:
        """Returns today's date in source.timezone, as YYYY-MM-DD."""
        return str(datetime.now(ZoneInfo(self.source.timezone)).date())

    def with_values(self, values: dict[str, Any]) -> "Config":
        """Returns a copy with these dotted keys set. A value of None leaves its key alone.

        Raises:
            InputError: The result is not a valid config.
        """
        data = self.model_dump()
        for key, value in values.items():
            if value is not None:
                assign(data, key, value)
        return validated(data, self.file, "The options")


ConfigLike = Config | str | Path
DateLike = date | str


def as_date(day: DateLike) -> date:
    """Returns the date of a date, a datetime or YYYY-MM-DD. Raises `InputError` for any other text."""
    try:
        return date.fromisoformat(day) if isinstance(day, str) else date(day.year, day.month, day.day)
    except ValueError:
        raise InputError(f"{day!r} is not a date. Write it as YYYY-MM-DD.") from None


def load_config(config: ConfigLike = "clickcross.yaml", overrides: Iterable[str] = ()) -> Config:
    """Reads and validates a config.

    Args:
        config: A config file, or a loaded config to copy.
        overrides: Settings of the form `train.window=14d`, which win over the config's.

    Raises:
        InputError: The file is missing or invalid, or of a newer format.
    """
    if isinstance(config, Config):
        data = config.model_dump()
        file = config.file
        where = "The config"
    else:
        data = read_file(Path(config))
        file = Path(config).absolute()
        where = str(config)
    override(data, overrides)
    if isinstance(data.get("format"), int):
        require_format(where, data["format"], FORMAT)
    # A section whose entries are all commented out.
    return validated({key: value for key, value in data.items() if value is not None}, file, where)


def validated(data: dict[str, Any], file: Path | None, where: str) -> Config:
    """Returns the config that `data` describes. An `InputError` starts with `where`."""
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{where}: {explain(error)}") from None
    config._file = file
    return config


def explain(error: ValidationError) -> str:
    """Returns one sentence on the first problem that pydantic found."""
    first = error.errors()[0]
    # Pydantic names each alternative of a union as if it were a key.
    key = ".".join(str(part) for part in first["loc"] if "[" not in str(part) and part != "constrained-int")
    if first["type"] == "missing":
        return f"{key} is missing."
    if first["type"] == "value_error":
        problem = first["msg"].removeprefix("Value error, ")
    else:
        wanted = re.sub(r"^\w+ should", "it should", first["msg"]).replace(" after validation", "")
        wanted = re.sub(r"a valid dictionary( or instance of \w+)?", "a section of keys and values", wanted)
        problem = f"{wanted}." if ", not " in wanted else f"{wanted}, not {first['input']!r}."
    return f"{key}: {problem}" if key else problem
