"""A model with its tables: from a batch's ids to logits."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from clickcross.features.errors import InputError
from clickcross.train import models
from clickcross.train.embedding import Embeddings

INITIAL_SCALE = 0.01


class Network(nn.Module):
    """logit = bias + the linear weights of the `wide` fields + model(the embeddings of the `deep` fields)."""

    def __init__(
        self, sizes: Mapping[str, int], crosses: Collection[str], options: Mapping[str, Any]
    ) -> None:
        """`sizes` has each field's number of ids, in batch order; `options` is the config's `model` section."""
        super().__init__()
        kind = models.model_class(options["name"])
        wide, deep = options.get("wide"), options.get("deep")
        if wide is None:
            wide = sizes if kind.linear_features else crosses
        if deep is None:
            deep = [name for name in sizes if name not in crosses]
        self.fields = {
            "wide": [name for name in sizes if name in wide],
            "deep": [name for name in sizes if name in deep and kind.embeds],
        }

        def table(side: str, dim: int, scale: float) -> Embeddings:
            names = self.fields[side]
            rows = [sizes[name] for name in names]
            if sum(rows) >= 2**31:
                raise InputError(f"The {side} table would have {sum(rows):,} rows; the limit is 2^31.")
            return Embeddings([list(sizes).index(name) for name in names], rows, dim, scale)

        self.wide = table("wide", 1, 0)
        self.deep = table("deep", options["embedding_dim"], INITIAL_SCALE)
        self.bias = nn.Parameter(torch.zeros(()))
        self.model = models.build(options["name"], {**options, "fields": len(self.fields["deep"])})

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.logits(self.wide(self.wide.rows_of(ids)), self.deep(self.deep.rows_of(ids)))

    def logits(self, weights: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        return self.bias + weights.sum((1, 2)) + self.model(embedded)

    def digest(self) -> str:
        """A hash of every weight's bits."""
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]
