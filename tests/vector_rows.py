"""A network with a vector field and a pretrained id that a sequence shares, and random rows for it."""

import numpy as np
import torch

from clickcross.train.data.batch import Batch, Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.nn.network import Network
from clickcross.train.settings import ModelSettings

ITEMS = 30
# A third of the items have no vector.
PRETRAINED = np.float32(np.random.default_rng(0).normal(40, 9, (ITEMS, 7)))
PRETRAINED[::3] = np.nan


def fields_of(frozen=True, **options):
    return Fields(
        {"query": 6, "seen": ITEMS, "slot": 3, "item": ITEMS, "price": 2},
        {"query": "vector", "seen": "bag", "price": "number"},
        shared={"seen": "item"},
        pretrained={"item": 7},
        frozen=["item"] if frozen else [],
        **options,
    )


def batch_of(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def ids(size, count=rows):
        return torch.randint(size, (count,), generator=generator).int()

    query = (1e3 * torch.randn(rows, 5, generator=generator) - 5e3).where(ids(4)[:, None] > 0, torch.nan)
    seen = Items(torch.arange(2 * rows).int() // 2, ids(ITEMS, 2 * rows), torch.full((2 * rows,), 0.5))
    values = {"query": query, "seen": seen, "slot": ids(3), "item": ids(ITEMS), "price": ids(5) / 5}
    return Batch(Features.pack(fields_of(), values, rows), {"click": ids(2).float()})


def network_of(fields, **model):
    """Its linear weights are random too."""
    torch.manual_seed(0)
    small = {"embedding_dim": 4, "hidden": [8, 8], "rank": 2, "pair_buckets": 500}
    network = Network(fields, ModelSettings(**small | model))
    network.vectors.fill({"item": PRETRAINED})
    network.vectors.standardize([batch_of(200).features])
    network.wide.weight.normal_(0, 0.1)
    return network
