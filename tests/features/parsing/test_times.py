"""Times: % patterns and zones against Python's own, and the spellings whose meaning stored tables rely on."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from clickcross.common.errors import InputError
from clickcross.features.parsing.times import as_timestamps, local_days, parse_times, read_each_time
from clickcross.features.parsing.values import as_text
from clickcross.features.source import Source


def in_utc(times):
    return [time and time.replace(tzinfo=None).isoformat(" ") for time in as_timestamps(times).tolist()]


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%d %H:%M:%S", "%c", "%D %r", "%A, %B %e %Y %l:%M:%S%p", "%Y%j%H%M%S", "%C%y%m%d %T"),
        *("%G-W%V-%u %T", "%Y %U %w %T", "%Y %W %a %T", "%d/%b/%Y:%T %z", "%Y年%m月%d日 %X"),
    ],
)
def test_a_pattern_reads_what_it_writes(pattern):
    draw = random.Random(0)
    moments = [datetime.fromtimestamp(draw.randrange(3 * 10**9), UTC) for _ in range(500)]
    texts = pa.array([moment.strftime(pattern) for moment in moments])
    assert as_timestamps(parse_times(texts, pattern, "UTC")).tolist() == moments


@pytest.mark.parametrize(
    ("text", "time_format", "expected"),
    [
        ("2024-02-29", "iso", "2024-02-29 00:00:00"),
        ("2023-02-29", "iso", None),
        ("2024-01-02 24:00:00", "iso", None),
        ("2016-12-31 23:59:60", "iso", "2017-01-01 00:00:00"),
        ("2024-01-02T10:00:00.1234569Z", "iso", "2024-01-02 10:00:00.123456"),
        ("2024-01-02 10:00:00.", "iso", None),
        ("2024-01-02 10:00\u221205:30", "iso", "2024-01-02 15:30:00"),
        ("2024-01-02 10:00+24", "iso", None),
        ("2024-01-02 10:00:00 +0300 Мск", "iso", "2024-01-02 07:00:00"),
        ("2024-01-02 10:00:00 Etc/GMT+5", "iso", "2024-01-02 15:00:00"),
        ("2024-01-02 10:00:00 Etc/UTC", "iso", "2024-01-02 10:00:00"),
        ("2024-01-02 10:00:00 Europe/Nowhere", "iso", None),
        ("Tue Jan  2 10:00:00 Asia/Tokyo 2024", "iso", "2024-01-02 01:00:00"),
        ("\xa0Jan 2, 2024, 12:05\u202fAM", "iso", "2024-01-02 00:05:00"),
        ("69010203", "%y%m%d%H", "2069-01-02 03:00:00"),
        ("70010203.0", "%y%m%d%H", "1970-01-02 03:00:00"),
        ("7001023", "%y%m%d%H", None),
        ("Monday 2 Jan 2024", "%A %d %B %Y", None),
        ("2 January 2024", "%d %b %Y", None),
        ("2021-W53-1", "%G-W%V-%u", None),
        ("2024-01-02 10:00:00.123456", "%F %T.%f", "2024-01-02 10:00:00.000123"),
        ("2024-01-02 10:00:00,123", "%F %T,%3f", "2024-01-02 10:00:00.123000"),
        ("2024-01-02 10:00 +01", "%F %R %z", None),
        ("2024-01-02 x", "%F %Q", None),
        ("1704189600.1234567", "epoch_s", "2024-01-02 10:00:00.123457"),
        (" 1.7041896E12", "epoch_ms", "2024-01-02 10:00:00"),
        ("1_704_189_600", "epoch_s", None),
        ("-1", "epoch_s", None),
    ],
)
def test_a_text_means_the_same_alone_and_among_others(text, time_format, expected):
    assert in_utc(parse_times(pa.array([text]), time_format, "UTC")) == [expected]
    among = pa.array(["x", *[text] * 40, None, ""])[1:]
    assert in_utc(parse_times(among, time_format, "UTC")) == [*[expected] * 40, None, None]


@pytest.mark.parametrize(
    ("local", "zone", "expected"),
    [
        ("2025-11-02 01:30", "America/New_York", "2025-11-02 05:30:00"),
        ("2025-03-09 02:30", "America/New_York", "2025-03-09 07:30:00"),
        # These clocks skip half an hour, two hours and a day.
        ("2025-10-05 02:15", "Australia/Lord_Howe", "2025-10-04 16:15:00"),
        ("2025-03-30 01:30", "Antarctica/Troll", None),
        ("2011-12-30 12:00", "Pacific/Apia", None),
        ("2011-12-30 23:30", "Pacific/Apia", "2011-12-30 10:30:00"),
        # These went back from 00:01 to the day before.
        ("2005-10-30 00:01", "America/St_Johns", "2005-10-30 03:31:00"),
        ("2040-07-01 12:00", "Europe/Berlin", "2040-07-01 10:00:00"),
    ],
)
def test_changes_of_the_clocks(local, zone, expected):
    assert in_utc(parse_times(pa.array([local]), "iso", zone)) == [expected]


@pytest.mark.parametrize("zone", ["America/Santiago", "Europe/Dublin", "Asia/Kathmandu"])
def test_a_year_of_local_times_agrees_with_zoneinfo(zone):
    local = [datetime(2024, 1, 1) + timedelta(minutes=53 * step) for step in range(10_000)]
    expected = [moment.replace(tzinfo=ZoneInfo(zone)).astimezone(UTC) for moment in local]
    times = parse_times(pa.array(map(str, local)), "iso", zone)
    assert as_timestamps(times).tolist() == expected
    assert local_days(times, zone).tolist() == [time.astimezone(ZoneInfo(zone)).date() for time in expected]


@pytest.mark.parametrize(
    "column",
    [
        ["2024-01-13T10:00:00Z"],
        ["1705140000"],
        [1705140000000],
        [1705140000.0],
        [2024011310],
        [datetime(2024, 1, 13, 10)],
        ["13.01.2024 10:00", "1705140000000000000", "24011310", "Jan 13, 2024 10:00 AM"],
    ],
)
def test_with_no_format_each_time_is_read_in_its_own(column):
    times = read_each_time(pa.array(column), "UTC", timedelta(), "here")
    assert np.array_equal(times, [1705140000 * 10**6] * len(column))


@pytest.mark.parametrize("value", ["01/02/2024", 20100112])
def test_with_no_format_an_ambiguous_time_is_refused(value):
    with pytest.raises(InputError, match=f"'{value}', are ambiguous"):
        read_each_time(pa.array([value]), "UTC", timedelta(), "here")


@pytest.mark.parametrize(("pattern", "cause"), [("%F %I:%M", "need each other"), ("%F %M", "no hours")])
def test_a_pattern_with_half_a_time_of_day_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        Source(path="logs", label="click", time_format=pattern)


@pytest.mark.parametrize("zone", ["UTC", "Etc/UTC", "America/St_Johns", "Africa/Monrovia", "+05:30"])
@pytest.mark.parametrize(("unit", "in_a_second"), [("s", 1), ("ms", 10**3), ("ns", 10**9)])
def test_typed_times_are_spelled_as_arrow_does(zone, unit, in_a_second):
    ticks = np.random.default_rng(0).integers(-(10**8), 2 * 10**9, 200) * in_a_second + 7
    column = pa.array([*ticks.tolist(), None], pa.timestamp(unit, zone))
    for part in (column[1:], column[:1], column[:0]):
        assert as_text(part) == part.cast(pa.string())
