"""What automatic crosses and counts add to a full run on generated logs, in time and in AUC."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.inputs.criteo_like import CROSSES, chunks
from benchmarks.inputs.projects import WARM_UP_ROWS, write_tables
from clickcross import jobs
from clickcross.jobs.pipeline.results import RunResult


def runs(rows: int, is_planted: bool) -> dict[str, RunResult]:
    """Returns a run of `init`'s config on new logs, and one with `auto` off."""
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        logs = Path(scratch, "logs.parquet")
        write_tables(logs, chunks(rows, 4, 0, CROSSES if is_planted else []))
        config = jobs.init(logs, "label", time="time_ms", config=Path(scratch, "clickcross.yaml")).config
        return {
            name: jobs.run(jobs.load_config(config, [f"warehouse={name}", *overrides]))
            for name, overrides in (("auto", []), ("plain", ["auto={}"]))
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--nothing-planted", action="store_true")
    options = parser.parse_args()
    runs(WARM_UP_ROWS, is_planted=True)
    for name, result in runs(options.rows, not options.nothing_planted).items():
        stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in result.seconds.items())
        print(f"{name}: AUC {result.metrics['auc']:.4f} in {sum(result.seconds.values()):.1f} s ({stages})")
        print("  added:", *(new.name + ("+counts" if new.counts else "") for new in result.automatic))


if __name__ == "__main__":
    main()
