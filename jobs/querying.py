"""`sql`: DuckDB over the warehouse's current tables. It only reads, and needs neither a JVM nor a config."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import pyarrow as pa

from clickcross.etl.views import Views, literal
from clickcross.etl.warehouse import Warehouse
from clickcross.features.errors import InputError
from clickcross.jobs.config_file import warehouse_of

if TYPE_CHECKING:
    from clickcross.jobs.config import ConfigLike

LISTING = """
SELECT table_name AS "table", string_agg(column_name || ' ' || data_type, ', ' ORDER BY ordinal_position) AS columns
FROM information_schema.columns GROUP BY ALL ORDER BY ALL
"""
BATCH_ROWS = 65_536


def sql(
    query: str | None = None, config: "ConfigLike" = "clickcross.yaml", *, warehouse: str | Path | None = None
) -> pa.Table:
    """The query's result. With no query, each table and its columns."""
    with sql_batches(query, config, warehouse=warehouse) as batches:
        return batches.read_all()


@contextmanager
def sql_batches(
    query: str | None = None,
    config: "ConfigLike" = "clickcross.yaml",
    *,
    warehouse: str | Path | None = None,
    overrides: Iterable[str] = (),
) -> Iterator[pa.RecordBatchReader]:
    """The same as a stream, for results that are larger than memory."""
    opened, query = (
        Warehouse(Path(warehouse).expanduser().resolve() if warehouse else warehouse_of(config, overrides)),
        query or LISTING,
    )
    if not opened.events.exists():
        raise InputError(f"{opened.path} holds no clickcross tables. `clickcross run` builds them.")
    with connected(opened.timezone) as connection:
        require_one_query(connection, query)
        views, lowered = Views(opened, connection), query.lower()
        # A view costs time to set up, so those that the query cannot mean are left out.
        named = [
            name for name in views.names if re.search(rf"(?<!\w){re.escape(name.lower())}(?!\w)", lowered)
        ]
        for name in views.names if re.search(r"show\s|information_schema|duckdb_|\"\"", lowered) else named:
            views.create(name)
        try:
            yield connection.sql(query).to_arrow_reader(BATCH_ROWS)
        except duckdb.CatalogException as error:
            raise InputError(
                f"{str(error).splitlines()[0]} The tables are: {', '.join(views.names)}."
            ) from None


@contextmanager
def connected(timezone: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database in memory that downloads nothing. Its errors are the query's."""
    with tempfile.TemporaryDirectory(prefix="clickcross-sql-") as scratch:
        settings: dict[str, Any] = {
            "python_enable_replacements": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": scratch,
        }
        with duckdb.connect(config=settings) as connection:
            connection.execute(f"SET TimeZone = {literal(timezone)}; SET enable_progress_bar = false")
            try:
                yield connection
            except (duckdb.Error, pa.ArrowInvalid, OSError) as error:
                # A failure in the middle of a stream comes through Arrow.
                if isinstance(error, OSError) and error.errno:
                    raise
                raise InputError(str(error).strip()) from None


def require_one_query(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    # EXPLAIN ANALYZE runs whatever follows it.
    statements = connection.extract_statements(re.sub(r"(?i)^\s*explain\s+(analy[sz]e\s+)?", "", query))
    # A PIVOT comes as several steps, but so does any statement that holds one.
    is_pivot = re.match(r"(?i)\s*(pivot|select|from)\b", query)
    kinds = [duckdb.StatementType.SELECT, *([duckdb.StatementType.MULTI] if is_pivot else [])]
    if len(statements) != 1 or statements[0].type not in kinds:
        raise InputError("Give one query that only reads, such as a SELECT.")
