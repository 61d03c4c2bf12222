"""Splits logits into contributions by field, with integrated gradients (Sundararajan et al. 2017).

Each field's weights and embeddings are multiplied by a scale, and all scales go from 0 to 1 together. A field's
contribution is the integral of the logit's derivative by its scale. That is exact for a linear weight, and splits a
product of several fields equally among them.
"""

from copy import copy

import numpy as np
import torch

from clickcross.train.backends.base import plain_lookup
from clickcross.train.data.batch import Features, Items
from clickcross.train.nn.network import Network
from clickcross.train.nn.tables.embedding import Embedded
from clickcross.train.nn.tables.pair_weights import PairWeights

# The nodes of the Gauss-Legendre rule. It is exact for polynomials, such as an FM.
STEPS = 24


# A caller's inference mode would make tensors that gradients cannot pass through.
@torch.inference_mode(False)
@torch.enable_grad()
def contributions(network: Network, features: Features) -> torch.Tensor:
    """Returns [rows, 1 + fields] in float64: the base and then each field's part, which sum to each row's logit."""
    scaled = _ScaledNetwork(network, features)
    shape = (features.rows, len(features))
    nodes, weights = np.polynomial.legendre.leggauss(STEPS)
    parts = torch.zeros(shape, dtype=torch.float64)
    variation = torch.zeros_like(parts)
    previous = None
    for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
        scales = torch.full(shape, (node + 1) / 2, requires_grad=True)
        (slopes,) = torch.autograd.grad(scaled.logits(scales).sum(), scales, materialize_grads=True)
        slopes = slopes.double().nan_to_num(0, 0, 0)
        parts += weight / 2 * slopes
        if previous is not None:
            variation += (slopes - previous).abs()
        previous = slopes
    with torch.no_grad():
        logits, base = (scaled.logits(torch.full(shape, scale)).double() for scale in (1.0, 0.0))
        # A model that divides by an embedding's length has no value at zero.
        base = torch.where(base.isfinite(), base, network.bias.double())
    # The rule's error comes from the fields whose slope varies, so it goes to them, and never to a linear weight.
    # Where no slope shows it, as in a model with a step, it goes equally to the fields that the model reads.
    error = (logits - base - parts.sum(1))[:, None]
    shares = variation + error.abs() * scaled.is_embedded
    parts += error * shares / shares.sum(1, keepdim=True).clamp(min=1e-300)
    return torch.cat([base[:, None], parts], 1)


class _ScaledNetwork:
    """A network on fixed rows, as a function of a scale for each row and field."""

    def __init__(self, network: Network, features: Features) -> None:
        self._network = network
        self._features = features
        self._columns = {name: index for index, name in enumerate(features)}
        self._vectors = {
            name: plain_lookup(table.weight, table.rows_of(features))
            for name, table in network.tables.items()
        }
        self._embedded = {
            name: table.embed(self._vectors[name], features)
            for name, table in network.tables.items()
            if not isinstance(table, PairWeights)
        }
        embedded = {
            field for name in self._embedded if name != "wide" for field in network.tables[name].names
        }
        embedded.update(network.dense.names)
        # [fields]: whether the model reads the field, beside any linear weight that it has.
        self.is_embedded = torch.tensor([name in embedded for name in features])

    def logits(self, scales: torch.Tensor) -> torch.Tensor:
        """Returns the logits [rows] for these scales [rows, fields]."""
        embedded: dict[str, Embedded] = {}
        for name, table in self._network.tables.items():
            if isinstance(table, PairWeights):
                embedded[name] = self._scaled_pairs(table, self._vectors[name], scales)
                continue
            pooled, unpooled = self._embedded[name]
            embedded[name] = (
                pooled * self._of_fields(scales, table.pooled_names)[:, :, None],
                {
                    field: items._replace(
                        values=items.values * scales[items.rows, self._columns[field], None]
                    )
                    for field, items in unpooled.items()
                },
            )
        inputs = self._network.dense
        dense = inputs(self._features) * self._of_fields(scales, inputs.names) if inputs.names else None
        return self._network.logits(embedded, self._features, dense)

    def _of_fields(self, scales: torch.Tensor, names: list[str]) -> torch.Tensor:
        return scales[:, [self._columns[name] for name in names]]

    def _scaled_pairs(self, table: PairWeights, vectors: torch.Tensor, scales: torch.Tensor) -> Embedded:
        """The table sums over its pairs itself, so the scales go into what it multiplies each field by."""
        features = self._features
        lists = [name for name in features if features.layout[name][0] == "bag"]
        bags = tuple(
            Items(bag.rows, bag.ids, bag.weights * scales[bag.rows, self._columns[name]])
            for name, bag in zip(lists, features.bags, strict=True)
        )
        factors = self._of_fields(scales, [name for name in table.names if name not in lists])
        if (numbers := table._factors(features)) is not None:
            factors = factors * numbers
        scaled = copy(table)
        scaled._factors = lambda features: factors  # type: ignore[method-assign]
        return scaled.embed(vectors, Features(features.layout, features.ids, features.numbers, bags))
