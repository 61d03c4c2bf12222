"""Several copies of a model that share only the linear part."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from clickcross.train.layers import Crossing, Jagged
from clickcross.train.nn.dense_inputs import append_packed
from clickcross.train.nn.heads import ModelWithHeads


class Ensemble(nn.Module):
    """The mean of its members' logits: [rows]. Each member has its own slice of every embedding.

    In training it returns each member's, [members, rows], so that each has a loss of its own. Under one loss they
    would be a single wider model, whose errors do not average out.
    """

    def __init__(self, members: Sequence[Crossing | ModelWithHeads]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self._optional_inputs = [layer for member in members for layer in member.optional_inputs()]
        self.micro_batch_rows = members[0].micro_batch_rows
        self.embedding_defaults = members[0].embedding_defaults

    def optional_inputs(self) -> list[nn.Linear]:
        return self._optional_inputs

    def forward(
        self,
        pooled: torch.Tensor,
        unpooled: Mapping[str, Jagged],
        dense: torch.Tensor | None,
        all_labels: bool = False,
    ) -> torch.Tensor:
        count = len(self.members)
        slices = {name: items.values.chunk(count, 1) for name, items in unpooled.items()}
        logits = []
        for index, (member, own) in enumerate(zip(self.members, pooled.chunk(count, 2), strict=True)):
            lists = {name: items._replace(values=slices[name][index]) for name, items in unpooled.items()}
            logits.append(
                call_model(member, own.contiguous() if dense is None else own, lists, dense, all_labels)
            )
        return torch.stack(logits) if self.training else torch.stack(logits).mean(0)


def call_model(
    model: nn.Module,
    pooled: torch.Tensor,
    unpooled: Mapping[str, Jagged],
    dense: torch.Tensor | None,
    all_labels: bool = False,
) -> torch.Tensor:
    """Returns the logits of a `Crossing` or an `Ensemble`. With `all_labels`, they have a last axis of labels."""
    if isinstance(model, Ensemble):
        return model(pooled, unpooled, dense, all_labels)
    embedded = pooled if dense is None else append_packed(pooled, dense)
    forward = model.all_labels if all_labels and isinstance(model, ModelWithHeads) else model
    return forward(embedded, unpooled) if unpooled else forward(embedded)
