"""Log files as people save them, read without Spark."""

import gzip
from datetime import UTC, date, datetime, timedelta
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickcross.common.columns import stored_name
from clickcross.common.errors import InputError
from clickcross.etl.ingest.load.event_parser import EventParser
from clickcross.etl.ingest.load.rejected_rows import RejectCounter
from clickcross.etl.ingest.sources.discovery import SourcePath
from clickcross.etl.readers import open_log
from clickcross.features.parsing.times import as_timestamps, detect_time_format, parse_times
from clickcross.features.source import Source

CLEAN = 'click,ad,note\n1,a,"x,y"\n0,b,\n1,点,"two\nlines"\n'
ROWS = [(1, "a", "x,y"), (0, "b", None), (1, "点", "two\nlines")]


def read(tmp_path, content, name="log.csv", **settings):
    path = tmp_path / name
    rejects = []
    rows = []
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    source = Source(**{"path": name, "label": "click", **settings})
    reject = RejectCounter(name, source, lambda *reject: rejects.append(reject))
    for batch, metadata in EventParser(open_log(path, source, [source.label]), source, name).events(reject):
        rows += zip(
            metadata["_label"].tolist(), *(column.tolist() for column in batch.columns[1:]), strict=True
        )
    reject.check_reject_share()
    return rows, rejects


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        "Export of Monday, all sites\n\n" + CLEAN,
        "Clicks,,\n,,\n" + CLEAN + ",,\n\n  \n",
        CLEAN.replace("click,ad", " Click , AD"),
        'click;ad;note\r\n1;a;x,y\r\n0;b;\r\n1;点;"two\nlines"\r\n',
        'sep=;\nclick;ad;note\n1;a;x,y\n0;b;\n1;点;"two\nlines"\n',
        'click\tad\tnote\nyes\ta\tx,y\nNo\tb\t\nYES\t点\t"two\nlines"\n',
        '"click"|"ad"|"note"\n"1.0"|"a"|"x,y"\n"-1"|"b"|""\n"1"|"点"|"two\nlines"\n',
    ],
)
def test_ordinary_variants_read_like_the_clean_file(tmp_path, content):
    assert read(tmp_path, content) == (ROWS, [])


def test_gzip_parquet_other_encodings_and_no_header(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), "log.csv.gz") == (ROWS, [])
    assert read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16") == (ROWS, [])
    assert read(tmp_path, CLEAN.partition("\n")[2], header=False, label="c0") == (ROWS, [])
    _, ads, notes = zip(*ROWS, strict=True)
    pq.write_table(pa.table({"click": [True, False, True], "ad": ads, "note": notes}), tmp_path / "part-0")
    assert read(tmp_path, None, "part-0") == (ROWS, [])
    assert read(tmp_path, "click,ad\n") == read(tmp_path, "click,ad\n\n") == ([], [])


def test_bad_rows_are_rejected_with_their_text_and_reason(tmp_path):
    rows, rejects = read(tmp_path, CLEAN + '2,c,"p,q"\n1,d\n,e,\n', max_reject_share=0.6)
    assert rows == ROWS
    assert {text: reason.split(":")[-1] for text, reason in rejects} == {
        "1,d": "the row has 2 fields, not 3",
        '2,c,"p,q"': " column 'click' is '2'",
        ",e,": " column 'click' is ''",
    }


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (CLEAN + "2,c,d\n", "log.csv", "not binary.*'2'"),
        (CLEAN + "-1,c,d\n", "log.csv", "not binary.*both -1 and 0"),
        (CLEAN.replace("click", "clicks"), "log.csv", "no column 'click'.*Did you mean 'clicks'"),
        ("1,a,b\n0,c,d\n", "log.csv", "--no-header"),
        ("click,ad,AD\n1,a,b\n", "log.csv", "more than one column named 'AD'"),
        ('click,ad,note\n1,a,"open\n0,b,c\n1,d,shut"\n', "log.csv", "quote that is not closed"),
        ('click,ad,note\n1,"open,a\n0,b,c\n1,d,e\n', "log.csv", "quote that is not closed"),
        ("", "log.csv", "is empty"),
        ("click,ad\n1,é\n".encode("latin-1"), "log.csv", "source.encoding"),
        (CLEAN.encode("utf-16"), "log.csv", "source.encoding"),
        (gzip.compress(CLEAN.encode() * 50, mtime=0)[:-20], "log.csv.gz", "damaged or cut short"),
        (b"PAR1 and then nothing", "log.parquet", "damaged or cut short"),
        (None, "absent.csv", "no file"),
    ],
)
def test_bad_files_are_refused_by_cause(tmp_path, content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, name)


def test_an_enormous_row_is_refused(tmp_path):
    with pytest.raises(InputError, match="row of over 8 MB"):
        read(tmp_path, "click,ad\n1,a\n0," + "x" * 20_000_000 + "\n1,b\n")


@pytest.mark.parametrize(
    "text",
    [
        *("2022-04-25 07:00:00", "2022-04-25T07:00:00.000", "2022-04-25 07:00", "2022/4/25 7:00:00"),
        *(
            "2022-04-24T23:00:00Z",
            "2022-04-24 23:00:00 UTC",
            "2022-04-24T19:00:00-04:00",
            "2022-04-25 07:00:00+0800",
        ),
        *("1650841200", "1650841200.0", "1650841200000", "1650841200000000", "1650841200000000000"),
        *("22042507", "2022042507", "20220425070000", "25.04.2022 07:00", "4/25/2022 7:00:00 AM"),
    ],
)
def test_spellings_of_one_moment(text):
    texts = pa.array([text])
    time_format = detect_time_format(texts, "Asia/Shanghai", "here")
    assert as_timestamps(parse_times(texts, time_format, "Asia/Shanghai")).tolist() == [
        datetime(2022, 4, 24, 23, tzinfo=UTC)
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("01/02/2024", "day_first, month_first"), ("20100112", "ambiguous"), ("86400", "time_format")],
)
def test_an_unclear_time_is_asked_about(text, cause):
    with pytest.raises(InputError, match=cause):
        detect_time_format(pa.array([text]), "UTC", "here")


@pytest.mark.parametrize(
    ("text", "pattern", "zone", "hour"),
    [
        ("2026-09-06T10:00:00Z", "%Y-%m-%dT%H:%M:%SZ", "Asia/Shanghai", 10),
        ("06/09/2026 10:00 UTC", "%d/%m/%Y %H:%M %Z", "Asia/Shanghai", 10),
        ("06/09/2026 10:00 CST", "%d/%m/%Y %H:%M %Z", "Asia/Shanghai", None),
        ("1788688800", "%s", "Asia/Shanghai", 10),
        # That day began at one o'clock.
        ("2026-09-06", "iso", "America/Santiago", 4),
    ],
)
def test_stated_formats_and_skipped_hours_give_the_right_moment(text, pattern, zone, hour):
    assert as_timestamps(parse_times(pa.array([text]), pattern, zone)).tolist() == [
        hour and datetime(2026, 9, 6, hour, tzinfo=UTC)
    ]


def test_a_time_in_the_future_or_at_zero_is_rejected(tmp_path):
    seconds = [1650841200, 0, int((datetime.now(UTC) + timedelta(days=2)).timestamp())]
    content = "click,t\n" + "".join(f"1,{second}\n" for second in seconds)
    rows, rejects = read(tmp_path, content, time="t", max_reject_share=1)
    assert (rows, len(rejects)) == ([(1, "1650841200")], 2)


@pytest.mark.parametrize(
    "name", ["a b", "a.b-c", "x,y;{}()=", "用户", "dt", "DT", "_label", "50%", "%41", "`"]
)
def test_stored_names_are_safe_and_reversible(name):
    stored = stored_name(name)
    assert unquote(stored) == name
    assert not set(stored) & set(" ,;{}()=.`") and stored.lower() != "dt" and not stored.startswith("_")


def test_source_paths(tmp_path):
    names = ["logs/2026-03-02/a.csv", "logs/20260303/b[1].csv", "logs/2026/03/04/c.csv", "logs/old/d.tsv"]
    for name in [
        *names,
        "logs/2026-03-02/_SUCCESS",
        "logs/.a.csv.crc",
        "logs/README.md",
        "logs/old/e.csv.tmp",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        return {file.name: file.day for file in SourcePath(pattern, tmp_path).files()}

    assert found("./logs/") == found(".") == dict.fromkeys(names)
    assert found("logs/**/*.csv") == dict.fromkeys(names[:3])
    assert found(names[1]) == {names[1]: None}
    dated = {name: date(2026, 3, number) for number, name in enumerate(names[:3], 2)}
    assert found("logs/{date}/*.csv") == found("logs/{date}") == dated


@pytest.mark.parametrize(
    ("first", "rest", "expected"),
    [
        ("%d/%m/%Y %H:%M", "13/%m/%Y %H:%M", "day_first"),
        ("%d/%m/%Y %H:%M", "%m/13/%Y %H:%M", "month_first"),
        ("%Y%m%d%H%M", "%Y-%m-%d %H:%M", "iso"),
    ],
)
def test_the_first_times_of_a_large_file_do_not_decide_its_format(first, rest, expected):
    moments = [datetime(2025, 2, 1) + timedelta(minutes=minute) for minute in range(1440)]
    later = [moment.replace(month=month) for month in (3, 4) for moment in moments]
    texts = [
        *(moment.strftime(first) for moment in moments[:300]),
        *(moment.strftime(rest) for moment in later),
    ]
    assert detect_time_format(pa.array(texts), "UTC", "a file") == expected
