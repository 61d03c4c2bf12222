"""What each rank does in a run: train with early stopping, evaluate on the holdout, then learn it too."""

import time
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

import torch
from safetensors.torch import save_file

from clickcross.features import progress
from clickcross.features.errors import ClickcrossError, NeedsAttention
from clickcross.train.bundle import OPTIMIZER_FILE, WEIGHTS_FILE, Outcome
from clickcross.train.collectives import Group
from clickcross.train.loop import Rates, Trainer, has_native_bf16
from clickcross.train.metrics import Metrics
from clickcross.train.network import Network
from clickcross.train.row_optimizer import RowRule
from clickcross.train.selection import Selection
from clickcross.train.settings import ModelSettings, TrainSettings
from clickcross.train.stream import Stream

# With `epochs: auto`, more epochs are tried only while they stay within this many rows in all.
ROW_BUDGET = 5_000_000
MAX_EPOCHS = 30
PATIENCE = 2
EVALUATION_BATCH = 8192


@dataclass(frozen=True)
class TrainJob:
    model: ModelSettings
    settings: TrainSettings
    # Each field's number of ids, and its column in the `features` table.
    sizes: dict[str, int]
    columns: list[str]
    crosses: list[str]
    train: Selection
    validation: Selection
    holdout: Selection
    # The folder that receives the weights.
    out: Path

    @property
    def batch_size(self) -> int:
        """Small data needs small batches to get enough steps."""
        if self.settings.batch_size != "auto":
            return self.settings.batch_size
        return min(4096, max(256, 1 << (self.train.rows // 200).bit_length()))

    @property
    def max_epochs(self) -> int:
        if self.settings.epochs != "auto":
            return self.settings.epochs
        return min(MAX_EPOCHS, max(1, ROW_BUDGET // self.train.rows))

    def __call__(self, group: Group, device: torch.device) -> Outcome:
        return Recipe(self, group, device).run()


class Recipe:
    def __init__(self, job: TrainJob, group: Group, device: torch.device) -> None:
        self._job, self._group, settings = job, group, job.settings
        # The same seed gives every rank the same start, with no broadcast.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            network = Network(job.sizes, job.crosses, job.model.model_dump()).to(device)
        wide = RowRule(settings.linear_rate, settings.linear_l2)
        deep = RowRule(settings.embedding_rate, settings.embedding_l2)
        bf16 = settings.precision == "bf16" or (settings.precision == "auto" and has_native_bf16(device))
        self._trainer = Trainer(network, Rates(settings.dense_rate, wide, deep), group, bf16)
        self._rows_learned, self._seconds_learning = 0, 0.0

    def run(self) -> Outcome:
        job, trainer = self._job, self._trainer
        curve, epochs = self._train_with_early_stopping()
        self._learn("Learning the validation rows", job.validation, 0)
        evaluated, metrics = trainer.network.digest(), self._evaluate(job.holdout)
        self._learn("Learning the holdout", job.holdout, 0)
        final = self._require_sound_weights()
        if self._group.rank == 0:
            state, weights = trainer.state(), trainer.network.state_dict()
            save_file(weights, job.out / WEIGHTS_FILE)
            save_file({name: state[name] for name in state if name not in weights}, job.out / OPTIMIZER_FILE)
        return Outcome(
            metrics=metrics,
            epochs=epochs,
            curve=curve,
            evaluated_weights=evaluated,
            weights=final,
            batch_size=job.batch_size,
            workers=self._group.size,
            transport=self._group.transport,
            device=trainer.device.type,
            precision="bf16" if trainer.bf16 else "fp32",
            rows_per_second=round(self._rows_learned / self._seconds_learning),
        )

    def _train_with_early_stopping(self) -> tuple[list[Metrics], int]:
        """Returns each epoch's validation metrics, and how many epochs the weights kept have had."""
        job, curve, best, best_state = self._job, [], 0, None
        for epoch in range(job.max_epochs):
            self._learn(f"Training, epoch {epoch + 1}", job.train, epoch)
            curve.append(self._evaluate(job.validation))
            losses = [metrics["logloss"] or 0.0 for metrics in curve]
            if job.settings.epochs != "auto" or losses[epoch] < losses[best] or epoch == 0:
                best, best_state = epoch, None
                if job.settings.epochs == "auto" and epoch + 1 < job.max_epochs:
                    best_state = {
                        name: tensor.to("cpu", copy=True) for name, tensor in self._trainer.state().items()
                    }
            elif epoch - best >= PATIENCE:
                break
        if best_state is not None:
            self._trainer.restore(best_state)
        return curve, best + 1

    def _learn(self, title: str, rows: Selection, pass_number: int) -> None:
        job, started = self._job, time.perf_counter()
        stream = Stream(rows, job.columns, job.batch_size, self._group, (job.settings.seed, pass_number))
        learned = torch.zeros(1, dtype=torch.int64)
        for step, batch in enumerate(stream, 1):
            self._trainer.learn([batch], rows.rows / job.train.rows / stream.steps)
            learned += len(batch.labels)
            progress.report(title, step, stream.steps)
        learned = learned.to(self._trainer.device)
        self._group.sum_(learned)
        if learned.item() != rows.rows:
            raise ClickcrossError(f"{title}: the ranks took {learned.item():,} rows of {rows.rows:,}.")
        self._rows_learned += rows.rows
        self._seconds_learning += time.perf_counter() - started

    def _evaluate(self, rows: Selection) -> Metrics:
        batch_size = EVALUATION_BATCH * self._group.size
        metrics = self._trainer.evaluate(Stream(rows, self._job.columns, batch_size, self._group, (0,)))
        if not isfinite(metrics["logloss"] or 0):
            raise _diverged()
        return metrics

    def _require_sound_weights(self) -> str:
        network = self._trainer.network
        if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
            raise _diverged()
        digest = network.digest()
        own = torch.tensor([list(bytes.fromhex(digest))], dtype=torch.int32, device=self._trainer.device)
        if (self._group.gather(own) != own).any():
            raise ClickcrossError("The ranks ended with different weights, so nothing is published.")
        return digest


def _diverged() -> NeedsAttention:
    return NeedsAttention(
        "Training diverged (NaN), so nothing is published. Lower the rates in the train section."
    )
