"""The `clickcross` program, assembled from the command modules."""

import atexit
import gc
import sys
from importlib import metadata
from typing import Annotated

import typer
from typer import Option

from clickcross.jobs.cli.commands import analysis, onboarding, operations, pipeline, scoring, serving

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for module in (onboarding, pipeline, operations, scoring, serving, analysis):
    app.add_typer(module.app)


def _print_version(requested: bool) -> None:
    if requested:
        print(metadata.version("clickcross"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn click logs into feature crosses and a trained click-through-rate model."""


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its status."""
    # At the default threshold, garbage collection takes a fifth of the time of the imports.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    app(prog_name="clickcross")


def _skip_last_collection() -> None:
    """It would visit every object of the libraries, for up to a second. Without it, these two would report leaks."""
    if sys.modules.keys().isdisjoint(["onnx", "triton"]):
        gc.freeze()
