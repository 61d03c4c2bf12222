"""The form of the `sequence` kind that is built from the logs: a key's newest items before each row's cut-off."""

from collections import abc
from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from clickcross.common.settings import as_timedelta
from clickcross.features.kinds.base import Feature
from clickcross.features.kinds.categorical import RANKING_OPTIONS
from clickcross.features.kinds.history import MAX_DAYS
from clickcross.features.kinds.ids import Id
from clickcross.features.kinds.reader import Reader
from clickcross.features.kinds.sequence import Sequence
from clickcross.features.parsing.python_values import ListColumns
from clickcross.features.parsing.values import Values

# They decide which rows of the logs are its items. A side list has those of its main list.
SELECTING_OPTIONS = ("by", "events", "days", "lag", "check_time")


class LogSequence(Sequence):
    """The values of the feature `of` in the newest earlier rows that have this row's value of `by`."""

    of: str
    by: str | None = None
    events: Literal["clicks", "impressions"] = "clicks"
    days: int = Field(28, ge=1, le=MAX_DAYS)
    # A number: the last day that counts is this many before the row's. A duration: the cut-off is this long before it.
    lag: int | str = 1
    # Whether the scorer needs each row's time, so that it can refuse the rows of days that it has seen.
    check_time: bool = True

    # Its items are values of `of`, whose counts make the vocabulary.
    counted_as = None  # type: ignore[assignment]
    reading_options = frozenset(["of", "last", "fold", "boolean", *SELECTING_OPTIONS])

    @field_validator("lag", mode="before")
    @classmethod
    def _days_or_duration(cls, lag: object) -> object:
        if isinstance(lag, str) and as_timedelta(lag) <= timedelta(MAX_DAYS):
            return lag
        if type(lag) is int and 1 <= lag <= MAX_DAYS:
            return lag
        raise ValueError(
            f"it should be 1 to {MAX_DAYS} whole days, or a duration such as 0s or 10m, not {lag!r}."
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._refuse_unused(
            ["column", "newest_first", "padding"], "on a sequence that is built from the logs"
        )
        self._refuse_unused(RANKING_OPTIONS, f"with of; set it on {self.owner!r}")
        if self.beside:
            return self
        if not self.by:
            raise ValueError("a sequence from the logs needs the feature of its key, as in by: user_id.")
        if self.short_lag is None:
            self._refuse_unused(["separator"], "with a lag of whole days, where a caller passes no items")
        else:
            self._refuse_unused(["check_time"], "with a duration as the lag, which needs each row's time")
        return self

    @property
    def short_lag(self) -> timedelta | None:
        """The lag if it is a duration. A caller must then pass the items that are newer than the bundle's."""
        return as_timedelta(self.lag) if isinstance(self.lag, str) else None

    @property
    def reach(self) -> int:
        """How many days before a row's day its items may be from."""
        if isinstance(self.lag, int):
            return self.lag + self.days - 1
        # One more for part of a day, or for a day of 23 hours.
        return self.days + (as_timedelta(self.lag) + timedelta(hours=2)).days + 1

    @property
    def needs_time(self) -> bool:
        return self.check_time

    @property
    def owner(self) -> str:
        return self.shares or self.of

    @property
    def inherited_options(self) -> dict[str, abc.Sequence[str]]:
        inherited = super().inherited_options
        if self.beside:
            inherited[self.beside] = [*inherited[self.beside], *SELECTING_OPTIONS]
        return inherited

    def columns(self, name: str) -> abc.Sequence[str]:
        return []

    def id_column(self, name: str) -> str | None:
        return None

    def members(self, crosses: abc.Mapping[str, abc.Sequence[str]]) -> abc.Sequence[str]:
        """Returns its main list or its key. A row's own value of `of` plays no part."""
        return [self.beside or str(self.by)]

    def member_error(self, member: Feature) -> str | None:
        return super().member_error(member) if self.beside else single_id_error(member)

    def read(self, name: str, reader: Reader) -> Values:
        return reader.log_sequence(self.beside or name)[name]

    def read_plain(self, columns: ListColumns, names: abc.Sequence[str]) -> Values | None:
        return None


def single_id_error(feature: Feature) -> str | None:
    """Returns why the feature cannot be a sequence's key or give its items, or None if it can."""
    is_single_id = isinstance(feature, Id) and feature.shape == "id"
    return None if is_single_id else "is not an id with a single value in a row"


def time_column(name: str) -> str:
    """Returns the column in which a caller passes the times of this main list's newest items."""
    return f"{name}_time"
