"""The base of every section of the config."""

import re
from datetime import timedelta
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from clickcross.common.errors import InputError, suggestion

UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def as_timedelta(duration: str) -> timedelta:
    """Parses a duration such as 90s, 10m, 6h or 14d. Raises `ValueError` for any other text."""
    if not re.fullmatch(r"\d{1,5}[smhd]", duration):
        raise ValueError(f"it should be a duration such as 90s, 10m, 6h or 14d, not {duration!r}.")
    return timedelta(**{UNITS[duration[-1]]: int(duration[:-1])})


def _duration(text: str) -> str:
    as_timedelta(text)
    return text


def _whole_days(text: str) -> str:
    if not re.fullmatch(r"[1-9]\d{0,3}d", text):
        raise ValueError(f"it should be a number of days such as 28d, not {text!r}.")
    return text


Duration = Annotated[str, AfterValidator(_duration)]
Days = Annotated[str, AfterValidator(_whole_days)]


class Settings(BaseModel):
    """A frozen section of the config, which refuses unknown keys."""

    # Defaults are validated so that 5 and 5.0 cannot give two fingerprints.
    # A validator is built on first use, since most commands need few of them.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        validate_default=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggestion(str(key), cls.model_fields)}")
        return data


class StoredSettings(Settings):
    """Settings whose dump is stored or fingerprinted, to tell later whether work is still fresh.

    The dump leaves out options that are at their default, so adding an option makes nothing stale. The default
    of a new option must therefore keep the earlier behaviour.
    """

    # The options that stored fingerprints cover even at their default. Never add to it.
    always_stored: ClassVar[str] = ""

    @classmethod
    def of_dump(cls, dump: dict[str, Any]) -> Self:
        """Returns the settings that a bundle or an encoding stores.

        Raises:
            InputError: They name a kind, a model or an option that this installation lacks.
        """
        try:
            return cls.model_validate(dump)
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            raise InputError(
                f"The model or its encoding needs the clickcross that wrote it, or a newer one. {problem}"
            ) from None

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        defaults = _omitted_defaults(type(self))
        return {
            name: value
            for name, value in dump(self).items()
            if name not in defaults or getattr(self, name) != defaults[name]
        }


@cache
def _omitted_defaults(settings: type[StoredSettings]) -> dict[str, Any]:
    stored = {name for base in settings.__mro__ for name in vars(base).get("always_stored", "").split()}
    return {
        name: field.get_default(call_default_factory=True)
        for name, field in settings.model_fields.items()
        if name not in stored and not field.is_required()
    }
