"""A hashed weight for every pair of fields."""

from collections.abc import Collection
from itertools import combinations

import torch

from clickcross.train.backends import backend_for
from clickcross.train.backends.base import sum_modulo
from clickcross.train.data.batch import Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.layers import Jagged
from clickcross.train.nn.tables.embedding import EmbeddingTable


class PairWeights(EmbeddingTable):
    """Sums the pairs' weights, each multiplied by its numbers or item weights: features -> [rows, 1, 1].

    A pair's row is the sum of its two values' hashes, so it is the same under any vocabulary that keeps both.
    """

    # For each row that a plain table would have, the hash of its value.
    hashes: torch.Tensor
    # [2, pairs]: the pairs among the fields with one value.
    scalar_pairs: torch.Tensor

    def __init__(self, fields: Fields, chosen: Collection[str], buckets: int, shard: Shard = WHOLE) -> None:
        super().__init__(fields, chosen, dim=0)
        self._allocate(buckets, 1, 0, shard)
        self.pair_count = len(self.names) * (len(self.names) - 1) // 2
        # The items of two bags make as many pairs as the longest list has items.
        self.has_static_shape = len(self._bag_names) < 2
        hashes = torch.cat([fields.hashes(name) % buckets for name in self.names])
        self.register_buffer("hashes", hashes.int(), persistent=False)
        self.register_buffer(
            "scalar_pairs", torch.triu_indices(self._scalars, self._scalars, 1), persistent=False
        )

    def rows_of(self, features: Features) -> torch.Tensor:
        scalars, *items = self._split(self.hashes.index_select(0, super().rows_of(features)), features)
        bags = list(zip(self._bags(features), items, strict=True))
        buckets = self.row_count
        # Field by field, whole columns are copied at a time.
        sums = [backend_for(scalars.device).pair_buckets(scalars.T.contiguous(), self.scalar_pairs, buckets)]
        sums += [
            sum_modulo(scalars.index_select(0, bag.rows), hashes[:, None], buckets) for bag, hashes in bags
        ]
        for (a, a_hashes), (b, b_hashes) in combinations(bags, 2):
            partners, _ = _partners(a, b, features.rows)
            sums.append(sum_modulo(b_hashes[partners], a_hashes[:, None], buckets))
        return torch.cat([part.reshape(-1) for part in sums]) if bags else sums[0].view(-1)

    def embed(self, vectors: torch.Tensor, features: Features) -> tuple[torch.Tensor, dict[str, Jagged]]:
        bags = self._bags(features)
        factors = self._factors(features)
        scalars = vectors.new_ones(features.rows, self._scalars) if factors is None else factors
        # For each kind of pair that involves a bag: each item's row, and what its pairs' weights are multiplied by.
        bag_pairs = [(bag.rows, scalars.index_select(0, bag.rows) * bag.weights[:, None]) for bag in bags]
        for a, b in combinations(bags, 2):
            partners, is_real = _partners(a, b, features.rows)
            bag_pairs.append((a.rows, a.weights[:, None] * b.weights[partners] * is_real))

        pair_count = self.scalar_pairs.shape[1]
        lengths = [pair_count * features.rows, *(products.numel() for _, products in bag_pairs)]
        scalar_weights, *bag_weights = vectors.view(-1).split(lengths) if bags else [vectors]
        terms = scalar_weights.view(pair_count, features.rows)
        if factors is not None:
            terms = terms * factors.T[self.scalar_pairs[0]] * factors.T[self.scalar_pairs[1]]
        total = terms.sum(0)
        for weights, (rows, products) in zip(bag_weights, bag_pairs, strict=True):
            by_item = (weights.view(products.shape) * products).sum(1, True)
            total = total + backend_for(total.device).sum_by_row(by_item, rows, features.rows)[:, 0]
        return total[:, None, None], {}


def _partners(a: Items, b: Items, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns, for each item of `a`, the indices of its row's items of `b` padded to one length; and their mask."""
    rows = b.rows.long()
    lengths = rows.new_zeros(batch_size).scatter_add(0, rows, torch.ones_like(rows))
    steps = torch.arange(torch.cat([lengths, lengths.new_ones(1)]).max().item(), device=rows.device)
    is_real = steps < lengths.index_select(0, a.rows)[:, None]
    return (lengths.cumsum(0) - lengths).index_select(0, a.rows)[:, None] + steps * is_real, is_real
