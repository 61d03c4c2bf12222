"""Limiting the number of cells of a cross."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

from clickcross.features import aggregation
from clickcross.features.stats.cross_cells import limit_cells


@pytest.fixture
def spilling(monkeypatch):
    monkeypatch.setattr(aggregation, "MERGE_AFTER_ROWS", 60)
    monkeypatch.setattr(aggregation, "SHARD_ROWS", 20)
    monkeypatch.setattr(aggregation, "QUERY_BYTES", 10_000)


@pytest.mark.parametrize("max_cells", [2, 9, 60, 5000])
def test_cells_that_spill_are_capped_as_all_at_once(spilling, max_cells):
    rng = np.random.default_rng(max_cells)
    rows = [tuple(str(int(values ** rng.random())) for values in (5, 900, 30)) for _ in range(1000)]
    parts = [
        pl.DataFrame(rows[start : start + 50], ["value_1", "value_2", "value_3"], orient="row").with_columns(
            impressions=pl.lit(1, pl.Int64), clicks=pl.lit(0, pl.Int64)
        )
        for start in range(0, 1000, 50)
    ]
    ranked = sorted(Counter(rows).items(), key=lambda cell: (-cell[1], cell[0]))
    whole, rest = ranked[: max_cells * 4 // 5], ranked[max_cells * 4 // 5 :]
    for member in (1, 2, 0):
        if len(whole) + len(rest) > max_cells:
            pooled = Counter()
            for values, shown in rest:
                pooled[(*values[:member], "(tail)", *values[member + 1 :])] += shown
            rest = list(pooled.items())
    sizes = []
    cells, distinct = limit_cells(parts, 3, max_cells, lambda shard: sizes.append(len(shard)))
    assert {row[:3]: row[3] for row in cells.rows()} == dict(whole + rest)
    assert distinct == sum(sizes) == len(ranked) > 5 * max(sizes)


def test_the_counts_of_further_labels_survive_spilling_and_pooling(monkeypatch):
    monkeypatch.setattr(aggregation, "MERGE_AFTER_ROWS", 100)
    rng = np.random.default_rng(0)
    values = {
        f"value_{number}": rng.integers(size, size=2000).astype(str) for number, size in ((1, 3), (2, 300))
    }
    counts = {
        name: rng.integers(9, size=2000)
        for name in ("impressions", "clicks", "成交_known", "value_positives")
    }
    rows = pl.DataFrame(values | counts)
    cells, _ = limit_cells(rows.iter_slices(200), 2, 50)
    assert len(cells) <= 50
    totals = [table.drop("value_2").group_by("value_1").sum().sort("value_1") for table in (cells, rows)]
    assert totals[0].equals(totals[1])
