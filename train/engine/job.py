"""What each rank does in a run: train with early stopping, save the weights for the gate, then learn the holdout."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from math import ceil, isfinite, log
from pathlib import Path

import numpy as np
import torch

from clickcross.common import progress
from clickcross.common.columns import LABEL
from clickcross.common.errors import ClickcrossError, NeedsAttention
from clickcross.common.fingerprint import fingerprint
from clickcross.common.labels import CLICK
from clickcross.train.backends import backend_for
from clickcross.train.backends.comparison import same_random_numbers
from clickcross.train.backends.devices import out_of_memory_error, require_gpu_room
from clickcross.train.data.batch import Batch
from clickcross.train.data.fields import Fields
from clickcross.train.data.selection import Selection
from clickcross.train.data.stream import Stream, StreamOptions
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.sharded_state import State
from clickcross.train.engine import checkpoint, early_stopping
from clickcross.train.engine.checkpoint import Checkpoints, Position
from clickcross.train.engine.label_statistics import LabelPriors, metric_key
from clickcross.train.engine.outcome import OPTIMIZER_FILE, WEIGHTS_FILE, Outcome
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.engine.warm_start import WarmStart
from clickcross.train.evaluation.metrics import Metrics
from clickcross.train.nn.network import Network, bytes_by_field, digest_of
from clickcross.train.optim.priors import Priors, fit_main_effects
from clickcross.train.search.interactions import interacting_fields
from clickcross.train.settings import ModelSettings, TrainSettings

# The weights from before the holdout was learned.
EVALUATED_FILE = "evaluated.safetensors"

EVALUATION_BATCH = 8192
# Narrow rows get a larger sample, in which a user with few rows can still show an interaction.
PRIOR_SAMPLE_ROWS = 250_000
PRIOR_SAMPLE_VALUES = 5_000_000
# A cooldown is an epoch in which the learning rates fall between these shares of themselves. It takes the last
# steps' noise out of the weights. What is learned after it gets a low rate.
COOLDOWN_RATES = (0.5, 0.0)
COOLED_RATE = 0.25
CALIBRATION_CLICKS = 10_000
CALIBRATION_ROWS = 65_536
# The fewest rows without a click that a sample keeps for each click.
NEGATIVES_PER_CLICK = 3
# As stored. It bounds the samples of rows that hold long lists.
SAMPLE_BYTES = 48 << 20


@dataclass(frozen=True)
class TrainJob:
    """All that a rank needs to train. It is pickled to the ranks, and each of them calls it."""

    model: ModelSettings
    settings: TrainSettings
    fields: Fields
    # Each field's column in the `features` table.
    columns: dict[str, str]
    train: Selection
    validation: Selection
    holdout: Selection
    # The rows of one epoch: those of the whole window, also where a warm start reads only some.
    epoch_rows: int
    # The click rate outside the holdout, which is where predictions start.
    base_rate: float
    # The share of those rows that are clicks, and their mean weight if they have weights.
    click_share: float
    mean_weight: float | None
    warm_start: WarmStart | None
    # The folder for the checkpoint and the weights.
    out: Path
    learn_holdout: bool = True
    # For each of `fields.pretrained`, float32 [ids, dim], with NaN for an id that has no vector.
    pretrained: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Each further label's column in the `features` table, which holds 1, 0, or -1 where a row does not say.
    label_columns: Mapping[str, str] = field(default_factory=dict)
    # The number of ranks. A call takes its group's.
    ranks: int = 1

    @property
    def stream_options(self) -> StreamOptions:
        return StreamOptions(
            self.fields,
            self.columns,
            self.batch_size,
            self.mean_weight,
            self.settings.negative_rate,
            self.kept_share,
            {CLICK: LABEL, **self.label_columns},
        )

    @property
    def kept_share(self) -> float:
        """The share of the rows that down-sampling keeps."""
        return 1 - (1 - self.click_share) * (1 - self.settings.negative_rate)

    @property
    def batch_size(self) -> int:
        kept = self.kept_share
        return self.settings.batch_size_for(self.epoch_rows * kept, self.ranks, self.train.rows * kept)

    @property
    def max_epochs(self) -> int:
        """A warm start makes one pass. A full retrain goes by `train.epochs`."""
        if self.warm_start:
            return 1
        if self.settings.epochs != "auto":
            return self.settings.epochs
        return early_stopping.epoch_limit(self.train.rows, self.kept_share)

    @property
    def layout(self) -> str:
        """What a checkpoint must match: its format, and the row groups without their paths."""
        parts = (self.train, self.validation, self.holdout)
        return fingerprint(
            checkpoint.FORMAT, [[row_group[1:] for row_group in part.row_groups] for part in parts]
        )

    def __call__(self, group: ProcessGroup, device: torch.device) -> Outcome:
        """Trains as one rank of the group. Rank 0 writes the weights, with the rows that the others send it."""
        # Dropout, and perhaps a user's own model, draws random numbers.
        with same_random_numbers(device):
            try:
                return JobRunner(replace(self, ranks=group.size), group, device).run()
            except torch.OutOfMemoryError:
                raise out_of_memory_error(device) from None


class JobRunner:
    """The passes of a training run, in order, with their checkpoints."""

    def __init__(self, job: TrainJob, group: ProcessGroup, device: torch.device) -> None:
        settings = job.settings
        require_gpu_room(bytes_by_field(job.fields, job.model, group.size), device)
        # The same seed gives every rank the same start, with no broadcast.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            network = Network(job.fields, job.model, group.shard).to(device)
        network.vectors.fill(job.pretrained)
        torch.nn.init.constant_(network.bias, log(job.base_rate / (1 - job.base_rate)))
        backend = backend_for(device)
        bf16 = backend.has_native_bf16() if settings.precision == "auto" else settings.precision == "bf16"
        compiles = backend.is_worth_compiling(job.train.rows * job.kept_share * job.max_epochs / group.size)
        self._job = job
        self._group = group
        self._trainer = Trainer(
            network, OptimizerSettings.of(settings), group, bf16, settings.negative_rate, compiles
        )
        self._position = Position(layout=job.layout)
        self._best_state: State = {}
        self._sharding = self._trainer.sharding
        self._checkpoints = Checkpoints(job.out, settings, self._sharding)
        self._steps = 0
        self._bytes_sent = 0

    def run(self) -> Outcome:
        """Trains from the checkpoint, the warm start or nothing, and saves the weights.

        Raises:
            NeedsAttention: Training diverged.
        """
        job = self._job
        trainer = self._trainer
        resumed = self._start()
        with self._checkpoints:
            self._make_passes()
        digest = self._checked_digest()
        weights = trainer.network.state_dict()
        self._sharding.save(job.out / WEIGHTS_FILE, weights)
        self._sharding.save(
            job.out / OPTIMIZER_FILE,
            {name: tensor for name, tensor in trainer.state().items() if name not in weights},
        )
        position = self._position
        return Outcome(
            epochs=position.best_epoch + 1,
            curve=position.curve,
            evaluated_weights=position.evaluated_weights,
            weights=digest,
            resumed=resumed,
            batch_size=job.batch_size,
            workers=self._group.size,
            transport=self._group.transport,
            device=trainer.device.type,
            precision="bf16" if trainer.bf16 else "fp32",
            rows_per_second=round(position.rows_learned / position.seconds),
            bytes_a_step=self._bytes_sent // max(self._steps, 1),
        )

    def _start(self) -> bool:
        """Sets the state before the first step, and returns whether it is a checkpoint's."""
        job = self._job
        trainer = self._trainer
        if saved := self._checkpoints.load(job.layout, trainer.state()):
            self._position, self._best_state = saved
        elif job.warm_start:
            job.warm_start.copy_into(trainer.state(), trainer.network.table_fields, self._sharding)
        else:
            trainer.set_priors(priors := self._priors(), job.epoch_rows * job.kept_share)
            if priors.has_sparse_interaction:
                self._position.patience = early_stopping.SLOW_START_PATIENCE
        return saved is not None

    def _make_passes(self) -> None:
        """Makes the passes that are left."""
        job = self._job
        trainer = self._trainer
        position = self._position
        while position.part == "train":
            self._train_an_epoch()
        if position.part == "cooldown":
            self._try_a_cooldown()
        if position.part == "validation":
            rate = COOLED_RATE if position.cools_down else 1
            self._learn("Learning the validation rows", job.validation, rates=(rate, rate))
            self._recalibrate(job.train, job.validation)
            position.evaluated_weights = self._checked_digest()
            position.part = "holdout"
            self._sharding.save(job.out / EVALUATED_FILE, trainer.network.state_dict())
            if position.cools_down and job.learn_holdout:
                # A second cooldown on top of the first would overfit.
                trainer.restore(self._best_state)
            self._best_state = {}
        if job.learn_holdout:
            self._learn_holdout()

    @property
    def _validation_losses(self) -> list[float]:
        return [metrics["logloss"] or 0.0 for metrics in self._position.curve]

    @property
    def _validation_entropies(self) -> list[float]:
        """Each epoch's sum of normalized entropies over the labels that have one; empty without further labels."""
        keys = [metric_key("normalized_entropy", name) for name in (CLICK, *self._job.fields.labels)]
        return [sum(metrics[key] or 0.0 for key in keys) for metrics in self._position.curve if len(keys) > 1]

    def _train_an_epoch(self) -> None:
        """Trains and validates one epoch. After the last one, it restores the best."""
        job = self._job
        position = self._position
        epoch = len(position.curve)
        self._learn(f"Training, epoch {epoch + 1}", job.train, epoch)
        position.curve.append(self._validate())
        losses = self._validation_losses
        if not isfinite(losses[-1]):
            raise _diverged()
        stops_early = job.settings.epochs == "auto"
        is_last = epoch + 1 == job.max_epochs
        if not stops_early or early_stopping.has_improved(
            losses, position.best_epoch, self._validation_entropies
        ):
            position.best_epoch = epoch
            self._best_state = {}
            if stops_early and job.max_epochs > 1:
                self._best_state = {
                    name: tensor.to("cpu", copy=True) for name, tensor in self._trainer.state().items()
                }
        if is_last or early_stopping.is_out_of_patience(losses, position.best_epoch, position.patience):
            position.part = "cooldown" if self._best_state else "validation"
            if self._best_state:
                self._trainer.restore(self._best_state)

    def _try_a_cooldown(self) -> None:
        """Cools down the best epoch's weights, and keeps the result unless it validates worse."""
        position = self._position
        self._learn("Cooling down", self._job.train, len(position.curve), COOLDOWN_RATES)
        best = self._validation_losses[position.best_epoch]
        position.cools_down = (self._validate()["logloss"] or 0.0) < best * (1 + early_stopping.HARMLESS_RISE)
        if not position.cools_down:
            self._trainer.restore(self._best_state)
        position.part = "validation"

    def _validate(self) -> Metrics:
        job = self._job
        unsampled = job.stream_options._replace(
            batch_size=EVALUATION_BATCH * self._group.size, negative_rate=1, kept_share=1
        )
        return self._trainer.evaluate(self._stream(job.validation, unsampled, (0,)))

    def _learn_holdout(self) -> None:
        """Learns the holdout, once the weights that the gate judges are saved."""
        job = self._job
        position = self._position
        if position.part == "holdout":
            newest = job.validation.followed_by(job.holdout) if position.cools_down else job.holdout
            self._learn("Learning the holdout", newest)
            position.part = "everything"
        if position.cools_down:
            everything = job.train.followed_by(job.validation).followed_by(job.holdout)
            self._learn(
                "Learning all the rows with the holdout", everything, len(position.curve), COOLDOWN_RATES
            )
        self._recalibrate(job.train, job.validation, job.holdout)

    def _learn(
        self, title: str, selection: Selection, epoch: int = 0, rates: tuple[float, float] = (1, 1)
    ) -> None:
        """Makes one pass over the rows, or the rest of the pass that a checkpoint interrupted.

        Args:
            rates: The factors on the learning rates at the start of the pass and at its end.
        """
        job = self._job
        position = self._position
        started = time.perf_counter()
        stream = self._stream(selection, job.stream_options, (job.settings.seed, epoch), position.groups)
        steps = count(1)
        rank_rows = 0
        for block in stream.blocks():
            epochs_per_step = block.total_rows / job.epoch_rows / len(block.batches)
            # Dropout then draws the same whether or not the pass was interrupted.
            place = job.settings.seed, self._group.rank, position.part, epoch, position.groups
            torch.manual_seed(int(fingerprint(place)[:15], 16))
            done = np.linspace(position.groups, block.row_groups_done, len(block.batches), endpoint=False)
            rate_scales = np.interp(done, (0, len(selection.row_groups)), rates).tolist()
            sent_before = self._group.bytes_sent
            self._trainer.learn(
                block.batches,
                epochs_per_step,
                lambda: progress.report(title, next(steps), stream.steps),
                rate_scales,
            )
            self._bytes_sent += self._group.bytes_sent - sent_before
            rank_rows += block.rows
            position.groups = block.row_groups_done
            if self._checkpoints.is_due():
                self._checkpoints.save(position, self._trainer.state(), self._best_state)
        self._steps += stream.steps
        self._trainer.end_pass()
        total_rows = torch.tensor([rank_rows], device=self._trainer.device)
        self._group.all_reduce(total_rows)
        if total_rows.item() != stream.rows:
            raise ClickcrossError(f"{title}: the ranks took {total_rows.item():,} rows of {stream.rows:,}.")
        position.groups = 0
        position.rows_learned += stream.rows
        position.seconds += time.perf_counter() - started

    def _stream(
        self, selection: Selection, options: StreamOptions, seed: Sequence[int], row_groups_done: int = 0
    ) -> Stream:
        return Stream(selection, options, seed, self._group.rank, self._group.size, row_groups_done)

    def _sample(
        self, selection: Selection, rows: int, group: ProcessGroup, skipped: Collection[str] = ()
    ) -> tuple[Iterator[Batch], float]:
        """Returns about this many rows, down-sampled so that clicks are not rare; and their negative rate.

        The `skipped` lists are not read.
        """
        job = self._job
        stored_rows = sum(row_group.rows for row_group in selection.row_groups)
        stored_bytes = sum(row_group.bytes for row_group in selection.row_groups)
        rows = min(rows, SAMPLE_BYTES * stored_rows // max(stored_bytes, 1) + 1)
        balancing_rate = NEGATIVES_PER_CLICK * job.click_share / max(1 - job.click_share, 1e-9)
        filling_rate = rows / max(selection.rows, 1) - job.click_share
        negative_rate = min(1, max(balancing_rate, filling_rate, 0.01))
        options = job.stream_options._replace(
            fields=job.fields.without(skipped),
            batch_size=EVALUATION_BATCH * group.size,
            negative_rate=negative_rate,
            kept_share=1 - (1 - job.click_share) * (1 - negative_rate),
        )
        stream = Stream(selection, options, (job.settings.seed,), group.rank, group.size)
        return islice(stream, ceil(rows / options.batch_size)), negative_rate

    def _priors(self) -> Priors:
        """Rank 0 estimates them, and scales the dense inputs, for all: so no rounding can set the ranks apart."""
        job = self._job
        fields = job.fields
        network = self._trainer.network
        dense = network.dense
        vectors = network.vectors
        estimates = torch.zeros(2, len(fields.sizes), device=self._trainer.device)
        label_priors = LabelPriors.zeros(network)
        if self._group.rank == 0:
            rows = max(PRIOR_SAMPLE_ROWS, PRIOR_SAMPLE_VALUES // len(fields.sizes))
            # A list with no rows of its own needs no prior, and would take most of the sample's time and memory.
            skipped = [
                name for name in fields.shared if name in network.attended and name not in network.wide.names
            ]
            sample, negative_rate = self._sample(job.train, rows, ProcessGroup(), skipped)
            batches = list(sample)
            label_priors.estimate(network, fields, batches, negative_rate)
            fit, linear = fit_main_effects(batches, fields.dense, fields.counted)
            embedded = [name for name in fields.of_shape("id") if name in network.deep.names]
            ids = {name: torch.cat([batch.features[name] for batch in batches]).numpy() for name in embedded}
            dense.standardize([batch.features for batch in batches])
            vectors.standardize([batch.features for batch in batches])
            interacting = interacting_fields(ids, fit, len(fit.logits) / job.epoch_rows)
            estimates += estimates.new_tensor(
                [[found.get(name, 0) for name in fields.sizes] for found in (linear, interacting)]
            )
        else:
            dense.stds.zero_()
        for shared in filter(
            torch.numel, (estimates, dense.means, dense.stds, *vectors.moments, *label_priors)
        ):
            self._group.all_reduce(shared)
        self._trainer.set_label_priors(label_priors)
        return Priors(*(dict(zip(fields.sizes, row, strict=True)) for row in estimates.tolist()))

    def _recalibrate(self, *learned: Selection) -> None:
        """Corrects the bias for sampling and the last steps, on the newest of these parts that hold enough clicks."""
        *older, newest = learned
        while older and newest.rows * self._job.click_share < CALIBRATION_CLICKS:
            newest = older.pop().followed_by(newest)
        self._trainer.recalibrate(*self._sample(newest, CALIBRATION_ROWS, self._group))

    def _checked_digest(self) -> str:
        """Returns the weights' hash, after checking that they are finite, and that the ranks' replicas are equal."""
        group = self._group
        weights = self._trainer.network.state_dict()
        # By the sums, since a test of each number would take more memory than the table itself.
        if group.any(not all(tensor.sum().isfinite() for tensor in weights.values())):
            raise _diverged()
        if group.size > 1:
            local = digest_of(tensor for name, tensor in weights.items() if name not in self._sharding.rows)
            if group.any(local != group.broadcast(local)):
                raise ClickcrossError("The ranks ended with different weights, so nothing is published.")
        return str(group.broadcast(digest_of(self._sharding.chunks(weights))))


def _diverged() -> NeedsAttention:
    return NeedsAttention(
        "Training diverged (NaN), so nothing is published. Lower the learning rates in the train section."
    )
