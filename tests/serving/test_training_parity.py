"""A row gets the ids that the `features` table has for it, in any batch and in any form."""

import io
import json
import logging
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import Project, fitted, raw_of

from clickcross import jobs
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.stacks import MAX_STACKED_ROWS
from clickcross.features.parsing.python_values import ListColumns
from clickcross.jobs import InputError, Scorer
from clickcross.serving.typed_ids import TypedIds

pytestmark = pytest.mark.slow

START, ROWS = datetime(2026, 3, 2, tzinfo=UTC), 1200
# For each column, its values. A value is its spellings as text, and then as a caller's types.
VALUES = {
    "user_id": [
        (["7", " 7", "7.0", "\uff17"], [7, 7.0, np.int32(7), Decimal(7)]),
        (["1234", "1,234"], [1234, np.float32(1234)]),
        (["10000000000", "1.0E10"], [1e10, 10**10]),
        ([str(2**70)], [2**70]),
        (["u1"], []),
    ],
    "city": [(["Paris", "PARIS", "\uff30aris"], []), (["Straße", "STRASSE"], []), (["東京"], [])],
    "is_app": [(["t", "True", "1", "yes"], [True, 1, np.True_]), (["f", "FALSE", "0"], [False, 0.0])],
    "price": [
        (["1234", "1,234", "$1,234.00", "\uff11234", "1.234e3"], [1234, 1234.0, Decimal("1234.00")]),
        (["1.234", " 1.234"], [1.234, Decimal("1.234")]),
        (["-0.5", "(0.5)"], [-0.5, np.float32(-0.5)]),
    ],
    "preis": [
        (["1.234", "1234", "1.234,0"], [1234, 1234.0]),
        (["1,234"], [1.234, Decimal("1.234")]),
        (["0,5"], [0.5]),
    ],
    "tags": [
        (["a^b", '["a", "b"]', "{a,b}", "[a, b]", "a^\\N^b"], [["a", "b"], ("a", "b"), np.array(["a", "b"])]),
        (["7", "[7]"], [[7], [7.0], 7]),
    ],
    "code": [(["007"], []), (["12"], [12]), (["1.50"], []), (["t"], [])],
}
MISSING = (["", "\\N"], [None, float("nan")])
FEATURES = {
    "user_id": {"type": "id"},
    "city": {"type": "id", "fold": True},
    "is_app": {"type": "id", "boolean": True},
    "price": {"type": "bucket", "decimal": "."},
    "preis": {"type": "number", "decimal": ","},
    "tags": {"type": "id", "separator": "^"},
    "code": {"type": "id"},
    "hour": {"type": "time", "part": "hour"},
}
CROSSES = {"x": {"of": ["user_id", "price", "is_app"]}, "y": {"of": ["city", "tags", "hour"]}}


def moment_of(row):
    moment = START + timedelta(minutes=row)
    texts = [
        moment.isoformat(),
        f"{moment:%Y-%m-%d %H:%M}",
        f"{moment.timestamp():.0f}",
        f"{moment:%d %b %Y %H:%M}",
    ]
    return texts, [moment, moment.replace(tzinfo=None), pd.Timestamp(moment), int(moment.timestamp() * 1000)]


def drawn_rows():
    rng = random.Random(0)
    return [
        {name: rng.choice([*values, MISSING]) for name, values in VALUES.items()} | {"time": moment_of(row)}
        for row in range(ROWS)
    ]


DRAWN = drawn_rows()


def spelled(rows, rng, typed=False):
    return [
        {name: rng.choice(texts + others * typed) for name, (texts, others) in DRAWN[row].items()}
        for row in rows
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The scorer, and the pipeline's own ids for each row."""
    source = {"path": "logs", "label": "clicked", "time": "time", "null": ["\\N"]}
    project = Project(tmp_path_factory.mktemp("alike"), source=source, features=FEATURES, crosses=CROSSES)
    rng = random.Random(1)
    logs = pl.DataFrame(spelled(range(ROWS), rng)).with_columns(
        time=pl.Series([row["time"][0][0] for row in DRAWN]),
        clicked=pl.Series([rng.random() < 0.3 for _ in DRAWN]),
    )
    project.deliver("a.csv", logs)
    scorer = Scorer(jobs.run(project.config, promote=False).path)
    return scorer, project.table("features").select(*FEATURES, *CROSSES).to_dicts()


def columns_of(records):
    return {name: [record[name] for record in records] for name in records[0]}


def without_nulls(records):
    return [{name: value for name, value in record.items() if value not in ("", "\\N")} for record in records]


# Whether the values may be typed, and what a caller makes of the records.
FORMS = {
    "records": (True, list),
    "columns": (True, columns_of),
    "pandas": (True, lambda records: pd.DataFrame(records, dtype=object)),
    "text records": (False, list),
    "absent keys": (False, without_nulls),
    "other names": (
        False,
        lambda records: pl.DataFrame(records).rename({"user_id": "User Id", "is_app": "isApp"}),
    ),
    "Arrow": (False, pa.Table.from_pylist),
    "categories": (False, lambda records: pd.DataFrame(records).astype("category")),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_batch_in_any_form_gets_the_ids_of_the_features_table(model, form):
    (scorer, features), (typed, make), rng = model, FORMS[form], random.Random(form)
    for size in [*[1] * 25, *[2, 3] * 6, 50, 200, MAX_STACKED_ROWS + 1]:
        rows = rng.choices(range(ROWS), k=size)
        records = spelled(rows, rng, typed)
        assert scorer.encode(make(records)).to_pylist() == [features[row] for row in rows], records[:3]


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.parquet"])
def test_a_file_scores_as_its_rows_do_alone(model, tmp_path, name):
    scorer, records = model[0], spelled(range(40), random.Random(name))
    if name.endswith("jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, without_nulls(records))))
    else:
        getattr(pl.DataFrame(records), f"write_{name[3:]}")(tmp_path / name)
    jobs.score(tmp_path / name, tmp_path / "out.parquet", model=scorer.folder)
    alone = [scorer.predict([record])[0] for record in records]
    np.testing.assert_allclose(pl.read_parquet(tmp_path / "out.parquet")["p_click"], alone, rtol=1e-5)


@pytest.mark.parametrize("size", [1, 50, 200])
def test_a_bad_number_or_an_absent_key_is_missing_in_a_batch_of_any_size(model, size, caplog, tmp_path):
    scorer, (first, *others) = Scorer(model[0].folder), spelled(range(size), random.Random(0))
    expected = scorer.predict([first | {"price": None, "city": None}])[0]
    odd = {name: value for name, value in first.items() if name != "city"} | {"price": "free"}
    with caplog.at_level(logging.WARNING, "clickcross"):
        assert [scorer.predict([odd, *others])[0] for _ in range(2)] == pytest.approx([expected] * 2)
    assert caplog.text.count("such as 'free'") == 1
    assert caplog.text.count("have no 'city'") == (size == 1)

    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [odd, *others])))
    scored = jobs.score(tmp_path / "in.jsonl", tmp_path / "out.parquet", model=scorer.folder)
    assert scored.unreadable == {"price": 1}
    assert pl.read_parquet(scored.out)["p_click"][0] == pytest.approx(expected)


@pytest.mark.parametrize(("text", "typed"), [("007", 7), ("007", 7.0), ("1.50", 1.5), ("t", True)])
def test_an_id_that_lost_its_spelling_is_refused(model, text, typed):
    scorer, (record,) = model[0], spelled([0], random.Random(0))
    records = [record | {"code": typed}]
    for rows in (records, [record, *records], pd.DataFrame(records), pl.DataFrame(records)):
        with pytest.raises(InputError, match=f"'code' came as .* may have been '{text}'"):
            scorer.predict(rows)


def test_pandas_spoils_an_id_unless_it_reads_text(model):
    scorer, features = model
    rows = [index for index, row in enumerate(DRAWN) if row["code"][0] == ["007"]][:9]
    text = pl.DataFrame(spelled(rows, random.Random(0))).write_csv()
    with pytest.raises(InputError, match="dtype=str"):
        scorer.encode(pd.read_csv(io.StringIO(text)))
    assert scorer.encode(pd.read_csv(io.StringIO(text), dtype=str)).to_pylist() == [
        features[row] for row in rows
    ]


def test_a_time_that_is_spelled_otherwise_is_named_and_two_spellings_get_a_warning():
    columns = {"since": ["2026-01-01", "2026-01-02 10:00:00", "never"], "version": ["1.1", "1.10", "2"]}
    encoding, warned = (
        fitted({"features": {name: {"type": "id", "min_count": 1} for name in columns}}, columns),
        [],
    )
    typed_ids = TypedIds(encoding, lambda column, problem: warned.append((column, "'1.10'" in problem)))
    for moment in (pd.Timestamp("2026-01-01"), datetime(2026, 1, 2, 10)):
        columns = {"since": [moment], "version": ["2"]}
        for raw in (
            RawRows(ListColumns(columns)),
            raw_of({name: pd.Series(values) for name, values in columns.items()}),
        ):
            with pytest.raises(InputError, match="'since' came as times"):
                typed_ids.require_faithful(raw)
    typed_ids.require_faithful(raw_of({"since": [date(2026, 1, 1)], "version": [2.0]}))
    assert warned == []
    typed_ids.require_faithful(raw_of({"since": ["never"], "version": [1.1]}))
    assert warned == [("version", True)]


def test_one_row_of_a_data_frame_must_be_in_a_list(model):
    row = pd.DataFrame(spelled([0], random.Random(0))).iloc[0]
    assert len(model[0].predict([row])) == 1
    with pytest.raises(InputError, match="single record in a list"):
        model[0].predict(row)


def test_a_mixed_column_is_checked_value_by_value(model, tmp_path):
    scorer, (record,) = model[0], spelled([0], random.Random(0))
    sound, lossy = ([record | {"code": code} for code in codes] for codes in (["007", 12], ["x", 7]))
    for name, records in (("sound", sound), ("lossy", lossy)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    out = jobs.score(tmp_path / "sound.jsonl", tmp_path / "out.parquet", model=scorer.folder).out
    np.testing.assert_allclose(
        pl.read_parquet(out)["p_click"], scorer.predict(pd.DataFrame(sound)), rtol=1e-5
    )
    with pytest.raises(InputError, match="may have been '007'"):
        jobs.score(tmp_path / "lossy.jsonl", tmp_path / "out.parquet", model=scorer.folder)
    with pytest.raises(InputError, match="may have been '007'"):
        scorer.predict(pd.DataFrame(lossy))


def test_json_lines_may_spell_a_key_in_several_ways(model, tmp_path):
    scorer, (record,) = model[0], spelled([0], random.Random(0))
    record |= {"user_id": "u1"}
    records = [
        {key.replace("user_id", spelling): value for key, value in record.items()}
        for spelling in ("user_id", "userId", "User Id")
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(row | {"a_b": 1, "ab": 2}) for row in records))
    scored = pl.read_parquet(
        jobs.score(tmp_path / "in.jsonl", tmp_path / "out.parquet", model=scorer.folder).out
    )
    assert scored.select("user_id", "a_b", "ab").rows() == [("u1", "1", "2")] * 3
    np.testing.assert_allclose(scored["p_click"], scorer.predict(records), rtol=1e-5)


def test_polars_may_hold_ids_of_128_bits_but_not_be_lazy(model):
    scorer, (record,) = model[0], spelled([0], random.Random(0))
    frame = pl.DataFrame([record]).with_columns(user_id=pl.lit(2**70, pl.Int128))
    assert scorer.encode(frame) == scorer.encode([record | {"user_id": str(2**70)}])
    with pytest.raises(InputError, match="Collect it first"):
        scorer.predict(frame.lazy())
