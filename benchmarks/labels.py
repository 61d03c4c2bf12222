"""Three labels on KuaiRand: each kind of heads, our model of the click alone, and DeepCTR-Torch's MMOE."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.inputs.real_sets import RealSet, kuairand
from benchmarks.peers.deepctr import skip_version_check
from clickcross import jobs
from clickcross.features import ragged

LABELS = ["is_click", "long_view", "is_like"]
# ESMM differs from a shared bottom only where a label follows another.
FURTHER_LABELS = "labels={long_view: {after: is_click}, is_like: {}}"
HEADS = ["shared_bottom", "mmoe", "esmm"]
PEER_MAX_EPOCHS = 10
PEER_PATIENCE = 2


def with_outcomes(logs: RealSet, data: Path) -> RealSet:
    """Returns the rows with the further labels. The joined file has the log's rows in order, without its outcomes."""
    log = pl.read_csv(data / "kuairand/log.csv.gz", infer_schema=False)
    log = log.sort(pl.col("time_ms").cast(pl.Int64), maintain_order=True)
    rows = pl.concat([logs.train, logs.test])
    keys = ["time_ms", "user_id", "video_id", "is_click"]
    if not rows[keys].equals(log[keys].head(len(rows))):
        raise SystemExit("joined.csv.gz does not have the rows of log.csv.gz.")
    rows = rows.hstack(log[LABELS[1:]].head(len(rows)))
    return logs._replace(train=rows[: len(logs.train)], test=rows[len(logs.train) :])


def ours(config: Path, name: str, overrides: list[str]) -> jobs.Scorer:
    """Makes a whole `run` on an empty warehouse, and returns its model."""
    heads = [FURTHER_LABELS, f"model.heads={name}"] if name in HEADS else []
    return jobs.Scorer(jobs.run(jobs.load_config(config, [*overrides, *heads, f"warehouse={name}"])).path)


def peer_inputs(scorer: jobs.Scorer, rows: pl.DataFrame) -> tuple[list[Any], dict[str, np.ndarray]]:
    """Returns DeepCTR's columns for the features that our model embeds, and our ids of these rows."""
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat

    encoded = scorer.encoding.encode(scorer.raw(rows))
    columns = []
    inputs = {}
    for name in scorer.predictor.network.deep.names:
        ids = encoded[name]
        column = SparseFeat(name, scorer.encoding.sizes[name] + 1)
        if isinstance(ids, ragged.Bag):
            # Its lists are padded with the id 0.
            padded = np.zeros((len(rows), np.diff(ids.offsets).max()), np.int32)
            padded[ragged.rows_of(ids.offsets), ragged.positions_of(ids.offsets)] = ids.ids + 1
            ids = padded
            column = VarLenSparseFeat(column, padded.shape[1])
        columns.append(column)
        inputs[name] = ids
    return columns, inputs


def peer(scorer: jobs.Scorer, logs: RealSet, optimizer: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields its test predictions after early stopping on our validation and holdout rows, and after learning those."""
    skip_version_check()
    from deepctr_torch.models import MMOE

    rows = pl.concat([logs.train, logs.test])
    columns, inputs = peer_inputs(scorer, rows)
    labels = rows[LABELS].cast(pl.Float32).to_numpy(writable=True)
    train = slice(scorer.manifest.rows["train"])
    validation = slice(train.stop, len(logs.train))
    test = slice(len(logs.train), None)

    def part(span: slice) -> Mapping[str, np.ndarray]:
        return {name: ids[span] for name, ids in inputs.items()}

    def learn(span: slice) -> None:
        with redirect_stdout(sys.stderr):
            model.fit(part(span), labels[span], verbose=0)

    model = MMOE(columns, task_types=["binary"] * len(LABELS), task_names=LABELS)
    model.compile(optimizer, ["binary_crossentropy"] * len(LABELS))
    losses: list[float] = []
    while len(losses) < PEER_MAX_EPOCHS and (not losses or len(losses) - np.argmin(losses) <= PEER_PATIENCE):
        learn(train)
        predicted = model.predict(part(validation), 4096)
        losses.append(sum(map(log_loss, labels[validation].T, predicted.T)))
        if losses[-1] == min(losses):
            best = deepcopy([model.state_dict(), model.optim.state_dict()])
    model.load_state_dict(best[0])
    model.optim.load_state_dict(best[1])
    name = f"DeepCTR-Torch's MMOE with {optimizer}"
    yield f"{name}, at epoch {np.argmin(losses) + 1}", model.predict(part(test), 4096).T
    learn(validation)
    yield f"{name}, after the validation rows too", model.predict(part(test), 4096).T


def report(name: str, logs: RealSet, predicted: Any) -> None:
    """Prints a line of the table, given each label's predictions for the test rows."""
    cells = ["" for _ in LABELS]
    for index, probabilities in enumerate(predicted):
        labels = logs.test[LABELS[index]].cast(pl.Int8)
        cells[index] = f"{roc_auc_score(labels, probabilities):.4f} / {log_loss(labels, probabilities):.4f}"
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of real logs that docs/development.md describes")
    parser.add_argument("--only", nargs="+", choices=["click", *HEADS], default=["click", *HEADS])
    parser.add_argument(
        "--peer",
        nargs="*",
        default=["adagrad", "adam"],
        help="DeepCTR-Torch's optimizers, or none to leave it out",
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="Overrides the config"
    )
    parser.add_argument(
        "--validation", action="store_true", help="Scores the last training day, not the test day"
    )
    options = parser.parse_args()
    plain = kuairand(options.data)
    plain = plain.for_validation() if options.validation else plain
    logs = with_outcomes(plain, options.data)
    print("| AUC / logloss |", " | ".join(LABELS), "|\n" + "|---" * (1 + len(LABELS)) + "|")
    with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
        # `init` sees no outcome, so none becomes a feature.
        config = plain.write_project(Path(scratch))
        (log_file,) = (config.parent / "logs").iterdir()
        logs.train.write_csv(log_file)
        for name in options.only:
            scorer = ours(config, name, options.set)
            predicted = scorer.predict_labels(plain.test)
            report(name if name in HEADS else "the click alone", logs, predicted.values())
            if name in HEADS and (predicted["p_long_view"] > predicted["p_click"]).any():
                raise SystemExit(f"{name} predicts a long view above its click.")
        for optimizer in options.peer:
            for name, probabilities in peer(scorer, logs, optimizer):
                report(name, logs, probabilities)


if __name__ == "__main__":
    main()
