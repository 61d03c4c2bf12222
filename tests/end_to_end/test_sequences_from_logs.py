"""Sequences from the logs, with both kinds of lag: from a first run to a warm start, the scorer, `gc` and `forget`."""

from datetime import timedelta

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from support import Project, day, logs_of

from clickcross import jobs
from clickcross.jobs import InputError, Scorer

pytestmark = pytest.mark.slow

ROWS = 1200
SECTIONS = {
    "features": {
        **{name: {"type": "id"} for name in ("ad_id", "user_id", "age", "category", "slot")},
        "clicks": {"type": "sequence", "of": "ad_id", "by": "age", "last": 4, "days": 2},
        "click_categories": {"type": "sequence", "of": "category", "beside": "clicks"},
        "shown": {"type": "sequence", "of": "ad_id", "by": "user_id", "events": "impressions", "lag": "10m"},
        "knows": {"type": "number", "inner": ["category", "click_categories"]},
        "again": {"type": "id", "hadamard": ["ad_id", "shown"]},
    },
    "crosses": {"slot_x_shown": {"of": ["slot", "shown"], "buckets": 256}},
    "auto": {"crosses": 1, "counts": 1},
    "model": {"name": "wide_deep", "hidden": [8], "embedding_dim": 4},
    "retrain": {"mode": "warm"},
    "retention": "0s",
}
SECRET = "secret-ad"


def rows_of(number):
    """The first day alone has an ad that the most frequent user clicks late in the day."""
    rows = logs_of(number, ROWS).with_columns(pl.col("ad_id").cast(str)).sort("time")
    is_secret = (pl.int_range(ROWS) >= ROWS - 9) & (number == 0)
    return rows.with_columns(
        ad_id=pl.when(is_secret).then(pl.lit(SECRET)).otherwise("ad_id"),
        user_id=pl.when(is_secret).then(pl.lit("u0")).otherwise("user_id"),
        clicked=pl.when(is_secret).then(1).otherwise("clicked"),
    )


def as_passed(number):
    """A day's rows, each with all that its user is shown on that day and the one before."""
    newest = pl.concat([rows_of(number - 1), rows_of(number)]).group_by("user_id")
    return rows_of(number).join(
        newest.agg(shown="ad_id", shown_time="time"), "user_id", maintain_order="left"
    )


def files_with_the_secret(warehouse):
    files = warehouse.rglob("*.parquet")
    return {path for path in files if SECRET in str(pq.ParquetFile(path).read().to_pydict())}


def test_from_a_first_run_to_forget(tmp_path):
    project = Project(tmp_path, **SECTIONS)
    for number in range(3):
        project.deliver(f"{day(number)}.parquet", rows_of(number))
    first = jobs.run(project.config)
    scorer = Scorer(first.path)
    assert scorer.encoding.vocabularies["clicks"] == scorer.encoding.vocabularies["ad_id"]
    with pytest.raises(InputError, match="would be scored with its own outcome"):
        scorer.predict(as_passed(2))
    with pytest.raises(InputError, match="'shown' has a short lag"):
        scorer.predict(rows_of(3))
    served = pl.DataFrame(scorer.encode(as_passed(3)))
    record = as_passed(3).filter(user_id="u0").to_dicts()[-1]
    candidates = [{"ad_id": ad, "category": record["category"]} for ad in ("1", "2", SECRET)]
    np.testing.assert_allclose(
        scorer.rank(record, candidates), scorer.predict([record | ad for ad in candidates]), rtol=1e-5
    )

    jobs.gc(project.config)
    kept = {path: path.stat().st_mtime_ns for path in (project.warehouse / "_history").glob("sequence-*")}
    assert len(kept) == 4 + 3
    project.deliver(f"{day(3)}.parquet", rows_of(3))
    jobs.backfill(project.config, first=day(3), last=day(3))
    assert served.equals(project.table("features").tail(ROWS).select(served.columns))
    assert served["knows"].n_unique() > 2
    assert served["shown"].list.len().max() == 50

    assert jobs.run(project.config).mode == "warm"
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    champion = Scorer(project.warehouse / "models/champion")
    assert str(champion.served_history.day - timedelta(1)) == day(3)

    assert len(jobs.show_cross("slot,knows", project.config).cells)

    holders = {
        path.relative_to(project.warehouse).parts[0] for path in files_with_the_secret(project.warehouse)
    }
    assert holders >= {"_history", "models", "cross_stats"}
    jobs.forget(project.config, column="ad_id", values=SECRET)
    assert not files_with_the_secret(project.warehouse)
    assert len(Scorer(project.warehouse / "models/champion").predict(as_passed(4))) == ROWS


def test_a_day_that_is_checked_again_has_its_own_items(tmp_path):
    def visits(number, rows):
        """Each day has new users, who click what they have just seen."""
        rng = np.random.default_rng(number)
        users = rng.integers(rows // 10, size=rows) + number * 10_000
        logs = logs_of(number, rows).select("time").sort("time")
        logs = logs.with_columns(user_id=users, ad_id=rng.integers(4, size=rows))
        is_repeat = (pl.col("ad_id") == pl.col("ad_id").shift().over("user_id")).fill_null(False)
        return logs.with_columns(clicked=pl.lit(rng.random(rows)) < 0.1 + 0.5 * is_repeat)

    shown = {
        "type": "sequence",
        "of": "ad_id",
        "by": "user_id",
        "events": "impressions",
        "lag": "0s",
        "last": 1,
    }
    features = {
        **{name: {"type": "id"} for name in ("ad_id", "user_id")},
        "shown": shown,
        "again": {"type": "bucket", "inner": ["ad_id", "shown"], "boundaries": [1]},
    }
    project = Project(tmp_path, features=features, crosses={}, checks={"min_history": 1})
    project.deliver("first.parquet", visits(0, 6000))
    assert jobs.run(project.config).metrics["auc"] > 0.7
    project.deliver("second.parquet", visits(1, 1500))
    jobs.ingest(project.config)
    with pytest.raises(jobs.NeedsAttention, match="1,500 rows, against a usual 6,000"):
        jobs.features(project.config)
    lenient = jobs.load_config(project.config, ["checks.max_volume_ratio=10"])
    assert not jobs.features(lenient).left_out
