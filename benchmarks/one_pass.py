"""Each model that DeepCTR-Torch also has, against it: holdout AUC after one pass over generated rows."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.inputs.projects import sections, write_project
from benchmarks.speed.measuring import measure

MODELS = ["lr", "fm", "wide_deep", "deepfm", "dcn", "ipnn", "opnn", "dcn_v2", "xdeepfm"]
# The peer's default, on both sides.
HIDDEN = "model.hidden=[256, 128]"
# The peer's outer products have a kernel for each pair.
KERNEL = "model.outer=kernel"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument(
        "--keep", type=Path, help="A folder that keeps the logs and the peer's results for a rerun"
    )
    options = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        folder = (options.keep or Path(scratch)) / f"{options.rows}-{options.seed}"
        config = write_project(folder, options.rows, options.seed, sections(crosses=False))
        measure("speed.ours.prepare", config)
        for name in options.models:
            ours = measure("speed.ours.train", config, name, HIDDEN, KERNEL)
            kept = folder / f"{name}.json"
            if not kept.exists():
                peer = measure("peers.deepctr.train", name, ours["bundle"])
                kept.write_text(json.dumps(peer))
            lines.append(f"| `{name}` | {ours['auc']:.4f} | {json.loads(kept.read_text())['auc']:.4f} |")
    print("", "| model | clickcross | DeepCTR-Torch |", "|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
