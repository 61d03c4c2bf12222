"""Reads times by % patterns. Arrow's `strptime` has no fractions of a second, and accepts 30 February.

A pattern is compiled to steps, which one kernel runs. Each step reads a piece of the text into a field.
The directives are those of Rust's chrono. White space in a pattern stands for any amount of it, or none.
"""

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa

from clickcross.common.hashing import slices_of
from clickcross.common.kernels import kernel
from clickcross.features.parsing.zones import DAY, MISSING, SECOND, to_utc

# Two directives of our own: one of - / and . between the parts of a date, and a T or white space after it.
DATE_MARK = "%/"
BEFORE_CLOCK = "%|"

MONTH_NAMES = "january february march april may june july august september october november december"
WEEKDAY_NAMES = "monday tuesday wednesday thursday friday saturday sunday"
WORDS = np.array(f"{MONTH_NAMES} {WEEKDAY_NAMES} am pm".split(), "S10").view(np.uint8).reshape(-1, 10)

END, NEVER, BYTE, SPACES, MARK, CLOCK_MARK, NUMBER, FRACTION, WORD, ZONE = range(10)
FIELDS = range(19)
IGNORED, YEAR, CENTURY, SHORT_YEAR, MONTH, MONTH_DAY, YEAR_DAY = FIELDS[:7]
SUNDAY_WEEK, MONDAY_WEEK, ISO_WEEK, WEEKDAY = FIELDS[7:11]
HOUR, HALF_DAY_HOUR, HALF_DAY, MINUTE, SECONDS, NANOS, UNIX_TIME, OFFSET = FIELDS[11:]
PLUS, MINUS, DOT, SLASH, COLON, ZERO, NINE, LOWER_T, LOWER_Z, SPACE, TAB, RETURN = b"+-./:09tz \t\r"
LOWER_CASE = 0x20

# A step is its operation, its field and three arguments:
#   NUMBER: the most digits, the least value and the greatest. A sign is allowed if the least is negative.
#   FRACTION: the number of digits or 0 for any, and whether it is optional and begins with a dot.
#   WORD: the range of `WORDS`, and whether more than three letters may be written. The first has the value 1.
#   ZONE: whether Z, and an offset with no minutes, are allowed.
STEPS = {
    **dict.fromkeys("YG", (NUMBER, YEAR, 4, -262_143, 262_142)),
    "C": (NUMBER, CENTURY, 2, 0, 99),
    **dict.fromkeys("yg", (NUMBER, SHORT_YEAR, 2, 0, 99)),
    "q": (NUMBER, IGNORED, 1, 1, 4),
    "m": (NUMBER, MONTH, 2, 1, 12),
    **dict.fromkeys("bh", (WORD, MONTH, 0, 12, False)),
    "B": (WORD, MONTH, 0, 12, True),
    **dict.fromkeys("de", (NUMBER, MONTH_DAY, 2, 1, 31)),
    "j": (NUMBER, YEAR_DAY, 3, 1, 366),
    "U": (NUMBER, SUNDAY_WEEK, 2, 0, 53),
    "W": (NUMBER, MONDAY_WEEK, 2, 0, 53),
    "V": (NUMBER, ISO_WEEK, 2, 1, 53),
    "a": (WORD, WEEKDAY, 12, 19, False),
    "A": (WORD, WEEKDAY, 12, 19, True),
    "u": (NUMBER, WEEKDAY, 1, 1, 7),
    "w": (NUMBER, WEEKDAY, 1, 0, 6),
    **dict.fromkeys("Hk", (NUMBER, HOUR, 2, 0, 23)),
    **dict.fromkeys("Il", (NUMBER, HALF_DAY_HOUR, 2, 1, 12)),
    **dict.fromkeys("pP", (WORD, HALF_DAY, 19, 21, False)),
    "M": (NUMBER, MINUTE, 2, 0, 59),
    "S": (NUMBER, SECONDS, 2, 0, 60),
    "f": (NUMBER, NANOS, 9, 0, 999_999_999),
    ".f": (FRACTION, NANOS, 0, True, 0),
    **{f"{dot}{n}f": (FRACTION, NANOS, n, bool(dot), 0) for dot in ("", ".") for n in (3, 6, 9)},
    "s": (NUMBER, UNIX_TIME, 18, 0, 8 * 10**12),
    **dict.fromkeys(["Z", "z", ":z", "::z", ":::z"], (ZONE, OFFSET, False, 0, 0)),
    "#z": (ZONE, OFFSET, True, 0, 0),
    **dict.fromkeys("nt", (SPACES, IGNORED, 0, 0, 0)),
    "%": (BYTE, IGNORED, ord("%"), 0, 0),
    DATE_MARK[1:]: (MARK, IGNORED, 0, 0, 0),
    BEFORE_CLOCK[1:]: (CLOCK_MARK, IGNORED, 0, 0, 0),
}
SHORTHANDS = {
    **dict.fromkeys(["%D", "%x"], "%m/%d/%y"),
    **dict.fromkeys(["%T", "%X"], "%H:%M:%S"),
    "%F": "%Y-%m-%d",
    "%v": "%e-%b-%Y",
    "%R": "%H:%M",
    "%r": "%I:%M:%S %p",
    "%c": "%a %b %e %H:%M:%S %Y",
    "%+": f"%Y-%m-%d{BEFORE_CLOCK}%H:%M:%S%.f%#z",
}


def strptime(texts: pa.Array, patterns: tuple[str, ...], timezone: str) -> tuple[np.ndarray, int]:
    """Reads each text by whichever pattern fits it.

    Args:
        texts: Their white space must be ASCII.
        patterns: No two may read one text differently.
        timezone: That of the times that have no offset.

    Returns:
        UTC microseconds since 1970 with `MISSING` for none, and the number of texts that no pattern fits.

    Raises:
        ValueError: A pattern has an incomplete time of day.
    """
    times = np.empty(len(texts), np.int64)
    is_local = np.zeros(len(texts), np.bool_)
    if not len(texts):
        return times, 0
    # Arrow allows a null to have bytes.
    slices = slices_of(texts.fill_null("") if texts.null_count else texts)
    unread, local = _read_all(*slices, _compile(patterns), times, is_local)
    if local == len(times):
        times = to_utc(times, timezone)
    elif local:
        times[is_local] = to_utc(times[is_local], timezone)
    return times, unread - texts.null_count


@lru_cache(maxsize=256)
def _compile(patterns: tuple[str, ...]) -> np.ndarray:
    """Returns the steps [patterns, most steps, 5]. Each pattern's are padded with `END`."""
    programs = list(map(steps_of, patterns))
    steps = np.zeros((len(programs), max(map(len, programs)), 5), np.int64)
    for padded, program in zip(steps, programs, strict=True):
        padded[: len(program)] = program
    return steps


def steps_of(pattern: str) -> list[tuple[int, ...]]:
    """Returns a pattern's steps. Raises `ValueError` if it has an incomplete time of day."""
    expanded = re.sub("%.", lambda match: SHORTHANDS.get(match[0], match[0]), pattern)
    steps = list[tuple[int, ...]]()
    for token in re.finditer(r"%[-_0]?(\.?\d?f|[:#]*z|.?)|(\s+)|.", expanded):
        if token[1] is not None:
            steps.append(STEPS.get(token[1], (NEVER, IGNORED, 0, 0, 0)))
        elif token[2]:
            steps.append(STEPS["n"])
        else:
            steps += [(BYTE, IGNORED, byte, 0, 0) for byte in token[0].encode()]
    fields = {step[1] for step in steps}
    if (HALF_DAY_HOUR in fields) != (HALF_DAY in fields):
        raise ValueError("%I and %p need each other.")
    if fields & {MINUTE, SECONDS} and not fields & {HOUR, HALF_DAY_HOUR}:
        raise ValueError("it has minutes or seconds, but no hours.")
    return [*steps, (END, IGNORED, bool(re.search("Z|UTC|GMT", pattern)), 0, 0)]


@kernel
def _read_all(
    offsets: np.ndarray, data: np.ndarray, steps: np.ndarray, times: np.ndarray, is_local: np.ndarray
) -> tuple[int, int]:
    """Fills `times` and `is_local`, and returns the numbers of missing times and of local ones."""
    fields = np.empty(OFFSET + 1, np.int64)
    pattern = 0
    for row in range(len(times)):
        if row and _repeats(offsets, data, row):
            times[row] = times[row - 1]
            is_local[row] = is_local[row - 1]
            continue
        stop = np.int64(offsets[row + 1])
        start = _after_spaces(data, np.int64(offsets[row]), stop)
        while start < stop and _is_space(data[stop - 1]):
            stop -= 1
        times[row] = MISSING
        # The pattern of the row before is tried first.
        for _ in range(len(steps)):
            for field in range(len(fields)):
                fields[field] = MISSING
            position = start
            for index in range(steps.shape[1]):
                operation, field = steps[pattern, index, 0], steps[pattern, index, 1]
                first, second = steps[pattern, index, 2], steps[pattern, index, 3]
                value = 0
                if operation == END:
                    if position == stop:
                        times[row] = _time_of(fields)
                        is_utc = first or fields[OFFSET] != MISSING or fields[UNIX_TIME] != MISSING
                        is_local[row] = times[row] != MISSING and not is_utc
                    break
                if operation == NUMBER:
                    value, position = _number(data, position, stop, first, second < 0)
                    position = position if second <= value <= steps[pattern, index, 4] else -1
                elif operation == BYTE:
                    position = position + 1 if position < stop and data[position] == first else -1
                elif operation == MARK:
                    position = position + 1 if position < stop and MINUS <= data[position] <= SLASH else -1
                elif operation == SPACES:
                    position = _after_spaces(data, position, stop)
                elif operation == CLOCK_MARK and position < stop:
                    is_mark = _is_space(data[position]) or data[position] | LOWER_CASE == LOWER_T
                    position = position + 1 if is_mark else -1
                elif operation == FRACTION:
                    value, position = _fraction(data, position, stop, first, second)
                elif operation == WORD:
                    value, position = _word(data, position, stop, first, second, steps[pattern, index, 4])
                elif operation == ZONE:
                    value, position = _offset(data, position, stop, first)
                else:
                    break
                if position < 0:
                    break
                fields[field] = value
            if times[row] != MISSING:
                break
            pattern = (pattern + 1) % len(steps)
    unread = local = 0
    for row in range(len(times)):
        unread += times[row] == MISSING
        local += is_local[row]
    return unread, local


@kernel
def _repeats(offsets: np.ndarray, data: np.ndarray, row: int) -> bool:
    length = offsets[row + 1] - offsets[row]
    position = offsets[row + 1] - 1
    while position >= offsets[row] >= length and data[position] == data[position - length]:
        position -= 1
    return position < offsets[row] and length == offsets[row] - offsets[row - 1]


# The kernels that read a piece return its value and the position after it, which is -1 if it is not there.


@kernel
def _number(data: np.ndarray, position: int, stop: int, width: int, is_signed: bool) -> tuple[int, int]:
    position = _after_spaces(data, position, stop)
    sign = 1
    if is_signed and position < stop and (data[position] == PLUS or data[position] == MINUS):
        sign = 1 if data[position] == PLUS else -1
        position += 1
        width = 18
    value, end = _digits(data, position, min(stop, position + width))
    return sign * value, end if end > position else -1


@kernel
def _fraction(data: np.ndarray, position: int, stop: int, width: int, has_dot: int) -> tuple[int, int]:
    if has_dot:
        if position == stop or data[position] != DOT:
            return 0, position
        position += 1
    nanos, end = _digits(data, position, min(stop, position + (width or 9)))
    if end < position + (width or 1):
        return 0, -1
    for _ in range(9 - (end - position)):
        nanos *= 10
    return nanos, end if width else _digits(data, end, stop)[1]


@kernel
def _word(data: np.ndarray, position: int, stop: int, first: int, last: int, is_long: int) -> tuple[int, int]:
    for word in range(first, last):
        length = 0
        while WORDS[word, length] and position + length < stop:
            if data[position + length] | LOWER_CASE != WORDS[word, length]:
                break
            length += 1
        if not WORDS[word, length] and (is_long or length <= 3):
            return word - first + 1, position + length
        if length >= 3:
            return word - first + 1, position + 3
    return 0, -1


@kernel
def _offset(data: np.ndarray, position: int, stop: int, is_lenient: int) -> tuple[int, int]:
    position = _after_spaces(data, position, stop)
    if is_lenient and position < stop and data[position] | LOWER_CASE == LOWER_Z:
        return 0, position + 1
    hours, end = _digits(data, position + 1, min(stop, position + 3))
    if end != position + 3 or hours > 23 or (data[position] != PLUS and data[position] != MINUS):
        return 0, -1
    while end < stop and (data[end] == COLON or _is_space(data[end])):
        end += 1
    minutes, after = _digits(data, end, min(stop, end + 2))
    if minutes > 59 or not (after == end + 2 or (is_lenient and end == stop)):
        return 0, -1
    return (hours * 60 + minutes) * (60 if data[position] == PLUS else -60), after


@kernel
def _digits(data: np.ndarray, position: int, stop: int) -> tuple[int, int]:
    value = 0
    while position < stop and ZERO <= data[position] <= NINE:
        value = 10 * value + data[position] - ZERO
        position += 1
    return value, position


@kernel
def _after_spaces(data: np.ndarray, position: int, stop: int) -> int:
    while position < stop and _is_space(data[position]):
        position += 1
    return position


@kernel
def _is_space(byte: int) -> bool:
    return byte == SPACE or TAB <= byte <= RETURN


@kernel
def _time_of(fields: np.ndarray) -> int:
    """Returns the microseconds since 1970 that the fields spell, or `MISSING` if there is no such day."""
    micros = max(fields[NANOS], 0) // 1000
    if fields[UNIX_TIME] != MISSING:
        return fields[UNIX_TIME] * SECOND + micros
    day = _day_of(fields)
    if day == MISSING:
        return MISSING
    hour = max(fields[HOUR], 0)
    if fields[HALF_DAY] != MISSING:
        hour = fields[HALF_DAY_HOUR] % 12 + 12 * (fields[HALF_DAY] - 1)
    seconds = 3600 * hour + 60 * max(fields[MINUTE], 0) + max(fields[SECONDS], 0)
    return day * DAY + (seconds - (0 if fields[OFFSET] == MISSING else fields[OFFSET])) * SECOND + micros


@kernel
def _day_of(fields: np.ndarray) -> int:
    year = 1 if fields[YEAR] == MISSING else fields[YEAR]
    short_year = fields[SHORT_YEAR]
    if short_year != MISSING:
        century = fields[CENTURY] if fields[CENTURY] != MISSING else 20 if short_year < 70 else 19
        year = 100 * century + short_year
    weekday = fields[WEEKDAY]
    week = max(fields[SUNDAY_WEEK], fields[MONDAY_WEEK], fields[ISO_WEEK])
    has_month = fields[MONTH] != MISSING
    month = max(fields[MONTH], 1)
    first = _first_day(year, month)
    day = counted = first + max(fields[MONTH_DAY if has_month else YEAR_DAY], 1) - 1
    if week != MISSING and weekday != MISSING and not has_month:
        # An ISO week belongs to the year of its Thursday.
        to_thursday = 0 if fields[ISO_WEEK] == MISSING else 3
        begins_on = 1 if fields[SUNDAY_WEEK] == MISSING else 0
        week_one = first - to_thursday + (begins_on - _weekday(first - to_thursday)) % 7
        day = week_one + 7 * (week - 1) + (weekday - begins_on) % 7
        counted = week_one + 7 * (week - 1) + to_thursday if to_thursday else day
    is_real = first <= counted < _first_day(year, month + 1 if has_month else 13)
    return day if is_real and (weekday == MISSING or weekday % 7 == _weekday(day)) else MISSING


@kernel
def _first_day(year: int, month: int) -> int:
    """Returns the days from 1970 to the month. Years are counted from March, so that the leap day is last."""
    years, months = divmod(12 * year + month - 3, 12)
    return 365 * years + years // 4 - years // 100 + years // 400 + (153 * months + 2) // 5 - 719_468


@kernel
def _weekday(day: int) -> int:
    """Returns 0 for a Sunday."""
    return (day + 4) % 7
