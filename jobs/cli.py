"""The command line. Each command calls one function of `clickcross.jobs`."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import metadata
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from clickcross import jobs
from clickcross.jobs import cross_summaries, summaries
from clickcross.jobs.terminal import execute, explained, narrated

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

days = typer.Typer(no_args_is_help=True, help="Check days, and settle one that is quarantined.")
app.add_typer(days, name="days")

crosses = typer.Typer(no_args_is_help=True, help="Look into a cross, and search for new ones.")
app.add_typer(crosses, name="crosses")

DEFAULT_CONFIG = Path("clickcross.yaml")

ConfigFile = Annotated[Path, Option("--config", "-c", metavar="FILE", help="The config file.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config value.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
Day = Annotated[str, Argument(metavar="YYYY-MM-DD")]
Date = Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The last day to use; by default the newest.")]
Model = Annotated[str | None, Option(metavar="NAME", help="The model to train, in place of model.name.")]
Workers = Annotated[
    int | None, Option(metavar="N", help="Training processes, a GPU each where there are GPUs.")
]
Backend = Annotated[
    str | None, Option(metavar="horovod|torch", help="How workers talk; Horovod if it is built.")
]
Full = Annotated[bool, Option("--full", help="Retrain from nothing, even where a warm start would do.")]
Promote = Annotated[bool, Option(help="Make the model the champion if it passes the gate.")]
Bundle = Annotated[str | None, Option(metavar="ID|DIR", help="A model or bundle.  [default: the champion]")]
Refit = Annotated[bool, Option("--refit", help="Fit the bucket boundaries anew.")]


def configured(group: typer.Typer, describe: Callable[[Any], str]) -> Callable[[Callable[..., Any]], None]:
    """Registers a function of the loaded config as a command that also takes -c, --set and --json."""

    def register(function: Callable[..., Any]) -> None:
        @wraps(function)
        def command(config: Path, overrides: list[str] | None, as_json: bool, **options: Any) -> None:
            execute(lambda: function(jobs.load_config(config, overrides or ()), **options), describe, as_json)

        shared = [
            ("config", ConfigFile, DEFAULT_CONFIG),
            ("overrides", Overrides, None),
            ("as_json", Json, False),
        ]
        parameters = [
            *list(signature(function).parameters.values())[1:],
            *(
                Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=default)
                for name, kind, default in shared
            ),
        ]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        group.command()(command)

    return register


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("clickcross"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn click logs into feature crosses and a trained click-through-rate model."""


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("clickcross-demo"), as_json: Json = False
) -> None:
    """Generate a week of logs and run the whole flow on them."""
    execute(lambda: jobs.demo(folder), summaries.demonstrated, as_json)


@app.command()
def init(
    logs: Annotated[str, Argument(help="A file, folder, Delta table or quoted glob; it may hold {date}.")],
    label: Annotated[str, Option(metavar="COL", help="The column that says whether there was a click.")],
    time: Annotated[str | None, Option(metavar="COL", help="The column with the impression's time.")] = None,
    timezone: Annotated[str, Option(metavar="TZ", help="Where a day begins, such as Asia/Shanghai.")] = "UTC",
    exclude: Annotated[list[str] | None, Option(metavar="A,B", help="Columns to leave out.")] = None,
    header: Annotated[bool, Option(help="Without a header the columns are named c0, c1, ...")] = True,
    time_format: Annotated[str | None, Option(metavar="FORMAT", help="Needed only where ambiguous.")] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The text encoding of the logs.")] = "utf-8",
    decimal: Annotated[str | None, Option(metavar=".|,", help="Needed only where ambiguous.")] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing config.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: Json = False,
) -> None:
    """Profile the logs and write a commented config."""
    excluded = [name for names in exclude or () for name in names.split(",") if name.strip()]
    execute(
        lambda: jobs.init(
            logs,
            label,
            time=time,
            timezone=timezone,
            exclude=excluded,
            header=header,
            time_format=time_format,
            encoding=encoding,
            decimal=decimal,
            config=config,
            force=force,
        ),
        summaries.initialized,
        as_json,
    )


@configured(app, summaries.ran)
def run(
    config: "jobs.Config",
    date: Date = None,
    model: Model = None,
    workers: Workers = None,
    backend: Backend = None,
    full: Full = False,
    promote: Promote = True,
    refit: Refit = False,
) -> Any:
    """Do all that is due: ingest, checks, features, training and the gate."""
    return jobs.run(
        config,
        date=date,
        model=model,
        workers=workers,
        backend=backend,
        full=full,
        promote=promote,
        refit=refit,
    )


@configured(app, summaries.ingested)
def ingest(
    config: "jobs.Config",
    date: Date = None,
    retract: Annotated[
        list[str] | None, Option(metavar="FILE", help="Remove a source file's rows instead.")
    ] = None,
) -> Any:
    """Read new and changed log files into the events table."""
    return jobs.ingest(config, date=date, retract=retract or ())


@configured(app, summaries.built)
def features(config: "jobs.Config", date: Date = None, refit: Refit = False) -> Any:
    """Count, check, fit and encode the training window."""
    return jobs.features(config, date=date, refit=refit)


@configured(app, summaries.ran)
def train(
    config: "jobs.Config",
    date: Date = None,
    model: Model = None,
    workers: Workers = None,
    backend: Backend = None,
    full: Full = False,
    promote: Promote = True,
) -> Any:
    """Train and gate a model on the events already ingested."""
    return jobs.train(
        config, date=date, model=model, workers=workers, backend=backend, full=full, promote=promote
    )


@configured(app, summaries.backfilled)
def backfill(
    config: "jobs.Config",
    first: Annotated[str, Option("--from", metavar="YYYY-MM-DD", help="The first day.")],
    last: Annotated[str, Option("--to", metavar="YYYY-MM-DD", help="The last day.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and write nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Redo what is fresh too.")] = False,
) -> Any:
    """Build the tables for a range of days."""
    return (jobs.plan_backfill if dry_run else jobs.backfill)(config, first=first, last=last, force=force)


@configured(app, summaries.status)
def status(
    config: "jobs.Config",
    check: Annotated[bool, Option("--check", help="Exit 3 if the data or the champion is too old.")] = False,
) -> Any:
    """Show what each day has, what it lacks, and why."""
    return jobs.status(config, check=check)


@configured(app, summaries.models)
def models(config: "jobs.Config") -> Any:
    """List the models, with their metrics and what the gate said."""
    return jobs.models(config)


@configured(app, summaries.champion)
def promote(config: "jobs.Config", model: Annotated[str | None, Argument(metavar="[ID]")] = None) -> Any:
    """Make a model the champion, and release a rollback's hold."""
    return jobs.promote(config, model=model)


@configured(app, summaries.champion)
def rollback(config: "jobs.Config") -> Any:
    """Bring back the previous champion, and hold it."""
    return jobs.rollback(config)


@configured(app, summaries.collected)
def gc(config: "jobs.Config") -> Any:
    """Compact the tables, and delete what is past the retention."""
    return jobs.gc(config)


@configured(days, summaries.arrived)
def arrived(config: "jobs.Config", day: Day) -> Any:
    """Say whether a day's logs are all there."""
    return jobs.day_arrived(config, day=day)


@configured(days, summaries.checked)
def check(config: "jobs.Config", date: Date = None) -> Any:
    """Check the window's days; exit 3 if the newest fails."""
    return jobs.check_days(config, date=date)


@configured(days, summaries.decided)
def accept(config: "jobs.Config", day: Day) -> Any:
    """Let a day be learned, whatever its checks said."""
    return jobs.accept_day(config, day=day)


@configured(days, summaries.decided)
def skip(config: "jobs.Config", day: Day) -> Any:
    """Leave a day out, with no further alarm."""
    return jobs.skip_day(config, day=day)


@app.command()
def score(
    file: Path,
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv or .parquet file to write.")],
    model: Bundle = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Copy a file's rows, in order, with a column p_click."""
    execute(
        lambda: jobs.score(file, out, model=model, config=_lazily(config, overrides)),
        summaries.scored,
        as_json,
    )


@app.command()
def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    model: Bundle = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a model's network as ONNX, beside its encoding."""
    execute(
        lambda: jobs.export(out, model=model, config=_lazily(config, overrides)), summaries.exported, as_json
    )


def _lazily(config: Path, overrides: list[str] | None) -> "jobs.Config | Path":
    """A bundle's folder needs no config file."""
    return jobs.load_config(config, overrides) if overrides else config


@configured(app, summaries.compared)
def compare(
    config: "jobs.Config",
    entries: Annotated[
        list[str], Argument(metavar="MODEL|FILE...", help="Model names, all, or config files.")
    ],
    days: Annotated[int | None, Option(metavar="N", help="Backtest on each of the N newest days.")] = None,
    date: Date = None,
) -> Any:
    """Train several models on the same rows, and show each one's gain beside its cost."""
    return jobs.compare(entries, config, date=date, days=days)


@app.command()
def sql(
    query: Annotated[
        str | None, Argument(help="Without one, the tables and their columns are listed.")
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", metavar="FILE", help="Read the query from a file.")
    ] = None,
    form: Annotated[Literal["table", "csv", "json"], Option("--format")] = "table",
    warehouse: Annotated[Path | None, Option(metavar="DIR", help="In place of a config.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Query the warehouse's tables with DuckDB."""
    from clickcross.jobs.query_output import write_rows

    with explained(as_json), narrated():
        if file and (query or not file.is_file()):
            raise jobs.InputError(
                "Give a query or --file, not both." if query else f"There is no file {file}."
            )
        text = file.read_text(encoding="utf-8-sig", errors="replace") if file else query
        with jobs.sql_batches(
            text, config, warehouse=warehouse, overrides=overrides or (), as_text=True
        ) as batches:
            write_rows(batches, "json" if as_json else form, sys.stdout)


@configured(crosses, cross_summaries.shown)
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
) -> Any:
    """Show a cross's cells, their lift, reversals and collisions."""
    return jobs.show_cross(
        cross, config, first=first, last=last, where=where, min_support=min_support, top=top
    )


@configured(crosses, cross_summaries.suggested)
def suggest(
    config: "jobs.Config",
    write: Annotated[bool, Option("--write", help="Add the winners to the config.")] = False,
    most: Annotated[int, Option(metavar="N", help="The most crosses to suggest.")] = 8,
    rows: Annotated[int, Option(metavar="N", help="About how many rows to search.")] = 1_000_000,
    date: Date = None,
) -> Any:
    """Search for the crosses that lower held-out logloss."""
    return jobs.suggest_crosses(config, date=date, rows=rows, most=most, write=write)


@configured(app, summaries.reported)
def report(config: "jobs.Config", out: Annotated[Path, Option(metavar="FILE")] = Path("report.html")) -> Any:
    """Write one HTML page on the models, the data and the crosses."""
    return jobs.report(config, out=out)


@app.command()
def install(
    part: Annotated[str, Argument(metavar="horovod|jars|dags")],
    to: Annotated[Path | None, Option(metavar="DIR", help="Airflow's DAG folder.")] = None,
    as_json: Json = False,
) -> None:
    """Build Horovod, fetch Delta's JARs, or copy the Airflow DAGs."""
    execute(lambda: jobs.install(part, to), summaries.installed, as_json)


def main() -> None:
    app(prog_name="clickcross")
