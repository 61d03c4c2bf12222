"""Every model in `init`'s config, on the validation rows of real logs. Prints a Markdown table for each."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.inputs.real_sets import SETS
from clickcross import jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of real logs that docs/development.md describes")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--models", nargs="+", default=["all"])
    options = parser.parse_args()
    for name in options.only:
        logs = SETS[name](options.data).for_validation()
        with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
            config = jobs.load_config(logs.write_project(Path(scratch)), ["model.ensemble=1"])
            logs.test.write_csv(Path(scratch, "logs/2014-01-02.csv"))
            entries = jobs.compare(options.models, config, days=1).entries
        print(f"\n| {name} | AUC | logloss | parameters | FLOPs a row |\n" + "|---" * 5 + "|")
        for entry in entries:
            metrics = f"{entry.metrics['auc']:.4f} | {entry.metrics['logloss']:.4f}"
            print(
                f"| `{entry.name}` | {metrics} | {entry.parameters:,} | {entry.flops_per_row:,} |", flush=True
            )


if __name__ == "__main__":
    main()
