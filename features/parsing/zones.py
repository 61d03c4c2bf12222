"""Converts between UTC and local times, as microseconds since 1970.

The rules come from `zoneinfo`, which has the tzdata package to fall back on. Arrow reads only the system's.
"""

from bisect import bisect_left
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

# Stands for no time. It is NumPy's NaT.
MISSING = np.iinfo(np.int64).min
SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
EPOCH = datetime(1970, 1, 1)
# The days that Python's dates can hold in any zone.
FIRST_DAY = (datetime.min - EPOCH).days + 2
LAST_DAY = (datetime.max - EPOCH).days - 2


def to_local(times: np.ndarray, timezone: str) -> np.ndarray:
    """Returns what the zone's clocks show at these UTC times."""
    return times if timezone == "UTC" else times + _offsets(times, timezone, False)


def to_utc(local: np.ndarray, timezone: str) -> np.ndarray:
    """Returns the UTC times. A local time that occurs twice is the earlier, and a skipped one an hour later."""
    if timezone == "UTC":
        return local
    offsets = _offsets(local, timezone, True)
    times = local - offsets
    # One offset for all says that the clocks do not change that day.
    if not isinstance(offsets, int) and (skipped := to_local(times, timezone) != local).any():
        later = local[skipped] + HOUR
        shifted = later - _offsets(later, timezone, True)
        times[skipped] = np.where(to_local(shifted, timezone) == later, shifted, MISSING)
    return times


def extremes(values: np.ndarray) -> tuple[Any, Any]:
    """Returns the least and the greatest value, or zeros if there is none. `min` takes longer for a few."""
    if len(values) == 1:
        return values.item(), values.item()
    return (values.item(values.argmin()), values.item(values.argmax())) if len(values) else (0, 0)


def _offsets(times: np.ndarray, timezone: str, are_local: bool) -> np.ndarray | int:
    """Returns the zone's offset from UTC at each time, with 0 for a missing one."""
    first, last = extremes(times)
    if first // DAY == last // DAY:
        before, _, after = _offsets_on(first // DAY, timezone, are_local)
        if before == after:
            return before
    days, positions = np.unique(times // DAY, return_inverse=True)
    table = np.array([_offsets_on(day, timezone, are_local) for day in days.tolist()], np.int64).reshape(
        -1, 3
    )
    return np.where(times < table[positions, 1], table[positions, 0], table[positions, 2])


@lru_cache(maxsize=16_384)
def _offsets_on(day: int, timezone: str, is_local: bool) -> tuple[int, int, int]:
    """Returns the offset at the start of a day, the time at which it changes, and the offset from then on."""
    if day == MISSING // DAY:
        return 0, 0, 0
    zone = ZoneInfo(timezone)
    midnight = (EPOCH + timedelta(min(max(day, FIRST_DAY), LAST_DAY))).replace(tzinfo=zone)

    def offset_at(second: int) -> int:
        moment = midnight + timedelta(seconds=second)
        offset = (moment if is_local else zone.fromutc(moment)).utcoffset() or timedelta()
        return offset // timedelta(microseconds=1)

    seconds = range(DAY // SECOND + 1)
    before = offset_at(seconds[0])
    after = offset_at(seconds[-1])
    change = (
        0 if before == after else bisect_left(seconds, True, key=lambda second: offset_at(second) == after)
    )
    return before, day * DAY + change * SECOND, after
