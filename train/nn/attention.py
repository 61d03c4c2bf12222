"""Target attention: pooling a sequence by how much each item bears on the row's candidate."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from clickcross.common.errors import InputError
from clickcross.train.backends import backend_for
from clickcross.train.data.batch import Features
from clickcross.train.data.fields import Fields
from clickcross.train.layers import Jagged

HIDDEN = 16
# Embeddings are far smaller than the inputs that a linear layer's initial weights and learning rate suit.
EMBEDDING_GAIN = 4
# An exact match has few weights, which cannot overfit, so they learn this many times as fast.
MATCH_GAIN = 10
OFFSET_INIT_STD = 0.05
# The recency at which each bucket but the first begins. The newest item's recency is 0.
RECENCY_BOUNDARIES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128)


def attended_lists(fields: Fields, embedded: Collection[str], unpooled: Collection[str]) -> list[list[str]]:
    """Returns, for each sequence that attention pools, those of its lists that are embedded and not left unpooled.

    Raises:
        InputError: A list's query is not embedded.
    """
    sequences = []
    for main in fields.attended:
        lists = [
            name for name in (main, *fields.sequences[main]) if name in embedded and name not in unpooled
        ]
        for name in lists:
            if (query := fields.shared.get(name, name)) not in embedded:
                raise InputError(
                    f"Attention compares the items of {name!r} with {query!r}, which model.deep leaves out. "
                    f"Add it there, or give {main!r} `pooling: mean`."
                )
        if lists:
            sequences.append(lists)
    return sequences


class ItemInputs(NamedTuple):
    """What attention knows of each item besides its embeddings."""

    # [items]: the bucket of its recency, and the factor on its score.
    buckets: torch.Tensor
    decays: torch.Tensor
    # [items, 1 + lists whose query is an id]: the log of its recency, and then whether it is that id.
    numbers: torch.Tensor


class ActivationUnit(nn.Module):
    """DIN's local activation unit (Zhou et al. 2018, "Deep Interest Network for Click-Through Rate Prediction").

    Of n items, item i has the key k_i, the recency r_i, and the exact matches m_i. With the row's query q:

        a_i = v . ReLU(W [k_i, q * k_i, ln(1 + r_i), m_i] + U q + b) + c
        w_i = 1 / n + a_i / sqrt(1 + r_i) + M[the bucket of r_i] . m_i
        pooled = sum over i of w_i (k_i + offset)

    It starts from the mean's weights, since v, c and M start at 0. As in the paper, the weights need not sum to 1.
    The offset hands their sum to the model, which could not tell it from a rare item's embedding.
    """

    def __init__(self, key_width: int, query_width: int, matches: int) -> None:
        """The query pairs with the first `query_width` numbers of the key."""
        super().__init__()
        self.key = _layer_weight(key_width)
        self.product = _layer_weight(query_width)
        self.query = _layer_weight(query_width)
        self.numbers = _layer_weight(1 + matches)
        self.bias = nn.Parameter(torch.zeros(HIDDEN))
        self.score = nn.Parameter(torch.zeros(HIDDEN))
        self.score_bias = nn.Parameter(torch.zeros(()))
        self.matches = nn.Parameter(torch.zeros(len(RECENCY_BOUNDARIES) + 1, matches))
        self.offset = nn.Parameter(torch.randn(key_width) * OFFSET_INIT_STD)

    def forward(self, keys: Jagged, query: torch.Tensor, inputs: ItemInputs) -> torch.Tensor:
        """Pools keys [items, key_width] for each row's query [rows, query_width]: -> [rows, key_width]."""
        values = keys.values
        paired = values if query.shape[1] == values.shape[1] else values[:, : query.shape[1]]
        # The query's part is computed once for each row, and the gains go on the weights, not on every item.
        hidden = _Gather.apply(torch.addmm(self.bias, query, self.query * EMBEDDING_GAIN), keys.rows)
        hidden.addmm_(values, self.key * EMBEDDING_GAIN)
        hidden.addmm_(paired * _Gather.apply(query, keys.rows), self.product * EMBEDDING_GAIN**2)
        weights = (keys.weights + self._scores(hidden, inputs))[:, None]
        return keys.sum(values * weights) + keys.sum(weights) * self.offset

    def for_one_sequence(self, keys: Jagged, query: torch.Tensor, inputs: ItemInputs) -> torch.Tensor:
        """Does what `forward` does where all the rows have one sequence, whose keys are given once."""
        values = keys.values
        # [query_width, items, HIDDEN]: how each item's hidden layer reads the query.
        of_query = values.T[: query.shape[1], :, None] * (self.product * EMBEDDING_GAIN**2)[:, None]
        of_query += (self.query * EMBEDDING_GAIN)[:, None]
        of_keys = torch.addmm(self.bias, values, self.key, alpha=EMBEDDING_GAIN)
        hidden = torch.addmm(of_keys.view(-1), query, of_query.flatten(1)).view(-1, HIDDEN)
        weights = keys.weights + self._scores(hidden, inputs)
        return weights.view(len(query), -1) @ (values + self.offset)

    def _scores(self, hidden: torch.Tensor, inputs: ItemInputs) -> torch.Tensor:
        """Returns w_i - 1 / n, given the embeddings' part of the hidden layer, which it overwrites."""
        hidden = hidden.addmm_(inputs.numbers, self.numbers).relu_()
        matched = _Gather.apply(self.matches * MATCH_GAIN, inputs.buckets) * inputs.numbers[:, 1:]
        return (hidden @ self.score + self.score_bias) * inputs.decays + matched.sum(1)


class SequenceAttention(nn.Module):
    """Pools the lists of one sequence, with one weight for each item.

    An item's key is its embeddings in all the lists, end to end. The query is the embeddings of the fields that they
    share theirs with. Each member of an ensemble has a unit of its own, for its slice of the embeddings.

    Attributes:
        lists: The lists, those with a query first.
    """

    bucket_of_recency: torch.Tensor

    def __init__(self, fields: Fields, lists: Sequence[str], dim: int, members: int) -> None:
        """`dim` is the length of one member's embeddings."""
        super().__init__()
        self.lists = sorted(lists, key=lambda name: name not in fields.shared)
        self._queries = [fields.shared[name] for name in lists if name in fields.shared]
        # Each list whose query is a single id, with that field and its id for missing.
        self._matched = [
            (name, query, fields.sizes[query] - 1)
            for name, query in zip(self.lists, self._queries, strict=False)
            if fields.layout[query][0] == "id"
        ]
        self.units = nn.ModuleList(
            ActivationUnit(len(lists) * dim, len(self._queries) * dim, len(self._matched))
            for _ in range(members)
        )
        recencies = torch.arange(RECENCY_BOUNDARIES[-1] + 1)
        buckets = torch.bucketize(recencies, torch.tensor(RECENCY_BOUNDARIES), right=True)
        self.register_buffer("bucket_of_recency", buckets, persistent=False)

    def forward(
        self, lists: Mapping[str, Jagged], embedding_of: Callable[[str], torch.Tensor], features: Features
    ) -> dict[str, torch.Tensor]:
        """Returns each of its lists as [rows, width]. `embedding_of` gives a query's field in that shape."""
        items = lists[self.lists[0]]
        items = items._replace(rows=items.rows.long())
        inputs = self._item_inputs(items, features)
        keys = [lists[name].values for name in self.lists]
        units: list[Any] = list(self.units)
        if length := self._shared_length(features):
            keys = [values[:length] for values in keys]
            units = [unit.for_one_sequence for unit in units]
        queries = list(map(embedding_of, self._queries)) or [items.values.new_zeros(features.rows, 0)]
        pooled = [
            unit(items._replace(values=key), query, inputs).chunk(len(self.lists), 1)
            for unit, key, query in zip(units, self._by_member(keys), self._by_member(queries), strict=True)
        ]
        return dict(zip(self.lists, map(_joined, zip(*pooled, strict=True)), strict=True))

    def _shared_length(self, features: Features) -> int:
        """In inference, returns the length of the one sequence that all the rows have, as a context's do; else 0."""
        rows = features.rows
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled() or rows < 2:
            return 0
        length, rest = divmod(len(item_rows := features[self.lists[0]].rows), rows)
        if rest or not item_rows[length:].equal(item_rows[:-length] + 1):
            return 0
        lists = (features[name].ids for name in self.lists)
        return length if all(ids[length:].equal(ids[:-length]) for ids in lists) else 0

    def _by_member(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns, for each member, its slices of the parts end to end."""
        if len(self.units) == 1:
            return [_joined(parts)]
        return list(map(_joined, zip(*(part.chunk(len(self.units), 1) for part in parts), strict=True)))

    def _item_inputs(self, items: Jagged, features: Features) -> ItemInputs:
        # A GPU's batch is padded with items of weight 0, which must change nothing.
        is_real = items.weights != 0
        counts = is_real.long()
        ends = counts.new_zeros(features.rows).scatter_add(0, items.rows, counts).cumsum(0)
        recencies = ends.index_select(0, items.rows) - counts.cumsum(0)
        ranks = (recencies + 1).to(items.weights.dtype)
        numbers = [ranks.log()]
        for name, query, missing in self._matched:
            ids = features[name].ids
            is_match = (ids == features[query].index_select(0, items.rows)) & (ids != missing) & is_real
            numbers.append(is_match.to(ranks.dtype))
        buckets = self.bucket_of_recency.index_select(0, recencies.clamp(max=RECENCY_BOUNDARIES[-1]))
        return ItemInputs(buckets, ranks.rsqrt() * is_real, torch.stack(numbers, 1))


class _Gather(torch.autograd.Function):
    """Takes some rows of a matrix. The gradient is summed reproducibly, which torch's own is not on a GPU."""

    @staticmethod
    def forward(context: Any, matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(rows)
        context.count = matrix.shape[0]
        return matrix.index_select(0, rows)

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (rows,) = context.saved_tensors
        return backend_for(grad.device).sum_by_row(grad, rows, context.count), None


def _layer_weight(inputs: int) -> nn.Parameter:
    """Returns the weights [inputs, HIDDEN] by which the hidden layer reads one of its inputs."""
    return nn.Parameter(torch.empty(inputs, HIDDEN).uniform_(-1, 1) / max(inputs, 1) ** 0.5)


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]
