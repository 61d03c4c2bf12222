"""The commands that use a trained model: `score`, `evaluate`, `drift`, `embeddings` and `export`."""

from typing import Annotated

import typer
from typer import Argument, Option

from clickcross import jobs
from clickcross.common.errors import NeedsAttention
from clickcross.jobs.cli.options import (
    DEFAULT_CONFIG,
    Bundle,
    ConfigFile,
    InCatalog,
    Json,
    Overrides,
    config_or_path,
)
from clickcross.jobs.cli.summaries.scoring import (
    format_drift,
    format_embeddings,
    format_evaluation,
    format_export,
    format_score,
)
from clickcross.jobs.cli.terminal import execute
from clickcross.serving.drift.report import DEFAULT_THRESHOLD

app = typer.Typer()

Rows = Annotated[str, Argument(help="A file, folder, Delta table or quoted glob.")]
RunSql = Annotated[
    bool | None, Option("--sql/--no-sql", help="Run source.sql first. By default, inferred from the columns.")
]


@app.command()
def score(
    rows: Rows,
    out: Annotated[
        str, Option(metavar="PATH", help="A .csv, .tsv, .jsonl or .parquet file, or a Delta table.")
    ],
    model: Bundle = None,
    table: InCatalog = False,
    sql: RunSql = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Score rows: copy them, in order, with a p_click column, and one for each further label."""
    execute(
        lambda: jobs.score(
            rows, out, model=model, config=config_or_path(config, overrides), table=table, sql=sql
        ),
        format_score,
        as_json,
    )


@app.command()
def evaluate(
    rows: Rows,
    by: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Break the metrics down by a column.  [default: metrics.by]"),
    ] = None,
    model: Bundle = None,
    table: InCatalog = False,
    sql: RunSql = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show a model's metrics, with intervals, on labelled rows."""
    execute(
        lambda: jobs.evaluate(
            rows, by=by or None, model=model, config=config_or_path(config, overrides), table=table, sql=sql
        ),
        format_evaluation,
        as_json,
    )


@app.command()
def drift(
    rows: Rows,
    threshold: Annotated[
        float, Option(metavar="SHARE", help="Flag a feature once this share of its values has moved.")
    ] = DEFAULT_THRESHOLD,
    model: Bundle = None,
    table: InCatalog = False,
    sql: RunSql = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Compare rows with those of training. Exit with 3 if a feature is far off."""
    result = execute(
        lambda: jobs.drift(
            rows,
            threshold=threshold,
            model=model,
            config=config_or_path(config, overrides),
            table=table,
            sql=sql,
        ),
        format_drift,
        as_json,
    )
    if result.flagged:
        raise typer.Exit(NeedsAttention.exit_code)


@app.command()
def embeddings(
    feature: Annotated[str, Argument(help="A feature that the model embeds.")],
    out: Annotated[str, Option(metavar="FILE", help="A .parquet, .jsonl, .csv or .tsv file.")],
    model: Bundle = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a feature's values and their vectors."""
    execute(
        lambda: jobs.embeddings(feature, out, model=model, config=config_or_path(config, overrides)),
        format_embeddings,
        as_json,
    )


@app.command()
def export(
    out: Annotated[str, Option(metavar="DIR", help="A new folder.")],
    model: Bundle = None,
    config: ConfigFile = DEFAULT_CONFIG,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a model's network as ONNX, beside its encoding."""
    execute(
        lambda: jobs.export(out, model=model, config=config_or_path(config, overrides)),
        format_export,
        as_json,
    )
