"""Reads dates and times as people and programs spell them, given the order of year, month and day."""

import re
import string
from functools import cache
from zoneinfo import available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.parsing.times.strptime import BEFORE_CLOCK, DATE_MARK, MONTH_NAMES, strptime
from clickcross.features.parsing.values import bytes_of, flags_of
from clickcross.features.parsing.zones import MISSING

CALENDARS = {"iso": "%Y-%m-%d", "day_first": "%d-%m-%Y", "month_first": "%m-%d-%Y"}
CLOCKS = ("%T%.f", "%T%.f%#z", "%R", "%R%#z", "%I:%M:%S %p", "%I:%M %p", "%T%.f UTC")
# Most texts fit one of these as they are. The others are rewritten first, one at a time.
PATTERNS = {
    name: (
        *(date.replace("-", DATE_MARK) + BEFORE_CLOCK + clock for clock in CLOCKS),
        date.replace("-", DATE_MARK),
        date + CLOCKS[0],
    )
    for name, date in CALENDARS.items()
}

MONTHS = {name[:3]: number for number, name in enumerate(MONTH_NAMES.split(), 1)}
MONTH = rf"(?ai:({'|'.join(MONTHS)})[a-z]*\.?)"
WEEKDAY = r"(?:[A-Za-z]{3,},? )?"
# These rewrite 25 Apr 2022, April 25, 2022, 25/Apr/2022 and the like as 2022-04-25.
AS_ISO = (
    (r"^\[(.+)\]$", r"\1"),
    (rf"^{WEEKDAY}(\d\d?)[-./ ]+{MONTH}[-,/ ]+(\d{{4}})[,:]?", r"\3-\2-\1 "),
    (rf"^{WEEKDAY}{MONTH} (\d\d?),? (\d{{4}}),?", r"\3-\1-\2"),
    (rf"^{WEEKDAY}{MONTH} +(\d\d?) (.+) (\d{{4}})$", r"\4-\1-\2 \3"),
    (rf"^(\d{{4}})-(?ai:({'|'.join(MONTHS)}))", lambda match: f"{match[1]}-{MONTHS[match[2].lower()]:02}"),
    (r"^(\d{4})年(\d\d?)月(\d\d?)日", r"\1-\2-\3 "),
    (r"^(\d{4})(\d\d)(\d\d)[T ](\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"),
)
AS_PLAIN = (
    (r"^(\d+)[-/.](\d+)[-/.](\d+)[Tt]?", r"\1-\2-\3 "),
    (r"(:\d\d),(\d)", r"\1.\2"),
    (r"  +", " "),
    # Java and Go name the zone after the offset.
    (r"(:\d\d(?:\.\d+)?) ?([-+]\d\d:?(?:\d\d)?|Z)(?:\[.*\]| [-+\w]+)? ?$", r"\1\2"),
    (r"(?i:UTC|GMT|Z)$", "+00"),
)
ZONE_NAME = r"\d[^/]* [A-Za-z]+/[-+\w/]+$"


def read_calendar(texts: pa.Array, calendar: str, timezone: str) -> np.ndarray:
    """Returns UTC microseconds, with `MISSING` where a text is unreadable.

    Args:
        texts: Their white space must be ASCII.
        calendar: One of `CALENDARS`.
        timezone: That of the times that have no offset and name no zone.
    """
    times, unread = strptime(texts, PATTERNS[calendar], timezone)
    if unread:
        is_unread = times == MISSING
        coded = texts.filter(is_unread).fill_null("").dictionary_encode()
        times[is_unread] = _read_unusual(coded.dictionary, calendar, timezone)[coded.indices.to_numpy()]
    return times


def _read_unusual(texts: pa.Array, calendar: str, timezone: str) -> np.ndarray:
    times = _read_in_named_zones(texts, calendar)
    is_unread = times == MISSING
    spelled = [text.strip(string.whitespace) for text in texts.filter(is_unread).tolist()]
    for pattern, replacement in (*AS_ISO, *AS_PLAIN) if calendar == "iso" else AS_PLAIN:
        rewrite = re.compile(pattern).sub
        spelled = [rewrite(replacement, text, 1) for text in spelled]
    rewritten = pa.array(spelled, pa.string())
    plain, unread = strptime(rewritten, PATTERNS[calendar], timezone)
    times[is_unread] = np.maximum(plain, _read_in_named_zones(rewritten, calendar)) if unread else plain
    return times


def _read_in_named_zones(texts: pa.Array, calendar: str) -> np.ndarray:
    """Reads the texts that end with a zone's name in place of an offset, as those of Athena and Trino do."""
    times = np.full(len(texts), MISSING)
    if b"/" not in bytes_of(texts):
        return times
    rows = np.flatnonzero(flags_of(pc.match_substring_regex(texts, ZONE_NAME)))
    parts = pc.split_pattern(texts.take(rows), " ", max_splits=1, reverse=True).flatten()
    zones = parts[1::2].dictionary_encode()
    for code, zone in enumerate(zones.dictionary.tolist()):
        if zone in _zone_names():
            chosen = np.flatnonzero(zones.indices.to_numpy() == code)
            times[rows[chosen]] = read_calendar(parts.take(2 * chosen), calendar, zone)
    return times


_zone_names = cache(available_timezones)
