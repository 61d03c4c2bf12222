"""Parses the time of an impression, and detects the format in which a file writes it.

Times are int64 microseconds since 1970 in UTC, with `MISSING` for none. A column that is not text is read as
its text would be.
"""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.common.errors import InputError
from clickcross.common.hashing import slices_of
from clickcross.common.kernels import kernel
from clickcross.features.parsing.numbers import floats_of
from clickcross.features.parsing.times.calendars import CALENDARS, read_calendar
from clickcross.features.parsing.times.strptime import strptime
from clickcross.features.parsing.values import EXACT_NUMBERS, NO_TEXT, SPACES, as_text, bytes_of, narrowed
from clickcross.features.parsing.zones import DAY, MISSING, SECOND, extremes, to_local

# Anything earlier is a zero, or a number in the wrong unit.
EARLIEST = datetime(1990, 1, 1, tzinfo=UTC)
EARLIEST_MICROS = int(EARLIEST.timestamp()) * SECOND
CLOCK_SKEW = timedelta(hours=1)
UTC_MICROS = pa.timestamp("us", "UTC")

EPOCH_UNITS = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3}
LAST_EPOCH_MICROS = 1e17
DIGIT_PATTERNS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
NAMED_FORMATS = [*CALENDARS, *EPOCH_UNITS]
ALL_FORMATS = [*NAMED_FORMATS, *DIGIT_PATTERNS]
# Outside its range, a number is no plausible time in the format.
NUMBER_RANGES = [
    *((name, (EARLIEST_MICROS - 1) / unit, LAST_EPOCH_MICROS / unit) for name, unit in EPOCH_UNITS.items()),
    *(
        (name, 0 if "%y" in name else int(f"{EARLIEST - timedelta(1):{name}}"), 10**digits)
        for name, digits in DIGIT_PATTERNS.items()
    ),
]
TRIAL_TEXTS = 200
FEW_TEXTS = 32


class _TimeColumn:
    """A column of times, of any type. Its texts and its numbers are each made once, if a format needs them."""

    def __init__(self, column: pa.Array) -> None:
        self._column = column
        self._is_typed = column.type in EXACT_NUMBERS
        self._raw = b""
        if not self._is_typed:
            self._column = as_text(column)
            self._raw = bytes_of(self._column)
        self._numbers: np.ndarray | None = None
        # Whether some text has a character that suggests a calendar format.
        self.has_date = ord("-") in self._raw or ord(":") in self._raw
        if not self._raw.isascii():
            texts = pc.replace_substring(narrowed(self._column), "\u2212", "-")
            self._column = pc.replace_substring_regex(texts, f"[{SPACES.replace(' ', '')}]", "\t")

    def numbers(self) -> np.ndarray:
        """Returns the values as float64, with NaN for each that is not a number."""
        if self._numbers is None:
            self._numbers = self._parse_numbers()
        return self._numbers

    def _parse_numbers(self) -> np.ndarray:
        if self._is_typed:
            return self._column.to_numpy(zero_copy_only=False).astype(np.float64)
        with suppress(ValueError):
            # Any cast in Arrow takes ten microseconds.
            if len(self._column) <= FEW_TEXTS and self._raw.replace(b".", b"").isdigit():
                return np.array(self._column.tolist(), np.float64)
            if not self.has_date:
                return self._column.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        return floats_of(pc.ascii_trim_whitespace(self._column)).to_numpy(zero_copy_only=False, writable=True)

    def read(self, time_format: str, timezone: str) -> np.ndarray:
        """Returns UTC microseconds, with `MISSING` where a text is unreadable."""
        if time_format in EPOCH_UNITS:
            return _epoch_times(self.numbers(), EPOCH_UNITS[time_format])
        texts = as_text(self._column) if self._is_typed else self._column
        if time_format in CALENDARS:
            return read_calendar(texts, time_format, timezone)
        if digits := DIGIT_PATTERNS.get(time_format):
            texts = texts if self._has_only_digits(digits) else _whole_digits(texts, digits)
        elif "%Z" in time_format or "%+" in time_format:
            # Other names of zones are ambiguous, and stay unreadable.
            texts = pc.replace_substring_regex(texts, r"\b(UTC|GMT)\b", "+0000")
        return strptime(texts, (time_format,), timezone)[0]

    def _has_only_digits(self, digits: int) -> bool:
        return self._raw.isdigit() and extremes(np.diff(slices_of(self._column)[0])) == (digits, digits)

    def possible_formats(self) -> list[str]:
        """Returns the formats that may read some text as a plausible time."""
        least, most = extremes(self.numbers())
        if math.isnan(least):
            return ALL_FORMATS
        return [name for name, low, high in NUMBER_RANGES if low <= most and least <= high]


def _whole_digits(texts: pa.Array, digits: int) -> pa.Array:
    """Returns the digits of each whole number that has this many, and null for other texts."""
    texts = pc.ascii_trim_whitespace(texts)
    fits = pc.match_substring_regex(texts, rf"^\d{{{digits}}}(\.0+)?$")
    return pc.if_else(fits, pc.utf8_slice_codeunits(texts, 0, digits), NO_TEXT)


@kernel
def _epoch_times(numbers: np.ndarray, unit: float) -> np.ndarray:
    times = np.empty(len(numbers), np.int64)
    for row in range(len(numbers)):
        micros = numbers[row] * unit
        times[row] = np.int64(np.rint(micros)) if 0 <= micros <= LAST_EPOCH_MICROS else MISSING
    return times


def parse_times(texts: pa.Array, time_format: str, timezone: str) -> np.ndarray:
    """Returns UTC times, with `MISSING` where a text is unreadable. A time without an offset is in `timezone`.

    Raises:
        ValueError: The format is a pattern with an incomplete time of day.
    """
    return _TimeColumn(texts).read(time_format, timezone)


def read_times(texts: pa.Array, time_format: str, timezone: str) -> np.ndarray:
    """Like `parse_times`, but also reads ISO 8601, which is unambiguous and is the text of typed times."""
    times = parse_times(texts, time_format, timezone)
    if time_format != "iso" and extremes(times)[0] == MISSING:
        unread = times == MISSING
        iso = parse_times(texts.filter(unread), "iso", timezone)
        times[unread] = np.where(iso < EARLIEST_MICROS, MISSING, iso)
    return times


def read_each_time(texts: pa.Array, timezone: str, ahead: timedelta, where: str) -> np.ndarray:
    """Returns plausible UTC times where no format is stated. Each text's format is found on its own.

    Raises:
        InputError: Two formats read a text as different plausible times.
    """
    prepared = _TimeColumn(texts)
    # ISO 8601 is unambiguous, and so are most numbers by their size.
    likely = ["iso"] if prepared.has_date else prepared.possible_formats()
    if len(likely) == 1 and are_plausible(times := prepared.read(likely[0], timezone), ahead):
        return times
    times = np.full(len(texts), MISSING)
    for name in prepared.possible_formats():
        parsed = prepared.read(name, timezone)
        plausible = is_plausible(parsed, ahead)
        is_read = times != MISSING
        if (differs := plausible & is_read & (times != parsed)).any():
            detect_time_format(as_text(texts.filter(differs)[:1]), timezone, where, ahead)
        times = np.where(plausible & ~is_read, parsed, times)
    return times


def is_plausible(times: np.ndarray, ahead: timedelta = CLOCK_SKEW) -> np.ndarray:
    """Returns whether each time lies between `EARLIEST` and `ahead` after now."""
    return (times >= EARLIEST_MICROS) & (times <= _latest(ahead))


def are_plausible(times: np.ndarray, ahead: timedelta) -> bool:
    """Returns whether `is_plausible` holds for every time, in less time for a few."""
    first, last = extremes(times)
    return first >= EARLIEST_MICROS and last <= _latest(ahead)


def _latest(ahead: timedelta) -> int:
    return int((time.time() + ahead.total_seconds()) * SECOND)


def as_timestamps(times: np.ndarray) -> pa.Array:
    """Returns the times as Arrow's, with null for `MISSING`."""
    if extremes(times)[0] == MISSING:
        return pa.array(times, UTC_MICROS, mask=times == MISSING)
    # Wrapping the buffer is several times faster than `pa.array`, which matters for a single row.
    return pa.Array.from_buffers(UTC_MICROS, len(times), [None, pa.py_buffer(times)], 0)


def micros_of(timestamps: pa.Array) -> np.ndarray:
    """Returns the times in an Arrow array of timestamps, with `MISSING` for null."""
    if timestamps.type != UTC_MICROS:
        timestamps = timestamps.cast(UTC_MICROS, safe=False)
    if timestamps.null_count or not len(timestamps):
        return timestamps.to_numpy(zero_copy_only=False).view(np.int64)
    return np.frombuffer(timestamps.buffers()[1], np.int64, len(timestamps), 8 * timestamps.offset)


def local_days(times: np.ndarray, timezone: str) -> pa.Array:
    """Returns each time's date in the zone, with null for `MISSING`."""
    return pa.array((to_local(times, timezone) // DAY).astype(np.int32), pa.date32(), mask=times == MISSING)


def _candidate_formats(texts: pa.Array, timezone: str, ahead: timedelta) -> list[str]:
    """Returns the formats that could read the most texts. Failing is slow, so each is tried on a few first."""

    def misses(part: pa.Array, name: str) -> int:
        return len(part) - int(is_plausible(parse_times(part, name, timezone), ahead).sum())

    if len(texts) <= 10 * TRIAL_TEXTS:
        return ALL_FORMATS
    early = {name: misses(texts[:TRIAL_TEXTS], name) for name in ALL_FORMATS}
    fewest = misses(texts, min(early, key=early.__getitem__))
    return [name for name in ALL_FORMATS if early[name] <= fewest]


def detect_time_format(texts: pa.Array, timezone: str, where: str, ahead: timedelta = CLOCK_SKEW) -> str:
    """Returns the format that reads the most of these times.

    Raises:
        InputError: No format reads any, or two read equally many and disagree. The message names `where`.
    """
    sample = texts.drop_null().unique()
    readings = {
        name: parse_times(sample, name, timezone) for name in _candidate_formats(sample, timezone, ahead)
    }
    fits = {name: int(is_plausible(times, ahead).sum()) for name, times in readings.items()}
    best_fit = max(fits.values())
    best = [name for name, count in fits.items() if count == best_fit]
    example = f"such as {sample[0].as_py()!r}" if len(sample) else "which are all empty"
    if best_fit == 0:
        raise InputError(
            f"The times in {where}, {example}, do not read as dates between {EARLIEST.year} and now. "
            "State their format as source.time_format (init: --time-format), such as '%d %b %Y %H:%M'."
        )
    if not all(np.array_equal(readings[name], readings[best[0]]) for name in best):
        raise InputError(
            f"The times in {where}, {example}, are ambiguous. "
            f"Set source.time_format (init: --time-format) to one of: {', '.join(best)}."
        )
    return best[0]
