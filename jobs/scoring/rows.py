"""Finds a model, and opens the files or the table that `score`, `evaluate` or `drift` is given."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import pyarrow as pa

from clickcross.common.columns import match_column
from clickcross.common.errors import InputError
from clickcross.common.paths import parse_path, remove
from clickcross.etl.ingest.sources.discovery import SourceFile, SourcePath
from clickcross.etl.ingest.sources.table_copies import copy_table_files
from clickcross.etl.readers.base import LogFile
from clickcross.etl.spark.session import use_spark
from clickcross.features.encoding.labels import label_columns
from clickcross.jobs.config.schema import Config, ConfigLike, load_config
from clickcross.jobs.scoring.inputs import open_logs, shared_schema
from clickcross.jobs.scoring.sql_step import needs_query, query_results
from clickcross.serving.bundle import MANIFEST_FILE
from clickcross.serving.model_registry import Registry
from clickcross.serving.preparer import Preparer, Problems
from clickcross.serving.scorer import Scorer

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)


def is_bundle_folder(model: str | Path | None) -> bool:
    """Returns whether the model is given by its folder, and so needs no warehouse."""
    return model is not None and (Path(model, MANIFEST_FILE).exists() or len(Path(model).parts) > 1)


def find_bundle(model: str | Path | None, config: ConfigLike) -> Path:
    """Returns the folder of a bundle, given its folder, its model id, or None for the champion."""
    if model and is_bundle_folder(model):
        return parse_path(model)
    return Registry(load_config(config).open_warehouse().models).folder(str(model) if model else None)


def load_if_needed(config: ConfigLike, model: str | Path | None) -> ConfigLike:
    """Loads the config, unless the model is given by its folder, and so needs none."""
    return config if is_bundle_folder(model) else load_config(config)


def config_section(name: str, bundle: Preparer, config: ConfigLike) -> dict[str, Any]:
    """Returns a section of a config from `load_if_needed`, or the bundle's own if none was loaded."""
    if isinstance(config, Config):
        return dict(getattr(config, name))
    return dict(bundle.manifest.config.get(name, {}))


@contextmanager
def open_scorer(model: str | Path | None, config: ConfigLike) -> Iterator[Scorer]:
    """Yields a scorer for many rows. That of a bundle uses the GPU if there is one, unless train.device is cpu.

    Args:
        config: The result of `load_if_needed`.
    """
    scorer = Scorer(find_bundle(model, config), snapshot=False)
    device = config_section("train", scorer, config).get("device", "auto")
    with nullcontext() if scorer.is_export else scorer.predictor.on_device(device):
        yield scorer


@dataclass(frozen=True)
class OpenRows:
    """The files that hold a model's input."""

    files: list[SourceFile]
    logs: list[LogFile]
    # The union of their columns.
    schema: pa.Schema
    model: Preparer
    config: Config | None
    scratch: Path

    def query_results(
        self, sql: bool | None, needed: Sequence[str] = (), is_labelled: bool = False
    ) -> Iterator[list[LogFile]] | None:
        """Runs the SQL step if it is due, and returns each file's result; otherwise None.

        Args:
            sql: Whether it is due. By default it is if the files lack a column of the model, or one of `needed`.
            is_labelled: Whether the result must have the rows' real labels.
        """
        manifest = self.model.manifest
        if sql is None:
            sql = needs_query(self.logs, [*self.model.columns, *needed], manifest.source)
        if not sql:
            return None
        logs = _query_config(self.config, self.model, self.logs).logs
        further = label_columns(self.model.encoding.spec.labels).values()
        return query_results(
            self.files, self.logs, logs, self.scratch, manifest.query_schema, is_labelled, further
        )


@contextmanager
def open_rows(
    file: str | Path,
    model: Preparer,
    config: ConfigLike,
    table: bool,
    sql: bool | None,
    spark: "SparkSession | None",
    *,
    out: Path | None = None,
    extra: Sequence[str] = (),
) -> Iterator[OpenRows]:
    """Opens a model's input. The arguments are those of `score`, and `extra` names other columns that will be read.

    Raises:
        InputError: If there is no such input, or it is empty.
    """
    source = model.manifest.source
    input_path = SourcePath(str(file), Path.cwd(), in_catalog=table)
    may_need_spark = table or source.sql or input_path.is_table(file)
    loaded = None
    if may_need_spark and (isinstance(config, Config) or Path(config).exists()):
        loaded = load_config(config)
    with use_spark(spark or (loaded.spark if loaded else None)), _scratch_folder(loaded) as scratch:
        files = copy_table_files(_input_files(input_path, out), scratch, source.timezone)
        is_one_file = not table and parse_path(file).is_file()
        logs = open_logs(files, model, source, is_one_file, extra)
        if source.sql and not source.header and not sql:
            # The query's result has a header, even though the raw logs have none.
            named = open_logs(files, model, source.model_copy(update={"header": True}), is_one_file, extra)
            logs = named if all(match_column(name, named[0].columns) for name in model.columns) else logs
        if not (schema := shared_schema(logs)):
            raise InputError(f"{file} is empty.")
        yield OpenRows(files, logs, schema, model, loaded, scratch)


def report_problems(problems: Problems) -> dict[str, int]:
    """Warns of truncated lists, and returns for each feature how many of its values could not be read."""
    for name, values in problems.truncated.items():
        logger.warning("%s: %s values were past max_length, and are left out.", name, f"{values:,}")
    return {name: count for name, (count, _) in problems.unreadable.items()}


def _input_files(input_path: SourcePath, out: Path | None) -> list[SourceFile]:
    """Returns the files to score, without any earlier output that lies among them."""
    found = input_path.files()
    files = [file for file in found if not out or not file.path.resolve().is_relative_to(out.resolve())]
    if found and not files:
        raise InputError(f"--out must name a new file, and {out} is the input.")
    if not files:
        raise input_path.missing()
    return files


@contextmanager
def _scratch_folder(config: Config | None) -> Iterator[Path]:
    """Yields a temporary folder that Spark's tasks can reach."""
    if config is None or config.spark.master.startswith("local"):
        with tempfile.TemporaryDirectory(prefix="clickcross-") as folder:
            yield Path(folder)
        return
    shared = config.open_warehouse().scoring / uuid4().hex
    try:
        yield shared
    finally:
        remove(shared)


def _query_config(config: Config | None, model: Preparer, logs: Sequence[LogFile]) -> Config:
    """Returns a config with the query that the model was trained on, and the side tables' current paths."""
    source = model.manifest.source
    if not source.sql:
        raise InputError("--sql was given, but this model's config has no source.sql.")
    if config is None and source.tables:
        missing = [name for name in model.columns if not match_column(name, logs[0].columns)]
        raise InputError(
            f"{logs[0].path} lacks {f'the column {missing[0]!r}, which' if missing else 'what'} source.sql makes "
            "from the side tables. Name the config that says where those lie, with -c."
        )
    config = config or Config.model_validate(model.manifest.config)
    tables = {name: config.source.tables.get(name, table) for name, table in source.tables.items()}
    return config.model_copy(update={"source": source.model_copy(update={"tables": tables})})
