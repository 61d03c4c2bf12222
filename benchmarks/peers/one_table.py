"""Stock PyTorch at its fastest: Wide&Deep on one `nn.Embedding`, with bf16 and fused Adam."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from clickcross.train.data.batch import Batch
from clickcross.train.engine.job import TrainJob


def one_pass(job: TrainJob, batches: Sequence[Batch], device: torch.device) -> Callable[[], None]:
    """Returns a function that learns the batches once. They are on the device before it is called."""
    sizes = list(job.fields.sizes.values())
    dim = job.model.embedding_dim
    embedded = len(sizes) - len(job.fields.crosses)
    starts = torch.tensor([0, *sizes[:-1]]).cumsum(0)
    steps = [((batch.features.ids + starts).to(device), batch.clicks.to(device)) for batch in batches]
    # A row's last number is its linear weight.
    table = nn.Embedding(sum(sizes), dim + 1)
    nn.init.normal_(table.weight, std=0.01)
    layers = []
    width = embedded * dim
    for hidden in job.model.hidden:
        layers += [nn.Linear(width, hidden), nn.ReLU()]
        width = hidden
    mlp = nn.Sequential(*layers, nn.Linear(width, 1))
    optimizer = torch.optim.Adam(nn.ModuleList([table, mlp]).to(device).parameters(), fused=True)

    def learn() -> None:
        for rows, clicks in steps:
            vectors = table(rows)
            with torch.autocast(device.type, torch.bfloat16):
                deep = mlp(vectors[:, :embedded, :dim].flatten(1))[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(
                deep.float() + vectors[:, :, dim].sum(1), clicks
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return learn
