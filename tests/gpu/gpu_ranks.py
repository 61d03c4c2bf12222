"""Work that the tests hand to ranks. It is a module of its own because each rank imports it."""

import os
from datetime import timedelta

import torch

from clickcross.train.distributed import sharding
from clickcross.train.distributed.collectives import HorovodProcessGroup, TorchProcessGroup


def with_embeddings_sharded(job, group, device):
    """The linear weights of the tests' few ids stay replicated."""
    sharding.MAX_REPLICATED_BYTES = 4 * sum(job.fields.sizes.values())
    return job(group, device)


def sharing_one_gpu(job, group, _):
    """For ranks that were launched on CPUs. NCCL lets them share a GPU if it takes them for different hosts."""
    os.environ["NCCL_HOSTID"] = f"rank-{group.rank}"
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    if not isinstance(group, HorovodProcessGroup):
        group.close()
        group = TorchProcessGroup(device, timedelta(minutes=1), job.out / "store")
    return with_embeddings_sharded(job, group, device)
