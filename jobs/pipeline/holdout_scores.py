"""Scoring raw events: each model reads the holdout through its own encoding."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import torch

from clickcross.common.errors import InputError
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events, LabelledRows
from clickcross.etl.stages.history import HistoryTables
from clickcross.etl.stages.split import Split
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.labels import Label, common_labels
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.values import as_text, canonical_ids
from clickcross.serving.predictor import Predictor
from clickcross.train.evaluation.breakdowns import Scores
from clickcross.train.evaluation.labels import LabelScores


def score_events(
    rows: Iterable[LabelledRows],
    model: Predictor,
    history: dict[str, dict[str, Path]],
    columns: Sequence[str] = (),
) -> Scores:
    """Returns what `score_labels` does for the click alone."""
    return score_labels(rows, model, history, columns).clicks


def score_labels(
    rows: Iterable[LabelledRows],
    model: Predictor,
    history: dict[str, dict[str, Path]],
    columns: Sequence[str] = (),
    labels: Mapping[str, Label] = {},
) -> LabelScores:
    """Returns the model's scores of these rows.

    Args:
        history: Each day's history tables, so that every row is scored with those of its own time.
        columns: The source columns to return as ids.
        labels: The further labels that the rows carry. Those that the model predicts are scored too.
    """
    predicted = model.encoding.spec.labels
    positions = {name: 1 + list(predicted).index(name) for name in common_labels(labels, predicted)}
    parts = []
    for day, of_day in groupby(rows, lambda part: part.day):
        tables = load_history_tables(model.encoding, history[day])
        for part in of_day:
            raw = part.raw._replace(history=tables)
            logits = model.label_logits(raw) if positions else model.logits(raw)[:, None]
            ids = {name: as_ids(name, raw.columns[name]) for name in columns}
            clicks = Scores(
                logits[:, 0], torch.tensor(part.labels, dtype=torch.float32), torch.tensor(part.weights), ids
            )
            parts.append(
                LabelScores(
                    clicks, {name: logits[:, index] for name, index in positions.items()}, part.further
                )
            )
    return LabelScores.concatenate(parts)


def as_ids(name: str, column: pa.Array) -> pa.Array:
    """Returns a column as ids to group metrics by. Raises `InputError` if it is nested."""
    if pa.types.is_nested(column.type):
        raise InputError(f"The metrics cannot be grouped by {name!r}, which holds lists or maps.")
    return canonical_ids(as_text(column))


class HoldoutRows:
    """The rows that the gate judges by, with the further labels of the challenger's spec. `device` is train.device."""

    def __init__(
        self,
        warehouse: Warehouse,
        events: Events,
        window: Sequence[str],
        split: Split,
        spec: Spec,
        device: str,
    ) -> None:
        self._device = device
        self._spec = spec
        self.split = split
        self._warehouse = warehouse
        self._events = events
        self._days = events.days_from(window, split.holdout)

    def score(
        self,
        encoding_folder: Path,
        model: Predictor,
        columns: Sequence[str] = (),
        max_rows: int | None = None,
    ) -> LabelScores:
        """Returns the model's scores of the holdout, or of its first `max_rows` rows."""
        spec = model.encoding.spec
        day_checks = DayChecks(self._warehouse, self._events)
        history = HistoryTables(self._warehouse, self._events, day_checks, spec).files(
            encoding_folder, self._days
        )
        orders = range(self.split.holdout, self.split.end)
        with (
            model.on_device(self._device),
            closing(self._events.rows_in(self._days, orders, [*spec.columns, *columns], self._spec)) as rows,
        ):
            return score_labels(
                _first(rows, max_rows) if max_rows else rows, model, history, columns, self._spec.labels
            )


def _first(rows: Iterable[LabelledRows], count: int) -> Iterator[LabelledRows]:
    for part in rows:
        yield part.taken(slice(count))
        if (count := count - len(part.labels)) <= 0:
            return
