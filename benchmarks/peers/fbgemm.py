"""The peer of `wide_deep`: FBGEMM's fused tables, which are TorchRec's kernel, on batches in memory.

FBGEMM is built for an earlier torch, so this runs as a script in an environment of its own, without clickcross.
It prints rows a second.
"""

import argparse
import time
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

EMBEDDING_DIM = 16
# A value's embedding and its linear weight share a row, whose length must be a multiple of 4.
ROW_LENGTH = 20
HIDDEN = (400, 400, 400)
WARM_UP_STEPS = 3


def rows_per_second(ids: torch.Tensor, clicks: torch.Tensor, sizes: list[int], bf16: bool) -> float:
    """Trains on ids [steps, fields, rows] and clicks [steps, rows], and returns the rate of the median step."""
    _, fields, rows = ids.shape
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(size, ROW_LENGTH, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in sizes],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    mlp = nn.Sequential()
    for inputs, outputs in pairwise([fields * EMBEDDING_DIM, *HIDDEN]):
        mlp.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    mlp.append(nn.Linear(HIDDEN[-1], 1))
    adam = torch.optim.Adam(mlp.parameters(), fused=True)
    one_id_each = torch.arange(fields * rows + 1)
    seconds = []
    for step_ids, step_clicks in zip(ids, clicks, strict=True):
        started = time.perf_counter()
        adam.zero_grad()
        looked_up = tables(step_ids.view(-1), one_id_each).view(rows, fields, ROW_LENGTH)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            deep = mlp(looked_up[:, :, :EMBEDDING_DIM].flatten(1))
        logits = deep.float().view(-1) + looked_up[:, :, EMBEDDING_DIM].sum(1)
        nn.functional.binary_cross_entropy_with_logits(logits, step_clicks).backward()
        adam.step()
        seconds.append(time.perf_counter() - started)
    return rows / median(seconds[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", help="An .npz file of ids, clicks and sizes.")
    parser.add_argument("precision", choices=["fp32", "bf16"])
    options = parser.parse_args()
    batches = np.load(options.batches)
    ids, clicks = (torch.from_numpy(batches[name]) for name in ("ids", "clicks"))
    print(rows_per_second(ids.long(), clicks, batches["sizes"].tolist(), options.precision == "bf16"))


if __name__ == "__main__":
    main()
