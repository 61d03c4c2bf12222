"""Scoring files, tables and Python rows with a trained model."""

import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from pyspark.sql import Row
from support import Project, clickcross, logs_of

from clickcross import jobs
from clickcross.jobs import InputError, Scorer

pytestmark = pytest.mark.slow

ROWS = logs_of(3, 50).drop("clicked")


@pytest.fixture(scope="module")
def bundle(trained):
    return trained[1].path


@pytest.fixture(scope="module")
def expected(bundle):
    return Scorer(bundle).predict(ROWS)


def test_a_copied_bundle_scores_with_no_config_and_no_java(bundle, expected, tmp_path):
    shutil.copytree(bundle, tmp_path / "model")
    ROWS.write_csv(tmp_path / "in.csv")
    done = clickcross(
        "score", "in.csv", "--out", "out.csv", "--model", "model", cwd=tmp_path, env={"JAVA_HOME": "/nowhere"}
    )
    assert done.returncode == 0, done.stderr
    kept = [line.rpartition(",")[0] for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert kept == (tmp_path / "in.csv").read_text().splitlines()
    np.testing.assert_allclose(pl.read_csv(tmp_path / "out.csv")["p_click"], expected, rtol=1e-6)


def test_every_form_of_rows_scores_alike(bundle, expected):
    scorer = Scorer(bundle)
    upper_case = ROWS.select(reversed(ROWS.columns)).rename(str.upper)
    for rows in (
        ROWS.to_pandas(),
        ROWS.to_arrow(),
        ROWS.to_dicts(),
        ROWS.to_dict(as_series=False),
        upper_case,
    ):
        np.testing.assert_array_equal(scorer.predict(rows), expected)
    assert scorer.predict(ROWS.to_dicts()[:1]) == pytest.approx(expected[:1])
    assert len(scorer.predict([])) == 0
    assert len(set(expected)) > 40


def test_each_record_may_spell_the_names_in_its_own_way(bundle, expected):
    spellings = [
        lambda record: record,
        lambda record: {name.upper(): value for name, value in record.items()},
        lambda record: defaultdict(str, {name.title(): value for name, value in record.items()}),
        lambda record: Row(**{name.upper(): value for name, value in record.items()}),
    ]
    scorer = Scorer(bundle)
    records = [spellings[index % 4](record) for index, record in enumerate(ROWS.to_dicts())]
    np.testing.assert_array_equal(scorer.predict(records), expected)
    assert [scorer.predict([record])[0] for record in records[:4]] == pytest.approx(expected[:4])
    assert scorer.predict([records[0] | {"slot": "\ud83d"}]) == scorer.predict([records[0] | {"slot": "?"}])
    for bad, cause in [(None, "must map names"), (records[0] | {"slot": object()}, "must be text")]:
        with pytest.raises(InputError, match=cause):
            scorer.predict([records[0], bad])


def test_threads_may_share_a_scorer(bundle):
    scorer = Scorer(bundle)
    requests = [logs_of(3, rows).to_dicts() for rows in (1, 30, 3000) * 4]
    with ThreadPoolExecutor(4) as threads:
        for scores, records in zip(list(threads.map(scorer.predict, requests)), requests, strict=True):
            np.testing.assert_allclose(scores, scorer.predict(records), rtol=1e-6)


def test_a_row_with_every_value_missing_keeps_its_place(bundle, expected, tmp_path):
    pl.concat([ROWS.clear(1), ROWS]).write_csv(tmp_path / "in.csv")
    jobs.score(tmp_path / "in.csv", tmp_path / "out.csv", model=bundle)
    np.testing.assert_allclose(pl.read_csv(tmp_path / "out.csv")["p_click"][1:], expected, rtol=1e-6)


def test_parquet_keeps_its_types_and_gzip_is_written(trained, expected, tmp_path):
    ROWS.write_parquet(tmp_path / "in.parquet")
    for name in ("out.parquet", "out.tsv.gz"):
        assert jobs.score(tmp_path / "in.parquet", tmp_path / name, config=trained[0].config).rows == 50
    assert pl.read_parquet(tmp_path / "out.parquet").equals(ROWS.with_columns(p_click=expected))
    np.testing.assert_allclose(
        pl.read_csv(tmp_path / "out.tsv.gz", separator="\t")["p_click"], expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("text", "out", "cause"),
    [
        (ROWS.drop("slot").write_csv(), "out.csv", "no column 'slot'"),
        (ROWS.write_csv() + "short,row\n", "out.csv", "2 fields, not 9"),
        (ROWS.with_columns(price=pl.lit("5%")).write_csv(), "out.csv", "not numbers, such as '5%'"),
        (ROWS.with_columns(p_click=0).write_csv(), "out.csv", "'p_click' already"),
        (ROWS.write_csv(), "in.csv", "is the input"),
        (ROWS.write_csv(), "out.xlsx", "must end in"),
    ],
)
def test_a_refused_file_leaves_everything_as_it_was(bundle, tmp_path, text, out, cause):
    (tmp_path / "in.csv").write_text(text)
    (tmp_path / "out.csv").write_text("precious")
    with pytest.raises(InputError, match=cause):
        jobs.score(tmp_path / "in.csv", tmp_path / out, model=bundle)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "in.csv": text,
        "out.csv": "precious",
    }


def test_a_model_of_logs_without_a_header_scores_with_or_without_the_label(tmp_path):
    features = {"c1": {"type": "id"}, "c2": {"type": "id"}}
    project = Project(
        tmp_path, source={"path": "logs", "label": "c0", "header": False}, features=features, crosses={}
    )
    logs = logs_of(0, 6000).select(c0="clicked", c1="slot", c2="device")
    project.deliver("a.csv", logs.write_csv(include_header=False))
    expected = Scorer(jobs.run(project.config).path).predict(logs)

    def scored(rows, header):
        rows.write_csv(tmp_path / "in.csv", include_header=header)
        jobs.score(tmp_path / "in.csv", tmp_path / "out.csv", config=project.config)
        return pl.read_csv(tmp_path / "out.csv")["p_click"]

    for rows, header in [(logs, False), (logs.drop("c0"), False), (logs, True)]:
        np.testing.assert_allclose(scored(rows, header), expected, rtol=1e-6)
    with pytest.raises(InputError, match="not clear which are which"):
        scored(logs.drop("c2"), header=False)


def test_a_folder_or_a_glob_is_scored_into_a_delta_table(bundle, expected, tmp_path):
    project = Project(tmp_path)
    project.deliver("site=a/1.csv", ROWS[:20].rename({"ad_id": "Ad Id"}))
    project.deliver("site=b/2.parquet", ROWS[20:].select(reversed(ROWS.columns)))
    project.deliver("site=b/_SUCCESS", "")
    for rows, first in [("logs", 0), ("logs/*/*.parquet", 20), ("logs", 0)]:
        assert jobs.score(tmp_path / rows, tmp_path / "logs/scores", model=bundle).rows == 50 - first
        scored = pl.read_delta(str(tmp_path / "logs/scores"))
        np.testing.assert_allclose(scored["p_click"], expected[first:], rtol=1e-6)
    assert scored.select("site", "Ad Id").rows() == list(zip("a" * 20 + "b" * 30, ROWS["ad_id"], strict=True))

    ROWS.write_delta(tmp_path / "table")
    jobs.score(tmp_path / "table", tmp_path / "out.csv", model=bundle)
    np.testing.assert_allclose(pl.read_csv(tmp_path / "out.csv")["p_click"], expected, rtol=1e-6)
    for out, cause in [("table", "holds no scores"), ("logs", "is a folder")]:
        with pytest.raises(InputError, match=cause):
            jobs.score(tmp_path / "logs/site=a", tmp_path / out, model=bundle)


def test_raw_logs_are_scored_through_the_sql_step(tmp_path):
    source = {
        "path": "logs/a.csv",
        "label": "clicked",
        "tables": {"kinds": {"path": "logs/kinds.txt", "separator": "=>", "null": ["?"]}},
        "sql": "SELECT clicked, liked, slot, kind FROM logs LEFT JOIN kinds USING (device) WHERE age IS NOT NULL",
    }
    features = {"slot": {"type": "id"}, "kind": {"type": "id"}}
    # The rows to score lack the further label that the query selects.
    project = Project(tmp_path, source=source, features=features, crosses={}, labels=["liked"])
    project.deliver("a.csv", logs_of(0).with_columns(liked=pl.int_range(pl.len()) % 3 == 0))
    project.deliver("kinds.txt", "device=>kind\nphone=>small\ntablet=>?\n")
    model = jobs.run(project.config, promote=False).path
    assert set(project.table("events")["kind"]) == {"small", None}

    raw = ROWS.with_columns(age=pl.when(pl.int_range(50) % 7 > 0).then("age"))
    joined = raw.select("slot", kind=pl.when(device="phone").then(pl.lit("small")))
    expected = pl.Series(Scorer(model).predict(joined))

    def scored(rows, **options):
        rows.write_csv(tmp_path / "in.csv")
        result = jobs.score(tmp_path / "in.csv", tmp_path / "out.csv", model=model, **options)
        return result.filtered, pl.read_csv(result.out)

    filtered, out = scored(raw, config=project.config)
    assert (filtered, out.columns) == (raw["age"].null_count(), [*raw.columns, "p_click", "p_liked"])
    assert out["p_click"].to_list() == pytest.approx(expected.set(raw["age"].is_null(), None).to_list())
    assert scored(joined)[1]["p_click"].to_list() == pytest.approx(expected.to_list())
    with pytest.raises(InputError, match=r"lacks the column 'kind', which source\.sql makes.*-c"):
        scored(raw)
    for refused in (lambda: scored(raw, sql=False), lambda: Scorer(model).predict(raw)):
        with pytest.raises(InputError, match=r"no column 'kind'.*source\.sql makes"):
            refused()


def test_the_query_sees_the_types_that_it_was_trained_on_and_waits_for_no_clicks(tmp_path):
    source = {
        "path": "logs/{date}.parquet",
        "label": "clicked",
        "null": ["?"],
        "tables": {"clicks": {"path": "logs/clicks/{date}.csv", "days_after": 1}},
        "sql": "SELECT bid > floor AS wins, string(id) IN (SELECT id FROM clicks) AS clicked FROM logs",
    }
    project = Project(tmp_path, source=source, features={"wins": {"type": "id"}}, crosses={})
    number = pl.col("id")
    bid = pl.when(number % 10 > 0).then(number % 200)
    logs = pl.DataFrame({"id": range(2000)}).with_columns(bid=bid, floor=pl.lit(90))
    project.deliver("2026-03-02.parquet", logs)
    project.deliver("clicks/2026-03-02.csv", logs.filter(bid > 90, number % 3 > 0).select("id"))
    model = jobs.run(project.config, promote=False).path
    expected = Scorer(model).predict(logs.select(wins=pl.col("bid") > 90))
    logs.write_csv(tmp_path / "new.csv", null_value="?")
    jobs.score(tmp_path / "new.csv", out := tmp_path / "out.parquet", model=model, config=project.config)
    assert pl.read_parquet(out)["p_click"].to_list() == pytest.approx(expected.tolist())
    assert len(set(expected)) == 3

    # The label comes from the clicks of the rows' own date, and no other date's may stand in.
    evaluation = jobs.evaluate(tmp_path / "logs/2026-03-02.parquet", model=model, config=project.config)
    assert (evaluation.rows, evaluation.clicks) == (2000, len(logs.filter(bid > 90, number % 3 > 0)))
    logs.write_parquet(later := tmp_path / "2026-03-09.parquet")
    with pytest.raises(InputError, match="'clicks' has no file for 2026-03-09"):
        jobs.evaluate(later, model=model, config=project.config)
