"""What a rank holds, sends and updates as ranks are added: `python -m benchmarks.sharding`.

These are counts, so they are the same on a busy machine, and with fewer cores than ranks.
"""

import argparse
from datetime import timedelta
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch

from clickcross.train.data.batch import Batch, Features
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.distributed.local_launch import LocalLaunch
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.nn.network import Network
from clickcross.train.optim.sparse_adagrad import ROW_STATE
from clickcross.train.settings import ModelSettings, TrainSettings

# As in Criteo's logs: 39 fields, of which a few have most of the values.
FIELDS = Fields({f"field{index}": size for index, size in enumerate([32] * 13 + [1000] * 18 + [250_000] * 8)})
RANK_ROWS = 4096
STEPS = 2


class Costs(NamedTuple):
    """One rank's tables with their optimizer's state, and its work in a step."""

    table_bytes: int
    bytes_sent: int
    # The rows of gradients that its tables' optimizers were given.
    rows_updated: int


def rank_costs(model: ModelSettings, group: ProcessGroup, device: torch.device) -> Costs:
    """Returns this rank's costs, with `RANK_ROWS` rows of its own in each step. The ids follow Zipf's law."""
    network = Network(FIELDS, model, group.shard).to(device)
    trainer = Trainer(network, OptimizerSettings.of(TrainSettings()), group)
    generator = torch.Generator().manual_seed(group.rank)
    sizes = torch.tensor(list(FIELDS.sizes.values()))
    ids = (sizes ** torch.rand(STEPS, RANK_ROWS, len(sizes), generator=generator)).int() - 1
    clicks = (torch.rand(RANK_ROWS, generator=generator) < 0.25).float()
    sent_before = group.bytes_sent
    optimizer_class = type(trainer.table_optimizers["wide"])
    with patch.object(optimizer_class, "add", autospec=True, side_effect=optimizer_class.add) as add:
        trainer.learn([Batch(Features(FIELDS.layout, part), {"click": clicks}) for part in ids], 0.001)
    state = trainer.state()
    return Costs(
        sum(state[f"{table}.{part}"].nbytes for table in network.all_tables for part in ROW_STATE),
        (group.bytes_sent - sent_before) // STEPS,
        sum(len(call.args[1]) for call in add.call_args_list) // STEPS,
    )


def worst(costs: list[Costs]) -> Costs:
    """Returns the largest of each cost among the ranks."""
    return Costs(*map(max, zip(*costs, strict=True)))


def main() -> None:
    """Prints a table of the costs of `wide_deep`, on each back end."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--backends", nargs="+", default=["horovod", "torch"])
    arguments = parser.parse_args()
    work = partial(rank_costs, ModelSettings())
    whole = work(ProcessGroup(), torch.device("cpu")).table_bytes
    print(
        "| back end | ranks | a rank's tables | it sends in a step | rows it updates |\n|---|---|---|---|---|"
    )
    for backend in arguments.backends:
        first = None
        for ranks in arguments.ranks:
            costs = worst(LocalLaunch.choose(ranks, backend, "cpu", timedelta(minutes=5)).run(work))
            first = first or costs
            print(
                f"| {backend} | {ranks} | {costs.table_bytes / 1e6:.0f} MB, {costs.table_bytes / whole:.1%} "
                f"| {costs.bytes_sent / 1e6:.2f} MB, {costs.bytes_sent / first.bytes_sent:.2f}x "
                f"| {costs.rows_updated:,}, {costs.rows_updated / first.rows_updated:.2f}x |"
            )


if __name__ == "__main__":
    # By its own name, under which the ranks can import the work.
    from benchmarks import sharding

    sharding.main()
