"""Each comparison: what runs on either side, and its lines of the table."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from benchmarks.inputs.projects import WARM_UP_ROWS, set_aside, with_table_of, write_project
from benchmarks.speed import feature_speed, overheads, training_speed
from benchmarks.speed.lines import Line, rated, timed
from benchmarks.speed.measuring import COMMAND, command, measure, seconds_of
from clickcross.common.row_order import DRAW_BITS
from clickcross.serving.bundle import Manifest

BATCH = 4096
WINDOW_DAYS = 14
# Of each model's layers, with 39 fields of 16 and an MLP of 400x3: the weights that every row is multiplied by.
MLP = 624 * 400 + 2 * 400 * 400
WEIGHTS = {
    "wide_deep": MLP,
    "deepfm": MLP,
    "dcn": MLP,
    "ipnn": MLP + 741 * 400,
    "dcn_v2": MLP + 3 * 624 * 624,
}


@dataclass
class Comparisons:
    """Each public method runs one comparison, and yields its lines."""

    folder: Path
    # The pipeline's comparisons have this many rows, and the models' a quarter.
    rows: int
    seed: int

    def ingest(self) -> Iterator[Line]:
        for suffix in ("parquet", "csv.gz"):
            small, large = (self._project(rows, suffix=suffix) for rows in (WARM_UP_ROWS, self.rows))
            ours = measure("speed.ours.ingest", small, large)
            peer = measure(
                "peers.spark_ml.ingest", small.with_name("logs"), large.with_name("logs"), self._out()
            )
            yield timed(f"ingest, {suffix}", ours, "Spark", peer, 1.5)

    def features(self) -> Iterator[Line]:
        small, large = map(self._project, (WARM_UP_ROWS, self.rows))
        ours = measure("speed.ours.features", small, large)
        peer = measure(
            "peers.spark_ml.features",
            *(config.with_name("warehouse") / "events" for config in (small, large)),
            self._out(),
        )
        if ours["kept_values"] != peer["kept_values"]:
            raise SystemExit("The two sides kept different values, so they did not do the same work.")
        without = ours["seconds"] - ours["stages"]["cross_stats"]
        yield timed("count, fit and encode", without, "Spark ML", peer["seconds"], 8)
        yield timed("the same with `cross_stats`", ours["seconds"], "Spark ML", peer["seconds"], 6)

    def polars(self) -> Iterator[Line]:
        yield from feature_speed.from_logs(self._project(self.rows // 16), self._project(self.rows))
        yield feature_speed.next_day(self._window_and_a_day, WINDOW_DAYS)

    def end_to_end(self) -> Iterator[Line]:
        config = self._project(self.rows)
        measure("speed.ours.delete_warehouse", config)
        yield self._against_the_stack("raw logs to `wide_deep`", config, 3)

    def next_day(self) -> Iterator[Line]:
        """The window is full before the day comes, and the stack retrains on the same days."""
        config = self._window_and_a_day
        oldest, *_, newest = sorted(config.with_name("logs").iterdir())
        window = f"--set=train.window={WINDOW_DAYS}d"
        measure("speed.ours.delete_warehouse", config)
        with set_aside(newest):
            command("run", "-c", config, window)
        with set_aside(oldest):
            line = self._against_the_stack(
                "the next day, warm", config, 15, window, "--set=retrain.mode=warm"
            )
        yield line

    def fbgemm(self) -> Iterator[Line]:
        measure("speed.ours.prepare", config := self._project(self.rows))
        _ = self._small  # It compiles the kernels.
        yield from training_speed.against_fbgemm(config)

    def busy(self) -> Iterator[Line]:
        yield from training_speed.beside_busy_processes(self._small)

    def limit(self) -> Iterator[Line]:
        yield training_speed.against_the_limit(self._small, WEIGHTS["dcn_v2"])

    def models(self) -> Iterator[Line]:
        limit = measure("peers.deepctr.matrix_rates")
        for name, in_fp32, in_bf16 in [
            *((model, 2, 5) for model in ("wide_deep", "deepfm", "dcn", "ipnn")),
            ("dcn_v2", None, 3),
        ]:
            exact = self._trained(name, "train.precision=fp32", "model.rank=full")
            steps = 5 if name == "ipnn" else 12
            peer = measure("peers.deepctr.train", name, exact["bundle"], False, steps)["rows_per_second"]
            # A forward and a backward pass take six operations for each weight.
            shares = " and ".join(
                f"{exact['rows_per_second'] * 6 * WEIGHTS[name] / rate:.0%}" for rate in limit
            )
            note = f", {shares} of the limits"
            yield rated(f"`{name}`, fp32", exact["rows_per_second"], "DeepCTR", peer, in_fp32, note)
            if (fast := self._trained(name, "model.rank=full"))["precision"] == "bf16":
                cast = measure("peers.deepctr.train", name, exact["bundle"], True, steps)["rows_per_second"]
                line = rated(
                    f"`{name}`, bf16",
                    fast["rows_per_second"],
                    "DeepCTR",
                    peer,
                    in_bf16,
                    f", AUC {fast['auc'] - exact['auc']:+.4f}",
                )
                yield line._replace(peer=f"{line.peer}; under autocast {cast:,.0f}")
        for name, steps, target in (("fm", 20, 6), ("xdeepfm", 3, 3)):
            ours = self._trained(name, "train.precision=fp32")
            peer = measure("peers.deepctr.train", name, ours["bundle"], False, steps)["rows_per_second"]
            yield rated(f"`{name}`, fp32", ours["rows_per_second"], "DeepCTR", peer, target)

    def large_tables(self) -> Iterator[Line]:
        for name in ("wide_deep", "deepfm", "dcn", "ipnn"):
            ours = measure("speed.ours.train", self._with_table_of(10_000_000), name, "train.precision=fp32")
            peer = measure("peers.deepctr.train", name, ours["bundle"], False, 3)["rows_per_second"]
            yield rated(f"`{name}`, 10M embedding rows, fp32", ours["rows_per_second"], "DeepCTR", peer, 12)
            if name == "wide_deep":
                peer = measure("peers.deepctr.train", name, ours["bundle"], False, 3, False)[
                    "rows_per_second"
                ]
                yield rated("the same", ours["rows_per_second"], "DeepCTR with its L2 off", peer, None)

    def linear(self) -> Iterator[Line]:
        # It has kernels of its own to compile.
        measure("speed.ours.train", self._small, "poly2")
        for name, one_in, target in (("lr", 4, 2.5), ("poly2", 16, 2.5), ("ffm", 100, 2)):
            ours = self._trained(name, "train.epochs=4" if name == "lr" else "train.epochs=1")
            peer = measure("peers.vowpal.train", name, ours["bundle"], self.rows // one_in)
            yield rated(f"`{name}`", ours["rows_per_second"], "VW", peer, target)

    def stream(self) -> Iterator[Line]:
        measure("speed.ours.prepare", config := self._project(self.rows))
        ours, peer = (
            measure(f"{side}.stream", config, BATCH) for side in ("speed.ours", "peers.petastorm_loaders")
        )
        yield rated("the shuffled stream", ours, "BatchedDataLoader", peer, 5)

    def ranks(self) -> Iterator[Line]:
        def train_on(config: Path, workers: int, backend: str) -> tuple[float, int]:
            settings = (
                "train.precision=fp32",
                f"train.batch_size={BATCH * workers}",
                f"train.backend={backend}",
            )
            result = measure("speed.ours.train_on_one_thread_each", config, workers, *settings)
            return result["rows_per_second"], Manifest.load(result["bundle"]).outcome.bytes_a_step

        alone = train_on(self._models, 1, "torch")[0]
        for backend, target in (("torch", 1.7), ("horovod", 1.4)):
            rate, sent = train_on(self._models, 2, backend)
            yield rated(f"2 ranks, {backend}", rate, "1 rank", alone, target, f", {sent / 1e6:.2f} MB a step")
        rate, sent = train_on(self._with_table_of(10_000_000), 2, "torch")
        yield Line(
            "2 ranks, torch, 10M embedding rows",
            f"{rate:,.0f} rows/s, {sent / 1e6:.2f} MB a step",
            "",
            None,
            None,
        )

    def startup(self) -> Iterator[Line]:
        return overheads.startup(self._project(10_000))

    def age(self) -> Iterator[Line]:
        return overheads.age(self.folder / "age", self.seed)

    def commands(self) -> Iterator[Line]:
        self._trained("lr")
        for arguments, limit in ((["--help"], 0.5), (["status", "-c", self._models], 2)):
            seconds = seconds_of(
                partial(subprocess.run, [COMMAND, *arguments], check=True, capture_output=True), 5
            )
            yield timed(f"`{arguments[0]}`", seconds, "the limit", limit, 1)._replace(ours=f"{seconds:.2f} s")

    def _against_the_stack(self, work: str, config: Path, target: float, *options: str) -> Line:
        """Both sides pay for starting their processes."""
        started = time.perf_counter()
        result = command("run", "-c", config, *options)
        ours = time.perf_counter() - started
        started = time.perf_counter()
        holdout_from = Manifest.load(Path(result["path"])).split["holdout"] >> DRAW_BITS
        sizes = measure("peers.spark_ml.features_of_logs", config.with_name("logs"), out := self._out())
        auc = measure("peers.deepctr.train_from_petastorm", out, sizes, holdout_from)
        notes = (
            f", AUC {result['metrics']['auc']:.4f} ({result['mode']}, {result['precision']})",
            f", AUC {auc:.4f}",
        )
        return timed(work, ours, "the stack", time.perf_counter() - started, target, notes)

    def _project(self, rows: int, **options: Any) -> Path:
        return write_project(
            self.folder / "-".join(map(str, [rows, *options.values()])), rows, self.seed, **options
        )

    @property
    def _window_and_a_day(self) -> Path:
        return self._project(self.rows // 4 * (WINDOW_DAYS + 1), days=WINDOW_DAYS + 1)

    @cached_property
    def _models(self) -> Path:
        return _with_compiled_kernels(self._with_table_of(900_000))

    @cached_property
    def _small(self) -> Path:
        """A sixteenth of the rows, for what is slow."""
        measure("speed.ours.prepare", config := self._project(self.rows // 16))
        return _with_compiled_kernels(config)

    def _with_table_of(self, rows: int) -> Path:
        config = write_project(self.folder / f"table-{rows}", self.rows // 4, self.seed, with_table_of(rows))
        measure("speed.ours.prepare", config)
        return config

    def _trained(self, name: str, *overrides: str) -> dict[str, Any]:
        return measure("speed.ours.train", self._models, name, *overrides)

    def _out(self) -> Path:
        shutil.rmtree(out := self.folder / "peer", ignore_errors=True)
        return out


def _with_compiled_kernels(config: Path) -> Path:
    """Trains a small model, since the first training on a machine compiles the kernels."""
    measure("speed.ours.train", config, "wide_deep", "model.embedding_dim=4", "model.hidden=[128, 128]")
    return config
