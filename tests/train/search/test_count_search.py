"""The search for keys to count, on rows in memory."""

import numpy as np
import pytest

from clickcross.train.backends.cpu.kernels.search import counts_by_block
from clickcross.train.search.counts import Blocks, CountSearch
from clickcross.train.search.crosses import SearchRows

ROWS = 20_000


@pytest.mark.parametrize("seed", range(5))
def test_counts_by_block_equal_the_oracle(seed):
    rng = np.random.default_rng(seed)
    keys = rng.integers(9, size=200, dtype=np.int32)
    blocks = rng.integers(6, size=200)
    labels = rng.integers(2, size=(200, 2), dtype=np.int32)
    counted = rng.random((7, 7)) < 0.5
    by_block = np.argsort(blocks, kind="stable").astype(np.int32)
    found = counts_by_block(keys, labels, by_block, np.searchsorted(blocks[by_block], range(8)), counted)
    assert (found == ((keys[:, None] == keys) & counted[blocks][:, blocks]) @ labels).all()


def statistics(past):
    impressions, clicks = past.of_keys[0].T
    return np.stack([np.log10(1 + impressions), (clicks + 1) / (impressions + 2)])


def search(keys, clicks, max_keys=10, max_new_crosses=5):
    rows = SearchRows(clicks, np.ones(ROWS), None)
    by_folds = Blocks(np.arange(ROWS) % 10, ~np.eye(10, dtype=bool))
    winners = CountSearch(keys, by_folds, statistics, rows).run(
        rows.new_fit([]), list(keys), [], max_keys, max_new_crosses
    )
    return {winner.members: winner.gain for winner in winners}


@pytest.fixture(scope="module")
def habits():
    """A click is one of the user's five usual apps, and no user or app clicks more than another."""
    rng = np.random.default_rng(0)
    keys = {name: rng.integers(300, size=ROWS) for name in ("user", "app", "page", "town")}
    clicks = rng.integers(2, size=ROWS)
    keys["app"] = np.where(clicks, (keys["user"] + 7 * rng.integers(5, size=ROWS)) % 300, keys["app"])
    return keys, clicks


def test_the_pair_whose_impressions_tell_comes_first(habits):
    gains = search(*habits)
    assert max(gains, key=gains.get) == ("user", "app")
    assert gains["user", "app"] > 0.2 and min(gains.values()) > 0


def test_the_limits_hold(habits):
    assert len(search(*habits, max_keys=1)) == 1
    assert all(len(key) == 1 for key in search(*habits, max_new_crosses=0))


def test_random_labels_give_no_cross_and_next_to_no_gain(habits):
    gains = search(habits[0], np.random.default_rng(5).integers(2, size=ROWS))
    assert all(len(key) == 1 for key in gains) and sum(gains.values()) < 0.001
