"""One table that holds the embeddings of several fields."""

from collections.abc import Callable, Collection, Mapping
from itertools import accumulate

import torch
from torch import nn

from clickcross.train.backends import backend_for
from clickcross.train.backends.base import plain_lookup
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.layers import Jagged
from clickcross.train.nn.tables.allocation import table_memory

# A table's pooled fields [rows, fields, dim], and its unpooled ones.
Embedded = tuple[torch.Tensor, dict[str, Jagged]]


class EmbeddingTable(nn.Module):
    """Looks up and pools fields: features -> [rows, fields, dim].

    An id takes its row. A number multiplies its field's first row, or takes the second if it is missing. A bag is
    the weighted sum of its items' rows. The weights are a buffer, not a parameter: gradients stop at the rows that
    were looked up, and a sparse optimizer applies them.

    Attributes:
        names: The fields that it looks up: the ids, then the numbers, then the bags.
        starts: The first row of each of those.
        pooled_names: Those of them that are pooled, in the order of the result.
        owners: For each of `names`, the field whose rows it uses.
        owner_rows: The rows of each of those owners, in the order of the table.
        attention: What pools sequences in place of the weighted sum. It is empty until a network fills it.
        row_count: The rows of the whole table.
        shard: Those of them that `weight` holds. Unless that is all, they are looked up by an exchange between ranks.
    """

    weight: torch.Tensor
    id_columns: torch.Tensor
    number_columns: torch.Tensor
    offsets: torch.Tensor

    def __init__(
        self,
        fields: Fields,
        chosen: Collection[str],
        dim: int,
        init_std: float = 0,
        shared: Mapping[str, str] | None = None,
        unpooled: Collection[str] = (),
        *,
        extra_rows: int = 0,
        shard: Shard = WHOLE,
    ) -> None:
        """`shared` gives the owner of each field that uses another's rows. `unpooled` names bags to leave jagged.

        `extra_rows` come last, and are a subclass's to use. A large table holds only the rows of `shard`.
        """
        super().__init__()
        ids, numbers, self._bag_names = (
            [name for name in fields.of_shape(shape) if name in chosen] for shape in ("id", "number", "bag")
        )
        self.names = [*ids, *numbers, *self._bag_names]
        self.pooled_names = [name for name in self.names if name not in unpooled]
        self._unpooled = frozenset(unpooled)
        self.attention = nn.ModuleList()
        # The number of fields with one value in each row.
        self._scalars = len(ids) + len(numbers)

        self.owners = {name: (shared or {}).get(name, name) for name in self.names}
        sizes = {owner: fields.sizes[owner] for owner in self.owners.values()}
        *starts, rows = accumulate(sizes.values(), initial=0)
        self.owner_rows = {
            owner: slice(start, start + sizes[owner]) for owner, start in zip(sizes, starts, strict=True)
        }
        self.starts = [self.owner_rows[owner].start for owner in self.owners.values()]
        self._allocate(rows + extra_rows, dim, init_std, shard)

        id_columns, number_columns = ([fields.layout[name][1] for name in names] for names in (ids, numbers))
        # The features come before the crosses, so the columns are usually adjacent, and a slice copies nothing.
        are_adjacent = bool(ids) and id_columns[-1] - id_columns[0] + 1 == len(ids)
        self._id_slice = slice(id_columns[0], id_columns[-1] + 1) if are_adjacent else None
        self.register_buffer("id_columns", torch.tensor(id_columns, dtype=torch.int64), persistent=False)
        self.register_buffer(
            "number_columns", torch.tensor(number_columns, dtype=torch.int64), persistent=False
        )
        self.register_buffer(
            "offsets", torch.tensor(self.starts[: self._scalars], dtype=torch.int32), persistent=False
        )

    def _allocate(self, rows: int, dim: int, init_std: float, shard: Shard) -> None:
        self.row_count = rows
        self.shard = shard.for_table(rows, dim)
        self.register_buffer("weight", table_memory(rows, dim, init_std, self.shard))

    def local_rows(self, rows: slice) -> torch.Tensor:
        """Returns the part of a run of the table's rows that this rank holds, not copied."""
        return self.weight[self.shard.local(rows)]

    @property
    def row_ranges(self) -> list[slice]:
        """The runs of rows that each have a prior of their own, in order. They begin with `owner_rows`."""
        return list(self.owner_rows.values())

    def embeddings_of(self, owner: str, ids: slice = slice(None)) -> torch.Tensor:
        """Returns the embeddings of a field that owns rows: of a range of its ids, or by default of all."""
        return self.weight[self.owner_rows[owner]][ids]

    def forward(self, features: Features) -> torch.Tensor:
        return self.embed(plain_lookup(self.weight, self.rows_of(features)), features)[0]

    def frozen(self) -> Callable[[Features], Embedded]:
        """Returns the fastest way to look up and `embed` features, for weights that will not change."""
        backend = backend_for(self.weight.device)
        table = self.weight, self.id_columns, self.number_columns, self.offsets
        if type(self) is EmbeddingTable and not self._bag_names and (scalars := backend.freeze_table(*table)):
            return lambda features: (scalars(features), {})
        lookup = backend.inference_lookup()
        return lambda features: self.embed(lookup(self.weight, self.rows_of(features)), features)

    def rows_of(self, features: Features) -> torch.Tensor:
        """Returns every table row that the features use, flat."""
        ids = (
            features.ids[:, self._id_slice]
            if self._id_slice
            else features.ids.index_select(1, self.id_columns)
        )
        if (numbers := self._numbers(features)) is not None:
            ids = torch.cat([ids, numbers.isnan().int()], 1)
        rows = (ids + self.offsets).reshape(-1)
        if not self._bag_names:
            return rows
        bags = zip(self._bags(features), self.starts[self._scalars :], strict=False)
        return torch.cat([rows, *(bag.ids + start for bag, start in bags)])

    def embed(self, vectors: torch.Tensor, features: Features) -> Embedded:
        """Returns the pooled fields [rows, fields, dim] and the unpooled ones, given the vectors of `rows_of`."""
        embedded, *bag_vectors = self._split(vectors, features)
        if (factors := self._factors(features)) is not None:
            embedded = embedded * factors[:, :, None]
        lists = {
            name: Jagged(values, bag.rows, bag.weights, features.rows)
            for name, bag, values in zip(self._bag_names, self._bags(features), bag_vectors, strict=True)
        }

        def embedding_of(name: str) -> torch.Tensor:
            return lists[name].pooled() if name in lists else embedded[:, self.names.index(name)]

        attended: dict[str, torch.Tensor] = {}
        for attention in self.attention:
            attended |= attention(lists, embedding_of, features)
        pooled = []
        unpooled = {}
        for name, jagged in lists.items():
            if name in self._unpooled:
                # ONNX indexes only with int64.
                unpooled[name] = jagged._replace(rows=jagged.rows.long())
            else:
                pooled.append((attended[name] if name in attended else jagged.pooled())[:, None])
        return torch.cat([embedded, *pooled], 1) if pooled else embedded, unpooled

    def _split(self, flat: torch.Tensor, features: Features) -> list[torch.Tensor]:
        """Splits values in the order of `rows_of`: the ids and numbers as [rows, fields, ...], then each bag."""
        lengths = [bag.ids.shape[0] for bag in self._bags(features)]
        scalars, *bags = flat.split([features.rows * self._scalars, *lengths]) if lengths else [flat]
        return [scalars.view(features.rows, self._scalars, *flat.shape[1:]), *bags]

    def _factors(self, features: Features) -> torch.Tensor | None:
        """Returns what each id and number multiplies its row by, or None if that is always 1."""
        if (numbers := self._numbers(features)) is None:
            return None
        return nn.functional.pad(
            torch.where(numbers.isnan(), 1.0, numbers), (len(self.id_columns), 0), value=1.0
        )

    def _numbers(self, features: Features) -> torch.Tensor | None:
        if features.numbers is None or not len(self.number_columns):
            return None
        return features.numbers.index_select(1, self.number_columns)

    def _bags(self, features: Features) -> list[Items]:
        return [features[name] for name in self._bag_names]
