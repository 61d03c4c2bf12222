"""Random batches with a sequence, for the tests of attention."""

import torch

from clickcross.train.data.batch import Batch, Features, Items
from clickcross.train.data.fields import Fields

# One list's query is an id, one's is a pooled list, and one has none.
SEQUENCE_FIELDS = Fields(
    {"item": 6, "slot": 3, "tags": 5, "seen": 6, "seen_slots": 4, "seen_tags": 5},
    dict.fromkeys(["tags", "seen", "seen_slots", "seen_tags"], "bag"),
    shared={"seen": "item", "seen_tags": "tags"},
    sequences={"seen": ["seen_slots", "seen_tags"]},
    attended=["seen"],
)


def sequence_batch(rows, longest=9):
    generator = torch.Generator().manual_seed(rows)

    def ids(name, count):
        return torch.randint(SEQUENCE_FIELDS.sizes[name], (count,), generator=generator).int()

    values = {name: ids(name, rows) for name in ("item", "slot")}
    for names, most in (["tags"], 3), (["seen", "seen_slots", "seen_tags"], longest):
        lengths = torch.randint(1, most + 1, (rows,), generator=generator)
        item_rows = torch.arange(rows).repeat_interleave(lengths).int()
        values |= {
            name: Items(item_rows, ids(name, len(item_rows)), 1 / lengths[item_rows]) for name in names
        }
    clicks = torch.randint(2, (rows,), generator=generator).float()
    return Batch(Features.pack(SEQUENCE_FIELDS, values, rows), {"click": clicks})
