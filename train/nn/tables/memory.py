"""Whether a model's tables fit in this machine's memory."""

from collections import Counter
from collections.abc import Mapping

from clickcross.common.errors import InputError
from clickcross.common.resources import memory_bytes
from clickcross.train.distributed.sharding import Shard

# Beside its weights a row has its optimizer's state and scratch space.
ROW_STATE_BYTES = 16
# Early stopping holds a second copy.
COPIES = 2


def table_bytes(rows: int, dim: int) -> int:
    """Returns the memory of a table, with its optimizer's state."""
    return rows * (4 * dim + ROW_STATE_BYTES)


def rank_bytes(sizes: Mapping[str, int], dim: int, ranks: int) -> Counter[str]:
    """Returns the memory of each field's rows on one rank among this many, in a table of fields with these sizes."""
    shard = Shard(0, ranks).for_table(sum(sizes.values()), dim)
    return Counter({name: table_bytes(shard.count(size), dim) for name, size in sizes.items()})


def require_room(needs: Mapping[str, int], workers: int) -> None:
    """Raises `InputError` unless this machine's workers can each hold these bytes of each field's rows."""
    memory = memory_bytes()
    needed = sum(needs.values()) * COPIES * workers
    if needed > memory:
        raise InputError(
            f"Training would need {needed / 2**30:,.1f} GiB for the model's tables, and this machine has "
            f"{memory / 2**30:,.1f} GiB. The largest is that of {max(needs, key=needs.__getitem__)!r}: lower its "
            "buckets or top_k, or model.embedding_dim; or train on more machines."
        )
