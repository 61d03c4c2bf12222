"""The `model`, `train`, `retrain` and `gate` sections of the config."""

from importlib.util import find_spec
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from clickcross.features.errors import InputError, suggestion
from clickcross.features.settings import Days, Duration, Settings, as_timedelta
from clickcross.train.models import NAMES

HOW_TO_GET_HOROVOD = "Build it with `clickcross install horovod`, or use `--backend torch`."

Backend = Literal["auto", "horovod", "torch"]
Rate = Annotated[float, Field(gt=0)]
Penalty = Annotated[float, Field(ge=0)]


class ModelSettings(Settings):
    name: str = "wide_deep"
    embedding_dim: int = Field(16, ge=1, le=1024)
    hidden: list[Annotated[int, Field(ge=1, le=16_384)]] = Field([400, 400, 400], min_length=1)
    cross_layers: int = Field(3, ge=1, le=64)
    # The fields of the linear part and those that are embedded, where not the model's own choice.
    wide: list[str] | None = None
    deep: list[str] | None = Field(None, min_length=1)

    @field_validator("name")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in NAMES:
            raise ValueError(f"unknown model {name!r}. {suggestion(name, NAMES)}")
        return name


class TrainSettings(Settings):
    window: Days = "28d"
    batch_size: PositiveInt | Literal["auto"] = "auto"
    epochs: PositiveInt | Literal["auto"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int = Field(0, ge=0, lt=2**63)
    workers: int = Field(1, ge=1, le=256)
    backend: Backend = "auto"
    checkpoint_every: Duration = "1m"
    # The share of the rows without a click that training sees.
    negative_rate: float = Field(1, gt=0, le=1)
    dense_rate: Rate = 0.001
    linear_rate: Rate = 0.03
    linear_l2: Penalty = 5.0
    embedding_rate: Rate = 0.01
    embedding_l2: Penalty = 30.0

    @property
    def window_days(self) -> int:
        return as_timedelta(self.window).days


class RetrainSettings(Settings):
    mode: Literal["auto", "full", "warm"] = "auto"
    # With `auto`, a window of up to this many rows is retrained in full every day.
    cheap_rows: int = Field(5_000_000, ge=0)
    full_every: Days = "7d"


class GateSettings(Settings):
    # How much worse than the champion's a challenger's logloss may be, as a share of it.
    margin: Penalty = 0.005
    max_calibration_ratio: float = Field(1.25, gt=1)
    max_refusals: PositiveInt = 3


def require_backend(backend: Backend) -> None:
    if backend == "horovod" and find_spec("horovod") is None:
        raise InputError(f"Horovod is not installed. {HOW_TO_GET_HOROVOD}")
