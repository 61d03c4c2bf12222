"""`score`: a file's rows, in order, with a column of click probabilities."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickcross.features import progress
from clickcross.features.columns import find_column, name_key
from clickcross.features.errors import InputError
from clickcross.features.files import atomically, located
from clickcross.features.formats import open_log
from clickcross.features.formats.base import COMPRESSIONS, LogFile, OnMalformed
from clickcross.features.formats.folders import folder_values
from clickcross.features.labels import SPELLINGS
from clickcross.features.values import as_text, canonical_ids
from clickcross.jobs.config import ConfigLike, load_config
from clickcross.train.bundle import MANIFEST_FILE
from clickcross.train.preparer import Problems
from clickcross.train.registry import Registry
from clickcross.train.scorer import Scorer

logger = logging.getLogger(__name__)

SCORE = "p_click"
SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}


@dataclass(frozen=True)
class Scored:
    model_id: str
    rows: int
    out: Path
    seconds: dict[str, float]


def score(
    file: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    config: ConfigLike = "clickcross.yaml",
) -> Scored:
    """Scores with the champion, a model id, or a bundle's folder, which needs no config."""
    file, out, seconds = located(file), located(out), dict[str, float]()
    if out.resolve() == file.resolve() or out.is_dir():
        raise InputError(
            f"--out must name a new file, and {out} is {'a folder' if out.is_dir() else 'the input'}."
        )
    with progress.timed(seconds, "score"):
        scorer = Scorer(bundle_of(model, config))
        log = _open(file, scorer)
        if find_column(SCORE, log.columns):
            raise InputError(f"{file} has a column {SCORE!r} already.")
        problems, in_file = Problems(), set(map(name_key, log.typed))
        typed = [name for name in scorer.columns if name_key(name) in in_file]
        with _writer(out, log.schema.append(pa.field(SCORE, pa.float32()))) as write:
            for batch in log.batches(on_malformed=_refusal(file)):
                predicted = scorer.logits(scorer.raw(batch)._replace(typed=typed), problems).sigmoid().numpy()
                write(batch.append_column(SCORE, pa.array(predicted)))
                progress.report("Scoring", problems.rows, 0)
            problems.require_few(str(file))
        for name, values in problems.cut.items():
            logger.warning("%s: %s values were past max_length, and are left out.", name, f"{values:,}")
        progress.report("Scoring", 1, 1)
    return Scored(scorer.manifest.id, problems.rows, out, seconds)


def bundle_of(model: str | Path | None, config: ConfigLike) -> Path:
    if model is not None and (Path(model, MANIFEST_FILE).exists() or len(Path(model).parts) > 1):
        return located(model)
    return Registry(load_config(config).open_warehouse().models).folder(str(model) if model else None)


def _refusal(file: Path) -> OnMalformed:
    def refuse(text: str, reason: str) -> None:
        raise InputError(f"{file} cannot be scored row for row: {reason}, in: {text[:200]!r}")

    return refuse


def _open(file: Path, scorer: Scorer) -> LogFile:
    """Reads the file as the model's own logs were read."""
    source = scorer.manifest.source
    # The model reads what the SQL step made of the logs, and that has names.
    log = open_log(file, source.model_copy(update={"header": True}) if source.sql else source, scorer.columns)
    if log.is_positional:
        placed = [name for name in scorer.manifest.columns if re.fullmatch(r"c\d+", name)]
        log = _named_by_position(log, placed, source.label)
    log = log.with_constants(
        {name: value for name, value in folder_values(str(file)).items() if find_column(name, scorer.columns)}
    )
    for column in scorer.columns:
        log.require(column)
    return log


def _named_by_position(log: LogFile, trained_on: list[str], label: str) -> LogFile:
    """Rows to score often lack the label, which moves every column after it."""
    if len(log.columns) == len(trained_on):
        return log
    without_label = [name for name in trained_on if not find_column(label, [name])]
    at = trained_on.index(find_column(label, trained_on) or label)
    if len(log.columns) == len(without_label):
        first = next(log.batches(_refusal(log.path)))
        looks_like_label = (
            at < len(log.columns) and set(canonical_ids(first[at]).tolist()) <= SPELLINGS.keys()
        )
        if not looks_like_label:
            return replace(log, stored=pa.schema([(name, pa.string()) for name in without_label]))
    raise InputError(
        f"{log.path} has no header and {len(log.columns)} columns, but the model's had {len(trained_on)}, "
        f"and it is not clear which are which. Add a header line: {', '.join(trained_on[:3])}, ..."
    )


@contextmanager
def _writer(out: Path, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """The format follows the name. The file appears only once it is whole."""
    compression = COMPRESSIONS.get(out.suffix.lower())
    suffix = (out.with_suffix("") if compression else out).suffix.lower()
    if suffix not in SEPARATORS and (suffix != ".parquet" or compression):
        raise InputError(
            f"--out must end in .parquet, .csv or .tsv (the last two also with .gz), not {out.name!r}."
        )
    nested = [field.name for field in schema if pa.types.is_nested(field.type)]
    if nested and suffix != ".parquet":
        raise InputError(f"The column {nested[0]!r} holds lists or maps, so --out must be a .parquet file.")
    with atomically(out) as draft:
        if suffix == ".parquet":
            with pq.ParquetWriter(draft, schema) as parquet:
                yield parquet.write_batch
            return
        with pa.output_stream(str(draft), compression=compression) as stream:

            def write(batch: pa.RecordBatch, header: bool = False) -> None:
                texts = pl.DataFrame(pa.table([as_text(column) for column in batch.columns], schema.names))
                stream.write(texts.write_csv(separator=SEPARATORS[suffix], include_header=header).encode())

            write(pa.RecordBatch.from_pylist([], schema), header=True)
            yield write
