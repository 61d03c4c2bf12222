"""Large text files that tasks share, held against the same files read whole."""

import json
import random

import polars as pl
import pytest
from support import CONFIG, Project, day, logs_of

from clickcross import jobs
from clickcross.common.errors import InputError
from clickcross.etl.ingest.deliveries import Deliveries
from clickcross.etl.ingest.load import due_files
from clickcross.etl.readers import compression, open_log, splitting, text
from clickcross.etl.readers.splitting import TextSplit
from clickcross.features.source import Source

PLAIN = ["a", "bé", "\u0a05\u0100", "😀", "12", "", "x y"]
SPECIAL = ["one\ntwo", 'say "hi"', "a,b", "end\n", "\nstart", "a\r\nb\r\nc", "C:\\logs", "tab\there"]


def cut_into(patch, part_bytes):
    """Scales the sizes down: a part is two blocks of two chunks."""
    chunk_bytes = part_bytes // 16 * 4
    patch.setattr(compression, "CHUNK_BYTES", chunk_bytes)
    patch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    patch.setattr(text, "BLOCK_BYTES", 2 * chunk_bytes)
    patch.setattr(due_files, "DRIVER_BYTES", 0)
    patch.setattr(splitting, "MIN_FILE_BYTES", 0)
    patch.setattr(splitting, "MIN_PART_BYTES", 4 * chunk_bytes)
    patch.setattr(splitting, "MAX_PART_BYTES", 4 * chunk_bytes)


def delimited_lines(rng):
    separator = rng.choice([",", "\t", "::"])
    style = rng.choice(["plain", "doubled", "backslash"] if separator == "," else ["plain"])
    # A file may show its quotes only far from its start.
    first_special = rng.choice([0, 40])

    def value(row):
        if style == "plain" or row < first_special or rng.random() < 0.6:
            return rng.choice(PLAIN)
        special = rng.choice(SPECIAL)
        if style == "backslash":
            return '"' + special.replace("\\", "\\\\").replace('"', '\\"') + '"'
        return '"' + special.replace('"', '""') + '"'

    header = separator.join(["label", "left", "right"])
    oddities = ["", header, separator * 2, "junk"]
    rows = [
        rng.choice(oddities) if rng.random() < 0.1 else separator.join([str(row % 2), value(row), value(row)])
        for row in range(80)
    ]
    return [*rng.choice([[], ["A title", ""]]), header, *rows]


def json_lines(rng):
    records = [{"label": row % 2, f"key{row // 30}": rng.choice([*PLAIN, *SPECIAL, 7])} for row in range(80)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    return [line[: -3 if row % 11 == 10 else None] for row, line in enumerate(lines)]


def libffm_lines(rng):
    return ["junk" if row % 13 == 12 else f"{row % 2} {row // 30}:{rng.randrange(9)}:1" for row in range(80)]


def read(log, parts):
    rows, rejects = [], []
    for part in parts:
        for batch, numbers in log.numbered(lambda *reject: rejects.append(reject), part):
            rows += zip(numbers.tolist(), batch.to_pylist(), strict=True)
    return log.schema, log.typed, rows, rejects


@pytest.mark.parametrize("seed", range(32))
def test_the_parts_give_the_rows_numbers_and_rejects_of_the_whole_file(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    lines = ([json_lines, libffm_lines] + [delimited_lines] * 6)[seed % 8](rng)
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
    line_break = rng.choice(["\n", "\r\n"])
    path = tmp_path / "log"
    path.write_bytes((line_break.join(lines) + rng.choice([line_break, ""])).encode(encoding))
    source = Source(path="log", label="label", encoding=encoding.removesuffix("-sig"))
    cut_into(monkeypatch, rng.randrange(150, 400))

    split = TextSplit.of(path, path.stat().st_size, source, ["label", "left"])
    TextSplit.scan_all([split], lambda work, items: list(map(work, items)))
    log, parts = split.result()
    assert len(parts) > 1
    assert read(log, parts) == read(open_log(path, source, ["label", "left"]), [None])


def ingested(project):
    record = Deliveries.of(jobs.load_config(project.config).open_warehouse().events.snapshot())
    files = {
        name: (delivery.model_dump(exclude={"keys", "rejects", "modified_ns"}), delivery.keyed_rows)
        for name, delivery in record.files.items()
    }
    rejects = sorted(project.table("rejects").rows())
    return files, project.table("events").sort("_file", "_row").rows(), rejects


def test_a_split_file_is_accounted_deduplicated_and_recognised_as_a_whole_one(tmp_path, without_jvm):
    rows = logs_of(0, 600).with_row_index("id")
    # All the bad rows lie in one part, where they are far over the limit.
    content = rows.write_csv() + "junk\n" * 5 + rows[:20].write_csv(include_header=False)
    projects = [Project(tmp_path / name, source=CONFIG["source"] | {"unique": "id"}) for name in "ab"]
    for project in projects:
        (project.folder / "logs/one.csv").write_text(content)
    whole, split = projects
    jobs.ingest(whole.config)
    with pytest.MonkeyPatch.context() as patch:
        cut_into(patch, len(content) // 5)
        result = jobs.ingest(split.config)
        assert (result.rows, result.rejected, result.duplicates) == (600, 5, 20)
        assert len(list(split.warehouse.glob("events/_keys/*"))) == 5
        assert ingested(split) == ingested(whole)
        (whole.folder / "logs/one.csv").rename(whole.folder / "logs/renamed.csv")
        jobs.ingest(whole.config)
    assert whole.table("events")["_file"].value_counts().rows() == [("logs/renamed.csv", 600)]


def test_every_part_reads_times_as_the_start_of_the_file_shows(project, without_jvm, monkeypatch):
    rows = logs_of(0, 300)
    times = ["28/02/2024 10:00"] * 10 + ["01/03/2024 10:00"] * 290
    content = rows.with_columns(time=pl.Series(times))
    (project.folder / "logs/one.csv").write_text(content.write_csv())
    cut_into(monkeypatch, 3000)
    assert jobs.ingest(project.config).days == ["2024-02-28", "2024-03-01"]


@pytest.mark.parametrize(("damage", "message"), [("junk\n" * 30, "30 of the 630"), ('"open\n', "not closed")])
def test_a_faulty_file_fails_as_it_does_whole(project, without_jvm, monkeypatch, damage, message):
    rows = logs_of(0, 600)
    content = rows[:400].write_csv() + damage + rows[400:].write_csv(include_header=False)
    (project.folder / f"logs/{day(0)}.csv").write_text(content)
    cut_into(monkeypatch, len(content) // 5)
    with pytest.raises(InputError, match=message):
        jobs.ingest(project.config)


def test_labels_of_zero_in_one_part_and_minus_one_in_another_are_refused(project, without_jvm, monkeypatch):
    labels = [1] * 150 + [0] * 50 + [1] * 300 + [-1] * 100
    content = logs_of(0, 600).with_columns(pl.Series(CONFIG["source"]["label"], labels)).write_csv()
    (project.folder / f"logs/{day(0)}.csv").write_text(content)
    cut_into(monkeypatch, len(content) // 5)
    with pytest.raises(InputError, match="both -1 and 0"):
        jobs.ingest(project.config)
