"""Reading the times of rows to score."""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features.parsing.times import (
    EARLIEST,
    are_plausible,
    as_timestamps,
    is_plausible,
    local_days,
    read_each_time,
    read_times,
)
from clickcross.features.parsing.values import as_text
from clickcross.features.parsing.zones import extremes, to_utc
from clickcross.features.source import Source

# How far in the future a row to score may be. The logs may hold no future time.
AHEAD = timedelta(days=366)


class RowTimes:
    """Reads the time column of a bundle's source. `counted_until` is the last day that its tables count."""

    def __init__(self, source: Source, counted_until: date | None) -> None:
        self._source = source
        self._counted_until = counted_until
        midnight = np.array([(counted_until or EARLIEST.date()) + timedelta(1)], "M8[us]").view(np.int64)
        self._uncounted_from = to_utc(midnight, source.timezone).item()
        self._where = f"column {source.time!r} of the rows to score"

    def read(self, column: pa.Array) -> pa.Array:
        """Returns UTC timestamps. Raises `InputError` if one is unreadable, ambiguous, or of a day that is counted."""
        times = self._plausible(column, self._where, "a row")
        if self._counted_until and len(times) and extremes(times)[0] < self._uncounted_from:
            first = min(local_days(times, self._source.timezone).tolist())
            raise InputError(
                f"The model's features count the logs up to {self._counted_until}, so a row of {first} "
                f"would be scored with its own outcome. It scores rows from {self._counted_until + timedelta(1)} on."
            )
        return as_timestamps(times)

    def read_passed(self, texts: pa.Array, column: str) -> np.ndarray:
        """Returns the UTC microseconds of a sequence's items. Raises `InputError` if one is unreadable or ambiguous."""
        return self._plausible(texts, f"column {column!r} of the rows to score", "an item")

    def _plausible(self, column: pa.Array, where: str, what: str) -> np.ndarray:
        times = times_of(column, self._source, where)
        if len(times) and not are_plausible(times, AHEAD):
            text = as_text(column)[is_plausible(times, AHEAD).argmin()].as_py()
            problem = (
                f"{text!r} does not read as a time" if text else f"{what} has no time, which this model needs"
            )
            raise InputError(f"In {where}, {problem}.")
        return times


def times_of(texts: pa.Array, source: Source, where: str) -> np.ndarray:
    """Returns the times as `parse_times` does. Raises `InputError`, which names `where`, if they are ambiguous."""
    if source.time_format:
        return read_times(texts, source.time_format, source.timezone)
    return read_each_time(texts, source.timezone, AHEAD, where)
