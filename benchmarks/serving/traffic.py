"""The bodies of the requests: new rows from the distribution that the models learned."""

from itertools import batched
from typing import Any

from benchmarks.inputs.criteo_like import COUNTS, IDS, chunks

CONTEXT = COUNTS + IDS[:13]
CANDIDATE = IDS[13:]
CANDIDATES = 200
# How many different bodies there are of each kind.
ROW_BODIES = 10_000
RANKING_BODIES = 200

Body = dict[str, Any]


def one_row() -> list[Body]:
    """Returns bodies with one row each."""
    return [{"rows": [record]} for record in _records(ROW_BODIES, CONTEXT + CANDIDATE, seed=1)]


def many_rows() -> list[Body]:
    """Returns bodies with as many rows as a ranking has candidates. The rows share nothing."""
    records = _records(RANKING_BODIES * CANDIDATES, CONTEXT + CANDIDATE, seed=4)
    return [{"rows": list(batch)} for batch in batched(records, CANDIDATES)]


def rankings() -> list[Body]:
    """Returns bodies with a context and its candidates."""
    contexts = _records(RANKING_BODIES, CONTEXT, seed=2)
    candidates = batched(_records(RANKING_BODIES * CANDIDATES, CANDIDATE, seed=3), CANDIDATES)
    return [
        {"context": context, "candidates": list(batch)}
        for context, batch in zip(contexts, candidates, strict=True)
    ]


def _records(rows: int, columns: list[str], seed: int) -> list[dict[str, Any]]:
    return [record for chunk in chunks(rows, 1, seed) for record in chunk.select(columns).to_pylist()]
