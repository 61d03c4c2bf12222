"""The commands that answer questions about the models and the crosses."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from clickcross import jobs
from clickcross.common.startup import skip_pandas
from clickcross.jobs.cli.options import (
    DEFAULT_CONFIG,
    ConfigFile,
    Date,
    Json,
    Model,
    Overrides,
    config_command,
)
from clickcross.jobs.cli.summaries.analysis import format_pinned, format_report, format_suggestions
from clickcross.jobs.cli.summaries.crosses import format_cross
from clickcross.jobs.cli.summaries.experiments import format_comparison, format_importance, format_tuning
from clickcross.jobs.cli.terminal import exit_on_error, progress_on_stderr

app = typer.Typer()

crosses = typer.Typer(no_args_is_help=True, help="Inspect a cross, and search for new ones.")
app.add_typer(crosses, name="crosses")


@config_command(app, format_comparison)
def compare(
    config: "jobs.Config",
    entries: Annotated[
        list[str] | None, Argument(metavar="[MODEL|FILE]...", help="Model names, all, or config files.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Train with each of these values. Repeat it for every combination."),
    ] = None,
    days: Annotated[int | None, Option(metavar="N", help="Backtest on each of the N newest days.")] = None,
    date: Date = None,
) -> Any:
    """Train several models on the same rows, and show each one's gain beside its cost."""
    from clickcross.jobs.config.file import parse_grid

    return jobs.compare(entries or (), config, grid=parse_grid(grid or ()), date=date, days=days)


@config_command(app, format_importance)
def importance(
    config: "jobs.Config",
    model: Model = None,
    rows: Annotated[int, Option(metavar="N", help="The most rows of the holdout to score.")] = 50_000,
    date: Date = None,
) -> Any:
    """Show what each feature and cross is worth on the holdout, beside its cost."""
    return jobs.importance(config, model=model, date=date, rows=rows)


@config_command(app, format_tuning)
def tune(
    config: "jobs.Config",
    budget: Annotated[str, Option(metavar="TIME", help="How long to take, as in 90s, 10m or 2h.")] = "10m",
    trials: Annotated[int | None, Option(metavar="N", help="The most trials to run.")] = None,
    write: Annotated[bool, Option("--write", help="Put the recommended settings in the config.")] = False,
    date: Date = None,
) -> Any:
    """Search for better sizes, learning rates and penalties, on validation rows."""
    return jobs.tune(config, budget=budget, trials=trials, date=date, write=write)


@app.command()
def sql(
    query: Annotated[
        str | None, Argument(help="Without one, the tables and their columns are listed.")
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", metavar="FILE", help="Read the query from a file.")
    ] = None,
    output_format: Annotated[
        Literal["table", "csv", "json"] | None, Option("--format", help="By default a table.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Write the rows to a .csv, .json or .parquet file.")
    ] = None,
    warehouse: Annotated[str | None, Option(metavar="DIR", help="In place of a config.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Query the warehouse's tables with DuckDB."""
    skip_pandas()
    from clickcross.common.paths import parse_path
    from clickcross.jobs.analysis.sql_output import file_format, write_file, write_rows

    with exit_on_error(as_json), progress_on_stderr():
        if file and query:
            raise jobs.InputError("Give a query or --file, not both.")
        if file and not file.is_file():
            raise jobs.InputError(f"There is no file {file}.")
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file else query
        path = None if out is None else parse_path(out)
        if path and output_format not in (None, file_format(path)):
            raise jobs.InputError(
                f"The name of --out sets the format, and {path.name} is not {output_format}."
            )
        as_text = path is None or file_format(path) != "parquet"
        with jobs.sql_batches(
            text, config, warehouse=warehouse, overrides=overrides or (), as_text=as_text
        ) as batches:
            if path is None:
                return write_rows(batches, "json" if as_json else output_format or "table", sys.stdout)
            written = write_file(batches, path)
    print(json.dumps(asdict(written), default=str) if as_json else f"Wrote {written.rows:,} rows to {path}.")


@config_command(crosses, format_cross)
def show(
    config: "jobs.Config",
    cross: Annotated[
        str, Argument(metavar="NAME|A,B", help="A configured cross, or any features or columns.")
    ],
    first: Annotated[
        str | None, Option("--from", metavar="YYYY-MM-DD", help="By default the window's first day.")
    ] = None,
    last: Annotated[
        str | None, Option("--to", metavar="YYYY-MM-DD", help="By default the newest day.")
    ] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="A condition on the columns of events.")] = None,
    min_support: Annotated[int, Option(metavar="N", min=1, help="The impressions that a cell needs.")] = 30,
    top: Annotated[int, Option(metavar="N", min=1, help="How many cells to list.")] = 30,
    sort: Annotated[
        Literal["impressions", "ctr", "lift", "change"], Option(help="List the cells by this, highest first.")
    ] = "impressions",
    vs: Annotated[
        str | None, Option(metavar="DAY[..DAY]|previous", help="Another period to compare each cell with.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Write every cell to a .csv, .json or .parquet file.")
    ] = None,
) -> Any:
    """Show a cross's cells, their lift, reversals and collisions."""
    return jobs.show_cross(
        cross,
        config,
        first=first,
        last=last,
        where=where,
        min_support=min_support,
        top=top,
        sort=sort,
        vs=vs,
        out=out,
    )


@config_command(crosses, format_suggestions)
def suggest(
    config: "jobs.Config",
    write: Annotated[bool, Option("--write", help="Add the winners to the config.")] = False,
    most: Annotated[int, Option(metavar="N", help="The most crosses to suggest.")] = 8,
    rows: Annotated[int, Option(metavar="N", help="About how many rows to search.")] = 1_000_000,
    date: Date = None,
) -> Any:
    """Search for the crosses that lower held-out logloss."""
    return jobs.suggest_crosses(config, date=date, rows=rows, most=most, write=write)


@config_command(crosses, format_pinned)
def pin(config: "jobs.Config") -> Any:
    """Write the champion's automatic crosses and counts into the config, and stop searching."""
    return jobs.pin_crosses(config)


@config_command(app, format_report)
def report(config: "jobs.Config", out: Annotated[str, Option(metavar="FILE")] = "report.html") -> Any:
    """Write one HTML page on the models, the data and the crosses."""
    return jobs.report(config, out=out)
