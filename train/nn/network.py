"""A model with its tables: from a batch's features to logits."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from clickcross.common.errors import InputError, suggestion
from clickcross.train import models
from clickcross.train.backends.base import plain_lookup
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.layers import freeze_layers
from clickcross.train.nn.dense_inputs import DenseInputs, packed_fields
from clickcross.train.nn.embedding import Embedded, EmbeddingTable
from clickcross.train.nn.ensemble import Ensemble, call_model
from clickcross.train.nn.memory import table_bytes
from clickcross.train.nn.model_loader import build_model, model_class, model_options
from clickcross.train.nn.pair_weights import PairWeights
from clickcross.train.settings import ModelSettings


class EmbeddingLayout(NamedTuple):
    """Which fields go into which table. It is known before any memory is allocated."""

    wide: list[str]
    deep: list[str]
    embedding_width: int
    unpooled: Sequence[str]
    # The fields of which every pair has a hashed weight.
    paired: list[str]
    pair_buckets: int
    # The dense inputs: number fields, and bucket fields that give their ranks.
    dense: list[str]
    ranked: list[str]
    # The models of an ensemble. Each has embeddings of `embedding_width`.
    members: int

    @classmethod
    def of(cls, fields: Fields, settings: ModelSettings) -> "EmbeddingLayout":
        """Raises `InputError` if a table would be too large, or an unpooled field is no embedded list."""
        model = model_class(settings.name)
        options = model_options(settings)
        plain = [name for name in fields.sizes if name not in fields.dense]
        deep = settings.deep or [name for name in plain if name not in fields.crosses]
        dense = [name for name in fields.dense if name not in deep]
        wide = (
            list(plain if model.linear_features else fields.crosses)
            if settings.wide is None
            else settings.wide
        )
        # No config can list what a search will find.
        implied = [name for name in fields.crosses if name in fields.automatic]
        wide = list(dict.fromkeys([*wide, *implied, *([] if model.takes_dense else dense)]))
        unpooled = model.unpooled_fields(options)
        lists = [name for name in fields.of_shape("bag") if name in deep]
        for name in unpooled:
            if name not in lists:
                hint = suggestion(name, lists) if lists else "The config has none."
                raise InputError(f"{settings.name} needs {name!r} to be an embedded list feature. {hint}")
        width = model.embedding_width(len(set(deep) - set(unpooled)), options)
        buckets = model.pair_buckets(options)
        plan = cls(
            wide,
            deep if width else [],
            width or 1,
            unpooled,
            deep if buckets else [],
            buckets,
            dense if model.takes_dense else [],
            [name for name in fields.bucketed if name in deep]
            if model.takes_dense and settings.ranks
            else [],
            settings.ensemble if width else 1,
        )
        for table, names in (("wide", plan.wide), ("deep", plan.deep_owners(fields))):
            if (rows := sum(fields.sizes[name] for name in names)) >= 2**31:
                raise InputError(f"The {table} table would have {rows:,} rows; the limit is 2^31.")
        return plan

    def deep_owners(self, fields: Fields) -> list[str]:
        """Returns the fields that have rows in the deep table."""
        return list(dict.fromkeys(fields.shared.get(name, name) for name in self.deep))


def bytes_by_field(fields: Fields, settings: ModelSettings) -> Counter[str]:
    """Returns the memory that each field takes in the tables."""
    plan = EmbeddingLayout.of(fields, settings)
    needs = Counter({name: table_bytes(fields.sizes[name], 1) for name in plan.wide})
    for name in plan.deep_owners(fields):
        needs[name] += table_bytes(fields.sizes[name], plan.members * plan.embedding_width)
    if plan.pair_buckets:
        needs["the pairs"] += table_bytes(plan.pair_buckets, 1)
    return needs


class Network(nn.Module):
    """logit = bias + the linear weights of the `wide` fields + model(the embeddings of the `deep` fields).

    Fields that share embeddings still have linear weights of their own: an item's effect as the candidate is not its
    effect in a list of past clicks.

    Attributes:
        is_static: Whether a step depends on its batch's shape alone, and padding cannot change its result.
    """

    def __init__(self, fields: Fields, settings: ModelSettings) -> None:
        super().__init__()
        plan = EmbeddingLayout.of(fields, settings)
        init_std = model_class(settings.name).embedding_defaults.init_std
        self.wide = EmbeddingTable(fields, plan.wide, dim=1)
        self.deep = EmbeddingTable(
            fields, plan.deep, plan.members * plan.embedding_width, init_std, fields.shared, plan.unpooled
        )
        self.pairs = PairWeights(fields, plan.paired, plan.pair_buckets) if plan.pair_buckets else None
        self.bias = nn.Parameter(torch.zeros(()))
        self.dense = DenseInputs(fields, plan.dense, plan.ranked)
        dense_fields = packed_fields(len(self.dense.names), plan.embedding_width)
        members = [build_model(settings, self.deep.pooled_names, dense_fields) for _ in range(plan.members)]
        self.model = Ensemble(members) if len(members) > 1 else members[0]
        # A user's model may do anything.
        is_built_in = settings.name in models.NAMES
        self.is_static = is_built_in and not plan.unpooled and (not self.pairs or self.pairs.has_static_shape)

    @property
    def tables(self) -> dict[str, EmbeddingTable]:
        """The tables that have any fields, by name."""
        tables = {"wide": self.wide, "deep": self.deep, "pairs": self.pairs}
        return {name: table for name, table in tables.items() if table and table.names}

    @property
    def table_fields(self) -> dict[str, list[str]]:
        """The fields that own rows in the wide and the deep table, in the order of their rows."""
        return {"wide": list(self.wide.owner_rows), "deep": list(self.deep.owner_rows)}

    def forward(self, features: Features) -> torch.Tensor:
        embedded = {
            name: table.embed(plain_lookup(table.weight, table.rows_of(features)), features)
            for name, table in self.tables.items()
        }
        return self.logits(embedded, features)

    def logits(
        self, embedded: Mapping[str, Embedded], features: Features, dense: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns the logits [rows], given what each table's `embed` returned; and `dense`, to replace those inputs."""
        logits = self.bias + self._model_logits(embedded.get("deep"), features, dense)
        for name, (weights, _) in embedded.items():
            if name != "deep":
                logits = logits + weights.sum((1, 2))
        return logits

    def _model_logits(
        self, deep: Embedded | None, features: Features, dense: torch.Tensor | None
    ) -> torch.Tensor:
        pooled, unpooled = deep or (features.ids[:, :0, None].float(), {})
        if dense is None and self.dense.names:
            dense = self.dense(features)
        return call_model(self.model, pooled, unpooled, dense)

    def frozen(self) -> Callable[[Features], np.ndarray]:
        """Returns the fastest form of `forward`, for inference mode. The weights must not change afterwards."""
        freeze_layers(self)
        linear = {name: table.frozen() for name, table in self.tables.items()}
        deep = linear.pop("deep", None)
        bias = self.bias.detach().numpy()

        def forward(features: Features) -> np.ndarray:
            # NumPy's small sums take a fraction of the time of torch's.
            logits = bias + self._model_logits(deep(features) if deep else None, features, None).numpy()
            for embed in linear.values():
                logits = logits + np.add.reduce(embed(features)[0].numpy(), (1, 2))
            return logits

        return forward

    def digest(self) -> str:
        """Returns a hash of every weight's bits."""
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]
