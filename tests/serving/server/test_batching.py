"""The scoring queue, with no sockets."""

import asyncio
import random

import pytest
from bundles import stored_registry
from support import logs_of

from clickcross.jobs import Scorer
from clickcross.serving.server.batching import CALL_ROWS, ScoringQueue
from clickcross.serving.server.messages import Query

ROWS = logs_of(9, 3000).to_dicts()


class RecordingScorer(Scorer):
    def predict_labels(self, rows):
        self.calls.append(len(rows))
        return super().predict_labels(rows)


@pytest.fixture
def scorer(tmp_path):
    scorer = RecordingScorer(stored_registry(tmp_path)[1].folder())
    scorer.calls = []
    return scorer


def submit_together(scorer, requests):
    async def submit():
        queue = ScoringQueue()
        return await asyncio.gather(*(queue.submit(scorer, Query(rows)) for rows in requests))

    return asyncio.run(submit())


def test_small_requests_share_a_call_and_do_not_wait_for_all_of_a_large_one(scorer):
    submit_together(scorer, [ROWS, *([row] for row in ROWS[:30])])
    assert scorer.calls == [CALL_ROWS, 30, CALL_ROWS, len(ROWS) - 2 * CALL_ROWS]


@pytest.mark.parametrize("bad_share", [0, 0.05])
def test_each_row_gets_what_it_would_get_alone(scorer, bad_share):
    rng = random.Random(0)
    values = [None, "", 7, 7.0, "7", 1.5, "1,5", "1.234", True, 2**70, float("nan"), "é", [1], {"a": 1}]
    changes = [
        lambda row: row,
        lambda row: row | {rng.choice(["user_id", "ad_id", "slot", "price"]): rng.choice(values)},
        lambda row: row | {"time": rng.choice([row["time"].isoformat(), row["time"].timestamp()])},
        lambda row: {name.upper(): value for name, value in row.items()},
        lambda row: {name: value for name, value in row.items() if name == "time" or rng.random() < 0.5},
    ]
    bad_rows = [None, [], {}, {"x": 1}, ROWS[0] | {"time": "soon"}]

    def random_row():
        return rng.choice(bad_rows) if rng.random() < bad_share else rng.choice(changes)(rng.choice(ROWS))

    def outcomes(scores):
        return [scores.errors.get(index, p_click) for index, p_click in enumerate(scores.outputs["p_click"])]

    def alone(row):
        return outcomes(*submit_together(scorer, [[row]]))[0]

    requests = [[random_row() for _ in range(rng.choice([1, 1, 2, 9]))] for _ in range(40)]
    for rows, scores in zip(requests, submit_together(scorer, requests), strict=True):
        assert outcomes(scores) == pytest.approx(list(map(alone, rows)), abs=1e-6)
