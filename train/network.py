"""A model with its tables: from a batch's ids to logits."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from clickcross.features.errors import InputError
from clickcross.train import models
from clickcross.train.batch import Inputs
from clickcross.train.embedding import Embeddings, Fields
from clickcross.train.memory import table_bytes

INITIAL_SCALE = 0.01


def sides_of(fields: Fields, options: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The fields of the linear part, and those that are embedded."""
    kind = models.model_class(options["name"])
    wide, deep = options.get("wide"), options.get("deep")
    if wide is None:
        wide = fields.sizes if kind.linear_features else fields.crosses
    if deep is None:
        deep = [name for name in fields.sizes if name not in fields.crosses]
    sides = list(wide), list(deep if kind.embeds else ())
    for side, names in zip(("wide", "deep"), sides, strict=True):
        if (rows := sum(fields.sizes[name] for name in names)) >= 2**31:
            raise InputError(f"The {side} table would have {rows:,} rows; the limit is 2^31.")
    return sides


def bytes_of(fields: Fields, options: Mapping[str, Any]) -> Counter[str]:
    """What each field takes in the tables."""
    needs = Counter[str]()
    for names, dim in zip(sides_of(fields, options), (1, options["embedding_dim"]), strict=True):
        needs.update({name: table_bytes(fields.sizes[name], dim) for name in names})
    return needs


class Network(nn.Module):
    """logit = bias + the linear weights of the `wide` fields + model(the embeddings of the `deep` fields)."""

    def __init__(self, fields: Fields, options: Mapping[str, Any]) -> None:
        """`options` is the config's `model` section."""
        super().__init__()
        wide, deep = sides_of(fields, options)
        self.wide = Embeddings(fields, wide, 1, 0)
        self.deep = Embeddings(fields, deep, options["embedding_dim"], INITIAL_SCALE)
        self.bias = nn.Parameter(torch.zeros(()))
        self.model = models.build(options["name"], {**options, "fields": len(self.deep.names)})

    @property
    def fields(self) -> dict[str, list[str]]:
        return {"wide": self.wide.names, "deep": self.deep.names}

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self.logits(self.wide(inputs), self.deep(inputs))

    def logits(self, weights: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        return self.bias + weights.sum((1, 2)) + self.model(embedded)

    def digest(self) -> str:
        """A hash of every weight's bits."""
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]
