"""The click rate of each cell of a cross, and its lift over what the members predict separately."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from clickcross.common.columns import label_rates_of
from clickcross.features.aggregation import key_columns, sort_by_impressions, sum_by_key
from clickcross.features.encoding.labels import Label
from clickcross.features.kinds.base import TAIL_NAME
from clickcross.features.stats.cross_cells import in_order

# The half-width of a 95% interval, in standard errors.
Z = 1.96
MAX_SWEEPS = 200
TOLERANCE = 1e-4
# A weak L2 penalty keeps the weight of a value with no clicks finite.
L2 = 0.1
HEAT_MAP_SIDE = 12


class HeatMap(NamedTuple):
    """The cells of a cross's first two members, over their most shown values."""

    rows: list[str]
    columns: list[str]
    # By row and column; None where there are too few impressions.
    cells: list[list[dict[str, float] | None]]


def with_lift(cells: pl.DataFrame) -> pl.DataFrame:
    """Adds the click rate with its Wilson interval, the rate that the members predict, and the ratio of the two."""
    impressions, clicks = (cells[name].to_numpy().astype(float) for name in ("impressions", "clicks"))
    rate = clicks / impressions
    expected = _additive_rates(cells, impressions, clicks)
    middle = (clicks + Z**2 / 2) / (impressions + Z**2)
    margin = Z * np.sqrt(clicks * (1 - rate) + Z**2 / 4) / (impressions + Z**2)
    low, high = (middle - margin).clip(0, 1), (middle + margin).clip(0, 1)
    return cells.with_columns(
        ctr=rate, ctr_low=low, ctr_high=high, expected_ctr=expected, lift=rate / expected
    )


def with_label_rates(cells: pl.DataFrame, labels: Mapping[str, Label]) -> pl.DataFrame:
    """Adds each further label's rates, which are null in a cell with no row to count."""
    return cells.with_columns(
        (pl.col(positives) / pl.col(rows).replace(0, None)).alias(rate)
        for name, label in labels.items()
        for rate, (positives, rows) in label_rates_of(name, bool(label.after)).items()
    )


def with_change(cells: pl.DataFrame, other: pl.DataFrame, columns: list[str], is_whole: bool) -> pl.DataFrame:
    """Adds another period's figures, and the change in click rate from it with Newcombe's 95% interval.

    Both come from `with_lift`. Unless `is_whole`, a cell that `other` lacks may be in its tail, so is unknown.
    """
    # Each period pools its own rare cells, so their tails cannot be compared.
    is_cell = pl.all_horizontal(pl.col(columns) != TAIL_NAME)
    figures = pl.col("impressions", "clicks", "ctr", "ctr_low", "ctr_high", "lift").name.prefix("vs_")
    joined = cells.join(
        other.filter(is_cell).select(*columns, figures), columns, "left", maintain_order="left"
    )
    ctr, low, high = map(pl.col, ("ctr", "ctr_low", "ctr_high"))
    vs_ctr, vs_low, vs_high = map(pl.col, ("vs_ctr", "vs_ctr_low", "vs_ctr_high"))
    return joined.with_columns(
        pl.col("vs_impressions", "vs_clicks").fill_null(pl.when(is_cell & is_whole).then(0)),
        change=ctr - vs_ctr,
        change_low=ctr - vs_ctr - ((ctr - low) ** 2 + (vs_high - vs_ctr) ** 2).sqrt(),
        change_high=ctr - vs_ctr + ((high - ctr) ** 2 + (vs_ctr - vs_low) ** 2).sqrt(),
    ).drop("vs_ctr_low", "vs_ctr_high")


def _additive_rates(cells: pl.DataFrame, impressions: np.ndarray, clicks: np.ndarray) -> np.ndarray:
    """Returns the rates from a logistic regression with a weight for each member's value, by coordinate descent."""
    overall = (clicks.sum() + 0.5) / (impressions.sum() + 1)
    logits = np.full(len(cells), np.log(overall / (1 - overall)))
    members = [cells[column].rank("dense").to_numpy() for column in key_columns(cells)]
    effects = [np.zeros(codes.max(initial=0) + 1) for codes in members]
    for _ in range(MAX_SWEEPS):
        largest = 0.0
        for codes, weights in zip(members, effects, strict=True):
            predicted = 1 / (1 + np.exp(-logits))
            gradient = np.bincount(codes, clicks - impressions * predicted, len(weights)) - L2 * weights
            curvature = np.bincount(codes, impressions * predicted * (1 - predicted), len(weights)) + L2
            step = (gradient / curvature).clip(-1, 1)
            weights += step
            logits += step[codes]
            largest = max(largest, float(np.abs(step[codes]) @ impressions / max(impressions.sum(), 1)))
        if largest < TOLERANCE:
            break
    return 1 / (1 + np.exp(-logits))


def heat_map(cells: pl.DataFrame, min_support: int) -> HeatMap:
    """Returns the heat map of the cells with at least `min_support` impressions. Empty lines are left out."""
    first, second = key_columns(cells)[:2]
    pairs = sort_by_impressions(sum_by_key(cells.select(first, second, "impressions", "clicks")))
    rows, columns = (in_order(most_shown(pairs, column, HEAT_MAP_SIDE)) for column in (first, second))
    shown = with_lift(pairs).filter(
        pl.col(first).is_in(rows), pl.col(second).is_in(columns), pl.col("impressions") >= min_support
    )
    found = {(cell.pop(first), cell.pop(second)): cell for cell in shown.to_dicts()}
    rows = [row for row in rows if any((row, column) in found for column in columns)]
    columns = [column for column in columns if any((row, column) in found for row in rows)]
    return HeatMap(rows, columns, [[found.get((row, column)) for column in columns] for row in rows])


def most_shown(cells: pl.DataFrame, column: str, count: int) -> list[str]:
    """Returns the `count` values of a column that have the most impressions."""
    return (
        sort_by_impressions(sum_by_key(cells.select(column, "impressions", "clicks")))[column]
        .head(count)
        .to_list()
    )
