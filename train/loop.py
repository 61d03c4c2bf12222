"""The training loop. It takes any batches, and needs only torch and NumPy."""

from collections.abc import Iterable, Mapping
from math import log
from typing import NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from clickcross.train.batch import Batch
from clickcross.train.collectives import Group
from clickcross.train.dense_optimizer import FusedAdam
from clickcross.train.metrics import Metrics, MetricSums
from clickcross.train.network import Network
from clickcross.train.row_optimizer import RowAdagrad, RowRule


class Rates(NamedTuple):
    dense: float
    wide: RowRule
    deep: RowRule


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


class Trainer:
    """Every rank must take the same number of steps; a rank's batch may be empty.

    The loss is summed, not averaged, so each row counts the same however the rows fall across ranks.
    """

    def __init__(
        self,
        network: Network,
        rates: Rates,
        group: Group | None = None,
        bf16: bool = False,
        negative_rate: float = 1,
    ) -> None:
        """`negative_rate` is the share of the rows without a click that the training batches keep."""
        # The odds in such batches are higher by this much, so the network itself stays calibrated.
        self._offset = -log(negative_rate)
        self.network, self.group, self.bf16 = network, group or Group(), bf16
        self.device = network.bias.device
        self.wide = RowAdagrad(network.wide.weight, rates.wide, self.group)
        self.deep = RowAdagrad(network.deep.weight, rates.deep, self.group)
        self._dense = FusedAdam(dict(network.named_parameters()), rates.dense)
        # The time in epochs, by which rows pay their L2.
        self._clock = torch.zeros((), dtype=torch.float64)

    def state(self) -> dict[str, torch.Tensor]:
        """Every tensor that training changes, not copied: the weights, then the optimizers' state."""
        state = dict(self.network.state_dict())
        for name, rows in (("wide", self.wide), ("deep", self.deep)):
            state |= {f"{name}.squares": rows.squares, f"{name}.touched_at": rows.touched_at}
        return state | self._dense.state | {"clock": self._clock}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    def learn(self, batches: Iterable[Batch], epochs_a_step: float) -> None:
        for batch in batches:
            self._clock += epochs_a_step
            self._step(batch.to(self.device))

    def _step(self, batch: Batch) -> None:
        network, dense = self.network, self._dense.parameters
        inputs, tables = batch.inputs, (network.wide, network.deep)
        wide_rows, deep_rows = rows = [table.rows_of(inputs) for table in tables]
        looked_up = [
            table.weight.index_select(0, own).requires_grad_()
            for table, own in zip(tables, rows, strict=True)
        ]
        pooled = [table.pooled(own, inputs) for table, own in zip(tables, looked_up, strict=True)]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            logits = network.logits(*pooled)
        loss = binary_cross_entropy_with_logits(
            logits + self._offset, batch.labels, batch.weights, reduction="sum"
        )
        wide_grads, deep_grads, *grads = torch.autograd.grad(
            loss, [*looked_up, *dense], materialize_grads=True
        )
        for optimizer, own, row_grads in (
            (self.wide, wide_rows, wide_grads),
            (self.deep, deep_rows, deep_grads),
        ):
            if len(optimizer.weight):
                optimizer.step(own, row_grads, self._clock.item())
        self._dense.step(self._summed_over_ranks(grads))

    def _summed_over_ranks(self, grads: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.group.size == 1:
            return [grad.contiguous() for grad in grads]
        flat = torch.cat([grad.reshape(-1) for grad in grads])
        self.group.sum_(flat)
        parts = flat.split([grad.numel() for grad in grads])
        return [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)]

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        """The metrics over all ranks' batches, in fp32."""
        sums = MetricSums(self.device)
        for batch in batches:
            batch = batch.to(self.device)
            sums.add(self.network(batch.inputs), batch.labels, batch.weights)
        return sums.result(self.group)
