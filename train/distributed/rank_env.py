"""Whether this process is a rank of a launch by `horovodrun` or `torchrun`. Nothing here is slow to import."""

import os
from typing import Literal, NamedTuple


class RankInfo(NamedTuple):
    """What a launcher's environment variables say of this process."""

    backend: Literal["horovod", "torch"]
    rank: int
    size: int
    # Among the ranks on this host.
    local_rank: int
    local_size: int


# The ranks as which this process has joined a launch.
joined_ranks: set[RankInfo] = set()


def external_rank() -> RankInfo | None:
    """Returns this process's rank in a launch of several, or None if it is in none."""
    env = os.environ
    if "HOROVOD_RANK" in env and int(env.get("HOROVOD_SIZE", 1)) > 1:
        return RankInfo(
            "horovod", *(int(env[f"HOROVOD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        )
    if {"RANK", "MASTER_ADDR"} <= env.keys() and int(env.get("WORLD_SIZE", 1)) > 1:
        return RankInfo(
            "torch",
            int(env["RANK"]),
            int(env["WORLD_SIZE"]),
            int(env.get("LOCAL_RANK", 0)),
            int(env.get("LOCAL_WORLD_SIZE", 1)),
        )
    return None
