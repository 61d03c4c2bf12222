"""Training a config in a sandbox, and scoring rows that its weights have not learned."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple

from clickcross.common.paths import remove
from clickcross.etl.ingest.plan import DateRange
from clickcross.etl.stages.day_checks import DayChecks
from clickcross.etl.stages.events import Events, LabelledRows
from clickcross.etl.stages.history import HistoryTables
from clickcross.etl.stages.on_driver import on_driver_if_small
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.jobs.config.schema import Config
from clickcross.jobs.pipeline.automatic.encoding import encode_anew
from clickcross.jobs.pipeline.commands import ingest_span
from clickcross.jobs.pipeline.holdout_scores import score_labels
from clickcross.jobs.pipeline.locked_warehouse import locked_warehouse
from clickcross.jobs.pipeline.training import TrainedWeights, train_weights
from clickcross.serving.predictor import Predictor
from clickcross.train.engine.outcome import WEIGHTS_FILE
from clickcross.train.evaluation.breakdowns import Scores
from clickcross.train.evaluation.labels import LabelScores


class Workspace(NamedTuple):
    """A warehouse under its write lock, a sandbox in it, and the events that they share."""

    warehouse: Warehouse
    sandbox: Warehouse
    events: Events


@contextmanager
def open_workspace(config: Config, until: date | None, seconds: dict[str, float]) -> Iterator[Workspace]:
    """Ingests the logs up to a day, adds the time taken to `seconds`, and yields the workspace.

    Raises:
        InputError: There are no rows, or they lack a column of the config.
    """
    with locked_warehouse(config) as warehouse, warehouse.sandbox() as sandbox:
        seconds |= ingest_span(config, warehouse, DateRange(last=until)).seconds
        events = Events(warehouse, config.source)
        events.require_rows(until)
        events.stored_columns(config.logs.feature_columns)
        with on_driver_if_small(events):
            yield Workspace(warehouse, sandbox, events)


@dataclass(frozen=True)
class EncodedWindow:
    """A window whose rows are encoded in a sandbox. Any number of models can train on it."""

    sandbox: Warehouse
    events: Events
    days: list[str]
    encoding_id: str

    @classmethod
    def build(cls, config: Config, sandbox: Warehouse, events: Events, days: list[str]) -> EncodedWindow:
        """Counts, fits, searches and encodes these days for the config."""
        return cls(sandbox, events, days, encode_anew(config, sandbox, events, days))

    def train(self, config: Config, learn_holdout: bool = False) -> SandboxModel:
        """Trains the config's model from nothing.

        Raises:
            InputError: The model cannot be built, or does not fit in memory.
            NeedsAttention: Training diverged.
        """
        work = self.sandbox.models / "trial"
        try:
            trained = train_weights(
                config,
                self.sandbox,
                self.events,
                self.days,
                self.days,
                self.encoding_id,
                work,
                learn_holdout=learn_holdout,
            )
            predictor = Predictor(trained.encoding, config.model, work / WEIGHTS_FILE)
        finally:
            # The next model would resume from a checkpoint that is left here.
            remove(work)
        return SandboxModel(self, config, trained, predictor)


@dataclass(frozen=True)
class SandboxModel:
    """A model that was trained in a sandbox, and whose files are deleted. Its large tables stay mapped."""

    window: EncodedWindow
    config: Config
    trained: TrainedWeights
    predictor: Predictor

    def unseen_rows(self, day: str | None = None) -> Iterator[LabelledRows]:
        """Yields a sample of a day after the window, or by default the holdout."""
        events = self.window.events
        split = self.trained.split
        spec = self.predictor.encoding.spec
        columns = [*spec.columns, *self.config.metrics.columns]
        if day:
            return events.sample(day, self.config.holdout.max_rows, columns, labels_of=spec)
        return events.rows_in(self._unseen_days(day), range(split.holdout, split.end), columns, spec)

    def history(self, day: str | None = None) -> dict[str, dict[str, Path]]:
        """Returns the history tables of `unseen_rows`, by day and feature."""
        sandbox = self.window.sandbox
        events = self.window.events
        tables = HistoryTables(sandbox, events, DayChecks(sandbox, events), self.predictor.encoding.spec)
        return tables.files(sandbox.encoding_folder(self.window.encoding_id), self._unseen_days(day))

    def scores(self, day: str | None = None) -> Scores:
        """Returns its scores of `unseen_rows` for the click."""
        return self.label_scores(day).clicks

    def label_scores(self, day: str | None = None) -> LabelScores:
        """Returns its scores of `unseen_rows` for every label."""
        with self.predictor.on_device(self.config.train.device):
            return score_labels(
                self.unseen_rows(day),
                self.predictor,
                self.history(day),
                self.config.metrics.columns,
                self.config.labels,
            )

    def _unseen_days(self, day: str | None) -> list[str]:
        return [day] if day else self.window.events.days_from(self.window.days, self.trained.split.holdout)
