"""The `model`, `train`, `retrain`, `metrics` and `gate` sections of the config."""

import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from inspect import get_annotations
from math import log2
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    JsonValue,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from clickcross.common.errors import InputError, suggestion
from clickcross.common.settings import Days, Duration, Settings, StoredSettings, as_timedelta
from clickcross.train import models
from clickcross.train.options import SHARED_OPTIONS, EmbeddedFields, LayerWidth, ModelOptions

HOW_TO_GET_HOROVOD = "Build it with `clickcross install horovod`, or use `--backend torch`."

# The limits of the automatic batch size.
MIN_BATCH = 256
MAX_RANK_BATCH = 4096
MIN_STEPS = 500

DistributedBackend = Literal["auto", "horovod", "torch"]
LearningRate = Annotated[float, Field(gt=0)]
Penalty = Annotated[float, Field(ge=0)]


def options_classes(files: Iterable[Path]) -> list[type[ModelOptions]]:
    """Returns the options of the models in these files, and the shared ones, as base classes for the section.

    Raises:
        TypeError: Two classes define one option, so that a new model could change another's default.
    """
    classes: list[type[ModelOptions]] = [
        *filter(None, map(models.read_options_class, files)),
        *SHARED_OPTIONS,
    ]
    definers: dict[str, type] = {}
    for options in classes:
        for name in options.model_fields:
            definer = next(base for base in options.__mro__ if name in get_annotations(base))
            if definers.setdefault(name, definer) is not definer:
                raise TypeError(
                    f"{definer.__module__} and {definers[name].__module__} both define the option {name!r}. "
                    "Rename one, or share it through clickcross.train.options."
                )
    return classes


class ModelSettings(*options_classes(models.FILES), ModelOptions):  # type: ignore[misc]
    """The `model` section. It takes every built-in model's options, so that `--model` can switch between them."""

    name: str = "wide_deep"
    # The options of a user's own model.
    options: dict[str, JsonValue] = Field(default_factory=dict)
    # The fields of the linear part, and those that are embedded. None leaves the choice to the model.
    wide: list[str] | None = None
    deep: list[str] | None = Field(None, min_length=1)
    # Whether each bucket feature's rank is a dense input too, which keeps the order that embeddings lose.
    ranks: bool = False
    # This many copies of the model share the linear part. Each learns on its own, and their logits are averaged.
    ensemble: int = Field(1, ge=1, le=32)
    # How further labels are predicted: the kind of heads, the layers of each label's tower, and MMoE's experts.
    heads: Literal["auto", "shared_bottom", "mmoe", "esmm"] = "auto"
    head_hidden: list[LayerWidth] = Field([32], min_length=1)
    head_experts: int = Field(4, ge=2, le=64)

    always_stored = (
        "name embedding_dim hidden cross_layers rank experts structure cin_layers order field_dim "
        "pair_buckets pairs outer tower options wide deep"
    )

    @field_validator("name")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in models.NAMES and not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*", name):
            raise ValueError(f"unknown model {name!r}. {suggestion(name, models.NAMES)}")
        return name

    @model_serializer(mode="wrap")
    def _in_stored_order(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Fingerprints depend on the order of the keys, which must not depend on the models' files."""
        values = self._without_defaults(dump)
        order = [*self.always_stored.split(), *sorted(values)]
        return {name: values[name] for name in order if name in values}

    @property
    def short_name(self) -> str:
        """The name without the module of a user's own model."""
        return self.name.rpartition(":")[2]

    def embedded_fields_named(self) -> Iterator[tuple[str, str]]:
        """Yields each field that an option needs to be embedded, after the option's name."""
        for option, info in type(self).model_fields.items():
            if EmbeddedFields in info.metadata:
                for entry in getattr(self, option) or ():
                    for field in [entry] if isinstance(entry, str) else entry:
                        yield option, field


class TrainSettings(StoredSettings):
    """The `train` section."""

    window: Days = "28d"
    batch_size: PositiveInt | Literal["auto"] = "auto"
    epochs: PositiveInt | Literal["auto"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int = Field(0, ge=0, lt=2**63)
    workers: int = Field(1, ge=1, le=256)
    backend: DistributedBackend = "auto"
    checkpoint_every: Duration = "1m"
    # How long a rank waits for the others.
    timeout: Duration = "10m"
    # The share of the rows without a click that training sees.
    negative_rate: float = Field(1, gt=0, le=1)
    dense_rate: LearningRate = 0.001
    linear_rate: LearningRate = 0.5
    linear_l2: Penalty = 1.0
    embedding_rate: LearningRate = 0.2
    embedding_l2: Penalty = 1.0

    always_stored = (
        "window batch_size epochs precision device seed workers backend checkpoint_every timeout "
        "negative_rate dense_rate linear_rate linear_l2 embedding_rate embedding_l2"
    )

    @field_validator("timeout")
    @classmethod
    def _positive_timeout(cls, timeout: str) -> str:
        if not as_timedelta(timeout):
            raise ValueError("it should be at least 1s.")
        return timeout

    @property
    def window_days(self) -> int:
        return as_timedelta(self.window).days

    def batch_size_for(self, epoch_rows: float, ranks: int = 1, pass_rows: float | None = None) -> int:
        """Returns the rows in a step of all ranks together.

        With `auto`, one rank takes the power of 2 nearest to twice the root of the rows. Each further rank adds as
        many, while a pass keeps `MIN_STEPS` steps.

        Args:
            epoch_rows: The rows of the whole window.
            ranks: The number of ranks.
            pass_rows: The rows of one pass, which in a warm start are fewer. The default is `epoch_rows`.
        """
        if self.batch_size != "auto":
            return self.batch_size
        alone = min(MAX_RANK_BATCH, max(MIN_BATCH, 1 << round(log2(4 * epoch_rows + 1) / 2)))
        largest = int(epoch_rows if pass_rows is None else pass_rows) // (MIN_STEPS * MIN_BATCH) * MIN_BATCH
        return max(alone, min(alone * ranks, largest))


class RetrainSettings(Settings):
    """The `retrain` section."""

    mode: Literal["auto", "full", "warm"] = "auto"
    # With `auto`, a window of up to this many rows is retrained in full every day.
    cheap_rows: int = Field(5_000_000, ge=0)
    full_every: Days = "7d"


class MetricSettings(Settings):
    """The `metrics` section."""

    # Source columns: the one that tells users apart, and those to break the metrics down by.
    user: str | None = None
    by: list[str] = Field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        """The source columns that the metrics read."""
        return list(dict.fromkeys([*filter(None, [self.user]), *self.by]))


class GateSettings(StoredSettings):
    """The `gate` section."""

    # How far a challenger's logloss may exceed the baseline's, as a share of it.
    margin: Penalty = 0.005
    max_calibration_ratio: float = Field(1.25, gt=1)
    max_refusals: PositiveInt = 3
    # The fewest clicks, and rows without one, that the gate needs in a holdout.
    min_clicks: PositiveInt = 20
    # A logloss that falls by more than this share of its baseline's is held for review.
    max_gain: float = Field(0.33, gt=0, le=1)

    always_stored = "margin max_calibration_ratio max_refusals min_clicks max_gain"


def require_backend(backend: DistributedBackend) -> None:
    """Raises `InputError` if the backend is not installed."""
    if backend == "horovod" and find_spec("horovod") is None:
        raise InputError(f"Horovod is not installed. {HOW_TO_GET_HOROVOD}")
