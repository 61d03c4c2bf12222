"""Reading the times of rows to score."""

from datetime import date, timedelta

import polars as pl
import pyarrow as pa

from clickcross.common.errors import InputError
from clickcross.features.parsing.times import is_plausible, read_each_time, read_times
from clickcross.features.parsing.values import as_text
from clickcross.features.source import Source

# How far in the future a row to score may be. The logs may hold no future time.
AHEAD = timedelta(days=366)


class RowTimes:
    """Reads the time column of a bundle's source. `counted_until` is the last day that its histories count."""

    def __init__(self, source: Source, counted_until: date | None) -> None:
        self._source = source
        self._counted_until = counted_until

    def read(self, column: pa.Array) -> pa.Array:
        """Returns UTC timestamps. Raises `InputError` if one is unreadable, ambiguous, or of a day that is counted."""
        texts = as_text(column)
        where = f"column {self._source.time!r} of the rows to score"
        if not len(texts):
            return pa.array([], pa.timestamp("us", "UTC"))
        times = times_of(texts, self._source, where)
        if not (plausible := is_plausible(times, AHEAD)).all():
            raise InputError(
                f"In {where}, {texts[(~plausible).arg_max()].as_py() or ''!r} does not read as a time."
            )
        first = times.dt.convert_time_zone(self._source.timezone).dt.date().min()
        if self._counted_until and isinstance(first, date) and first <= self._counted_until:
            raise InputError(
                f"The model's history features count the clicks up to {self._counted_until}, so a row of {first} "
                f"would be scored with its own outcome. It scores rows from {self._counted_until + timedelta(1)} on."
            )
        return times.to_arrow()


def times_of(texts: pa.Array, source: Source, where: str) -> pl.Series:
    """Returns the times of rows to score. Raises `InputError`, which names `where`, if they are ambiguous."""
    if source.time_format:
        return read_times(texts, source.time_format, source.timezone)
    return read_each_time(texts, source.timezone, AHEAD, where)
