"""The fastest plain peer on a GPU: Wide&Deep on one `nn.Embedding`, with bf16 and fused Adam."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.deepctr import encoded

DIM, WARM_UP_STEPS = 16, 2


def train(bundle: Path, steps: int) -> float:
    """Rows a second, on our bundle's ids, batch size and device. The rows are there before the clock starts."""
    ours, ids, labels, _ = encoded(bundle)
    device = ours.manifest.outcome.device
    sizes, embedded = list(ours.encoding.sizes.values()), len(ours.encoding.spec.features)
    rows = torch.tensor(np.stack(list(ids.values()), 1) + np.cumsum([0, *sizes[:-1]]), device=device)
    clicks, size = torch.tensor(labels, dtype=torch.float32, device=device), ours.manifest.outcome.batch_size
    # A row's last number is its linear weight.
    table, layers, width = nn.Embedding(sum(sizes), DIM + 1), [], embedded * DIM
    nn.init.normal_(table.weight, std=0.01)
    for hidden in ours.manifest.config["model"]["hidden"]:
        layers, width = [*layers, nn.Linear(width, hidden), nn.ReLU()], hidden
    mlp = nn.Sequential(*layers, nn.Linear(width, 1))
    optimizer = torch.optim.Adam(nn.ModuleList([table, mlp]).to(device).parameters(), fused=True)
    for count in (WARM_UP_STEPS, steps):
        started = time.perf_counter()
        for step in range(count):
            start = step % (len(rows) // size) * size
            found = table(rows[start : start + size])
            with torch.autocast(device, torch.bfloat16):
                deep = mlp(found[:, :embedded, :DIM].flatten(1))[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(
                deep.float() + found[:, :, DIM].sum(1), clicks[start : start + size]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        # Waits for the device.
        table.weight[0, 0].item()
    return steps * size / (time.perf_counter() - started)
