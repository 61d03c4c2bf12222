"""The interface of a back end, with an implementation in plain torch that runs on any device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import EllipsisType

import numpy as np
import torch
from torch import nn

from clickcross.train.backends.fixed_point import FixedPointSum
from clickcross.train.data.batch import Batch, Features
from clickcross.train.optim.sparse_adagrad import AdagradSettings, RowAdagrad

# From a table [size, dim] and row numbers [n] to those rows [n, dim].
Lookup = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# From [rows, inputs] to [rows, outputs], or to None where the plain layers must do it.
Layers = Callable[[torch.Tensor], np.ndarray | None]
# From features to the vectors [rows, fields, dim] of their ids and numbers.
Table = Callable[[Features], torch.Tensor]
# A training step, or a part of one: from a batch and any further tensors to its outputs.
Work = Callable[..., list[torch.Tensor]]
# State that some work changes: tensors, each with the rows concerned.
StateParts = Sequence[tuple[torch.Tensor, torch.Tensor | EllipsisType]]
Changed = Callable[[Batch], StateParts]


def plain_lookup(weight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Returns these rows of a table, in a way that can be exported."""
    return weight.index_select(0, rows)


def sum_modulo(a: torch.Tensor, b: torch.Tensor, modulus: int) -> torch.Tensor:
    """Returns (a + b) % modulus for integers that are below it, in steps that torch vectorises."""
    sums = a + (b - modulus)
    return sums.sub_(sums.clamp(-1, 0), alpha=modulus)


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets the precision of torch's fp32 matrix products within the block."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class StepRunner:
    """Does the same work on each batch."""

    def prepare(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        """Returns the batches as `run` needs them, still on the host."""
        return batches

    def run(
        self, work: Work, batch: Batch, *tensors: torch.Tensor, changed: Changed | None = None
    ) -> list[torch.Tensor]:
        """Has the effect of `work(batch, *tensors)`, and returns its outputs. The next run may overwrite them."""
        return work(batch, *tensors)


class DeviceBackend:
    """The operations that have a faster form on some device. A back end overrides those that it can speed up."""

    def has_native_bf16(self) -> bool:
        """Returns whether the hardware multiplies matrices in bf16."""
        return False

    def linear(self, layer: nn.Linear, x: torch.Tensor, relu: bool) -> torch.Tensor:
        """Returns x W^T + b, after a ReLU if `relu`."""
        x = nn.functional.linear(x, layer.weight, layer.bias)
        return x.relu_() if relu else x

    def sum_by_row(self, values: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
        """Adds each item to its row, reproducibly: [items, dim] -> [count, dim]."""
        return FixedPointSum.apply(values, rows, count)

    def pair_buckets(self, hashes: torch.Tensor, pairs: torch.Tensor, buckets: int) -> torch.Tensor:
        """Returns [pairs, rows]: the `sum_modulo` of each of `pairs` [2, pairs] of `hashes` [fields, rows]."""
        return sum_modulo(hashes.index_select(0, pairs[0]), hashes.index_select(0, pairs[1]), buckets)

    def add_to_rows(self, sums: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Adds each of `values` [items, dim] to its row of `sums`, reproducibly and in place."""
        sums += self.sum_by_row(values, rows, len(sums))

    def distinct_rows(
        self, rows: torch.Tensor, size: int, ranks: int
    ) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
        """Finds the distinct ones among some rows of a sharded table that has `size` rows.

        Returns:
            Those rows in order of their owners, each numbered within its shard; the index there of each of `rows`;
            and how many each rank owns.
        """
        rows = rows.long()
        keys, slots = (rows % ranks * size + rows // ranks).unique(return_inverse=True)
        edges = torch.searchsorted(keys, torch.arange(ranks + 1, device=keys.device) * size)
        return (keys % size).int(), slots.int(), edges.diff().tolist()

    def table_optimizer(
        self, weight: torch.Tensor, settings: AdagradSettings, starts: Sequence[int]
    ) -> RowAdagrad:
        """Returns the optimizer of an embedding table whose fields begin at the rows `starts`."""
        return RowAdagrad(weight, settings, starts)

    def prepare_for_training(self) -> None:
        """Tunes the process for a training loop."""

    def to_device(self, batches: Iterable[Batch], device: torch.device) -> Iterable[Batch]:
        """Returns the batches on the device."""
        return (batch.to(device) for batch in batches)

    def micro_batches(self, batch: Batch, max_rows: int) -> Iterable[Batch]:
        """Returns the parts in which a batch goes through the network. `max_rows` is the model's advice for CPUs."""
        return [batch]

    def fast_products(self) -> AbstractContextManager[None]:
        """Returns a context in which fp32 matrix products may round as much as training can bear."""
        return nullcontext()

    def is_worth_compiling(self, rows: float) -> bool:
        """Returns whether the steps on this many rows would win back the time that compiling takes."""
        return False

    def step_runner(self, is_static: bool) -> StepRunner:
        """Returns what runs the steps. A static step depends on its batch's shape alone, and never needs the host."""
        return StepRunner()

    def freeze_layers(self, layers: Sequence[tuple[nn.Linear, bool]]) -> Layers | None:
        """Returns a faster form for inference, if there is one, of linear layers and whether each has a ReLU."""
        return None

    def freeze_table(self, *table: torch.Tensor) -> Table | None:
        """Returns the same of a table, from its `weight`, `id_columns`, `number_columns` and `offsets`."""
        return None

    def inference_lookup(self) -> Lookup:
        """Returns a table lookup that any thread may call."""
        return plain_lookup
