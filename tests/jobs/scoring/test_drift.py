"""`drift`, and what `score` and `evaluate` say of drift."""

import json

import polars as pl
import pytest
from support import logs_of, released_project

from clickcross import jobs

ROWS = logs_of(5, 1000)
MISSPELLED = ROWS.with_columns(category="cat-" + pl.col("category"))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return released_project(tmp_path_factory.mktemp("stored"), "format-4")


def test_it_prints_its_result_and_exits_with_3_past_the_threshold(stored, cli):
    ROWS.drop("clicked").write_csv("healthy.csv")
    MISSPELLED.drop("clicked").write_ndjson("broken.jsonl")
    healthy = cli("drift", "healthy.csv", "-c", stored.config)
    assert (healthy.exit_code, healthy.stderr) == (0, "") and "Flagged 0 features" in healthy.stdout
    broken = cli("drift", "broken.jsonl", "-c", stored.config)
    assert broken.exit_code == 3 and "such as 'cat-" in broken.stdout
    assert broken.stdout.splitlines()[1].split() == ["category", "100.0%", *["0.0%"] * 3, "1.00", "flagged"]
    as_json = cli("drift", "broken.jsonl", "--model", stored.folder / "export", "--json")
    result = json.loads(as_json.stdout)
    assert (as_json.exit_code, result["rows"], result["history_days_behind"]) == (3, 1000, 0)
    assert [name for name, feature in result["features"].items() if feature["flagged"]] == ["category"]


def test_the_threshold_is_an_option(stored, cli):
    pl.concat([MISSPELLED[:400], ROWS[400:]]).write_parquet("in.parquet")
    command = ["drift", "in.parquet", "-c", stored.config]
    assert [cli(*command, *option).exit_code for option in ([], ["--threshold", 0.2])] == [0, 3]
    assert "between 0 and 1" in cli(*command, "--threshold", 50).stderr


def test_texts_for_numbers_are_reported_and_no_rows_are_refused(stored, tmp_path):
    ROWS.with_columns(price=pl.lit("free")).write_csv(path := tmp_path / "in.csv")
    result = jobs.drift(path, config=stored.config)
    assert result.flagged == ["price", "amount"] and result.features["price"].live["unreadable"] == 1
    ROWS[:0].write_csv(path)
    with pytest.raises(jobs.InputError, match="no rows"):
        jobs.drift(path, config=stored.config)


@pytest.mark.parametrize("folder", ["warehouse/models/champion", "export"])
def test_score_and_evaluate_warn_once_and_score_reports_what_drift_does(stored, cli, folder):
    MISSPELLED.write_csv("in.csv")
    model = stored.folder / folder
    scored = cli("score", "in.csv", "--out", "out.csv", "--model", model, "--json")
    compared = json.loads(cli("drift", "in.csv", "--model", model, "--json").stdout)
    assert json.loads(scored.stdout)["drift"].items() <= compared.items()
    for result in (scored, cli("evaluate", "in.csv", "--model", model)):
        assert result.exit_code == 0 and result.stderr.count("warning: category is unseen in 100%") == 1


def test_history_is_judged_by_the_times_in_the_file(stored, cli):
    for number, is_stale in ((6, False), (8, True)):
        logs_of(number, 100).write_csv("in.csv")
        result = cli("drift", "in.csv", "-c", stored.config, "--json")
        assert (result.exit_code, json.loads(result.stdout)["history_days_behind"]) == (0, number - 5)
        assert ("3 days behind" in result.stderr) == is_stale


def test_a_bundle_of_format_3_reports_the_live_shares(tmp_path):
    ROWS.with_columns(age=None).write_parquet(path := tmp_path / "in.parquet")
    age = jobs.drift(path, config=released_project(tmp_path, "format-3").config).features["age"]
    assert (age.live, age.expected, age.flagged) == ({"unseen": 0, "missing": 1}, {}, False)


@pytest.mark.slow
def test_the_expected_unseen_share_is_that_of_a_day_that_the_vocabulary_has_not_seen(trained, tmp_path):
    earlier = pl.concat([logs_of(0), logs_of(1)])["user_id"].value_counts().filter(pl.col("count") >= 3)
    logs_of(3).write_csv(path := tmp_path / "in.csv")
    result = jobs.drift(path, config=trained[0].config)
    unseen = 1 - logs_of(2)["user_id"].is_in(earlier["user_id"].implode()).mean()
    assert result.features["user_id"].expected["unseen"] == pytest.approx(unseen) and not result.flagged
