"""Logs as warehouses and CTR tools export them: dialects, codecs, side files and sparse formats."""

import csv
import io
import json
import lzma
import re
import uuid
import zipfile
import zlib
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from reader_support import ADS, joined, read

from clickcross import jobs
from clickcross.etl.ingest.load.event_parser import EventParser
from clickcross.etl.ingest.load.rejected_rows import RejectCounter
from clickcross.etl.ingest.sources.discovery import SourcePath
from clickcross.etl.readers import compression, open_log, text
from clickcross.features.parsing.times import as_timestamps, detect_time_format, parse_times
from clickcross.features.source import Source
from clickcross.jobs import InputError

VALUES = [
    'say "hi"',
    '"open',
    '5" tv',
    "a,b",
    "a|b",
    "a\tb",
    "C:\\logs\\",
    "Sale\nshoes, bags, hats",
    'x\n"y" z',
    "点",
]
HEADER = ["user", "title", "click"]


def rows_of(values):
    return [
        [f"u{index}", values[index // 2 % len(values)] if index % 2 else "plain", str(index % 2)]
        for index in range(60)
    ]


def rfc(separator, **options):
    def write(rows):
        csv.writer(out := io.StringIO(), delimiter=separator, **options).writerows(rows)
        return out.getvalue()

    return write


def as_spark(value):
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"' if re.search('[",\n]', value) else value


def without(*marks):
    return [value for value in VALUES if not set(value) & set(marks)]


DIALECTS = {
    "RFC 4180": (rfc(","), VALUES),
    "all quoted": (rfc(";", quoting=csv.QUOTE_ALL), VALUES),
    "pandas' TSV": (rfc("\t"), VALUES),
    "Spark's CSV": (joined(",", as_spark), VALUES),
    "plain TSV": (joined("\t"), without("\t", "\n")),
    "Hive": (joined("\x01"), without("\n")),
    "Redshift's ESCAPE": (joined("|", lambda value: re.sub(r"[|\\\n]", r"\\\g<0>", value)), VALUES),
    "Redshift's ADDQUOTES ESCAPE": (
        joined("|", lambda value: '"' + re.sub(r'[|"\\\n]', r"\\\g<0>", value) + '"'),
        VALUES,
    ),
    "Redshift's ADDQUOTES ESCAPE, with no quote in a value": (
        joined("|", lambda value: '"' + re.sub(r"[|\\\n]", r"\\\g<0>", value) + '"'),
        without('"'),
    ),
    "MovieLens": (joined("::"), without("\n")),
}


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_is_found_with_or_without_a_header(tmp_path, dialect, header):
    write, values = DIALECTS[dialect]
    content = write([HEADER, *rows_of(values)] if header else rows_of(values))
    assert read(tmp_path / "log", content, header=header, label="click" if header else "c2") == rows_of(
        values
    )


@pytest.mark.parametrize("block_bytes", [7, 50, 333])
@pytest.mark.parametrize(
    ("dialect", "settings"),
    [
        ("Spark's CSV", {"quote": '"', "escape": "\\"}),
        ("Redshift's ESCAPE", {"quote": "none", "escape": "\\"}),
        ("RFC 4180", {"escape": "none"}),
    ],
)
def test_a_block_may_end_within_a_value(tmp_path, monkeypatch, dialect, settings, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(compression, "CHUNK_BYTES", block_bytes)
    content = DIALECTS[dialect][0]([HEADER, *rows_of(VALUES)])
    assert read(tmp_path / "log", content, **settings) == rows_of(VALUES)


@pytest.mark.parametrize(
    ("content", "settings", "title"),
    [
        ('title\tclick\n"red shoes"\t1\n', {}, "red shoes"),
        ('title\tclick\n"red shoes"\t1\n', {"quote": "none"}, '"red shoes"'),
        ("title,click\n'a,b',1\n", {"quote": "'"}, "a,b"),
        ('title,click\n"C:\\",1\n', {}, "C:\\"),
        ('title,click\n"a ""b"" \\",1\n', {"escape": '"'}, 'a "b" \\'),
        ("title<|>click\na|b<|>1\n", {"separator": "<|>"}, "a|b"),
        ("title\x02click\na\x021\n", {"separator": "\\x02"}, "a"),
        ("title,click\n\\N,1\n", {"null": ["\\N"]}, None),
        ("title,click\nNULL,1\n", {}, "NULL"),
        ("title,click\na\0,1\n", {}, "a\0"),
        ("click\ntitle,click\na,1\n", {}, "a"),
        ("click,,\ntitle,click\na,1\n", {}, "a"),
        ('title,click\n"{\n""a"": 1,\n""b"": 2,\n""c"": 3,\n}",1\n', {}, '{\n"a": 1,\n"b": 2,\n"c": 3,\n}'),
    ],
)
def test_settings_and_ambiguous_lines(tmp_path, content, settings, title):
    assert read(tmp_path / "log", content, **settings) == [[title, "1"]]


def test_a_quote_that_is_never_closed_does_not_fill_the_memory(tmp_path):
    with pytest.raises(InputError, match="quote that is never closed"):
        read(tmp_path / "log", 'title,click\n"open,1\n' + "shoes,0\n" * 2_500_000)


def test_decimal_commas_are_no_separators(tmp_path):
    assert read(tmp_path / "log", "1,5;2,5\n" * 9, header=False, label="c0")[0] == ["1,5", "2,5"]


def test_a_file_of_one_column_is_not_split(tmp_path):
    assert read(tmp_path / "log", "tags\na|b\nc|d\ntags\n", label="tags") == [["a|b"], ["c|d"], ["tags"]]


def test_concatenated_files_lose_their_headers_but_no_row(tmp_path):
    content = 'id,query\n1,query\n\ufeff"id","query"\nid,shoes\nid,query\n'
    assert read(tmp_path / "log", content, label="query") == [["1", "query"], ["id", "shoes"]]


RECORDS = [{"ad": "}{", "click": 1, "tags": ["a, b", {"n": 1}]}, {"ad": 2**70, "click": False}, {}]


@pytest.mark.parametrize(
    "content",
    [
        "".join(map(json.dumps, RECORDS)),
        "\r\n".join(json.dumps(record, separators=",:") for record in RECORDS),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS, indent=2),
    ],
    ids=["Firehose", "compact", "indented", "array"],
)
def test_json_in_any_layout(tmp_path, content):
    assert read(tmp_path / "stream-1", content) == [
        ["}{", "1", json.dumps(RECORDS[0]["tags"])],
        [str(2**70), "false", None],
        [None, None, None],
    ]


def zipped(content):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", content)
    return out.getvalue()


def snappy_framed(content):
    """With no checksum, which the reader does not check."""
    frame = bytes(4) + pa.compress(content, "snappy", asbytes=True)
    return b"\xff\x06\0\0sNaPpY\0" + len(frame).to_bytes(3, "little") + frame


def by_arrow(codec):
    def compress(content):
        with pa.CompressedOutputStream(out := pa.BufferOutputStream(), codec) as stream:
            stream.write(content)
        return out.getvalue().to_pybytes()

    return compress


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        *((f"{codec}_part_00", by_arrow(codec)) for codec in ("gzip", "bz2", "zstd", "lz4")),
        ("log.br", by_arrow("brotli")),
        ("log.xz", lzma.compress),
        ("log.zip", zipped),
        ("stream-1.snappy", snappy_framed),
        ("000000_0.deflate", zlib.compress),
    ],
)
def test_a_codec_is_read_and_truncation_is_detected(tmp_path, name, compress):
    content = compress(rfc(",")([HEADER, *rows_of(VALUES)]).encode())
    assert read(tmp_path / name, content) == rows_of(VALUES)
    with pytest.raises(InputError, match="damaged or cut short"):
        read(tmp_path / name, content[:-30])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1 0:3:1 1:7:0.5 1:8:1.0\n0 2:9:1\n", [["1", "3", "7:0.5 8", None], ["0", None, None, "9"]]),
        ("+1 qid:4 3:1 7:0.25 # note\n-1 10:1\n", [["+1", "3 7:0.25"], ["-1", "10"]]),
        ("1 |user a b:2 |ad x\n-1 2.5 'tag |ad y\n", [["1", "1", "a b:2", "x"], ["-1", "2.5", None, "y"]]),
    ],
    ids=["libffm", "libsvm", "vw"],
)
def test_sparse_formats(tmp_path, content, expected):
    assert read(tmp_path / "train.txt", content) == expected


def test_a_table_is_not_taken_for_a_sparse_format(tmp_path):
    assert read(tmp_path / "log", "1 Main|a|0\n2 High|b|1\n", header=False, label="c2")[0] == [
        "1 Main",
        "a",
        "0",
    ]


def test_avro(tmp_path):
    pl.DataFrame(rows_of(VALUES), HEADER, orient="row").write_avro(tmp_path / "log", "snappy")
    assert read(tmp_path / "log") == rows_of(VALUES)
    with pytest.raises(InputError, match="damaged or cut short"):
        read(tmp_path / "log", (tmp_path / "log").read_bytes()[:-30])


def test_typed_labels_ids_and_times(tmp_path):
    ad = uuid.UUID(int=2**100)
    moment = datetime(2026, 3, 2, 10, tzinfo=UTC)
    columns = {
        "Ad Id": pa.array([ad.bytes] * 2, pa.uuid()),
        "Is-Click": pa.array([Decimal(0), Decimal(1)], pa.decimal128(38, 10)),
        "ts": [moment] * 2,
    }
    pq.write_table(pa.table(columns), tmp_path / "log")
    source = Source(path="log", label="is_click", time="ts")
    parser = EventParser(open_log(tmp_path / "log", source, []), source, "log")
    ((rows, metadata),) = parser.events(RejectCounter("log", source, pytest.fail))
    assert (rows[0].tolist(), metadata["_label"].tolist()) == ([str(ad)] * 2, [0, 1])
    assert metadata["_time"].tolist() == [moment] * 2


@pytest.mark.parametrize(
    "spelled",
    [
        "2026-03-02 10:00:00+00",
        "2026-03-02 05:00:00.000 America/New_York",
        "2026-03-02 02:00:00.000 -0800",
        "2026-03-02T11:00:00+01:00[Europe/Paris]",
        "2026-03-02 10:00:00 +0000 UTC",
        "2026-03-02 18:00:00,000",
        "02/Mar/2026:10:00:00 +0000",
        "[02/Mar/2026:10:00:00 +0000]",
        "Mon, 02 Mar 2026 10:00:00 GMT",
        "Mon Mar 02 10:00:00 UTC 2026",
        "20260302T100000Z",
        "2026年3月2日 18:00",
        "\uff12\uff10\uff12\uff16-03-02 18:00:00",
    ],
)
def test_times_as_other_systems_spell_them(spelled):
    texts = pa.array([spelled])
    zone = "Asia/Shanghai"
    times = parse_times(texts, detect_time_format(texts, zone, "here"), zone)
    assert as_timestamps(times).tolist() == [datetime(2026, 3, 2, 10, tzinfo=UTC)]


@pytest.mark.parametrize("pattern", ["logs", "logs/**/*", "logs/*"])
def test_manifests_and_temporary_files_are_not_logs(tmp_path, pattern):
    others = [
        "q.csv.metadata",
        "q-manifest.csv",
        "0000_manifest",
        "dt=1_$folder$",
        "_temporary/0/attempt_1/a.csv",
    ]
    for name in ["q.csv", *others, "processing-failed/2026/a", ".hive-staging_1/a", "~$q.csv"]:
        (tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "logs" / name).touch()
    assert [file.name for file in SourcePath(pattern, tmp_path).files()] == ["logs/q.csv"]
    assert len(SourcePath("logs/_temporary/**/*", tmp_path).files()) == 1


@pytest.mark.parametrize(
    ("content", "options", "settings"),
    [
        (
            joined(",", as_spark)([HEADER, *rows_of(VALUES)]),
            {"label": "click"},
            {"separator": ",", "quote": '"', "escape": "\\"},
        ),
        (
            joined("\x01")(ADS),
            {"label": "c2", "header": False},
            {"separator": "\x01", "null": ["\\N"]},
        ),
        (
            joined(",")(
                [
                    ["country", "price", "click"],
                    *[["NA", "None", "0"], ["NULL", "1.5", "1"], ["FR", "2", "0"]] * 9,
                ]
            ),
            {"label": "click"},
            {"separator": ",", "null": ["NULL", "None"]},
        ),
        ("1 |ad a\n-1 2 |ad b\n-1 |ad a\n" * 9, {"label": "click"}, {"weight": "importance_weight"}),
    ],
    ids=["Spark", "Hive", "null marks", "vw"],
)
def test_init_writes_what_it_found(tmp_path, content, options, settings):
    (tmp_path / "log").write_text(content)
    config = jobs.init(tmp_path / "log", config=tmp_path / "clickcross.yaml", **options).config
    source = {"path": str(tmp_path / "log"), **options, **settings}
    assert jobs.load_config(config).source.model_dump(exclude_defaults=True) == source


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"source": {"separator": ""}}, "one or more characters"),
        ({"source": {"quote": "<>"}}, "one ASCII character, or none"),
        ({"source": {"null": [None]}}, "put it in quotes"),
        ({"source": {"table": "db.clicks"}}, "either a path or a table, not both"),
        ({"source": {"path": "", "table": "db clicks"}}, "such as db.clicks"),
        ({"source": {"sql": "SELECT 1", "tables": {"ads": 5}}}, "a section of keys and values"),
        ({"arrival": {"marker": "a/b"}}, "with no folder"),
        ({"train": 5}, "a section of keys and values"),
        ({"crosses": {"x": {"of": ["ad"]}}}, "at least 2 items"),
    ],
)
def test_a_wrong_setting_is_explained_in_words(tmp_path, sections, cause):
    source = {"path": "logs", "label": "click", **sections.get("source", {})}
    config = {"features": {"ad": {"type": "id"}}, **sections, "source": source}
    (tmp_path / "clickcross.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=cause) as raised:
        jobs.load_config(tmp_path / "clickcross.yaml")
    assert not re.search(r"pattern|instance of|\^|[A-Z][a-z]+[A-Z]", str(raised.value).split(": ", 1)[1])
