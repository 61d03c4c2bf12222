"""What a network has for its further labels: their linear parts, and the order in which they follow each other.

A label's conditional logit is that of its probability where its parent is 1. Without a parent, it is the plain logit.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from torch.nn.functional import softplus

from clickcross.common.labels import CLICK
from clickcross.train.data.fields import Fields
from clickcross.train.nn.tables.embedding import Embedded, EmbeddingTable


class FurtherLabels(nn.Module):
    """Each further label's bias and linear tables.

    Attributes:
        names: Every label, the click first.
        parents: For each of those, the index of the label that it follows, or None.
        entire_space: Whether a label with a parent is learned on all rows, as in ESMM.
        head_scales: For each label, the factor on its head's logit. It is low for a label with few positives.
        tables: The further labels' tables, by their path in the network.
        wide_tables: The path of each further label's wide table, unless they have none.
        wide_fields: The fields of each of those.
    """

    head_scales: torch.Tensor

    def __init__(
        self, fields: Fields, linear_parts: Sequence[Mapping[str, EmbeddingTable]], entire_space: bool
    ) -> None:
        """`linear_parts` has each further label's tables, which are named "wide" and "pairs" as the click's are."""
        super().__init__()
        self.names = [CLICK, *fields.labels]
        self.parents = [None, *(self.names.index(name) if name else None for name in fields.labels.values())]
        self.entire_space = entire_space
        self.biases = nn.Parameter(torch.zeros(len(fields.labels)))
        self.register_buffer("head_scales", torch.ones(len(self.names)))
        # By position, since a label's name need not suit a module.
        self.linear = nn.ModuleList(map(nn.ModuleDict, linear_parts))
        # For each label, what its tables' paths begin with.
        self._prefixes = ["", *(f"labels.linear.{index}." for index in range(len(linear_parts)))]
        self.tables = {
            prefix + kind: table
            for prefix, tables in zip(self._prefixes[1:], linear_parts, strict=True)
            for kind, table in tables.items()
        }
        self.wide_tables = [path for path in self.tables if path.endswith("wide")]
        self.wide_fields = self.tables[self.wide_tables[0]].names if self.wide_tables else []

    def conditional_logits(
        self, heads: torch.Tensor, click_bias: torch.Tensor, embedded: Mapping[str, Embedded]
    ) -> torch.Tensor:
        """Adds the linear parts to the heads' logits [..., rows, labels], given what each table's `embed` returned."""
        logits = list((torch.cat([click_bias[None], self.biases]) + heads * self.head_scales).unbind(-1))
        for label, prefix in enumerate(self._prefixes):
            for kind in ("wide", "pairs"):
                if prefix + kind in embedded:
                    logits[label] = logits[label] + embedded[prefix + kind][0].sum((1, 2))
        return torch.stack(logits, -1)

    def unconditional(self, conditional: torch.Tensor) -> torch.Tensor:
        """Turns conditional logits [..., labels] into those of the labels' probabilities among all impressions."""
        return self._down_the_chains(conditional, product_logit)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the sigmoids of unconditional logits [..., labels], none above its parent's.

        ONNX Runtime's sigmoid is an approximation that does not rise at every step.
        """
        return self._down_the_chains(logits.sigmoid(), torch.minimum)

    def _down_the_chains(
        self, values: torch.Tensor, combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        results: list[torch.Tensor] = []
        for value, parent in zip(values.unbind(-1), self.parents, strict=True):
            results.append(value if parent is None else combine(results[parent], value))
        return torch.stack(results, -1)


def product_logit(parent: torch.Tensor, conditional: torch.Tensor) -> torch.Tensor:
    """Returns logit(sigmoid(parent) sigmoid(conditional)), in a form that no rounding can lift above `parent`."""
    return parent - softplus(softplus(parent) - conditional)
