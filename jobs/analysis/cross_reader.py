"""Sums a cross's cells over some days, and computes their lift, reversals and hash collisions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import ValidationError

from clickcross.common.columns import COUNTS, distinct_names, find_column, label_rates_of, name_key
from clickcross.common.errors import InputError, suggestion
from clickcross.etl.stages.cross_stats import CrossStatsStage, count_cells_in_events
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.history import HistoryTables
from clickcross.etl.storage.encodings import load_encoding
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.etl.views.events import column_key
from clickcross.features.encoding.definitions import Cross
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import Feature, Id
from clickcross.features.parsing.values import NO_TEXTS
from clickcross.features.stats.collisions import Collisions, collisions
from clickcross.features.stats.cross_cells import LimitedCells, limit_cells, value_columns
from clickcross.features.stats.lift import HeatMap, heat_map, with_change, with_label_rates, with_lift
from clickcross.features.stats.reversals import Reversal, reversals
from clickcross.jobs.analysis.row_filter import RowFilter
from clickcross.jobs.analysis.sql_connection import connect
from clickcross.jobs.analysis.sql_output import WriteResult, write_file
from clickcross.jobs.config.schema import Config, explain
from clickcross.jobs.formatting import format_days
from clickcross.jobs.pipeline.automatic.encoding import current_spec
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse

MIN_SUPPORT = 30
TOP_CELLS = 30
# Beyond this many cells, the rarest are pooled before the members' own effects are fitted.
MAX_ANALYSED_CELLS = 200_000
# The name under which the requested members are validated as a cross.
AD_HOC_CROSS = "_spot"

Sort = Literal["impressions", "ctr", "lift", "change"]


@dataclass(frozen=True)
class Period:
    """The period that a cross is compared with.

    Attributes:
        days: Its usable days.
        impressions: The total over the cross's cells.
        clicks: The total over the cross's cells.
    """

    days: list[str]
    impressions: int
    clicks: int


@dataclass(frozen=True)
class CrossView:
    """The result of `show_cross`.

    Attributes:
        name: The cross, as it was requested.
        members: Its features or source columns.
        days: The days that were summed.
        impressions: The total over all cells.
        clicks: The total over all cells.
        distinct_cells: The number of cells, before rare ones are pooled.
        cells: The top cells by `sort`, among those with enough impressions. Each has its counts, click rate and
            lift, and its `values` in the order of `members`.
        heat_map: The lift over the most frequent values of the first two members.
        reversals: The cases of Simpson's paradox, strongest first.
        collisions: The hash collisions, for a configured cross.
        sort: The figure by which `cells` is sorted.
        vs: The period to which the cells' `vs_` figures and `change` refer.
        written: The file of all cells, if one was requested.
        labels: For each further label, its rates over all cells. A cell has its own under the same names.
    """

    name: str
    members: list[str]
    days: list[str]
    impressions: int
    clicks: int
    distinct_cells: int
    cells: list[dict[str, Any]]
    heat_map: HeatMap
    reversals: list[Reversal]
    collisions: Collisions | None
    sort: Sort = "impressions"
    vs: Period | None = None
    written: WriteResult | None = None
    labels: dict[str, dict[str, float | None]] = field(default_factory=dict)


class CrossReader:
    """Reads a cross's cells from `cross_stats` where it can, and otherwise counts them from `events`."""

    def __init__(self, config: Config, warehouse: Warehouse, events: Events) -> None:
        self._config = config
        self._warehouse = warehouse
        self._events = events
        self.spec = current_spec(config, warehouse)
        self._stats = CrossStatsStage(warehouse, events, self.spec, config.cross_stats.max_cells)
        current = warehouse.vocabulary.snapshot().record["current"]
        self._folder = warehouse.encoding_folder(current) if current else None
        self._fitted = load_encoding(warehouse, current) if current else None

    def view(
        self,
        cross: str,
        days: list[str],
        *,
        where: str | None = None,
        min_support: int = MIN_SUPPORT,
        top: int = TOP_CELLS,
        exact: bool = True,
        sort: Sort = "impressions",
        vs_days: list[str] | None = None,
        out: Path | None = None,
    ) -> CrossView:
        """Analyses a cross over `days`, with the options of `show_cross`.

        With `exact`, a day whose rare cells were pooled in `cross_stats` is counted again from `events`.
        """
        configured = self.spec.crosses.get(cross)
        encoding, members = self._encoding_for(
            configured.of if configured else [name.strip() for name in cross.split(",")], cross
        )
        columns = value_columns(len(members))
        hashes: list[np.ndarray] = []
        impressions: list[np.ndarray] = []

        def partial_counts(days: list[str]) -> Iterator[pl.DataFrame]:
            uncounted = []
            for day in days:
                stored = (
                    self._stats.read_cells(cross, day, encoding, exact) if configured and not where else None
                )
                if stored is None:
                    uncounted.append(day)
                else:
                    yield stored
            yield from self._count_from_events(encoding, members, uncounted, where)

        def sum_cells(days: list[str], on_cells: Callable[[pl.DataFrame], object] = len) -> LimitedCells:
            result = limit_cells(partial_counts(days), len(members), MAX_ANALYSED_CELLS, on_cells)
            if not result.distinct:
                raise InputError(f"No row of {format_days(days)} meets the condition {where}.")
            return result

        def collect_hashes(cells: pl.DataFrame) -> None:
            if configured:
                values = [cells[name].to_arrow().cast(pa.string()) for name in columns]
                cell_hashes, known = encoding.cell_hashes(cross, values)
                hashes.append(cell_hashes[known])
                impressions.append(cells["impressions"].to_numpy()[known])

        analysed, distinct = sum_cells(days, collect_hashes)
        hash_collisions = None
        if configured:
            hash_collisions = collisions(
                np.concatenate(hashes), np.concatenate(impressions), configured.buckets
            )
        labels = self.spec.labels
        totals = with_label_rates(analysed.drop(columns).sum(), labels).row(0, named=True)
        cells = with_label_rates(with_lift(analysed), labels).filter(pl.col("impressions") >= min_support)
        vs = None
        if vs_days:
            vs_cells, vs_distinct = sum_cells(vs_days)
            cells = with_change(cells, with_lift(vs_cells), columns, vs_distinct <= MAX_ANALYSED_CELLS)
            vs = Period(vs_days, int(vs_cells["impressions"].sum()), int(vs_cells["clicks"].sum()))
        cells = _sorted(cells, sort, min_support)
        top_cells = cells.head(top).select(pl.concat_list(columns).alias("values"), pl.exclude(columns))
        return CrossView(
            name=cross,
            members=members,
            days=days,
            impressions=int(analysed["impressions"].sum()),
            clicks=int(analysed["clicks"].sum()),
            distinct_cells=distinct,
            cells=top_cells.to_dicts(),
            heat_map=heat_map(analysed, min_support),
            reversals=reversals(analysed.select(*columns, *COUNTS), members, min_support),
            collisions=hash_collisions,
            sort=sort,
            vs=vs,
            written=_write_cells(cells, members, out) if out else None,
            labels={
                name: {rate: totals[rate] for rate in label_rates_of(name, bool(label.after))}
                for name, label in labels.items()
            },
        )

    def _encoding_for(self, names: Sequence[str], cross: str) -> tuple[Encoding, list[str]]:
        """Returns an encoding with the members' current vocabularies, and the members' names.

        A source column that is not a feature is read as an id.
        """
        columns = self._events.deliveries.columns
        if len(names) < 2:
            hint = suggestion(cross, self.spec.crosses) if self.spec.crosses else ""
            raise InputError(
                f"There is no cross {cross!r}; name one, or two features as in a,b. {hint}".strip()
            )
        members = []
        features = dict(self.spec.features)
        for name in names:
            if not (member := find_column(name, self.spec.features) or find_column(name, columns)):
                raise InputError(
                    f"There is no feature or column {name!r}. {suggestion(name, [*features, *columns])}"
                )
            if member not in features:
                features[member] = self._id_feature_for(member)
            members.append(member)
        try:
            rules = self.spec.model_dump(exclude={"features", "crosses"})
            spec = Spec(
                features=features, crosses=self.spec.crosses | {AD_HOC_CROSS: Cross(of=members)}, **rules
            )
        except ValidationError as error:
            raise InputError(explain(error).replace(repr(AD_HOC_CROSS), "the cross")) from None
        vocabularies = dict.fromkeys(features, NO_TEXTS)
        needed = {*members, *(part for member in members for part in spec.members_of(member))}
        for name in needed & self.spec.features.keys():
            if not (
                self._fitted
                and name in self._fitted.spec.features
                and self._fitted.spec.definition_of(name) == spec.definition_of(name)
            ):
                raise InputError(
                    f"The feature {name!r} has not been built as it is now. Run `clickcross features` first."
                )
            vocabularies[name] = self._fitted.vocabularies[name]
        return Encoding(spec, vocabularies), members

    def _id_feature_for(self, column: str) -> Feature:
        """Returns the id feature that already reads this source column, or else a plain one."""
        columns = self._events.deliveries.columns
        for name, feature in self._config.features.items():
            id_column = feature.id_column(name)
            if id_column and column_key(id_column, list(columns)) == name_key(column):
                return feature
        return Id(multi=columns[column] != "string")

    def _count_from_events(
        self, encoding: Encoding, members: list[str], days: list[str], where: str | None
    ) -> Iterator[pl.DataFrame]:
        warehouse = self._warehouse
        events = self._events
        spec = encoding.spec
        history: dict[str, dict[str, Path]] = {day: {} for day in days}
        if days and self._folder and self._fitted and (needed := spec.tables_of(members)):
            # This may write history tables, so it needs the write lock.
            with locked_warehouse(self._config):
                history = HistoryTables(
                    warehouse, events, DayChecks(warehouse, events), self._fitted.spec
                ).files(self._folder, days, only=needed)
        stored = events.stored_columns([column for member in members for column in spec.columns_of(member)])
        with ExitStack() as stack:
            row_filter = None
            if where:
                engine = stack.enter_context(connect(self._config.source.timezone))
                row_filter = RowFilter(engine, warehouse, self.spec, where)
            for day, groups in events.row_groups(days).items():
                keep = partial(row_filter.mask, day) if row_filter else None
                labels = events.labels(spec, day)
                yield from count_cells_in_events(
                    encoding, members, groups, stored, history[day], labels, keep
                )


def _sorted(cells: pl.DataFrame, sort: Sort, min_support: int) -> pl.DataFrame:
    """Sorts stably, highest first. A change ranks by its magnitude, if both periods have enough impressions."""
    change = pl.when(pl.col("vs_impressions") >= min_support).then(pl.col("change").abs())
    return cells.sort(
        change if sort == "change" else sort, descending=True, nulls_last=True, maintain_order=True
    )


def _write_cells(cells: pl.DataFrame, members: list[str], out: Path) -> WriteResult:
    columns = value_columns(len(members))
    names = distinct_names(members, [name for name in cells.columns if name not in columns])
    return write_file(cells.rename(dict(zip(columns, names, strict=True))).to_arrow().to_reader(), out)
