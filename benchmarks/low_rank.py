"""Where users and items have no effect of their own: `init`'s model and `fm`, against a tuned matrix factorisation."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.inputs.real_sets import RealSet, movielens
from clickcross import jobs

# Each is a rank and an L2.
SETTINGS = ((4, 3), (4, 5), (16, 5), (16, 8), (48, 8), (48, 12))
STEPS = 80


def _as_set(users: np.ndarray, items: np.ndarray, labels: np.ndarray) -> RealSet:
    """Shuffles the rows, and keeps the last tenth for the test."""
    rows = pl.DataFrame({"label": labels.astype(int), "user": users, "item": items})
    rows = rows.select(
        "label", pl.format("u{}", "user").alias("user"), pl.format("i{}", "item").alias("item")
    )
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    return RealSet(rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :], "label")


def rated_against_drawn(data: Path) -> RealSet:
    """MovieLens-1M's rated pairs, and as many pairs whose users and movies are drawn apart, each at its own rate."""
    rated = movielens(data).train
    users, movies = rated["user_id"].to_numpy(), rated["movie_id"].to_numpy()
    rng = np.random.default_rng(0)
    columns = (np.concatenate([ids, rng.choice(ids, len(ids))]) for ids in (users, movies))
    return _as_set(*columns, np.repeat([1, 0], len(users)))


def twelve_rows_a_user(users: int = 10_000, items: int = 300, rank: int = 4) -> RealSet:
    """Logits that are inner products of standard normal vectors."""
    rng = np.random.default_rng(7)
    rows = users * 12 * 10 // 9
    user = rng.integers(users, size=rows)
    item = rng.integers(items, size=rows)
    logits = (rng.normal(size=(users, rank))[user] * rng.normal(size=(items, rank))[item]).sum(1)
    return _as_set(user, item, rng.logistic(size=rows) < logits)


def tuned_factorisation(logs: RealSet) -> float:
    """Chooses a rank and an L2 on the last tenth of the training rows, refits on all, and returns the test AUC."""
    rows = pl.concat([logs.train, logs.test])
    user, item = (
        torch.tensor(rows[name].rank("dense").cast(pl.Int64).to_numpy()) for name in ("user", "item")
    )
    labels = torch.tensor(rows["label"].to_numpy()).float()

    def auc(rank: int, l2: float, end: int, scored_end: int) -> float:
        torch.manual_seed(0)
        users, items = (
            (0.1 * torch.randn(int(ids.max()) + 1, rank)).requires_grad_() for ids in (user, item)
        )
        optimizer = torch.optim.Adam([users, items], weight_decay=l2)

        def logits(some: slice) -> torch.Tensor:
            return (users.index_select(0, user[some]) * items.index_select(0, item[some])).sum(1)

        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / STEPS)
            optimizer.zero_grad()
            for start in range(0, end, 50_000):
                some = slice(start, min(start + 50_000, end))
                torch.nn.functional.binary_cross_entropy_with_logits(
                    logits(some), labels[some], reduction="sum"
                ).backward()
            optimizer.step()
        return roc_auc_score(labels[end:scored_end], logits(slice(end, scored_end)).detach())

    training = len(logs.train)
    best = max(SETTINGS, key=lambda setting: auc(*setting, training * 9 // 10, training))
    return auc(*best, training, len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of real logs that docs/development.md describes")
    options = parser.parse_args()
    print("| logs | `init`'s config | with `fm` | matrix factorisation |\n|---|---|---|---|")
    for name, logs in (
        ("generated", twelve_rows_a_user()),
        ("MovieLens-1M", rated_against_drawn(options.data)),
    ):
        aucs = []
        for model in (None, "fm"):
            with tempfile.TemporaryDirectory(prefix="clickcross-benchmark-") as scratch:
                result = jobs.run(logs.write_project(Path(scratch)), model=model)
                aucs.append(roc_auc_score(logs.test["label"], jobs.Scorer(result.path).predict(logs.test)))
        aucs.append(tuned_factorisation(logs))
        print(f"| {name} |", " | ".join(f"{auc:.4f}" for auc in aucs), "|", flush=True)


if __name__ == "__main__":
    main()
