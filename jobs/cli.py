"""The command line. Each command calls the function of the same name in `clickcross.jobs`."""

from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from clickcross import jobs
from clickcross.jobs import summaries
from clickcross.jobs.terminal import execute

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

DEFAULT_CONFIG = Path("clickcross.yaml")

ConfigFile = Annotated[Path, Option("--config", "-c", metavar="FILE", help="The config file.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config value.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
Date = Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The last day to use.  [default: the newest]")]
Model = Annotated[str | None, Option(metavar="NAME", help="The model to train, in place of model.name.")]
Workers = Annotated[
    int | None, Option(metavar="N", help="Training processes, one GPU each where there are GPUs.")
]
Backend = Annotated[
    str | None, Option(metavar="horovod|torch", help="How workers talk.  [default: horovod if built]")
]
Promote = Annotated[bool, Option(help="Make the model the champion.")]
Refit = Annotated[bool, Option("--refit", help="Fit the bucket boundaries anew.")]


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
    logs: Annotated[str, Argument(help="A file, folder or quoted glob; it may hold {date}.")],
    label: Annotated[str, Option(metavar="COL", help="The column that says whether there was a click.")],
    time: Annotated[str | None, Option(metavar="COL", help="The column with the impression's time.")] = None,
    timezone: Annotated[str, Option(metavar="TZ", help="Where a day begins, such as Asia/Shanghai.")] = "UTC",
    exclude: Annotated[list[str] | None, Option(metavar="A,B", help="Columns to leave out.")] = None,
    header: Annotated[bool, Option(help="Without a header the columns are named c0, c1, ...")] = True,
    time_format: Annotated[str | None, Option(metavar="FORMAT", help="Needed only where ambiguous.")] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The text encoding of the logs.")] = "utf-8",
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
            config=config,
            force=force,
        ),
        summaries.initialized,
        as_json,
    )


@app.command()
def run(
    date: Date = None,
    model: Model = None,
    workers: Workers = None,
    backend: Backend = None,
    promote: Promote = True,
    refit: Refit = False,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Do all that is due: ingest, features and training."""
    execute(
        lambda: jobs.run(
            jobs.load_config(config, overrides or ()),
            date=date,
            model=model,
            workers=workers,
            backend=backend,
            promote=promote,
            refit=refit,
        ),
        summaries.ran,
        as_json,
    )


@app.command()
def ingest(
    date: Date = None,
    retract: Annotated[
        list[str] | None, Option(metavar="FILE", help="Remove a source file's rows instead.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Read new and changed log files into the events table."""
    execute(
        lambda: jobs.ingest(jobs.load_config(config, overrides or ()), date=date, retract=retract or ()),
        summaries.ingested,
        as_json,
    )


@app.command()
def features(
    date: Date = None,
    refit: Refit = False,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Count, fit and encode the training window."""
    execute(
        lambda: jobs.features(jobs.load_config(config, overrides or ()), date=date, refit=refit),
        summaries.built,
        as_json,
    )


@app.command()
def train(
    date: Date = None,
    model: Model = None,
    workers: Workers = None,
    backend: Backend = None,
    promote: Promote = True,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train and publish a model from the events already ingested."""
    execute(
        lambda: jobs.train(
            jobs.load_config(config, overrides or ()),
            date=date,
            model=model,
            workers=workers,
            backend=backend,
            promote=promote,
        ),
        summaries.ran,
        as_json,
    )


@app.command()
def score(
    file: Path,
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv or .parquet file to write.")],
    model: Annotated[
        str | None, Option(metavar="ID|DIR", help="A model or bundle.  [default: the champion]")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Copy a file's rows, in order, with a column p_click."""
    execute(
        lambda: jobs.score(
            file, out, model=model, config=jobs.load_config(config, overrides) if overrides else config
        ),
        summaries.scored,
        as_json,
    )


@app.command()
def install(part: Annotated[str, Argument(metavar="horovod|jars")], as_json: Json = False) -> None:
    """Build Horovod, or fetch Delta's JARs ahead of the first run."""
    execute(lambda: jobs.install(part), summaries.installed, as_json)


def main() -> None:
    app(prog_name="clickcross")
