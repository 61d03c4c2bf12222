"""Permuting fields, against scoring raw rows that were permuted by hand."""

import numpy as np
import polars as pl
import torch
from support import day, logs_of, released_project

from clickcross.etl.stages.events import LabelledRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.ragged import Bag
from clickcross.jobs import Scorer
from clickcross.jobs.analysis.experiments.permutation import _donated, derived_fields, permuted_logits
from clickcross.serving.history_features import ServedHistory


def test_a_source_takes_along_all_that_is_derived_from_it():
    features = {
        "a": {"type": "id", "multi": True},
        "b": {"type": "id", "multi": True},
        "c": {"type": "bucket"},
        "c_number": {"type": "number", "column": "C"},
        "both": {"type": "id", "hadamard": ["a", "b"]},
        "past": {"type": "history", "of": "x"},
        "hour": {"type": "time", "part": "hour"},
    }
    spec = Spec(features=features, crosses={"x": {"of": ["both", "c_number"]}})
    shared = ["both", "past", "x"]
    assert derived_fields(spec) == {"a": shared, "b": shared, "c": ["c_number", "past", "x"], "hour": []}


def test_a_source_is_permuted_across_days_with_its_derived_fields_and_a_cross_alone(tmp_path):
    scorer = Scorer(released_project(tmp_path, "format-2").warehouse / "models/champion")
    rows = pl.concat([logs_of(8, 150), logs_of(9, 150)])
    parts = [
        LabelledRows(day(8 + index), scorer.raw(part), *[np.ones(150)] * 3)
        for index, part in enumerate(rows.iter_slices(150))
    ]
    paths = ServedHistory.load(scorer.folder).paths(scorer.folder)
    # Another spelling of the same tables, so that the days are encoded apart.
    history = {
        day(8): paths,
        day(9): {name: path.parent / "../history" / path.name for name, path in paths.items()},
    }
    found = permuted_logits(scorer.predictor, parts, history, np.random.default_rng(0))
    donors = np.random.default_rng(0).permutation(300)
    assert list(found) == scorer.encoding.spec.fields
    for name, column in [("ad_id", "ad_id"), ("price", "price"), ("user_id", "user_id"), ("hour", "time")]:
        expected = scorer.predict(rows.with_columns(rows[column].gather(donors)))
        np.testing.assert_allclose(found[name].sigmoid(), expected, rtol=1e-5, err_msg=name)
    wide = scorer.predictor.network.wide
    weights = wide.weight[wide.owner_rows["device_x_slot"]][
        scorer.encode(rows)["device_x_slot"].to_pylist(), 0
    ]
    expected = scorer.predictor.logits(scorer.raw(rows)) - weights + weights[donors]
    torch.testing.assert_close(found["device_x_slot"], expected)


def test_the_lists_of_a_permuted_sequence_stay_aligned():
    spec = Spec(features={"seen": {"type": "sequence"}, "brands": {"type": "sequence", "beside": "seen"}})
    seen = Bag(np.array([0, 3, 5]), np.arange(5), np.ones(5))
    fields = {"seen": seen, "brands": seen._replace(ids=10 + seen.ids)}

    def permuted(name):
        return {
            field: bag.ids.tolist() for field, bag in _donated(spec, fields, name, np.array([1, 0])).items()
        }

    assert permuted("seen") == {"seen": [3, 4, 0, 1, 2], "brands": [13, 14, 10, 11, 12]}
    assert permuted("brands") == {"brands": [13, 14, 13, 10, 11]}
