"""`compare`: several models or configs on the same rows, with each one's gain beside its cost."""

import json
import time
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from clickcross.common import progress
from clickcross.common.errors import InputError
from clickcross.common.paths import write_text
from clickcross.common.progress import timed
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.rows import RawRows
from clickcross.features.parsing.values import as_text
from clickcross.jobs.analysis.experiments.sandbox import EncodedWindow, open_workspace
from clickcross.jobs.config.file import assign, yaml_scalar
from clickcross.jobs.config.schema import Config, ConfigLike, DateLike, as_date, load_config, validated
from clickcross.jobs.formatting import as_json_data
from clickcross.jobs.pipeline.check_days import DayChecker
from clickcross.serving.predictor import Predictor
from clickcross.train.engine.outcome import Outcome
from clickcross.train.evaluation.breakdowns import (
    Difference,
    Scores,
    Segments,
    differences,
    metrics_and_segments,
)
from clickcross.train.evaluation.labels import LabelScores, metrics_by_label
from clickcross.train.evaluation.metrics import Metrics
from clickcross.train.models import NAMES, NEED_ATTENTION
from clickcross.train.nn.costs import count_parameters
from clickcross.train.nn.flops import flops_per_row
from clickcross.train.nn.model_loader import model_class

# What a config brings to a comparison. The rest, which decides the rows, is the main config's.
COMPARED_SECTIONS = ("features", "crosses", "auto", "model", "train")
LATENCY_ROWS = (1, 200)
LATENCY_TRIES = 21


@dataclass(frozen=True)
class ComparisonEntry:
    """One model's metrics and costs.

    Attributes:
        name: The model or the config file, and its values from the grid.
        metrics: Its metrics on the scored rows.
        segments: The same for each column of `metrics.by` and each of its values.
        against_first: Its AUC and logloss less the first entry's, each with the half-width of the 95% interval.
        parameters: Its number of weights.
        flops_per_row: The floating-point operations of scoring one row.
        rows_per_second: The speed of training.
        latency_ms: The time to score this many raw rows, encoding included.
        unbeaten: Whether no other entry is at least as good in both logloss and FLOPs.
        labels: For each further label, its `metrics` and `against_first`. They play no part in `unbeaten`.
    """

    name: str
    metrics: Metrics
    segments: Segments
    against_first: dict[str, Difference | None]
    parameters: int
    flops_per_row: int
    rows_per_second: int
    latency_ms: dict[int, float]
    unbeaten: bool
    labels: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        days: The days that were scored in a backtest; none if it was the holdout.
        rows: The number of rows scored.
        entries: One for each model, in the order given.
        seconds: The time of each.
    """

    days: list[str]
    rows: int
    entries: list[ComparisonEntry]
    seconds: dict[str, float]


class Trial(NamedTuple):
    """One model, trained on one window."""

    scores: LabelScores
    outcome: Outcome
    parameters: int
    flops: int
    latency_ms: dict[int, float]


def compare(
    entries: Sequence[str | Path] = (),
    config: ConfigLike = "clickcross.yaml",
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    date: DateLike | None = None,
    days: int | None = None,
) -> Comparison:
    """Trains several models on the same rows, and returns their metrics and costs.

    Neither the champion nor the encoding in use is touched.

    Args:
        entries: Each is a model's name, `all`, or a config file. The first is the baseline. With a grid, the default
            is the main config.
        config: The main config, which decides the logs, the labels, the window and the holdout.
        grid: Values for dotted keys, as in `{"model.embedding_dim": [8, 16]}`. Each entry is trained with every
            combination of them.
        date: The window's last day. The default is the newest.
        days: Backtest this many of the newest days, each with models of the days before it, instead of the holdout.

    Raises:
        InputError: An entry is unknown or predicts another label, the grid is invalid, or there are too few days.
    """
    config = load_config(config)
    until = None if date is None else as_date(date)
    seconds: dict[str, float] = {}
    every_model = [name for name in NAMES if config.spec.attended or name not in NEED_ATTENTION]
    names = [
        name
        for entry in map(str, entries)
        for name in (sorted(every_model, key="lr".__ne__) if entry == "all" else [entry])
    ]
    configs = {name: _config_of(name, config) for name in names}
    if grid:
        configs = _with_grid(configs or {"": config}, grid)
    if not configs or (days is not None and days < 1):
        raise InputError("Name at least one model or config, or give --grid; and give --days at least 1.")
    for entry_config in configs.values():
        model_class(entry_config.model.name)
    with open_workspace(config, until, seconds) as (warehouse, sandbox, events):
        events.stored_columns(
            [column for entry_config in configs.values() for column in entry_config.logs.feature_columns]
        )
        folds = _folds(config, warehouse, events, until, days)
        trials = {name: list[Trial]() for name in configs}
        for window, day in folds:
            for name, entry_config in configs.items():
                progress.report("Comparing", sum(map(len, trials.values())), len(folds) * len(configs))
                with timed(seconds, name):
                    trials[name].append(_trial(entry_config, sandbox, events, window, day))
        progress.report("Comparing", 1, 1)
        result = _summary(config, trials, [day for _, day in folds if day], seconds)
        write_text(warehouse.comparison, json.dumps(as_json_data(result)))
    return result


def _config_of(entry: str, main: Config) -> Config:
    if Path(entry).suffix.lower() in (".yaml", ".yml"):
        other = load_config(entry)
        if other.source.meaning() != main.source.meaning():
            raise InputError(
                f"{entry} has another label, time or time zone, so it cannot meet the same rows."
            )
        return main.with_values(
            other.model_dump(include=set(COMPARED_SECTIONS)) | {"train.window": main.train.window}
        )
    return main.with_values({"model.name": entry})


def _with_grid(configs: Mapping[str, Config], grid: Mapping[str, Sequence[Any]]) -> dict[str, Config]:
    """Returns each config with every combination of the grid's values, under a name that lists them."""
    for key, values in grid.items():
        section, _, rest = key.partition(".")
        if section not in COMPARED_SECTIONS or key == "train.window" or (section == "train" and not rest):
            raise InputError(
                f"--grid cannot vary {key!r}. It takes the keys of {', '.join(COMPARED_SECTIONS)} other than "
                "train.window, so that every model meets the same rows."
            )
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"--grid needs a list of values for {key}, not {values!r}.")
    combined = {}
    for (entry, config), *values in product(configs.items(), *grid.values()):
        data = config.model_dump()
        words = [entry] if entry else []
        for key, value in zip(grid, values, strict=True):
            assign(data, key, deepcopy(value))
            words.append(f"{key}={yaml_scalar(value)}")
        name = " ".join(words)
        combined[name] = validated(data, config.file, f"--grid ({name})")
    return combined


def _folds(
    config: Config, warehouse: Warehouse, events: Events, until: date | None, days: int | None
) -> list[tuple[list[str], str | None]]:
    """Returns for each fold the days to train on, and the day to score or None for their holdout."""
    if days is None:
        return [(DayChecker(config, warehouse, events).check(until).window, None)]
    # Long enough for the first fold's window too.
    longer = config.with_values({"train.window": f"{config.train.window_days + days}d"})
    usable = DayChecker(longer, warehouse, events).check(until).window
    if len(usable) <= days:
        raise InputError(
            f"A backtest over {days} days needs {days + 1} usable ones, and there are {len(usable)}."
        )
    day_checks = DayChecks(warehouse, events)
    length = config.train.window_days
    pairs = list(pairwise(usable))[-days:]
    return [(day_checks.window(date.fromisoformat(before), length), day) for before, day in pairs]


def _trial(config: Config, sandbox: Warehouse, events: Events, window: list[str], day: str | None) -> Trial:
    model = EncodedWindow.build(config, sandbox, events, window).train(config, learn_holdout=day is not None)
    predictor = model.predictor
    first = next(part for part in model.unseen_rows(day) if len(part.labels))
    first = first.taken(np.arange(max(LATENCY_ROWS)) % len(first.labels))
    raw = first.raw._replace(
        # As a caller would pass them. Those of `events` carry their row group's dictionaries, which are slow to read.
        columns={name: as_text(column) for name, column in first.raw.columns.items()},
        history=load_history_tables(predictor.encoding, model.history(day)[first.day]),
    )
    scores = model.label_scores(day)
    latency = {count: _latency_ms(predictor, raw.sliced(slice(count))) for count in LATENCY_ROWS}
    flops = flops_per_row(predictor.network, next(predictor.batches(raw)))
    return Trial(scores, model.trained.outcome, count_parameters(predictor.network), flops, latency)


def _latency_ms(model: Predictor, raw: RawRows) -> float:
    times = []
    for _ in range(LATENCY_TRIES):
        started = time.perf_counter()
        model.logits(raw)
        times.append(time.perf_counter() - started)
    return round(1000 * median(times), 3)


def _summary(
    config: Config, trials: dict[str, list[Trial]], days: list[str], seconds: dict[str, float]
) -> Comparison:
    """The metrics are over all folds, and the costs are those of the newest."""
    joined = {
        name: LabelScores.concatenate([trial.scores for trial in folds]) for name, folds in trials.items()
    }
    scores = {name: label_scores.clicks for name, label_scores in joined.items()}
    first_by_label = next(iter(joined.values())).by_label()
    first = next(iter(scores.values()))
    measured = {name: metrics_and_segments(scores[name], config.metrics) for name in trials}
    costs = {name: (measured[name][0]["logloss"] or 0.0, folds[-1].flops) for name, folds in trials.items()}
    entries = [
        ComparisonEntry(
            name,
            *measured[name],
            against_first=differences(scores[name], first, first.users(config.metrics)),
            parameters=newest.parameters,
            flops_per_row=newest.flops,
            rows_per_second=newest.outcome.rows_per_second,
            latency_ms=newest.latency_ms,
            unbeaten=not any(_dominates(other, costs[name]) for other in costs.values()),
            labels=_label_figures(config, joined[name].by_label(), first_by_label),
        )
        for name, (*_, newest) in trials.items()
    ]
    return Comparison(days, len(first.labels), entries, seconds)


def _label_figures(
    config: Config, scores: dict[str, Scores], first: dict[str, Scores]
) -> dict[str, dict[str, Any]]:
    figures = {}
    for name, metrics in metrics_by_label(scores, config.metrics).items():
        against_first: dict[str, Difference | None] = {"auc": None, "logloss": None}
        if metrics["logloss"] is not None:
            against_first = differences(scores[name], first[name], first[name].users(config.metrics))
        figures[name] = {"metrics": metrics, "against_first": against_first}
    return figures


def _dominates(a: tuple[float, int], b: tuple[float, int]) -> bool:
    """Returns whether `a` is no higher than `b` in either cost, and lower in one."""
    return a != b and a[0] <= b[0] and a[1] <= b[1]
