"""The commands that start a project: `demo` and `init`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from clickcross import jobs
from clickcross.jobs.cli.options import (
    DEFAULT_CONFIG,
    ConfigFile,
    InCatalog,
    Json,
)
from clickcross.jobs.cli.summaries.onboarding import format_demo, format_init
from clickcross.jobs.cli.terminal import execute

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("clickcross-demo"), as_json: Json = False
) -> None:
    """Generate a week of logs and run the whole flow on them."""
    execute(lambda: jobs.demo(folder), format_demo, as_json)


@app.command()
def init(
    logs: Annotated[str, Argument(help="A file, folder, Delta table or quoted glob; it may hold {date}.")],
    label: Annotated[str, Option(metavar="COL", help="The column that says whether there was a click.")],
    time: Annotated[str | None, Option(metavar="COL", help="The column with the impression's time.")] = None,
    timezone: Annotated[
        str, Option(metavar="TZ", help="The time zone of days, such as Asia/Shanghai.")
    ] = "UTC",
    labels: Annotated[list[str] | None, Option(metavar="A,B", help="Further labels to predict.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="A,B", help="Columns to leave out.")] = None,
    header: Annotated[bool, Option(help="Without a header the columns are named c0, c1, ...")] = True,
    time_format: Annotated[str | None, Option(metavar="FORMAT", help="Needed only where ambiguous.")] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The text encoding of the logs.")] = "utf-8",
    decimal: Annotated[str | None, Option(metavar=".|,", help="Needed only where ambiguous.")] = None,
    separator: Annotated[str | None, Option(metavar="TEXT", help="Needed only if none is detected.")] = None,
    quote: Annotated[
        str | None, Option(metavar="CHAR|none", help="Quotes values; detected by default.")
    ] = None,
    escape: Annotated[str | None, Option(metavar="CHAR|none", help="Escapes a quote or separator.")] = None,
    null: Annotated[list[str] | None, Option(metavar="TEXT", help="A marker for a missing value.")] = None,
    positive: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A label value that means a click.")
    ] = None,
    table: InCatalog = False,
    force: Annotated[bool, Option("--force", help="Replace an existing config.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: Json = False,
) -> None:
    """Profile the logs and write a commented config."""
    execute(
        lambda: jobs.init(
            logs,
            label,
            time=time,
            timezone=timezone,
            labels=_names(labels),
            exclude=_names(exclude),
            header=header,
            time_format=time_format,
            encoding=encoding,
            decimal=decimal,
            separator=separator,
            quote=quote,
            escape=escape,
            null=null or (),
            positive=positive or (),
            table=table,
            config=config,
            force=force,
        ),
        format_init,
        as_json,
    )


def _names(lists: list[str] | None) -> list[str]:
    return [name for names in lists or () for name in names.split(",") if name.strip()]
