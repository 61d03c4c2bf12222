"""What follows from the number of ranks, with no other process: a rank's rows and memory, and the batch size."""

import pytest
import torch

from clickcross.common.errors import InputError
from clickcross.train.backends import CPU
from clickcross.train.backends.base import DeviceBackend
from clickcross.train.data.fields import Fields
from clickcross.train.distributed.sharding import WHOLE, Shard
from clickcross.train.nn.network import Network, bytes_by_field
from clickcross.train.nn.tables import allocation, memory
from clickcross.train.settings import ModelSettings, TrainSettings

FIELDS = Fields({"user": 100_000, "slot": 3})


@pytest.mark.parametrize("dim", [1, 3, 16])
@pytest.mark.parametrize("rows", [0, 2, 16, 17, 33, 48, 49, 1001])
def test_a_shard_starts_with_the_rows_of_one_draw(monkeypatch, rows, dim):
    monkeypatch.setattr(allocation, "CHUNK_NUMBERS", 40)
    torch.manual_seed(rows)
    whole = torch.empty(rows, dim).normal_() * 0.1
    next_draw = torch.rand(1)
    for rank in range(3):
        torch.manual_seed(rows)
        assert allocation.table_memory(rows, dim, 0.1, Shard(rank, 3)).equal(whole[rank::3])
        assert torch.rand(1) == next_draw


@pytest.mark.parametrize("backend", [CPU, DeviceBackend()])
@pytest.mark.parametrize(
    ("count", "size", "ranks"), [(0, 9, 2), (1, 1, 4), (500, 40, 3), (500, 2**31 - 1, 7)]
)
def test_distinct_rows_are_grouped_by_their_owners(backend, count, size, ranks):
    generator = torch.Generator().manual_seed(count)
    rows = (size ** torch.rand(count, generator=generator, dtype=torch.float64) - 1).int()
    local, slots, counts = backend.distinct_rows(rows, size, ranks)
    distinct = local * ranks + torch.arange(ranks).repeat_interleave(torch.tensor(counts))
    assert sorted(distinct.tolist()) == sorted(set(rows.tolist()))
    assert distinct[slots].tolist() == rows.tolist()


def test_only_large_tables_are_sharded_and_the_estimate_is_a_ranks():
    settings = ModelSettings(hidden=[2])
    network = Network(FIELDS, settings, Shard(0, 4))
    assert (network.wide.shard, network.deep.shard) == (WHOLE, Shard(0, 4))
    held = sum(memory.table_bytes(*table.weight.shape) for table in network.all_tables.values())
    assert sum(bytes_by_field(FIELDS, settings, 4).values()) == held


def test_more_machines_make_room_for_a_table_and_more_workers_take_none(monkeypatch):
    fields = Fields({"user": 10_000_000})
    monkeypatch.setattr(memory, "memory_bytes", lambda: 1 << 30)
    with pytest.raises(InputError, match=r"need 1\.9 GiB.*'user'.*more machines"):
        memory.require_room(bytes_by_field(fields, ModelSettings(), 8), workers=8)
    memory.require_room(bytes_by_field(fields, ModelSettings(), 16), workers=8)


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (10_000, [256, 256, 256]),
        (1_000_000, [2048, 2048, 2048]),
        (4_000_000, [4096, 7936, 7936]),
        (1_000_000_000, [4096, 8192, 32_768]),
    ],
)
def test_the_automatic_batch_grows_with_the_ranks_while_a_pass_has_enough_steps(rows, sizes):
    assert [TrainSettings().batch_size_for(rows, ranks) for ranks in (1, 2, 8)] == sizes
    assert TrainSettings().batch_size_for(rows, 8, pass_rows=100_000) == sizes[0]
    assert TrainSettings(batch_size=100).batch_size_for(rows, 8) == 100
