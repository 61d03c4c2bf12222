"""`init`: profiles the logs and writes a first config."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import yaml
from pydantic import ValidationError

from clickcross.etl.discovery import SourceFile, SourcePath
from clickcross.features.columns import LABEL, find_column, require_column
from clickcross.features.errors import InputError
from clickcross.features.files import write_text
from clickcross.features.logfile import LogFile
from clickcross.features.profiling import Verdict, judge_column
from clickcross.features.source import Source
from clickcross.features.stamping import Stamper
from clickcross.features.times import EPOCH_UNITS
from clickcross.jobs.config import FORMAT, explain

SAMPLE_ROWS = 300_000
SAMPLE_FILES = 20

TEMPLATE = """\
# Relative paths are relative to this file.
format: {format}
warehouse: ./warehouse

source:
{source}

# Decided from a sample of {rows:,} rows. Not every leak can be seen in the data, so check that each
# of these columns is known before the impression is shown.
features:
{features}

# A cross has one weight for each combination of its features, hashed into `buckets`.
crosses:
  # {example}

model:
  name: wide_deep  # or lr, dcn

train:
  window: 28d  # how many of the newest days to learn from
"""


@dataclass(frozen=True)
class Initialized:
    config: Path
    rows_sampled: int
    # Each feature's type, and why each other column was left out.
    features: dict[str, str]
    left_out: dict[str, str]


def init(
    logs: str | Path,
    label: str,
    *,
    time: str | None = None,
    timezone: str = "UTC",
    exclude: Sequence[str] = (),
    header: bool = True,
    time_format: str | None = None,
    encoding: str = "utf-8",
    config: str | Path = "clickcross.yaml",
    force: bool = False,
) -> Initialized:
    """Profiles the logs (a file, folder or glob) and writes a commented config."""
    config, logs = Path(config), str(Path(logs).expanduser())
    if config.exists() and not force:
        raise InputError(
            f"{config} exists already. Pass --force to replace it, or name another file with -c."
        )
    options = {
        "time": time,
        "time_format": time_format,
        "timezone": timezone,
        "header": header,
        "encoding": encoding,
    }
    try:
        path = logs if Path(logs).is_absolute() else os.path.relpath(logs, config.parent)
        source = Source.model_validate({"path": path, "label": label, **options})
    except ValidationError as error:
        raise InputError(explain(error)) from None
    where = SourcePath(logs, Path.cwd())
    files = where.files(skip=config.parent / "warehouse")
    if not files:
        raise where.missing()
    sample, labels, source = _sample(files, source)

    named = {require_column(name, sample.column_names, logs): "excluded" for name in exclude}
    roles = {find_column(name, sample.column_names) for name in (source.label, source.time) if name}
    verdicts = {
        name: Verdict(None, named[name])
        if name in named
        else judge_column(name, column.combine_chunks(), labels)
        for name, column in zip(sample.column_names, sample.columns, strict=True)
        if name not in roles
    }
    features = {name: verdict.kind for name, verdict in verdicts.items() if verdict.kind}
    left_out = {name: verdict.why for name, verdict in verdicts.items() if not verdict.kind}
    if not features:
        reasons = "; ".join(f"{name}: {why}" for name, why in left_out.items())
        raise InputError(f"{logs} has no column that could be a feature. {reasons}".strip())
    write_text(config, _render(source, verdicts, len(labels)))
    return Initialized(config, len(labels), features, left_out)


def _sample(files: list[SourceFile], source: Source) -> tuple[pa.Table, pa.Array, Source]:
    """The first rows of files spread over the source, read just as ingest will read them."""
    chosen = files[:: -max(1, len(files) // SAMPLE_FILES)]
    parts, labels, formats, spellings = [], [], set(), dict[str, str]()
    for file in chosen:
        log = LogFile.open(file.path, source, list(filter(None, [source.label, source.time])))
        if not log.columns:
            continue
        names = [spellings.setdefault(find_column(name, spellings) or name, name) for name in log.columns]
        stamper = Stamper(log, source, file.name, file.day)
        for batch, stamps in stamper.events(on_reject=lambda text, reason: None):
            parts.append(pa.table(batch.columns, names))
            labels.append(stamps[LABEL])
            if stamper.accepted >= SAMPLE_ROWS / len(chosen):
                break
        stamper.require_few_rejects()
        formats.add(stamper.time_format)
    if not sum(map(len, labels)):
        raise InputError(f"{files[0].path} holds no rows.")
    # The other formats cannot be mistaken, so each file may go on choosing its own.
    if len(formats - {None}) == 1 and not formats & {"iso", *EPOCH_UNITS}:
        source = source.model_copy(update={"time_format": (formats - {None}).pop()})
    return pa.concat_tables(parts, promote_options="default"), pa.concat_arrays(labels).to_numpy(), source


def _render(source: Source, verdicts: dict[str, Verdict], rows: int) -> str:
    stated = source.model_dump(exclude_defaults=True)
    if source.time:
        stated["timezone"] = source.timezone
    entries = {
        name: f"{_scalar(name)}: {{type: {verdict.kind or 'id'}}}" for name, verdict in verdicts.items()
    }
    width = min(44, max(map(len, entries.values())))
    lines = [
        f"  {entries[name]:{width}}  # {why}" if kind else f"  # {_scalar(name)} is left out: {why}"
        for name, (kind, why) in verdicts.items()
    ]
    first_two = [_scalar(name) for name, verdict in verdicts.items() if verdict.kind][:2]
    return TEMPLATE.format(
        format=FORMAT,
        source="\n".join(f"  {key}: {_scalar(value)}" for key, value in stated.items()),
        rows=rows,
        features="\n".join(lines),
        example=f"my_cross: {{of: [{', '.join(first_two)}], buckets: 100000}}",
    )


def _scalar(value: object) -> str:
    """One line of YAML that reads back as this very value."""
    if isinstance(value, str) and re.fullmatch(r"[\w/][\w./-]*", value) and not value[0].isdigit():
        if yaml.safe_load(value) == value:
            return value
    elif isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**31).strip()
    return json.dumps(value)
