"""The options that commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from clickcross import jobs
from clickcross.jobs.cli.terminal import execute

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
    str | None, Option(metavar="horovod|torch", help="How workers communicate; Horovod if it is built.")
]
Full = Annotated[bool, Option("--full", help="Retrain from scratch, even where a warm start would do.")]
Promote = Annotated[bool, Option(help="Make the model the champion if it passes the gate.")]
Bundle = Annotated[str | None, Option(metavar="ID|DIR", help="A model or bundle.  [default: the champion]")]
InCatalog = Annotated[bool, Option("--table", help="The argument names a table in Spark's catalog.")]
Refit = Annotated[bool, Option("--refit", help="Fit the bucket boundaries again.")]


def config_or_path(config: Path, overrides: list[str] | None) -> "jobs.Config | Path":
    """Loads the config only if it has overrides, because a bundle's folder needs no config file."""
    return jobs.load_config(config, overrides) if overrides else config


def config_command(
    group: typer.Typer, format_result: Callable[[Any], str]
) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator that registers a command with the shared options -c, --set and --json.

    The decorated function takes the loaded config first, and returns a result for `format_result`.
    """

    def register(function: Callable[..., Any]) -> None:
        @wraps(function)
        def command(config: Path, overrides: list[str] | None, as_json: bool, **options: Any) -> None:
            execute(
                lambda: function(jobs.load_config(config, overrides or ()), **options), format_result, as_json
            )

        shared = [
            ("config", ConfigFile, DEFAULT_CONFIG),
            ("overrides", Overrides, None),
            ("as_json", Json, False),
        ]
        parameters = [
            *list(signature(function).parameters.values())[1:],
            *(
                Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
                for name, annotation, default in shared
            ),
        ]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        group.command()(command)

    return register
