"""A command's output: its result on stdout, and its progress, log messages and errors on stderr."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from clickcross.common import progress
from clickcross.common.errors import ClickcrossError, needing_full_install
from clickcross.common.startup import skip_pandas
from clickcross.jobs.formatting import as_json_data
from clickcross.train.distributed.rank_env import joined_ranks


def execute[Result](
    work: Callable[[], Result], format_result: Callable[[Result], str], as_json: bool
) -> Result:
    """Runs a command's work, prints its result as text or JSON, and returns it."""
    with exit_on_error(as_json), progress_on_stderr():
        skip_pandas()
        result: Any = work()
    if _is_rank_zero():
        print(json.dumps(as_json_data(result), default=str, indent=2) if as_json else format_result(result))
    return result


def _is_rank_zero() -> bool:
    """A launcher merges the output of all ranks, so only rank 0 prints the result."""
    return not any(place.rank for place in joined_ranks)


@contextmanager
def exit_on_error(as_json: bool) -> Iterator[None]:
    """Prints an expected error as one line with no traceback, and exits with its code."""
    try:
        with needing_full_install():
            yield
    except BrokenPipeError:
        # Typer exits quietly when the reader of a pipe, such as `head`, closes it.
        raise
    except Exception as error:
        # A full disk or an unreachable object store is not a bug, so it needs no traceback.
        if not (
            isinstance(error, ClickcrossError | OSError) or type(error).__module__.startswith("botocore")
        ):
            raise
        code = error.exit_code if isinstance(error, ClickcrossError) else 1
        print(f"error: {error}", file=sys.stderr)
        if as_json and _is_rank_zero():
            print(json.dumps({"error": str(error), "exit_code": code}))
        raise SystemExit(code) from None


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since progress bars replace it to print above themselves.
        sys.stderr.write(f"{prefix}{record.getMessage()}\n")


@contextmanager
def progress_on_stderr() -> Iterator[None]:
    """Sends the `clickcross` logger to stderr, with progress bars if that is a terminal."""
    logger = logging.getLogger("clickcross")
    logger.addHandler(handler := _StderrHandler())
    # Py4J logs a traceback for Ctrl-C, and would print it if the root logger had no handler.
    logging.basicConfig(handlers=[logging.NullHandler()])
    logger.setLevel(logging.INFO)
    try:
        with _progress_bars() if sys.stderr.isatty() else nullcontext():
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _progress_bars() -> Iterator[None]:
    # Imported here, since a server or a scheduled run need not wait for it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
    tasks: dict[str, TaskID] = {}

    def update_bar(title: str, done: float, total: float) -> None:
        if title not in tasks:
            tasks[title] = bars.add_task(title, total=None)
        bars.update(tasks[title], completed=done, total=total if done and total else None)
        if total and done >= total:
            bars.remove_task(tasks.pop(title))

    token = progress.listener.set(update_bar)
    try:
        with bars:
            yield
    finally:
        progress.listener.reset(token)
