"""`--where`: selects the rows of `events` that meet a SQL condition."""

from datetime import date

import numpy as np
import pyarrow as pa

from clickcross.common.columns import DAY, METADATA_COLUMNS, distinct_names, name_key
from clickcross.common.row_groups import RowGroup
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.etl.views.catalog import Catalog
from clickcross.etl.views.duckdb_engine import DuckDBEngine
from clickcross.etl.views.events import column_key
from clickcross.features.encoding.labels import label_columns
from clickcross.features.encoding.spec import Spec
from clickcross.jobs.analysis.sql_connection import create_views, require_one_query

STORED = "clickcross_stored"
TYPED = "clickcross_typed"
# This cannot clash with a source column, whose stored name never begins with an underscore.
POSITION = "_position"


class RowFilter:
    """Evaluates a SQL condition on one row group of `events` at a time.

    Columns have the same types as in `sql`, and a subquery can read the whole of any view.
    """

    def __init__(self, engine: DuckDBEngine, warehouse: Warehouse, spec: Spec, condition: str) -> None:
        self._connection = engine.connection
        catalog = Catalog(warehouse, engine, spec.model_dump(mode="json"))
        view = catalog.view("events")
        schema = view.snapshot.schema
        (position,) = distinct_names([POSITION], view.columns)
        self._query = f"SELECT {position} FROM {TYPED} AS events WHERE ({condition}\n)"
        require_one_query(self._connection, self._query)
        create_views(catalog, condition)

        # Try it on an empty table with every column, so that a misspelled name gets the right suggestion.
        columns = view.columns | {position: POSITION}
        self._connection.register(STORED, schema.append(pa.field(POSITION, pa.int64())).empty_table())
        engine.select(TYPED, columns, STORED)
        self._connection.sql(self._query)

        # Cells show a case-folded id in lower case, and a value copied from one must match all its rows.
        folded = _folded_columns(spec, list(view.columns))
        for name, sql_type in zip(columns, self._connection.view(TYPED).types, strict=True):
            if name_key(name) in folded and str(sql_type) == "VARCHAR":
                columns[name] = f"({columns[name]}) COLLATE NOCASE"

        # Read only the columns whose names appear in the condition.
        lowered = condition.lower().replace('""', '"')
        # The further labels come last in the view, and are computed from stored columns.
        labels = [name for name in list(view.columns)[len(schema) :] if name.lower() in lowered]
        sources = {
            column_key(column, list(view.columns)) for column in label_columns(spec.labels).values() if labels
        }
        named = {
            name: field
            for name, field in zip(view.columns, schema, strict=False)
            if name.lower() in lowered or name in (DAY, *METADATA_COLUMNS) or name_key(name) in sources
        }
        self._stored = {field.name: field.type for field in named.values() if field.name != DAY}
        engine.select(TYPED, {name: columns[name] for name in [*named, *labels, position]}, STORED)

    def mask(self, day: str, group: RowGroup) -> np.ndarray:
        """Returns whether each row of the group meets the condition."""
        positions = np.arange(group.rows)
        added = {DAY: pa.repeat(date.fromisoformat(day), group.rows), POSITION: positions}
        columns = {
            # A column that the file lacks is read as text, even if it is a list.
            name: pa.nulls(group.rows, self._stored[name]) if column.null_count == group.rows else column
            for name, column in group.read(list(self._stored)).items()
        }
        self._connection.register(STORED, pa.table(columns | added))
        return np.isin(positions, self._connection.sql(self._query).to_arrow_table()[0].to_numpy())


def _folded_columns(spec: Spec, columns: list[str]) -> set[str | None]:
    return {
        column_key(column, columns)
        for name, feature in spec.features.items()
        if feature.folds_case and (column := feature.id_column(name))
    }
