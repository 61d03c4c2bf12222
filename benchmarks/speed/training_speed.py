"""Training on CPUs: against FBGEMM, beside busy processes, and against the rate of oneDNN's matrix product."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.inputs.criteo_like import COUNTS, IDS
from benchmarks.speed.lines import Line, rated
from benchmarks.speed.measuring import PEER_ENV, command, measure
from clickcross import jobs

ROOT = Path(__file__).parents[2]
# `make benchmark` sets this environment up.
FBGEMM_PYTHON = Path(os.environ.get("FBGEMM_PYTHON", ROOT / ".venv/fbgemm/bin/python"))
FBGEMM_STEPS = 40
BATCH = 4096
CORES = 2


def against_fbgemm(config: Path) -> Iterator[Line]:
    """Yields the lines of the steps and of the whole command. The peer runs before and after ours."""
    if not FBGEMM_PYTHON.exists():
        raise SystemExit(f"{FBGEMM_PYTHON} is missing. Run `make benchmark`, or set FBGEMM_PYTHON.")
    measure("speed.training_speed.save_batches", config, batches := config.with_name("batches.npz"))
    for precision, for_steps, for_command in (("fp32", 2.2, None), ("bf16", 2, 1.7)):
        steps, whole = f"`wide_deep` steps, {precision}", f"the whole `train` command, {precision}"
        if precision == "bf16" and not measure("speed.training_speed.has_native_bf16"):
            yield Line(steps, "not measured: this CPU has no bf16", "", None, for_steps)
            yield Line(whole, "not measured: this CPU has no bf16", "", None, for_command)
            continue
        before = _fbgemm_rate(batches, precision)
        started = time.perf_counter()
        result = command(
            "train", "-c", config, "--model=wide_deep", "--no-promote", f"--set=train.precision={precision}"
        )
        seconds = time.perf_counter() - started
        peer = mean([before, _fbgemm_rate(batches, precision)])
        yield rated(steps, result["rows_per_second"], "FBGEMM", peer, for_steps)
        yield rated(whole, sum(result["rows"].values()) / seconds, "FBGEMM", peer, for_command)


def beside_busy_processes(config: Path) -> Iterator[Line]:
    """Yields the lines of `wide_deep` beside processes that spin. It trains alone before and after."""

    def rate(run: int, processes: int) -> float:
        # Another seed, since a model that is already trained would only be loaded.
        return measure("speed.training_speed.train_beside", config, processes, f"train.seed={run + 1}")

    before, beside_one, beside_four, after = (rate(*pair) for pair in enumerate([0, 1, 4, 0]))
    alone = mean([before, after])
    yield rated(f"`wide_deep` beside 1 busy process, on {CORES} cores", beside_one, "alone", alone, 0.5)
    yield rated("the same beside 4, where its share is a third", beside_four, "alone", alone, None)


def against_the_limit(config: Path, weights: int) -> Line:
    """Returns the line of `dcn_v2`, whose rows are each multiplied by this many weights. The limit is timed twice."""
    _, before = measure("peers.deepctr.matrix_rates")
    ours = measure("speed.ours.train", config, "dcn_v2", "train.precision=fp32", "model.rank=full")
    _, after = measure("peers.deepctr.matrix_rates")
    # A forward and a backward pass take six operations for each weight.
    limit = mean([before, after]) / (6 * weights)
    return rated("`dcn_v2`, fp32", ours["rows_per_second"], "oneDNN's limit", limit, 0.75)


def has_native_bf16() -> bool:
    """Returns whether this CPU multiplies matrices in bf16."""
    from clickcross.train.backends import CPU

    return CPU.has_native_bf16()


def save_batches(config: Path, path: Path) -> None:
    """Saves some of our batches for the peer, without the crosses, which favours it."""
    dataset = jobs.batches(config, batch_size=2 * BATCH)
    names = [*COUNTS, *IDS]
    batches = list(islice((batch for batch in dataset if len(batch) >= BATCH), FBGEMM_STEPS))
    np.savez(
        path,
        ids=[[batch.features[name][:BATCH].numpy() for name in names] for batch in batches],
        clicks=[batch.clicks[:BATCH].numpy() for batch in batches],
        sizes=[dataset.sizes[name] for name in names],
    )


def train_beside(config: Path, processes: int, *overrides: str) -> float:
    """Returns the rows a second of `wide_deep` beside this many busy processes, all on the same cores."""
    from benchmarks.speed import ours

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with ExitStack() as stack:
        for _ in range(processes):
            stack.enter_context(_busy_process())
        return ours.train(config, "wide_deep", *overrides)["rows_per_second"]


@contextmanager
def _busy_process() -> Iterator[None]:
    # It also ends if this process is killed.
    script = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            yield
        finally:
            process.kill()


def _fbgemm_rate(batches: Path, precision: str) -> float:
    arguments = [FBGEMM_PYTHON, "-m", "benchmarks.peers.fbgemm", batches, precision]
    rate = float(subprocess.check_output(arguments, cwd=ROOT, env=os.environ | PEER_ENV))
    print("fbgemm", precision, "->", rate, file=sys.stderr, flush=True)
    return rate
