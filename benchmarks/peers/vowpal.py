"""The peer of the linear and field-aware models: Vowpal Wabbit on the same ids, from its cache."""

import string
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import vowpalwabbit

from benchmarks.peers.deepctr import encoded
from benchmarks.speed.measuring import seconds_of


def train(name: str, bundle: Path, rows: int) -> float:
    """Returns rows a second. A run on no rows is taken off, so that setting up its table is not counted."""
    scorer, ids, labels, _ = encoded(bundle)
    features = list(scorer.encoding.spec.features)
    # Only the field-aware model needs a namespace for each field, and fewer are faster.
    letters = string.ascii_letters[: len(features)] if name == "ffm" else "a" * len(features)
    spaces = dict(zip(features, letters, strict=True))
    columns = {"label": 2 * labels[:rows].astype(int) - 1}
    start = 0
    space = None
    for field, size in scorer.encoding.sizes.items():
        if space != (space := spaces.get(field, "Z")):
            columns[f"|{field}"] = np.full(len(columns["label"]), f"|{space}")
        columns[field] = ids[field][:rows] + start
        start += size
    crossing = {"lr": "", "poly2": "-q aa", "ffm": f"--lrqfa {letters}4"}[name]
    with tempfile.TemporaryDirectory() as scratch:
        seconds = []
        for count in (0, rows):
            text = Path(scratch, str(count))
            options = "--quiet --loss_function logistic -b 22"
            pl.DataFrame(columns).head(count).write_csv(text, separator=" ", include_header=False)
            _run(f"{options} -d {text} --cache_file {text}.cache --noop")
            seconds.append(seconds_of(lambda: _run(f"{options} --cache_file {text}.cache {crossing}"), 3))  # noqa: B023
    return len(columns["label"]) / (seconds[1] - seconds[0])


def _run(options: str) -> None:
    """Given files, it runs as its command line does: one thread reads, and another learns."""
    vowpalwabbit.Workspace(options + " --passes 1").finish()
