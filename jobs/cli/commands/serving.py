"""The command `serve`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from clickcross import jobs
from clickcross.jobs.cli.options import DEFAULT_CONFIG, Bundle, ConfigFile, Json, Overrides, config_or_path
from clickcross.jobs.cli.terminal import exit_on_error, progress_on_stderr
from clickcross.serving.server import settings as defaults

if TYPE_CHECKING:
    from clickcross.jobs.scoring.serve import ServerInfo

app = typer.Typer()

TokenFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        exists=True,
        dir_okay=False,
        help=f"The callers' token.  [default: ${defaults.TOKEN_VARIABLE}]",
    ),
]


@app.command()
def serve(
    model: Bundle = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = defaults.HOST,
    port: Annotated[int, Option(metavar="N", help="0 takes a free one.")] = defaults.PORT,
    workers: Annotated[int, Option(metavar="N", help="Processes; 0 for one on each core.")] = 1,
    threads: Annotated[int | None, Option(metavar="N", help="Each worker's threads.")] = None,
    token_file: TokenFile = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Without a token, let anyone call.")] = False,
    name: Annotated[str, Option(help="The model's name under /v2/models.")] = defaults.MODEL_NAME,
    max_body_mb: Annotated[float, Option(metavar="N", help="The largest body.")] = defaults.MAX_BODY_MB,
    max_rows: Annotated[int, Option(metavar="N", help="The most rows in a request.")] = defaults.MAX_ROWS,
    max_queue: Annotated[
        int, Option(metavar="N", help="The most requests that wait in a worker.")
    ] = defaults.MAX_QUEUE,
    poll_seconds: Annotated[
        float | None, Option(metavar="N", help="How often to look for a new model.  [default: 1; on S3, 10]")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Serve a model over HTTP, and follow the champion."""

    def announce(server: "ServerInfo") -> None:
        text = f"Serving {server.model_id} at {server.url}"
        print(json.dumps(asdict(server)) if as_json else text, flush=True)

    with exit_on_error(as_json), progress_on_stderr():
        jobs.serve(
            model=model,
            config=config_or_path(config, overrides),
            host=host,
            port=port,
            workers=workers,
            threads=threads,
            token=token_file.read_text("utf-8-sig", "replace") if token_file else None,
            no_auth=no_auth,
            name=name,
            max_body_mb=max_body_mb,
            max_rows=max_rows,
            max_queue=max_queue,
            poll_seconds=poll_seconds,
            on_ready=announce,
        )
