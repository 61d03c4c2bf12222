"""The base class of models, and the layers that they share."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from clickcross.common.errors import InputError
from clickcross.train.backends import backend_for
from clickcross.train.backends.base import Layers
from clickcross.train.options import ModelOptions


class EmbeddingDefaults(NamedTuple):
    """How a model's embeddings are initialised and trained."""

    # Factors on train.embedding_rate and train.embedding_l2.
    learning_rate_factor: float = 1
    l2_factor: float = 1
    init_std: float = 0.1


# With no linear part to absorb the effects of rare values, the embeddings would memorise them.
WITHOUT_LINEAR_PART = EmbeddingDefaults(learning_rate_factor=0.5, l2_factor=2)
# A sum over all pairs of fields has many terms, so each must start small and move slowly.
FOR_PAIRWISE_SUMS = EmbeddingDefaults(learning_rate_factor=0.25, init_std=0.02)


class Crossing(nn.Module):
    """The base class of models: `forward` maps embeddings [rows, fields, dim] to logits [rows].

    The constructor gets whichever it names of `fields` (their number), `field_names`, `dense_fields` and `options`.
    """

    # The class of `options`. Without one, the constructor may name any key of the `model` section.
    options_class: ClassVar[type[ModelOptions] | None] = None
    # Whether each feature also has a weight in the linear part. Explicit crosses always do.
    linear_features: ClassVar[bool] = True
    # Whether it takes dense inputs: numbers that are not embedded. They come `dim` to a field, as the last
    # `dense_fields` of the fields. Otherwise they only have weights in the linear part.
    takes_dense: ClassVar[bool] = False
    # Whether attention may pool its sequences, in place of the mean. Their fields then depend on the candidate.
    takes_attention: ClassVar[bool] = True
    # On a CPU, a batch is split into micro-batches of this many rows, so that activations stay in the cache.
    micro_batch_rows: ClassVar[int] = 4096
    embedding_defaults: ClassVar[EmbeddingDefaults] = EmbeddingDefaults()

    @classmethod
    def embedding_width(cls, fields: int, options: Any) -> int:
        """Returns the length of each embedding, or 0 if the model has none."""
        return options.embedding_dim

    @classmethod
    def pair_buckets(cls, options: Any) -> int:
        """Returns the size of the linear part's hash table for pairs of fields, or 0 if it has none."""
        return 0

    @classmethod
    def unpooled_fields(cls, options: Any) -> Sequence[str]:
        """Returns the list features that the model pools itself.

        They are left out of `fields`, `field_names` and `embedded`. `forward` gets them as a second argument:
        a dict of `Jagged`, by name.
        """
        return ()

    def optional_inputs(self) -> list[nn.Linear]:
        """Returns the layers that read all embeddings end to end, beside a term that takes their inner products.

        Training hides from them a field that interacts but has few rows for each value, which they would memorise.
        """
        return []


class Jagged(NamedTuple):
    """The embeddings of a list feature, unpadded. Items are in order of row, and within a row in the list's order."""

    # [items, dim]
    values: torch.Tensor
    # [items]: the row that each item belongs to, and the weight that pooling would give it.
    rows: torch.Tensor
    weights: torch.Tensor
    batch_size: int

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Sums over each row's items: [items, dim] -> [rows, dim]. A row without items gets zeros."""
        return backend_for(values.device).sum_by_row(values, self.rows, self.batch_size)

    def pooled(self) -> torch.Tensor:
        """Returns the sum of each row's embeddings by their `weights`: [rows, dim]."""
        return self.sum(self.values * self.weights[:, None])

    def softmax(self, scores: torch.Tensor) -> torch.Tensor:
        """Normalises over each row's items: [items] -> [items], in fp32."""
        scores = scores.float()
        rows = self.rows.long()
        maxima = scores.new_full((self.batch_size,), -torch.inf).scatter_reduce(
            0, rows, scores.detach(), "amax"
        )
        powers = (scores - maxima[rows]).exp()
        return powers / self.sum(powers[:, None])[rows, 0]


class Freezable(nn.Module):
    """Linear layers in a row, which have a faster form for inference once their weights are final."""

    frozen: Layers | None = None

    def chain(self) -> list[tuple[nn.Linear, bool]] | None:
        """Returns its layers, each with whether a ReLU follows; or None if a user has put in others."""
        raise NotImplementedError


def freeze_layers(module: nn.Module) -> None:
    """Gives the longest chains of layers in a module their form for inference."""
    if isinstance(module, Freezable) and (chain := module.chain()):
        module.frozen = backend_for(chain[0][0].weight.device).freeze_layers(chain)
    else:
        for child in module.children():
            freeze_layers(child)


class Linear(nn.Linear, Freezable):
    """x W^T + b, optionally followed by a ReLU, on the device's fastest kernel."""

    def chain(self) -> list[tuple[nn.Linear, bool]]:
        return [(self, False)]

    def forward(self, x: torch.Tensor, relu: bool = False) -> torch.Tensor:
        if self.frozen and not relu and (outputs := self.frozen(x)) is not None:
            return torch.from_numpy(outputs)
        return backend_for(x.device).linear(self, x, relu)


class Mlp(nn.Sequential, Freezable):
    """Linear layers, each followed by a ReLU and dropout: [rows, inputs] -> [rows, hidden[-1]]."""

    def __init__(self, inputs: int, hidden: Sequence[int], dropout: float = 0) -> None:
        layers = ((Linear(*sizes), nn.ReLU()) for sizes in pairwise([inputs, *hidden]))
        super().__init__(*(module for layer in layers for module in layer))
        self.dropout = dropout

    def chain(self) -> list[tuple[nn.Linear, bool]] | None:
        layers = list(islice(self, 0, None, 2))
        chain: list[tuple[nn.Linear, bool]] = [(layer, True) for layer in layers if type(layer) is Linear]
        return chain if len(chain) == len(layers) else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.frozen and (outputs := self.frozen(x)) is not None:
            return torch.from_numpy(outputs)
        # Each layer applies the ReLU that follows it, so that the two can be fused.
        for layer in islice(self, 0, None, 2):
            x = layer(x, relu=True)
            if self.dropout and self.training:
                x = nn.functional.dropout(x, self.dropout)
        return x


class Logit(nn.Linear):
    """x . v: [rows, inputs] -> [rows]. It stays in fp32 under autocast, since bf16 is too coarse."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        device = x.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return x @ weight[0]
        with torch.autocast(device, enabled=False):
            return x.to(weight.dtype) @ weight[0]


class Deep(nn.Sequential, Freezable):
    """An MLP that ends in a logit: [rows, inputs] -> [rows]."""

    def __init__(self, inputs: int, hidden: Sequence[int], dropout: float = 0) -> None:
        super().__init__(Mlp(inputs, hidden, dropout), Logit(hidden[-1]))

    def chain(self) -> list[tuple[nn.Linear, bool]] | None:
        mlp, logit = self if len(self) == 2 else (None, None)
        if type(mlp) is Mlp and type(logit) is Logit and (hidden := mlp.chain()):
            return [*hidden, (logit, False)]
        return None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.frozen and (outputs := self.frozen(x)) is not None:
            return torch.from_numpy(outputs[:, 0])
        return super().forward(x)


def without_dense(embedded: torch.Tensor, dense_fields: int) -> torch.Tensor:
    """Returns the fields that are embeddings, for a term that multiplies them."""
    # Slicing costs its gradient a copy.
    return embedded[:, :-dense_fields] if dense_fields else embedded


def pairwise_products(embedded: torch.Tensor) -> torch.Tensor:
    """Returns the sum over i<j of <e_i, e_j>, as (|sum e_i|^2 - sum |e_i|^2) / 2: [rows, fields, dim] -> [rows]."""
    return _PairwiseProducts.apply(embedded)


class _PairwiseProducts(torch.autograd.Function):
    """The explicit gradient, sum e - e_i, takes one pass over the embeddings where autograd's takes four."""

    @staticmethod
    def forward(context: Any, embedded: torch.Tensor) -> torch.Tensor:
        total = embedded.sum(1)
        context.save_for_backward(embedded, total)
        return (total.square().sum(1) - torch.linalg.vector_norm(embedded.flatten(1), dim=1).square()) / 2

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> torch.Tensor:
        embedded, total = context.saved_tensors
        return torch.addcmul((total * grad[:, None])[:, None], embedded, grad[:, None, None], value=-1)


def pair_indices(field_names: Sequence[str], pairs: Sequence[Sequence[str]] | None) -> torch.Tensor:
    """Returns [2, pairs]: the indices of each pair's fields. By default the pairs are every i<j."""
    if len(field_names) < 2:
        raise InputError("A product of fields needs at least two that are embedded.")
    if pairs is None:
        return torch.triu_indices(len(field_names), len(field_names), 1)
    return torch.tensor([[field_names.index(name) for name in pair] for pair in pairs]).T.contiguous()
