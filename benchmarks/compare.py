"""Runs each comparison, one side after the other and each in a fresh process, and prints the tables."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.speed import growth
from benchmarks.speed.comparisons import Comparisons
from benchmarks.speed.lines import HEADER

RATIOS = [name for name, member in vars(Comparisons).items() if callable(member) and not name.startswith("_")]
GROWTH = ["scale", "shapes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=RATIOS + GROWTH, default=RATIOS + GROWTH)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        comparisons = Comparisons(Path(scratch), options.rows, options.seed)
        print(HEADER)
        for name in (name for name in options.only if name in RATIOS):
            for line in getattr(comparisons, name)():
                print(line, flush=True)
        print(f"\n{growth.HEADER}")
        for name in (name for name in options.only if name in GROWTH):
            for line in getattr(growth, name)(Path(scratch), options.rows, options.seed):
                print(line, flush=True)


if __name__ == "__main__":
    main()
