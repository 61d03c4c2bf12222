"""Compares the server with a FastAPI service, and the scorer with an earlier commit's, and prints the table."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.serving.comparisons import Comparisons
from benchmarks.serving.models import Models
from benchmarks.speed.lines import HEADER

PARTS = ["http", "in_process", "start", "memory"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which the trained models stay for later runs")
    parser.add_argument("--model", default="wide_deep")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--rows", type=int, default=1_000_000, help="to train on, unless logs are kept already"
    )
    parser.add_argument("--rounds", type=int, default=5, help="how often each side takes its turn")
    parser.add_argument("--seconds", type=float, default=1, help="the length of a turn")
    parser.add_argument("--requests", type=int, default=1_000_000, help="for the line on memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        models = Models(
            (options.keep or Path(scratch)).absolute(), Path(scratch), options.model, options.rows
        )
        comparisons = Comparisons(models, options.rounds, options.seconds, options.requests)
        print(HEADER)
        for part in options.only:
            for line in getattr(comparisons, part)():
                print(line, flush=True)


if __name__ == "__main__":
    main()
