"""Times `wide_deep` on a GPU beside stock PyTorch, in one process and with no Spark."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.inputs.encoded_logs import encoded_job
from benchmarks.inputs.projects import sections
from benchmarks.peers import one_table
from benchmarks.speed.lines import HEADER, Line, rated
from benchmarks.speed.measuring import seconds_of
from clickcross.train.backends.devices import select_device
from clickcross.train.data.stream import Stream
from clickcross.train.distributed.collectives import ProcessGroup
from clickcross.train.engine.job import TrainJob
from clickcross.train.engine.trainer import OptimizerSettings, Trainer
from clickcross.train.nn.network import Network
from clickcross.train.settings import TrainSettings

TRIES = 5
PEER = "stock PyTorch"
# Rows a second on one H100, in batches of this size.
TARGET_RATE = 20_000_000
TARGET_BATCH_SIZE = 65_536


def lines(job: TrainJob, batch_size: int, epochs: int, device: torch.device) -> Iterator[Line]:
    """Yields the comparisons of the steps alone, as short and as long runs take them, and then of a whole job."""
    job = replace(job, settings=TrainSettings(batch_size=batch_size, epochs=epochs, precision="bf16"))
    batches = list(Stream(job.train, job.stream_options, [0]))

    def rate(learn: Callable[[], None]) -> float:
        def finish() -> None:
            learn()
            torch.get_device_module(device).synchronize()

        finish()
        return job.train.rows / seconds_of(finish, TRIES)

    def our_rate(compiles: bool) -> float:
        network = Network(job.fields, job.model).to(device)
        trainer = Trainer(network, OptimizerSettings.of(job.settings), bf16=True, compiles=compiles)
        return rate(lambda: trainer.learn(batches, 1 / len(batches)))

    ours = our_rate(compiles=False)
    peer = rate(one_table.one_pass(job, batches, device))
    yield rated(f"`wide_deep` steps, batches of {batch_size:,}", ours, PEER, peer, 2)
    if batch_size == TARGET_BATCH_SIZE:
        yield rated("the same", ours, "the target", TARGET_RATE, 1)
    if device.type == "cuda":
        yield rated("the same, compiled", our_rate(compiles=True), PEER, peer, 2)
    yield rated("the same, Petastorm included", job(ProcessGroup(), device).rows_per_second, PEER, peer, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4096, 65_536])
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    device = select_device(options.device, 0, 1)
    print(
        torch.cuda.get_device_name() if device.type == "cuda" else "CPU", f"with torch {torch.__version__}\n"
    )
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        job = encoded_job(Path(scratch), options.rows, sections(), options.seed)
        print(HEADER)
        for batch_size in options.batch_sizes:
            for line in lines(job, batch_size, options.epochs, device):
                print(line, flush=True)


if __name__ == "__main__":
    main()
