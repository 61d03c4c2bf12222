"""The data files that an ingest task writes, which keep texts dictionary-encoded on their way."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.etl.ingest.load import event_parser
from clickcross.etl.ingest.load.fragments import Fragment
from clickcross.etl.ingest.load.task import IngestTask
from clickcross.etl.readers import columnar, open_log
from clickcross.etl.storage.forgotten import NOTHING
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.parsing.values import as_text
from clickcross.features.source import Source

ROWS = 6000


def ingest_in_process(path, folder):
    source = Source(path="logs", label="label", time="time", max_reject_share=0.5)
    log = open_log(path, source, [])
    warehouse = Warehouse(folder)
    columns = pa.schema([(name, pa.string()) for name in log.columns])
    task = IngestTask(source, columns, warehouse.events, warehouse.rejects, folder, NOTHING, date.min)
    output = task([Fragment("log", log, None, 0, None)])
    return output.fragments[0].stats, [warehouse.events.path / file.path for file in output.files]


def test_a_file_holds_the_texts_of_its_own_rows_alone_however_the_log_was_encoded(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "BATCH_ROWS", 1000)
    monkeypatch.setattr(event_parser, "MIN_ENCODED_TEXTS", 2000)
    monkeypatch.setattr(event_parser, "MIN_ENCODED_NUMBERS", 2000)
    rng = np.random.default_rng(0)
    numbers = np.arange(ROWS)
    rows = pa.table(
        {
            "label": np.where(numbers % 7, numbers % 2, 5),
            "time": 1_700_000_000 + numbers * 30,
            "request": [f"r{number}" for number in numbers],
            "site": [f"site {number // 500}.0" if number % 7 else "rejected" for number in numbers],
            "count": pa.array(rng.integers(0, 9, ROWS), mask=rng.random(ROWS) < 0.3),
            "price": pa.array(rng.choice([0.0, -0.0, 1.5, np.nan], ROWS)).dictionary_encode(),
        }
    )
    pq.write_table(rows, tmp_path / "encoded", row_group_size=5000)
    texts = pa.table([as_text(column.combine_chunks()) for column in rows.columns], rows.column_names)
    pq.write_table(texts, tmp_path / "plain", use_dictionary=False, row_group_size=300)

    stats, files = ingest_in_process(tmp_path / "encoded", tmp_path / "one")
    plain_stats, _ = ingest_in_process(tmp_path / "plain", tmp_path / "two")
    unnamed = {"keys", "rejects"}
    assert stats.model_dump(exclude=unnamed) == plain_stats.model_dump(exclude=unnamed)
    stored = pq.read_table(files, partitioning=None).sort_by("_row")
    assert stored.select(rows.column_names).equals(texts.filter(numbers % 7 > 0))
    assert len(files) == 4
    for file in files:
        for site in pq.ParquetFile(file, read_dictionary=["site"]).read()["site"].chunks:
            assert set(site.dictionary.tolist()) == set(site.tolist())
