"""The table of a history feature."""

from collections import Counter
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from support import fitted, raw_of

from clickcross.features import aggregation
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import HistoryLookup
from clickcross.features.encoding.history_tabulation import hashed_counts, tabulate, tabulate_folds
from clickcross.features.encoding.rows import RowReader
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.values import NO_TEXTS
from clickcross.features.stats.counts import COUNT_SCHEMA, count_feature

PLAIN = {"type": "history", "standardize": False, "check_time": False}


@pytest.fixture
def spilling(monkeypatch):
    monkeypatch.setattr(aggregation, "MERGE_AFTER_ROWS", 60)
    monkeypatch.setattr(aggregation, "SHARD_ROWS", 20)
    monkeypatch.setattr(aggregation, "QUERY_BYTES", 10_000)


def test_a_history_that_spills_keeps_the_most_shown_keys_and_all_the_totals(spilling):
    spec = Spec(features={"ad": {"type": "id"}, "rate": {"type": "history", "of": "ad", "top_k": 10}})
    encoding, ads = Encoding(spec, {"ad": NO_TEXTS, "rate": NO_TEXTS}), list(map(str, range(300)))
    part = pa.table([ads, range(1, 301), [1] * 300], schema=COUNT_SCHEMA)
    parts = (hashed_counts(encoding, "rate", some) for some in (part[:150], part, part[150:]))
    lookup = HistoryLookup(encoding, [tabulate(encoding, "rate", parts)], {"rate": 0})
    past = RowReader(spec, raw_of({"ad": ads[-11:]})._replace(history=lookup)).history(["rate"])
    assert past.of_keys[0].tolist() == [[0, 0], *([2 * n, 2] for n in range(291, 301))]
    assert past.totals.tolist() == [[[300 * 301, 600]]]


def encoded_with_own_counts(features, columns, labels):
    """The fields of some rows, whose histories count those same rows: by folds, if they have any."""
    plain = {name: entry for name, entry in features.items() if entry["type"] != "history"}
    spec = Spec(features=features)
    encoding = Encoding(
        spec, dict.fromkeys(features, NO_TEXTS) | fitted({"features": plain}, columns).vocabularies
    )
    raw = raw_of(columns)._replace(orders=np.arange(len(labels)))
    tables = [
        tabulate_folds(encoding, name, lambda: [(raw, labels)])
        if history.folds
        else tabulate(
            encoding,
            name,
            (hashed_counts(encoding, name, part) for part in count_feature(spec, name, raw, labels)),
        )
        for name, history in spec.histories.items()
    ]
    lookup = HistoryLookup(encoding, tables, {name: index for index, name in enumerate(spec.histories)})
    return encoding.encode(raw._replace(history=lookup)).fields


@pytest.mark.parametrize("folds", [None, 3])
def test_histories_that_are_looked_up_together_equal_the_oracle(folds):
    rng = np.random.default_rng(0)
    rows = 300
    columns = {
        "a": [[None, "x", "y\x1fz", "点"][index] for index in rng.integers(4, size=rows)],
        "b": [f"b{index}" for index in rng.integers(40, size=rows)],
        "price": [[None, 1.0, 7.0][index] for index in rng.integers(3, size=rows)],
        "tags": [list(rng.permutation(list("pqr"))[: rng.integers(1, 3)]) for _ in range(rows)],
    }
    keys = [["a"], ["b", "a"], ["a", "price", "b"], ["price"], ["tags", "a"], ["tags", "tags"]]
    features = {"a": {"type": "id"}, "b": {"type": "id", "top_k": 2}, "price": {"type": "bucket"}}
    features["tags"] = {"type": "id", "multi": True}
    stats = ["impressions", "clicks"]
    features |= {
        f"{stat}{index}": PLAIN | {"of": key, "stat": stat, "folds": folds}
        for stat in stats
        for index, key in enumerate(keys)
    }
    labels = rng.integers(2, size=rows, dtype=np.int8)
    fields = encoded_with_own_counts(features, columns, labels)
    for (index, key), stat in product(enumerate(keys), stats):
        cells = [
            list(product(*(columns[name][row] if name == "tags" else [columns[name][row]] for name in key)))
            for row in range(rows)
        ]
        counted = [Counter() for _ in range(folds or 1)]
        for row, fold in product(range(rows), range(folds or 1)):
            if (labels[row] or stat == "impressions") and not (folds and row % folds == fold):
                counted[fold].update(cells[row])
        expected = [sum(counted[row % (folds or 1)][cell] for cell in cells[row]) for row in range(rows)]
        assert fields[f"{stat}{index}"].tolist() == expected, (key, stat)


def test_no_count_by_folds_sees_its_own_rows_label():
    rng = np.random.default_rng(0)
    columns = {"user": [f"u{index}" for index in rng.integers(8000, size=20_000)]}
    labels = rng.integers(2, size=20_000, dtype=np.int8)

    def rates(labels, folds):
        rate = {"type": "history", "of": "user", "smoothing": 2, "folds": folds, "check_time": False}
        return encoded_with_own_counts({"user": {"type": "id"}, "rate": rate}, columns, labels)["rate"]

    assert roc_auc_score(labels, rates(labels, None)) > 0.8
    assert roc_auc_score(labels, rates(labels, 10)) == pytest.approx(0.5, abs=0.015)
    flipped = np.where(np.arange(20_000) % 10 == 3, 1 - labels, labels)
    assert (rates(flipped, 10)[3::10] == rates(labels, 10)[3::10]).all()
