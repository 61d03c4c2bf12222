"""Small networks and batches for the tests of a step."""

from copy import deepcopy
from dataclasses import replace

import torch

from clickcross.train.data.batch import Batch, Features, Items
from clickcross.train.data.fields import Fields
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.nn.network import Network
from clickcross.train.optim.sparse_adagrad import AdagradSettings
from clickcross.train.settings import ModelSettings


def fields_with(lists):
    shapes = {"n": "number"} | {f"list{index}": "bag" for index in range(lists)}
    sizes = {"a": 3, "b": 5000, "n": 2} | {f"list{index}": 300 for index in range(lists)}
    return Fields(sizes, shapes)


def network_of(name, lists=1):
    torch.manual_seed(0)
    settings = ModelSettings(name=name, embedding_dim=8, hidden=[16, 16], rank=4, pair_buckets=9000)
    return Network(fields_with(lists), settings)


def batches_of(lengths, lists=1):
    torch.manual_seed(1)
    batches = []
    for rows in lengths:
        ids = torch.stack([torch.randint(3, (rows,)), (5000 ** torch.rand(rows)).long() - 1], 1).int()
        numbers = torch.randn(rows, 1).where(torch.rand(rows, 1) < 0.8, torch.nan)
        bags = tuple(
            Items(
                torch.randint(rows or 1, (3 * rows,)).sort().values.int(),
                torch.randint(300, (3 * rows,)).int(),
                torch.rand(3 * rows),
            )
            for _ in range(lists)
        )
        labels = (torch.rand(rows) < 0.2 + 0.2 * ids[:, 0]).float()
        batches.append(
            Batch(
                Features(fields_with(lists).layout, ids, numbers, bags),
                {"click": labels},
                torch.rand(rows) + 0.5,
            )
        )
    return batches


def trained(network, batches, device="cpu", bf16=False):
    optimizers = OptimizerSettings(0.001, AdagradSettings(0.05, 3), AdagradSettings(0.05, 3))
    trainer = Trainer(deepcopy(network).to(device), optimizers, bf16=bf16)
    # The steps' lengths differ, so that a graph which froze the first would show.
    trainer.learn(batches[:4], 0.002)
    trainer.learn(batches[4:], 0.03)
    return trainer


def assert_alike(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(
        actual.state(), expected.state(), rtol=tolerance, atol=tolerance, check_device=False
    )


def with_further_labels(heads, lengths):
    """Returns a network and its batches."""
    torch.manual_seed(0)
    fields = replace(fields_with(1), labels={"buy": "click", "like": None})
    network = Network(fields, ModelSettings(name="deepfm", embedding_dim=8, hidden=[16], heads=heads))
    batches = batches_of(lengths)
    for index, batch in enumerate(batches):
        buy, like = torch.randint(-1, 2, (2, len(batch))).float()
        batches[index] = replace(batch, labels={**batch.labels, "buy": buy * batch.clicks, "like": like})
    return network, batches
