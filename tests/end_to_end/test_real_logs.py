"""From `init`'s config to the AUC on rows that training never saw."""

import gzip
import json
import shutil
from datetime import date, timedelta
from itertools import combinations

import polars as pl
import pytest
from deltalake import DeltaTable
from sklearn.metrics import log_loss, roc_auc_score
from support import CHECKOUT

from clickcross import jobs

pytestmark = pytest.mark.slow

# 2022-05-08 begins in Asia/Shanghai.
TEST_DAY_MILLIS = 1651939200000
BREAKS = [
    ("user_id", lambda ids: "u" + ids),
    ("video_id", lambda ids: "v" + ids),
    ("register_days", lambda days: pl.lit(None, str)),
    ("duration_ms", lambda millis: millis.cast(float) / 1000),
]
WAYS = ("by time", "by user", "file")


def flags_of(bundle, rows, user, folder):
    """For each way of sending the rows, the features that were flagged at any point."""
    flags = {}
    for way, ordered in (("by time", rows), ("by user", rows.sort(user))):
        preparer = jobs.Preparer(bundle)
        for call in ordered.select(preparer.columns).iter_slices(200):
            preparer.encode(call)
            flags.setdefault(way, set()).update(preparer.monitor.report().flagged)
    rows.write_parquet(folder / "rows.parquet")
    flags["file"] = set(jobs.drift(folder / "rows.parquet", model=bundle).flagged)
    return {way: names for way, names in flags.items() if names}


def auc_on_test_rows(cli, label, *options):
    for arguments in (
        ["init", "train.gz", "--label", label, *options],
        ["run"],
        ["score", "test.txt", "--out", "p.csv"],
    ):
        result = cli(*arguments)
        assert result.exit_code == 0, result.stderr
    scored = pl.read_csv("p.csv", columns=[label, "p_click"])
    auc = roc_auc_score(scored[label], scored["p_click"])
    print(f"AUC {auc:.4f}, logloss {log_loss(scored[label], scored['p_click']):.4f}")
    return len(scored), auc


def test_kuairand(real_logs, cli, tmp_path):
    logs = pl.read_csv(real_logs / "kuairand/joined.csv.gz", infer_schema=False)
    is_test = logs["time_ms"].cast(pl.Int64) >= TEST_DAY_MILLIS
    (tmp_path / "train.gz").write_bytes(gzip.compress(logs.filter(~is_test).write_csv().encode(), 1))
    logs.filter(is_test).write_csv(tmp_path / "test.txt")
    rows, auc = auc_on_test_rows(cli, "is_click", "--time", "time_ms", "--timezone", "Asia/Shanghai")
    assert rows == 15_581 and auc >= 0.741


def test_frappe(real_logs, cli, tmp_path):
    shutil.copy(real_logs / "frappe/train.csv.gz", tmp_path / "train.gz")
    (tmp_path / "test.txt").write_bytes(gzip.decompress((real_logs / "frappe/test.csv.gz").read_bytes()))
    rows, auc = auc_on_test_rows(cli, "label")
    assert rows == 28_860 and auc >= 0.969


def test_criteo(real_logs, cli, tmp_path):
    lines = gzip.decompress((real_logs / "criteo/criteo_all.tsv.gz").read_bytes()).splitlines(keepends=True)
    (tmp_path / "train.gz").write_bytes(gzip.compress(b"".join(lines[:55_000]), 1))
    (tmp_path / "test.txt").write_bytes(b"".join(lines[55_000:]))
    rows, auc = auc_on_test_rows(cli, "c0", "--no-header")
    assert rows == 14_481 and auc >= 0.765


def test_init_leaves_out_kuairands_outcomes(real_logs, cli):
    result = cli(
        "init", real_logs / "kuairand/log.csv.gz", "--label", "is_click", "--time", "time_ms", "--json"
    )
    decided = json.loads(result.stdout)
    assert {"long_view", "play_time_ms"} <= decided["left_out"].keys()
    assert [decided["features"][name]["type"] for name in ("user_id", "video_id", "tab", "duration_ms")] == [
        *["id"] * 3,
        "bucket",
    ]


def test_the_examples_run(real_logs, tmp_path):
    """KuaiRand's from its three files, which must join as the publisher's own joined file does."""
    (tmp_path / "data").symlink_to(real_logs)
    for name in ("kuairand", "avazu", "criteo"):
        shutil.copy(CHECKOUT / f"examples/{name}.yaml", tmp_path)
    result = jobs.run(jobs.load_config(tmp_path / "kuairand.yaml", ["train.epochs=1"]), model="lr")
    assert result.promoted and result.metrics["auc"] > 0.72
    columns = ["user_id", "video_id", "author_id", "tag", "register_days"]
    events = pl.DataFrame(
        DeltaTable(tmp_path / "warehouse/kuairand/events").to_pyarrow_table(engine="datafusion")
    )
    joined = pl.read_csv(real_logs / "kuairand/joined.csv.gz", infer_schema=False)
    assert events.select(columns).sort(columns).equals(joined.select(columns).sort(columns))

    # The other two are init's own, which the tests beside this one run.
    for name, options in {
        "avazu": {"label": "click", "time": "hour"},
        "criteo": {"label": "c0", "header": False},
    }.items():
        example = jobs.load_config(tmp_path / f"{name}.yaml")
        jobs.init(tmp_path / example.source.path, config=tmp_path / "init.yaml", force=True, **options)
        written = jobs.load_config(tmp_path / "init.yaml")
        assert (example.spec, example.source.meaning()) == (written.spec, written.source.meaning())


@pytest.mark.parametrize(
    ("name", "options", "first", "days"),
    [
        (
            "kuairand/joined.csv.gz",
            {"label": "is_click", "time": "time_ms", "timezone": "Asia/Shanghai", "exclude": ["date"]},
            date(2022, 4, 24),
            15,
        ),
        ("avazu/avazu_random10k.csv.gz", {"label": "click", "time": "hour"}, date(2014, 10, 21), 10),
    ],
    ids=["kuairand", "avazu"],
)
def test_no_healthy_day_is_quarantined_or_flagged_for_drift(real_logs, tmp_path, name, options, first, days):
    jobs.init(real_logs / name, config=tmp_path / "clickcross.yaml", **options)
    # The checks and the gate are at their defaults; a cheaper model keeps the replay short.
    config = jobs.load_config(tmp_path / "clickcross.yaml", ["model.name=lr", "retrain.mode=warm"])
    results = [jobs.run(config, date=first + timedelta(number)) for number in range(days)]
    assert [day.check for day in jobs.status(config).days] == ["ok"] * days
    assert results[-1].promoted

    # The same models, on traffic from the day after theirs and from up to a week later.
    logs = pl.read_csv(real_logs / name, infer_schema=False).sort(options["time"])
    if is_kuairand := "kuairand" in name:
        numbers = (pl.col("time_ms").cast(int) - TEST_DAY_MILLIS) // 86_400_000 + days - 1
    else:
        numbers = pl.col("hour").cast(int) // 100 - 141_021
    user = "user_id" if is_kuairand else "device_ip"
    for trained, served in [(7, 8), (7, 14)] if is_kuairand else combinations(range(days), 2):
        rows = logs.filter(numbers == served)
        assert not flags_of(results[trained].path, rows, user, tmp_path), (trained, served)
    for column, change in BREAKS if is_kuairand else ():
        rows = logs.filter(numbers == days - 1).head(1000).with_columns(change(pl.col(column)).alias(column))
        assert flags_of(results[-2].path, rows, user, tmp_path) == {way: {column} for way in WAYS}


def test_taobao_runs_from_init_with_its_lists_as_sequences(real_logs, tmp_path):
    jobs.init(real_logs / "taobao", "c0", labels=["c1"], header=False, config=tmp_path / "clickcross.yaml")
    config = jobs.load_config(tmp_path / "clickcross.yaml", ["auto.crosses=0", "auto.counts=0"])
    result = jobs.run(config)
    assert result.promoted and not result.labels["c1"]["judged"]

    scorer = jobs.Scorer(result.path)
    assert scorer.predictor.fields.attended == ["c18"]
    logs = pl.read_csv(real_logs / "taobao/*.gz", has_header=False, infer_schema=False, null_values="NULL")
    logs.columns = [f"c{index}" for index in range(logs.width)]
    features = DeltaTable(tmp_path / "warehouse/features").to_pyarrow_table(engine="datafusion")
    stored = pl.DataFrame(features).sort("_row").select(scorer.encoding.spec.fields)
    assert pl.DataFrame(scorer.encode(logs)).equals(stored)

    # A brand has one id, whether it is the candidate's or in a history.
    brands = scorer.encoding.vocabularies["c7"].tolist()
    known = set(brands)
    for history, items in zip(logs["c18"], stored["c18"], strict=True):
        newest = history.split("|")[-50:] if history else []
        kept = [brands[item] for item in items if item < len(brands)]
        assert kept == [brand for brand in newest if brand in known]
    decoded = jobs.sql("SELECT c18 FROM features_decoded ORDER BY _row LIMIT 1", config)
    assert decoded["c18"].to_pylist() == [logs["c18"][0].split("|")]
