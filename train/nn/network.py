"""A model with its tables: from a batch's features to logits."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from clickcross.common.errors import InputError, suggestion
from clickcross.train import models
from clickcross.train.backends.base import plain_lookup
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.layers import freeze_layers
from clickcross.train.nn.attention import SequenceAttention, attended_lists
from clickcross.train.nn.dense_inputs import DenseInputs, packed_fields
from clickcross.train.nn.ensemble import Ensemble, call_model
from clickcross.train.nn.heads import ModelWithHeads
from clickcross.train.nn.labels import FurtherLabels
from clickcross.train.nn.model_loader import build_model, model_class, model_options
from clickcross.train.nn.tables.embedding import Embedded, EmbeddingTable
from clickcross.train.nn.tables.memory import rank_bytes, table_bytes
from clickcross.train.nn.tables.pair_weights import PairWeights
from clickcross.train.nn.tables.projection import build_table
from clickcross.train.nn.tables.vector_inputs import VectorInputs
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
    # The lists of each sequence that attention pools.
    attended: list[list[str]]
    # The fields of each further label's linear part.
    label_wide: list[str]

    @classmethod
    def of(cls, fields: Fields, settings: ModelSettings) -> "EmbeddingLayout":
        """Raises `InputError` if a table would be too large, or a list or its query must be embedded and is not."""
        model = model_class(settings.name)
        options = model_options(settings)
        plain = [name for name in fields.sizes if name not in fields.dense]
        deep = settings.deep or [name for name in plain if name not in fields.crosses]
        dense = [name for name in fields.dense if name not in deep]
        unpooled = model.unpooled_fields(options)
        width = model.embedding_width(len(set(deep) - set(unpooled)), options)
        attended = attended_lists(fields, deep, unpooled) if width and model.takes_attention else []
        # Linear weights add nothing to attention, and would cost a lookup for every item.
        linear = [name for name in plain if not any(name in lists for lists in attended)]
        wide = (
            list(linear if model.linear_features else fields.crosses)
            if settings.wide is None
            else settings.wide
        )
        # No config can list what a search will find.
        implied = [name for name in fields.crosses if name in fields.automatic]
        wide = list(dict.fromkeys([*wide, *implied, *([] if model.takes_dense else dense)]))
        lists = [name for name in fields.of_shape("bag") if name in deep]
        for name in unpooled:
            if name not in lists:
                hint = suggestion(name, lists) if lists else "The config has none."
                raise InputError(f"{settings.name} needs {name!r} to be an embedded list feature. {hint}")
        paired = [name for name in deep if name not in fields.dims]
        buckets = model.pair_buckets(options) if paired else 0
        plan = cls(
            wide,
            deep if width else [],
            width or 1,
            unpooled,
            paired if buckets else [],
            buckets,
            dense if model.takes_dense else [],
            [name for name in fields.bucketed if name in deep]
            if model.takes_dense and settings.ranks
            else [],
            settings.ensemble if width else 1,
            attended,
            # The embeddings have the click's priors, under which they could not hold another label's main effects.
            list(dict.fromkeys([*wide, *linear])) if settings.wide is None else wide,
        )
        for table, names in (("wide", plan.wide), ("deep", plan.deep_owners(fields))):
            if (rows := sum(fields.sizes[name] for name in names)) >= 2**31:
                raise InputError(f"The {table} table would have {rows:,} rows; the limit is 2^31.")
        return plan

    def deep_owners(self, fields: Fields) -> list[str]:
        """Returns the fields that have rows in the deep table."""
        return list(dict.fromkeys(fields.shared.get(name, name) for name in self.deep))


def bytes_by_field(fields: Fields, settings: ModelSettings, ranks: int = 1) -> Counter[str]:
    """Returns the memory that each field takes in the tables of one rank among this many."""
    plan = EmbeddingLayout.of(fields, settings)

    def sizes_of(names: Iterable[str]) -> dict[str, int]:
        return {name: fields.sizes[name] for name in names}

    tables = [
        (sizes_of(plan.wide), 1),
        (sizes_of(plan.deep_owners(fields)), plan.members * plan.embedding_width),
        *[(sizes_of(plan.label_wide), 1)] * len(fields.labels),
        *[({"the pairs": plan.pair_buckets}, 1)] * (1 + len(fields.labels)),
    ]
    needs = sum((rank_bytes(sizes, dim, ranks) for sizes, dim in tables), Counter[str]())
    # Every rank holds all the pretrained vectors.
    for name, dim in fields.pretrained.items():
        needs[name] += table_bytes(fields.sizes[name], dim)
    return needs


class Network(nn.Module):
    """logit = bias + the linear weights of the `wide` fields + model(the embeddings of the `deep` fields).

    Fields that share embeddings still have linear weights of their own: an item's effect as the candidate is not its
    effect in a list of past clicks.

    Attributes:
        members: The number of models in its ensemble.
        embedding_width: The length of one member's embeddings.
        attended: The lists that attention pools.
        labels: The further labels' linear parts, or None if the click is the only label.
        is_static: Whether a step depends on its batch's shape alone, and padding cannot change its result.
    """

    def __init__(self, fields: Fields, settings: ModelSettings, shard: Shard = WHOLE) -> None:
        """Of each large table, it holds only the rows of `shard`."""
        super().__init__()
        plan = EmbeddingLayout.of(fields, settings)
        init_std = model_class(settings.name).embedding_defaults.init_std
        self.vectors = VectorInputs(fields)
        # An id has a linear weight of its own, even where its vector is frozen.
        self.wide = build_table(self.vectors, (), fields, plan.wide, 1, shard=shard)
        self.deep = build_table(
            self.vectors,
            fields.frozen,
            fields,
            plan.deep,
            plan.members * plan.embedding_width,
            init_std,
            fields.shared,
            plan.unpooled,
            shard=shard,
        )
        self.deep.attention.extend(
            SequenceAttention(fields, lists, plan.embedding_width, plan.members) for lists in plan.attended
        )
        self.attended = [name for lists in plan.attended for name in lists]
        self.pairs = PairWeights(fields, plan.paired, plan.pair_buckets, shard) if plan.pair_buckets else None
        self.bias = nn.Parameter(torch.zeros(()))
        self.dense = DenseInputs(fields, plan.dense, plan.ranked)
        dense_fields = packed_fields(len(self.dense.names), plan.embedding_width)
        members = [build_model(settings, self.deep.pooled_names, dense_fields) for _ in range(plan.members)]
        linear_parts = [self._label_tables(fields, plan, shard) for _ in fields.labels]
        self.labels = FurtherLabels(fields, linear_parts, settings.heads == "esmm") if fields.labels else None
        self.members = plan.members
        self.embedding_width = plan.embedding_width
        inputs = (len(self.deep.pooled_names) + dense_fields) * plan.embedding_width
        crossings = [
            ModelWithHeads(member, inputs, 1 + len(fields.labels), settings) if self.labels else member
            for member in members
        ]
        self.model = Ensemble(crossings) if len(crossings) > 1 else crossings[0]
        # A user's model may do anything.
        is_built_in = settings.name in models.NAMES
        self.is_static = is_built_in and not plan.unpooled and (not self.pairs or self.pairs.has_static_shape)

    def _label_tables(self, fields: Fields, plan: EmbeddingLayout, shard: Shard) -> dict[str, EmbeddingTable]:
        """Returns the tables of one further label's linear part."""
        tables = {}
        if plan.label_wide:
            tables["wide"] = build_table(self.vectors, (), fields, plan.label_wide, 1, shard=shard)
        if self.pairs:
            tables["pairs"] = PairWeights(fields, plan.paired, plan.pair_buckets, shard)
        return tables

    @property
    def tables(self) -> dict[str, EmbeddingTable]:
        """The click's tables that have any fields, by name."""
        tables = {"wide": self.wide, "deep": self.deep, "pairs": self.pairs}
        return {name: table for name, table in tables.items() if table and table.names}

    @property
    def all_tables(self) -> dict[str, EmbeddingTable]:
        """The click's tables and then the further labels', by their path in the network."""
        return self.tables | self.labels.tables if self.labels else self.tables

    @property
    def table_fields(self) -> dict[str, list[str]]:
        """The fields that own rows in each wide table and the deep one, in the order of their rows."""
        tables = {"wide": self.wide, "deep": self.deep} | self.all_tables
        return {
            name: list(table.owner_rows)
            for name, table in tables.items()
            if not isinstance(table, PairWeights)
        }

    def forward(self, features: Features) -> torch.Tensor:
        return self.logits(_look_up(self.tables, features), features)

    def label_logits(self, features: Features) -> torch.Tensor:
        """Returns [rows, labels], the click first: the logit of each label's probability among all impressions."""
        if not self.labels:
            return self(features)[:, None]
        return self.labels.unconditional(self.conditional_logits(features))

    def label_probabilities(self, features: Features) -> torch.Tensor:
        """Returns the sigmoids of `label_logits`, in a form that keeps each below its parent's in any runtime."""
        logits = self.label_logits(features)
        return self.labels.probabilities(logits) if self.labels else logits.sigmoid()

    def conditional_logits(
        self, features: Features, embedded: Mapping[str, Embedded] | None = None
    ) -> torch.Tensor:
        """Returns [rows, labels]: each label's logit where its parent is 1, if the network has further labels.

        `embedded` has what each of `all_tables` returned from `embed`. By default they are looked up.
        """
        assert self.labels is not None
        embedded = embedded or _look_up(self.all_tables, features)
        heads = self._model_logits(embedded.get("deep"), features, None, all_labels=True)
        return self.labels.conditional_logits(heads, self.bias, embedded)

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
        self, deep: Embedded | None, features: Features, dense: torch.Tensor | None, all_labels: bool = False
    ) -> torch.Tensor:
        pooled, unpooled = deep or (features.ids[:, :0, None].float(), {})
        if dense is None and self.dense.names:
            dense = self.dense(features)
        return call_model(self.model, pooled, unpooled, dense, all_labels)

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

    def frozen_labels(
        self, frozen: Callable[[Features], np.ndarray] | None = None
    ) -> Callable[[Features], np.ndarray]:
        """Returns the fastest form of `label_logits`. Pass the result of `frozen`, if there is one, to reuse it."""
        if not (labels := self.labels):
            click = frozen or self.frozen()
            return lambda features: click(features)[:, None]
        freeze_layers(self)
        tables = {name: table.frozen() for name, table in self.all_tables.items()}

        def forward(features: Features) -> np.ndarray:
            embedded = {name: embed(features) for name, embed in tables.items()}
            return labels.unconditional(self.conditional_logits(features, embedded)).numpy()

        return forward

    def digest(self) -> str:
        """Returns a hash of every weight's bits."""
        return digest_of(self.state_dict().values())


def digest_of(tensors: Iterable[torch.Tensor]) -> str:
    """Returns a hash of the tensors' bits, one after another. A tensor's consecutive chunks give the same."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _look_up(tables: Mapping[str, EmbeddingTable], features: Features) -> dict[str, Embedded]:
    return {
        name: table.embed(plain_lookup(table.weight, table.rows_of(features)), features)
        for name, table in tables.items()
    }
