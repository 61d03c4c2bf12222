"""What a log is: where it lies, how its files are read, and which columns are the label and the time."""

import codecs
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

import polars as pl
import pyarrow as pa
from pydantic import Field, field_validator

from clickcross.features.columns import name_key
from clickcross.features.errors import suggestion
from clickcross.features.fingerprint import fingerprint
from clickcross.features.settings import Settings
from clickcross.features.times import DIGIT_PATTERNS, NAMED_FORMATS, parse_times


class Source(Settings):
    path: str = Field(min_length=1)
    label: str
    time: str | None = None
    time_format: str | None = None
    timezone: str = "UTC"
    header: bool = True
    separator: str | None = Field(None, pattern=r"^[\x01-\x09\x0b\x0c\x0e-\x7f]$")
    encoding: str = "utf-8"
    max_reject_share: float = Field(0.01, ge=0, le=1)

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            hint = suggestion(name, sorted(available_timezones()))
            raise ValueError(f"unknown time zone {name!r}. {hint}") from None
        return name

    @field_validator("time_format")
    @classmethod
    def _usable_format(cls, name: str | None) -> str | None:
        if name is None or name in NAMED_FORMATS or name in DIGIT_PATTERNS:
            return name
        if "%" not in name:
            raise ValueError(f"{name!r} is no named format or % pattern. {suggestion(name, NAMED_FORMATS)}")
        try:
            parse_times(pa.array(["0"]), name, "UTC")
        except pl.exceptions.PolarsError as error:
            raise ValueError(f"{name!r} is no usable pattern: {str(error).splitlines()[0]}") from None
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"unknown text encoding {name!r}") from None

    def meaning(self) -> str:
        """What a row's stamps stand for. Rows that differ in this cannot share a table or a model."""
        return fingerprint(name_key(self.label), self.time and (name_key(self.time), self.timezone))
