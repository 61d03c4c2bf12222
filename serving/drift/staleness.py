"""Whether a bundle's history values are too old for the rows that it scores."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa

from clickcross.common.row_order import UNDATED
from clickcross.features.encoding.encoding import Encoding
from clickcross.serving.bundle import Manifest
from clickcross.serving.history_features import ServedHistory


def first_time(times: pa.Array) -> datetime:
    """Returns the first of `RawRows.times`. Arrow's own conversion needs the system's time zones."""
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=times[0].value)


class Staleness:
    """Compares the day that history values are meant for with a row's day, in the source's time zone."""

    def __init__(self, manifest: Manifest, encoding: Encoding, served: ServedHistory | None) -> None:
        self._zone = ZoneInfo(manifest.source.timezone)
        self._created = manifest.created
        self._day = served.day if served and manifest.day != str(UNDATED) else None
        # Until the daily run they are a day behind, or as many as the logs are expected to lag.
        looked_up = encoding.spec.histories | encoding.spec.log_sequences
        lags = (feature.lag if isinstance(feature.lag, int) else 1 for feature in looked_up.values())
        self._allowed_days = min(lags, default=1)

    @property
    def applies(self) -> bool:
        """Whether there are history values, and they are of a date."""
        return self._day is not None

    def days_behind(self, time: datetime | None) -> int | None:
        """Returns by how many days the values are behind a row of this time, or None if there is no telling."""
        return max((self._date_of(time) - self._day).days, 0) if self._day and time else None

    def days_behind_now(self) -> int | None:
        """Returns the same by the clock. A model that was trained on old logs counts from when it was made."""
        today = self._date_of(datetime.now(UTC))
        return max((today - max(self._day, self._date_of(self._created))).days, 0) if self._day else None

    def is_stale(self, days_behind: int | None) -> bool:
        """Returns whether that is more than the wait for the daily run explains."""
        return days_behind is not None and days_behind > self._allowed_days

    def problem(self, days_behind: int | None) -> str:
        """Returns the warning for stale values."""
        return (
            f"The model's history values are meant for {self._day}, and are {days_behind} days behind. "
            "`clickcross run` refreshes the champion's; an export or a copy must then be made again."
        )

    def _date_of(self, time: datetime) -> date:
        return time.astimezone(self._zone).date()
