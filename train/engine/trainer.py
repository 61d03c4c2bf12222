"""The training loop. It takes any batches, and knows nothing of files or Spark."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import NamedTuple

import torch

from clickcross.train.backends import backend_for
from clickcross.train.backends.base import StateParts
from clickcross.train.data.batch import Batch
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.sharded_state import StateSharding
from clickcross.train.distributed.sharding import WHOLE
from clickcross.train.distributed.table_exchange import DistributedExchange, Lookups, TableExchange
from clickcross.train.engine.compiled_step import CompiledStep
from clickcross.train.engine.dense_step import DenseStep
from clickcross.train.engine.label_statistics import (
    EmbeddedBatch,
    LabelPriors,
    calibration_shifts,
    label_metrics,
    label_rate_factors,
)
from clickcross.train.engine.vector_priors import set_vector_priors
from clickcross.train.evaluation.metrics import Metrics, StreamingMetrics
from clickcross.train.nn.network import Network
from clickcross.train.nn.tables.pair_weights import PairWeights
from clickcross.train.optim.dense_adam import AdamWithEma
from clickcross.train.optim.priors import (
    MAX_BESIDE_COUNTS,
    InteractionRegime,
    Priors,
    embedding_prior_std,
    interaction_support,
)
from clickcross.train.optim.sparse_adagrad import ROW_STATE, AdagradSettings, RowAdagrad
from clickcross.train.settings import TrainSettings

# The prior std of the sum over all pairs of fields.
PAIRS_PRIOR_STD = 0.6
# The dense weights' EMA spans about this many epochs, and at most this many steps.
EMA_EPOCHS = 0.1
EMA_MAX_STEPS = 100
# The calibration shift is scaled by clicks / (clicks + this).
HALF_TRUST_CLICKS = 200


class OptimizerSettings(NamedTuple):
    """The settings of the dense weights' optimizer, the linear part's and the embeddings'."""

    dense_learning_rate: float
    wide: AdagradSettings
    deep: AdagradSettings

    @classmethod
    def of(cls, settings: TrainSettings) -> "OptimizerSettings":
        """Returns those of the config's `train` section."""
        return cls(
            settings.dense_rate,
            AdagradSettings(settings.linear_rate, settings.linear_l2),
            AdagradSettings(settings.embedding_rate, settings.embedding_l2),
        )


class Trainer:
    """Trains a network on the batches' first label, and on the further labels that it has.

    Every rank must take the same number of steps, and a rank's batch may be empty. The loss is summed, not averaged,
    so each row counts the same however the rows fall across ranks. Build the network with the group's `shard`.
    """

    def __init__(
        self,
        network: Network,
        settings: OptimizerSettings,
        group: ProcessGroup | None = None,
        bf16: bool = False,
        negative_rate: float = 1,
        compiles: bool = False,
    ) -> None:
        """`negative_rate` is the share of the rows without a click that the training batches keep.

        With `compiles`, a built-in model's forward and backward pass go through `torch.compile`.
        """
        self.network = network
        self.group = group or ProcessGroup()
        self.bf16 = bf16
        self.device = network.bias.device
        self._backend = backend_for(self.device)
        self._backend.prepare_for_training()
        self.table_optimizers = {name: self._table_optimizer(name, settings) for name in network.all_tables}
        sharded = {
            name: table.row_count for name, table in network.all_tables.items() if table.shard != WHOLE
        }
        self.sharding = StateSharding(
            self.group, {f"{name}.{part}": rows for name, rows in sharded.items() for part in ROW_STATE}
        )
        self._exchange = (
            DistributedExchange(self.table_optimizers, sharded, self.group)
            if self.group.size > 1
            else TableExchange(self.table_optimizers)
        )
        trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self._dense_optimizer = AdamWithEma(trainable, settings.dense_learning_rate)
        prunable = {id(layer.weight) for layer in network.model.optional_inputs()}
        # For each prunable weight by its index, 0 at the inputs that are pruned and 1 at the others.
        self._input_masks = {
            index: weight.new_ones(weight.shape[1])
            for index, weight in enumerate(trainable.values())
            if id(weight) in prunable
        }
        self._rate_scale = self._dense_optimizer.rate_scale
        for optimizer in self.table_optimizers.values():
            optimizer.rate_scale = self._rate_scale
        # Epochs elapsed. Lazy L2 decays a row by the time since its last update.
        self._clock = torch.zeros((), dtype=torch.float64, device=self.device)
        step_class = CompiledStep if compiles and network.is_static else DenseStep
        self.dense_step = step_class(network, self._dense_optimizer.parameters, bf16, negative_rate)
        self.step_runner = self._backend.step_runner(network.is_static)

    def _table_optimizer(self, name: str, settings: OptimizerSettings) -> RowAdagrad:
        table = self.network.all_tables[name]
        if isinstance(table, PairWeights):
            optimizer = self._backend.table_optimizer(table.weight, settings.wide, [0])
            optimizer.prior_stds.fill_(PAIRS_PRIOR_STD / max(table.pair_count, 1) ** 0.5)
            return optimizer
        defaults = self.network.model.embedding_defaults
        deep = AdagradSettings(
            settings.deep.learning_rate * defaults.learning_rate_factor, settings.deep.l2 * defaults.l2_factor
        )
        starts = [table.shard.count(rows.start) for rows in table.row_ranges]
        return self._backend.table_optimizer(table.weight, deep if name == "deep" else settings.wide, starts)

    def state(self) -> dict[str, torch.Tensor]:
        """Returns every tensor that training changes, not copied: the weights, then the optimizers' state."""
        fixed = self.network.vectors.pretrained_state("vectors.")
        state = {name: tensor for name, tensor in self.network.state_dict().items() if name not in fixed}
        for table, optimizer in self.table_optimizers.items():
            state |= {f"{table}.{name}": tensor for name, tensor in optimizer.state().items()}
        return state | self._dense_optimizer.state | {"clock": self._clock}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        """Copies in what `state` returned."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    def set_priors(self, priors: Priors, epoch_rows: float) -> None:
        """Sets each field's prior std, and the size of its initial embeddings.

        Call it before the first step. Shared embeddings take the largest prior std among their fields.
        """
        wide = self.network.wide
        if wide.names:
            self.table_optimizers["wide"].prior_stds[: len(wide.names)].copy_(
                torch.tensor([priors.linear[name] for name in wide.names])
            )
        deep = self.network.deep
        defaults = self.network.model.embedding_defaults
        for index, (owner, rows) in enumerate(deep.owner_rows.items()):
            if owner in self.network.vectors.scales:
                continue
            optimizer = self.table_optimizers["deep"]
            names = [name for name in deep.names if deep.owners[name] == owner]
            if rows_per_value := max(priors.interacting.get(name, 0) for name in names):
                regime = InteractionRegime.of(rows_per_value)
                optimizer.prior_stds[index] = regime.prior_std * defaults.l2_factor**0.5
                optimizer.rate_factors[index] = regime.rate_factor / defaults.learning_rate_factor
                deep.local_rows(rows).mul_(regime.init_std / (defaults.init_std or 1))
                # A list that shares the rows mixes many of them, and stays.
                for name in names if regime.is_sparse else ():
                    if priors.interacting.get(name):
                        self._hide(deep.pooled_names.index(name))
            else:
                support = interaction_support(epoch_rows / (rows.stop - rows.start))
                prior_std = max(priors.linear[name] for name in (owner, *names))
                prior_std = embedding_prior_std(prior_std, support)
                is_beside_counts = len(self.network.dense.number_columns) and owner in wide.names
                optimizer.prior_stds[index] = (
                    min(prior_std, MAX_BESIDE_COUNTS) if is_beside_counts else prior_std
                )
                deep.local_rows(rows).mul_(max(support, 0.1))
        set_vector_priors(self.network, self.table_optimizers)

    @torch.no_grad()
    def set_label_priors(self, priors: LabelPriors) -> None:
        """Sets each further label's bias, the scale of its head, and its fields' prior stds, before the first step."""
        if labels := self.network.labels:
            labels.biases.copy_(priors.biases)
            labels.head_scales[1:] = priors.head_scales
            for name, prior_stds in zip(labels.wide_tables, priors.linear, strict=False):
                optimizer = self.table_optimizers[name]
                optimizer.prior_stds[: len(prior_stds)] = prior_stds
                optimizer.rate_factors[: len(prior_stds)] = label_rate_factors(prior_stds)
            self._dense_optimizer.reset_ema()

    @torch.no_grad()
    def _hide(self, field: int) -> None:
        """Prunes the weights by which the model's optional inputs read this field."""
        dim = self.network.embedding_width
        for layer in self.network.model.optional_inputs():
            layer.weight[:, field * dim : (field + 1) * dim] = 0
        self._dense_optimizer.reset_ema()

    def learn(
        self,
        batches: Iterable[Batch],
        epochs_per_step: float,
        on_step: Callable[[], object] = lambda: None,
        rate_scales: Iterable[float] | None = None,
    ) -> None:
        """Takes one optimizer step for each batch. `rate_scales` has each step's factor on the learning rates."""
        if not self.network.training:
            self.network.train()
        for index, mask in self._input_masks.items():
            mask.copy_(self._dense_optimizer.parameters[index].any(0))
        ema_decay = 1 - min(max(epochs_per_step / EMA_EPOCHS, 1 / EMA_MAX_STEPS), 1)
        on_device = self._backend.to_device(self.step_runner.prepare(batches), self.device)
        scales = repeat(1) if rate_scales is None else rate_scales
        with self._backend.fast_products():
            for batch, rate_scale in zip(on_device, scales, strict=False):
                self._rate_scale.fill_(rate_scale)
                self._clock += epochs_per_step
                if self.group.size == 1:
                    self.step_runner.run(self._step, batch, changed=self._changed_by)
                else:
                    self._step(batch)
                self._dense_optimizer.update_ema(ema_decay)
                on_step()

    def end_pass(self) -> None:
        """Replaces the dense weights by their EMA."""
        self._dense_optimizer.load_ema()

    def _step(self, batch: Batch) -> list[torch.Tensor]:
        dense_grads: list[torch.Tensor] = []
        for micro_batch, rows in self._micro_batches(batch):
            grads = self._backward(micro_batch, rows)
            dense_grads = list(map(torch.add, dense_grads, grads)) if dense_grads else grads
        dense_grads = self._exchange.sum_gradients(dense_grads)
        for optimizer in self.table_optimizers.values():
            optimizer.step(self._clock)
        for index, mask in self._input_masks.items():
            # What was pruned stays so.
            dense_grads[index].mul_(mask)
        self._dense_optimizer.step(dense_grads)
        return []

    def _changed_by(self, batch: Batch) -> StateParts:
        """Returns the state that a step on this batch changes."""
        dense = [*self._dense_optimizer.parameters, *self._dense_optimizer.state.values()]
        of_tables = []
        for name, optimizer in self.table_optimizers.items():
            rows = self.network.all_tables[name].rows_of(batch.features).unique()
            of_tables += [
                (part, rows) for part in (optimizer.weight, optimizer.squares, optimizer.touched_at)
            ]
        return [*((part.detach(), ...) for part in dense), *of_tables]

    def _micro_batches(self, batch: Batch) -> Iterable[tuple[Batch, Lookups]]:
        """Returns the batch's parts, each with its rows in the exchange's sources. They are fetched all at once."""
        tables = self.network.all_tables.items()
        parts = list(self._backend.micro_batches(batch, self.network.model.micro_batch_rows))
        lookups = ({name: table.rows_of(part.features) for name, table in tables} for part in parts)
        return zip(parts, self._exchange.fetch(lookups), strict=True)

    def _backward(self, batch: Batch, rows: Lookups) -> list[torch.Tensor]:
        """Adds each table's gradients to its source, and returns those of the dense weights."""
        sources = self._exchange.sources
        vectors = [sources[name].lookup(rows[name]) for name in rows]
        gradients = self.dense_step.gradients
        # An exchange between ranks needs the host. Then this part of a step is replayed, since the whole cannot be.
        grads = (
            gradients(batch, *vectors)
            if self.group.size == 1
            else self.step_runner.run(gradients, batch, *vectors)
        )
        for name, grad in zip(rows, grads, strict=False):
            sources[name].add(rows[name], grad)
        return grads[len(rows) :]

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        """Returns the metrics over all ranks' batches, computed in fp32. A further label's end in `_NAME`."""
        if self.network.labels:
            return label_metrics(self.network, self._evaluated(batches), self.group)
        return self._streaming_metrics(batches).result(self.group)

    @torch.no_grad()
    def recalibrate(self, batches: Iterable[Batch], negative_rate: float) -> None:
        """Moves each label's bias toward where these rows' predicted positives equal their real ones."""
        if labels := self.network.labels:
            shifts, positives = calibration_shifts(
                self.network, self._evaluated(batches), self.group, negative_rate
            )
            shifts *= positives / (positives + HALF_TRUST_CLICKS)
            self.network.bias.add_(shifts[0])
            labels.biases.add_(shifts[1:])
        else:
            shift, clicks = self._streaming_metrics(batches).calibration_shift(self.group, negative_rate)
            self.network.bias.add_(shift * clicks / (clicks + HALF_TRUST_CLICKS))
        self._dense_optimizer.reset_ema()

    def _streaming_metrics(self, batches: Iterable[Batch]) -> StreamingMetrics:
        metrics = StreamingMetrics(self.device)
        for batch, embedded in self._evaluated(batches):
            metrics.add(self.network.logits(embedded, batch.features), batch.clicks, batch.weights)
        return metrics

    def _evaluated(self, batches: Iterable[Batch]) -> Iterator[EmbeddedBatch]:
        """Puts the network in evaluation mode, and yields the batches as it takes them."""
        self.network.eval()
        sources = self._exchange.sources
        for batch in self._exchange.in_step(self._backend.to_device(batches, self.device)):
            for part, rows in self._micro_batches(batch):
                embedded = {
                    name: table.embed(sources[name].lookup(rows[name]), part.features)
                    for name, table in self.network.all_tables.items()
                }
                yield part, embedded
