"""The dense part of a training step: from the rows looked up in the tables to every gradient."""

from collections.abc import Callable, Sequence
from math import log

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from clickcross.train.data.batch import Batch
from clickcross.train.engine.label_losses import further_loss
from clickcross.train.nn.network import Network

Loss = Callable[[Batch, Sequence[torch.Tensor]], torch.Tensor]


class DenseStep:
    """The forward and backward pass. It changes no state, so it can be compiled, replayed and compared.

    Wherever it takes `vectors`, those are the rows that each of the network's `all_tables` has for the batch.
    """

    def __init__(
        self, network: Network, parameters: Sequence[torch.Tensor], bf16: bool, negative_rate: float
    ) -> None:
        self._network = network
        self._parameters = parameters
        self._bf16 = bf16
        self._negative_rate = negative_rate
        # Down-sampling raises the log odds by this much. Adding it in the loss keeps the network calibrated.
        self._logit_offset = -log(negative_rate)

    def loss(self, batch: Batch, vectors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the logloss, summed over the rows, the labels and an ensemble's members."""
        network = self._network
        features = batch.features
        labels = network.labels
        tables = zip(network.all_tables.items(), vectors, strict=True)
        embedded = {name: table.embed(looked_up, features) for (name, table), looked_up in tables}
        with torch.autocast(features.ids.device.type, torch.bfloat16, enabled=self._bf16):
            conditional = network.conditional_logits(features, embedded) if labels else None
            logits = network.logits(embedded, features) if conditional is None else conditional[..., 0]
        loss = binary_cross_entropy_with_logits(
            logits + self._logit_offset, batch.clicks.expand_as(logits), batch.weights, reduction="sum"
        )
        if labels and conditional is not None:
            loss = loss + further_loss(labels, conditional, batch, self._negative_rate)
        return loss

    def gradients(self, batch: Batch, *vectors: torch.Tensor) -> list[torch.Tensor]:
        """Returns the gradients of each table's vectors, and then those of the dense weights."""
        return self._gradients_of(self.loss, batch, vectors)

    def _gradients_of(self, loss: Loss, batch: Batch, vectors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        leaves = [looked_up.detach().requires_grad_() for looked_up in vectors]
        grads = torch.autograd.grad(loss(batch, leaves), [*leaves, *self._parameters], materialize_grads=True)
        members = self._network.members
        # An ensemble's members share the linear part, whose priors are those of one model.
        of_tables = [
            grad / members if members > 1 and name != "deep" else grad
            for name, grad in zip(self._network.all_tables, grads, strict=False)
        ]
        return [*of_tables, *(grad.contiguous() for grad in grads[len(leaves) :])]
