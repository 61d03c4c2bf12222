"""Runs each comparison, one side after the other and each in a fresh process, and prints the ratios."""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

WARM_UP_ROWS = 20_000


def _call(name: str, *arguments: object) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


def measure(name: str, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_call, name, *arguments).result()
    print(name, json.dumps(result, default=str), flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        small, large, out = (Path(scratch, name) for name in ("small", "large", "peer"))
        measure("ours.prepare", small, WARM_UP_ROWS, options.seed)
        measure("ours.prepare", large, options.rows, options.seed)

        ours = measure("ours.features", small, large)
        peer = measure("spark_ml.features", small / "warehouse/events", large / "warehouse/events", out)
        if ours["kept_values"] != peer["kept_values"]:
            raise SystemExit("The two sides kept different values, so they did not do the same work.")
        lines = [
            f"features: {ours['seconds']:.1f} s, Spark ML {peer['seconds']:.1f} s: "
            f"{peer['seconds'] / ours['seconds']:.2f}x"
        ]

        ours = measure("ours.wide_deep", large)
        for bf16 in sorted({False, ours["precision"] == "bf16"}):
            peer = measure("deepctr.train", "wide_deep", large / "warehouse/features", ours["bundle"], bf16)
            ratio = ours["rows_per_second"] / peer["rows_per_second"]
            lines.append(f"wide_deep: {_speed(ours)}, DeepCTR-Torch {_speed(peer)}: {ratio:.2f}x")
    print("", *lines, sep="\n")


def _speed(result: dict[str, Any]) -> str:
    return f"{result['rows_per_second']:,.0f} rows/s ({result['precision']}, AUC {result['auc']:.4f})"


if __name__ == "__main__":
    main()
