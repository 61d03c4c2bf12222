"""How each stage grows with the rows, and how it takes logs of other shapes."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from benchmarks.inputs.criteo_like import IDS, chunks
from benchmarks.inputs.projects import sections, write_project, write_tables
from benchmarks.speed.measuring import measure

TOP_K = 20_000
# A large network costs each row the same, and would hide whatever else grows.
SMALL_NETWORK = "model.hidden=[64, 32]"
HEADER = "| logs | ingest | features | train |\n|---|---|---|---|"


def scale(folder: Path, rows: int, seed: int) -> Iterator[str]:
    """Yields the stages' costs at this many rows and at ten times as many."""
    small, large = (
        _stages(write_project(folder / "scale", count, seed, sections(top_k=TOP_K)), SMALL_NETWORK)
        for count in (rows, 10 * rows)
    )
    yield _line(f"{rows:,} rows", small)
    yield _line(f"{10 * rows:,} rows", large)
    growth = (
        f"{large[name][0] / small[name][0]:.1f}x, {large[name][1] / small[name][1]:.2f}x" for name in small
    )
    yield f"| growth; the limits are 11x and 1.5x | {' | '.join(growth)} |"


def shapes(folder: Path, rows: int, seed: int) -> Iterator[str]:
    """Yields the stages' costs on logs of other shapes, each with a quarter of the rows or as many values."""
    rows //= 4
    folder /= "shape"
    rng = np.random.default_rng(seed)

    def widened(chunk: pa.Table) -> pa.Table:
        more = {
            f"W{index}": chunk[IDS[index % len(IDS)]].take(rng.permutation(len(chunk)))
            for index in range(261)
        }
        return pa.table(dict(zip(chunk.column_names, chunk.columns, strict=True)) | more)

    def skewed(chunk: pa.Table) -> pa.Table:
        hot = pc.if_else(rng.random(len(chunk)) < 0.5, "hot", chunk["C3"])
        return chunk.set_column(chunk.column_names.index("C3"), "C3", hot)

    def with_lists(chunk: pa.Table) -> pa.Table:
        items = (100_000 ** rng.random(500 * len(chunk))).astype(np.int32)
        return chunk.append_column("seen", pa.ListArray.from_arrays(np.arange(0, len(items) + 1, 500), items))

    wide = {f"W{index}": {"type": "id"} for index in range(261)}
    lists = {"seen": {"type": "id", "multi": True, "max_length": 500}}
    yield _line(f"{rows:,} rows, 4 days", _stages(write_project(folder, rows, seed)))
    yield _line(
        "the same in 365 days", _stages(write_project(folder, rows, seed, days=365), "train.window=365d")
    )
    for title, name, count, change, added in (
        ("the same in one gzip file", "all.csv.gz", rows, lambda chunk: chunk, {}),
        ("one id in half the rows", "all.parquet", rows, skewed, {}),
        (f"300 columns, {rows * 39 // 300:,} rows", "all.parquet", rows * 39 // 300, widened, wide),
        (f"a list of 500 ids, {rows * 39 // 539:,} rows", "all.parquet", rows * 39 // 539, with_lists, lists),
    ):
        (folder / "logs").mkdir(parents=True)
        write_tables(folder / "logs" / name, map(change, chunks(count, 4, seed)))
        config = sections()
        (folder / "clickcross.yaml").write_text(
            yaml.safe_dump(config | {"features": config["features"] | added})
        )
        yield _line(title, _stages(folder / "clickcross.yaml"))


def _stages(config: Path, *overrides: str) -> dict[str, tuple[float, int]]:
    try:
        return measure("speed.ours.stages", config, *overrides)
    finally:
        shutil.rmtree(config.parent)


def _line(title: str, stages: dict[str, tuple[float, int]]) -> str:
    entries = (f"{seconds:.1f} s, {peak / 2**30:.1f} GiB" for seconds, peak in stages.values())
    return f"| {title} | {' | '.join(entries)} |"
