"""The views of a warehouse, and the files and columns behind each."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any
from urllib.parse import unquote

from clickcross.common.columns import distinct_names
from clickcross.etl.storage.table import Snapshot, Table
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.etl.views.crosses import cross_view
from clickcross.etl.views.encodings import Encodings
from clickcross.etl.views.engine import Engine, View
from clickcross.etl.views.events import RAW_VIEW, typed_columns
from clickcross.etl.views.labels import event_labels

DECODED_VIEW = "features_decoded"


class Catalog:
    """Defines a warehouse's views, and creates them in a SQL engine on request.

    Args:
        warehouse: The warehouse to read.
        engine: Where the views are created.
        spec: The spec, as JSON, by which `events` is typed; by default the current encoding's.
    """

    def __init__(self, warehouse: Warehouse, engine: Engine, spec: dict[str, Any] | None = None) -> None:
        self._warehouse = warehouse
        self._engine = engine
        self._spec = spec
        self._encodings = Encodings(warehouse)
        self._snapshot: Callable[[Table], Snapshot] = cache(Table.snapshot)

    @property
    def names(self) -> list[str]:
        """The names of all the views."""
        return list(self._views)

    def view(self, name: str) -> View:
        """Returns a view's definition."""
        return self._views[name]()

    def create(self, name: str) -> list[str]:
        """Creates the view in the engine, and returns the warnings for its readers."""
        view = self.view(name)
        self._engine.create(name, view)
        return [f"{name} {warning}" for warning in view.warnings]

    @cached_property
    def _views(self) -> dict[str, Callable[[], View]]:
        """For each view, a function that builds its definition, so that unused views cost nothing."""
        warehouse = self._warehouse
        views: dict[str, Callable[[], View]] = {
            table.path.name: partial(self._table, table) for table in warehouse.tables if table.exists()
        }
        if "events" in views:
            views |= {RAW_VIEW: views["events"], "events": self._events}
        if "features" in views:
            views[DECODED_VIEW] = self._decoded
        crosses = self._snapshot(warehouse.cross_stats).record["crosses"]
        taken = [RAW_VIEW, DECODED_VIEW, *(table.path.name for table in warehouse.tables)]
        for cross, name in zip(crosses, distinct_names(crosses, taken), strict=True):
            views[name] = partial(self._cross, cross)
        return views

    def _table(self, table: Table, expressions: dict[str, str] | None = None) -> View:
        """Returns a table's view under the source's column names. `expressions` replace some stored columns."""
        snapshot = self._snapshot(table)
        warehouse = self._warehouse
        names = snapshot.schema.names
        escaped = [name for name in names if "%" in name]
        unescaped = distinct_names(map(unquote, escaped), [name for name in names if "%" not in name])
        original_names = dict(zip(escaped, unescaped, strict=True))
        columns = {
            original_names.get(name, name): (expressions or {}).get(name, self._engine.quoted(name))
            for name in names
        }
        view = View(snapshot, list(snapshot.sizes), columns)
        if table not in (warehouse.counts, warehouse.features, warehouse.cross_stats):
            return view
        days = self._fresh_days(table)
        return self._with_missing_days_warning(
            view._replace(files=[path for path in view.files if table.partition_of(path) in days])
        )

    def _events(self) -> View:
        events = self._warehouse.events
        current_id = self._encodings.current_id
        spec = self._spec or (self._encodings.stored_spec(current_id) if current_id else {})
        view = self._table(events, typed_columns(self._engine, self._snapshot(events), spec))
        labels = event_labels(self._engine, view.snapshot, spec)
        return view._replace(
            columns=view.columns
            | dict(zip(distinct_names(labels, view.columns), labels.values(), strict=True))
        )

    def _cross(self, name: str) -> View:
        table = self._warehouse.cross_stats
        days = self._fresh_days(table)
        entries = {day: built["crosses"][name] for day, built in days.items() if name in built["crosses"]}
        return self._with_missing_days_warning(
            cross_view(self._engine, self._encodings, self._snapshot(table), name, entries)
        )

    def _decoded(self) -> View:
        from clickcross.etl.views.decoded import decoded_columns

        table = self._warehouse.features
        view = self._table(table)
        encoding_ids = {built["encoding"] for built in self._fresh_days(table).values()}
        return view._replace(
            columns=decoded_columns(self._engine, self._encodings, view.snapshot.schema, encoding_ids)
        )

    @property
    def _event_days(self) -> dict[str, str]:
        return dict(self._snapshot(self._warehouse.events).record["days"])

    def _fresh_days(self, table: Table) -> dict[str, Any]:
        """Returns the record of each day that was built from the current rows of `events`."""
        event_days = self._event_days
        days = self._snapshot(table).record["days"]
        return {day: built for day, built in days.items() if built["events"] == event_days.get(day)}

    def _with_missing_days_warning(self, view: View) -> View:
        missing = sorted(self._event_days.keys() - set(map(view.snapshot.table.partition_of, view.files)))
        if not missing:
            return view
        warning = (
            f"lacks {len(missing)} of the days in events, from {missing[0]} to {missing[-1]}. "
            f"`clickcross backfill --from {missing[0]} --to {missing[-1]}` builds them."
        )
        return view._replace(warnings=[warning, *view.warnings])
