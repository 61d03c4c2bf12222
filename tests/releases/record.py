"""Records what the installed release stores, for `test_releases.py` to open ever after.

Run it once for each release that raises a format version: python tests/releases/record.py VERSION
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
import polars as pl

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import CONFIG, Project, day, logs_of

from clickcross import jobs

ROWS = 1500
SECTIONS = {
    "source": CONFIG["source"] | {"path": "logs"},
    "spark": {"settings": {"spark.hadoop.fs.s3a.secret.key": "made-up-secret"}},
    "features": CONFIG["features"]
    | {
        "amount": {"type": "number", "column": "price", "log": True},
        "hour": {"type": "time", "part": "hour"},
        "ad_ctr": {"type": "history", "of": "ad_id"},
        "slot_ctr": {"type": "history", "of": "slot", "dense": True},
        "category": {"type": "id", "pretrained": "categories.parquet"},
        "seen": {"type": "sequence", "separator": "|", "shares": "category"},
        "clicks": {"type": "sequence", "of": "ad_id", "by": "age", "last": 5},
        "taste": {"type": "vector", "dim": 2},
    },
    "labels": {"bought": {"after": "click"}},
    "auto": {"crosses": 4, "counts": 4},
    # Left out for the search to find.
    "crosses": {name: cross for name, cross in CONFIG["crosses"].items() if name != "age_x_category"},
    "model": CONFIG["model"] | {"name": "deepfm", "ranks": True, "ensemble": 2},
    "retrain": {"mode": "warm"},
}


def rows_of(number, rows):
    """The usual logs, with a list, a vector and a further label."""
    earlier = [pl.col("category").shift(back) for back in (1, 2)]
    return logs_of(number, rows).with_columns(
        seen=pl.concat_str(earlier, separator="|"),
        taste=pl.format("{},{}", pl.col("price").log(), pl.col("price").sqrt()),
        bought=pl.col("clicked") * (pl.int_range(rows) % 2),
    )


def record(project):
    """Two champions, a reject, a day in two parts, a skipped day, a retracted file and an export."""
    for number in range(4):
        project.deliver(f"{day(number)}.csv", rows_of(number, ROWS))
    categories = rows_of(0, ROWS).group_by("category").agg(low=pl.min("price"), high=pl.max("price"))
    categories.write_parquet(project.folder / "categories.parquet")
    project.deliver("wrong.csv", rows_of(2, 40))
    jobs.ingest(project.config)
    jobs.ingest(project.config, retract=["logs/wrong.csv"])
    jobs.skip_day(project.config, day=day(1))
    first = jobs.run(project.config)
    morning, evening = rows_of(4, ROWS).iter_slices(ROWS // 2)
    project.deliver("morning.csv", morning.write_csv() + "junk\n")
    project.deliver("evening.csv", evening)
    second = jobs.run(project.config)
    assert first.promoted and second.promoted and second.mode == "warm"
    jobs.export(project.folder / "export", config=project.config)

    rows_of(9, 50).write_csv(probe := project.folder / "probe.csv")
    scores = {}
    for result in (first, second):
        scores[result.model_id] = jobs.Scorer(result.path).predict(pl.read_csv(probe)).tolist()
    tables = ("events", "rejects", "counts", "vocabulary", "features", "cross_stats", "checks", "runs")
    expected = {"scores": scores, "rows": {name: len(project.table(name)) for name in tables}}
    expected["p_bought"] = jobs.Scorer(second.path).predict_labels(pl.read_csv(probe))["p_bought"].tolist()
    (project.folder / "expected.json").write_text(json.dumps(expected))
    (project.folder / "logs").rename(project.folder / "archive")


def remove_local_paths(folder):
    """Delta's logs and ONNX's stack traces name folders of the machine. No reader uses either."""
    for commit in folder.glob("warehouse/*/_delta_log/*.json"):
        commit.write_text(commit.read_text().replace(str(folder), "/project"))
    model = onnx.load(folder / "export/model.onnx", load_external_data=False)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    onnx.save(model, folder / "export/model.onnx")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Project(Path(scratch), **SECTIONS))
        remove_local_paths(Path(scratch))
        shutil.make_archive(str(Path(__file__).with_name(sys.argv[1])), "xztar", scratch)
