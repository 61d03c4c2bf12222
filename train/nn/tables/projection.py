"""An embedding table that also projects vectors.

A projection's matrix is some further rows of the table, one for each dimension, which every batch looks up once. So
the table's optimizer, the exchange between ranks and warm starts treat it as they do any row.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any

import torch

from clickcross.train.backends import backend_for
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.nn.tables.embedding import Embedded, EmbeddingTable
from clickcross.train.nn.tables.vector_inputs import PretrainedVectors, VectorInputs
from clickcross.train.tensor_files import scratch_copy

# Pretrained vectors are projected in parts of this many numbers.
PART_NUMBERS = 1 << 20


class ProjectingTable(EmbeddingTable):
    """With z a standardized vector, and W a field's matrix:

        a vector field:    z W, or the field's last row if the vector is missing
        a pretrained id:   z W + the id's own row

    An id that the file lacks has z = 0. In a frozen field, only such ids use their own rows.

    Attributes:
        matrix_rows: The rows of W, for each vector field and then for each owner of pretrained ids. The latter come
            after all `owner_rows`.
    """

    matrix_indices: torch.Tensor

    def __init__(
        self,
        inputs: VectorInputs,
        frozen_fields: Collection[str],
        fields: Fields,
        chosen: Collection[str],
        dim: int,
        init_std: float = 0,
        shared: Mapping[str, str] | None = None,
        *options: Any,
        shard: Shard = WHOLE,
    ) -> None:
        """The arguments from `fields` on are those of `EmbeddingTable`."""
        vector_names = [name for name in fields.dims if name in chosen]
        owners = [(shared or {}).get(name, name) for name in fields.sizes if name in chosen]
        # A linear table has rows for each field that shares embeddings, and so a matrix for each too.
        files = {name: fields.shared.get(name, name) for name in owners}
        files = {owner: file for owner, file in files.items() if file in fields.pretrained}
        sizes = {name: fields.sizes[name] for name in vector_names}
        sizes |= {owner: fields.pretrained[file] for owner, file in files.items()}
        super().__init__(
            fields, chosen, dim, init_std, shared, *options, extra_rows=sum(sizes.values()), shard=shard
        )

        first = self.row_count - sum(sizes.values())
        starts = accumulate(sizes.values(), initial=first)
        self.matrix_rows = {
            name: slice(start, start + sizes[name]) for name, start in zip(sizes, starts, strict=False)
        }
        self.register_buffer("matrix_indices", torch.arange(first, self.row_count).int(), persistent=False)
        self._matrix_sizes = list(sizes.values())
        self._vector_names = vector_names
        self._files = files
        self._frozen_owners = {owner for owner, file in files.items() if file in frozen_fields}
        # In a tuple, or it would be a submodule of every table, and be stored with each.
        self._inputs = (inputs,)
        self._looked_up_names = list(self.names)
        for name in vector_names:
            self.names.append(name)
            self.pooled_names.append(name)
            self.owners[name] = name
            self.owner_rows[name] = self.matrix_rows[name]
            self.starts.append(self.matrix_rows[name].start)

    @property
    def row_ranges(self) -> list[slice]:
        return [*self.owner_rows.values(), *(self.matrix_rows[owner] for owner in self._files)]

    def rows_of(self, features: Features) -> torch.Tensor:
        return torch.cat([super().rows_of(features), self.matrix_indices])

    def embed(self, vectors: torch.Tensor, features: Features) -> Embedded:
        own, *parts = vectors.split([vectors.shape[0] - sum(self._matrix_sizes), *self._matrix_sizes])
        matrices = dict(zip(self.matrix_rows, parts, strict=True))
        if self._files:
            own = self._with_pretrained(own, matrices, features)
        return self._with_vector_fields(super().embed(own, features), matrices, features)

    def frozen(self) -> Callable[[Features], Embedded]:
        """Projects the pretrained vectors once, so that an id then costs only its lookup."""
        weight = scratch_copy(self.weight) if self._files else self.weight
        for owner in self._files:
            rows = weight[self.owner_rows[owner]]
            step = PART_NUMBERS // max(self._pretrained(owner).vectors.shape[1], weight.shape[1])
            for ids in (slice(start, start + step) for start in range(0, len(rows), step)):
                rows[ids] = self.embeddings_of(owner, ids)
        matrices = {name: weight[rows] for name, rows in self.matrix_rows.items()}
        lookup = backend_for(weight.device).inference_lookup()

        def embed(features: Features) -> Embedded:
            own = lookup(weight, EmbeddingTable.rows_of(self, features))
            return self._with_vector_fields(EmbeddingTable.embed(self, own, features), matrices, features)

        return embed

    def embeddings_of(self, owner: str, ids: slice = slice(None)) -> torch.Tensor:
        own = super().embeddings_of(owner, ids)
        if owner not in self._files:
            return own
        numbers = torch.arange(*ids.indices(len(self._pretrained(owner).vectors)), device=own.device)
        return self._of_ids(owner, numbers, own, self.weight[self.matrix_rows[owner]])

    def clear_pretrained_rows(self) -> None:
        """Zeroes the own rows of the ids that have a vector, so that one which training never sees has only that."""
        for owner in self._files:
            rows = self.owner_rows[owner]
            self.local_rows(rows)[self._pretrained(owner).has_vector[self.shard.within(rows.start)]] = 0

    def _pretrained(self, owner: str) -> PretrainedVectors:
        return self._inputs[0].pretrained[self._files[owner]]

    def _with_pretrained(
        self, own: torch.Tensor, matrices: Mapping[str, torch.Tensor], features: Features
    ) -> torch.Tensor:
        """Returns the rows that were looked up, with the embeddings of pretrained ids in place of their own rows."""
        scalars, *bags = self._split(own, features)
        # torch 2.11's compiler takes a starred target for a tuple.
        bags = list(bags)
        changed = scalars.clone()
        for index, name in enumerate(self._looked_up_names):
            if (owner := self.owners[name]) not in self._files:
                continue
            if (bag := index - self._scalars) < 0:
                changed[:, index] = self._of_ids(owner, features[name], scalars[:, index], matrices[owner])
            else:
                bags[bag] = self._of_ids(owner, features[name].ids, bags[bag], matrices[owner])
        return torch.cat([changed.flatten(0, 1), *bags])

    def _of_ids(self, owner: str, ids: torch.Tensor, own: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        pretrained = self._pretrained(owner)
        if owner in self._frozen_owners:
            own = own * ~pretrained.has_vector.index_select(0, ids)[:, None]
        # Ids repeat, in lists above all. A GPU's graph and an export need shapes that do not depend on the ids.
        if ids.is_cpu and not torch.compiler.is_compiling():
            distinct, positions = ids.unique(return_inverse=True)
            return own + (pretrained(distinct) @ matrix).index_select(0, positions)
        return own + pretrained(ids) @ matrix

    def _with_vector_fields(
        self, embedded: Embedded, matrices: Mapping[str, torch.Tensor], features: Features
    ) -> Embedded:
        pooled, unpooled = embedded
        projected = []
        for name in self._vector_names:
            vectors = features[name]
            matrix = matrices[name]
            present = self._inputs[0].scales[name](vectors) @ matrix[:-1]
            projected.append(torch.where(vectors[:, :1].isnan(), matrix[-1], present)[:, None])
        return torch.cat([pooled, *projected], 1) if projected else pooled, unpooled


def build_table(
    inputs: VectorInputs,
    frozen_fields: Collection[str],
    fields: Fields,
    chosen: Collection[str],
    *options: Any,
    shard: Shard = WHOLE,
) -> EmbeddingTable:
    """Returns a `ProjectingTable` if any of the chosen fields has vectors, and otherwise a plain table."""
    if any(name in fields.dims or fields.shared.get(name, name) in fields.pretrained for name in chosen):
        return ProjectingTable(inputs, frozen_fields, fields, chosen, *options, shard=shard)
    return EmbeddingTable(fields, chosen, *options, shard=shard)
