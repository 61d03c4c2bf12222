"""Which lists `init` takes for sequences."""

import json

import numpy as np
import pytest
from sample_support import ROWS, clicks, decisions

from clickcross.features.encoding.spec import Spec


def features_of(columns):
    found = decisions(columns, clicks(np.random.default_rng(1)))
    features = {name: decision.feature for name, decision in found.items()}
    Spec.model_validate({"features": features})
    return features


@pytest.mark.parametrize(
    ("spell", "options"),
    [("|".join, {"separator": "|"}), (json.dumps, {}), (list, {})],
    ids=["text", "json", "native"],
)
def test_histories_find_their_candidates_and_each_other_without_names(spell, options):
    rng = np.random.default_rng(0)
    # All three kinds of id are small integers, so their values overlap.
    tastes = rng.integers(0, 400, ROWS)
    seen = [taste + rng.integers(0, 6, rng.integers(1, 12)) for taste in tastes]
    items = tastes + rng.integers(0, 6, ROWS)
    features = features_of(
        {
            "a_id": rng.integers(0, 400, ROWS),
            "b_id": items,
            "c_id": items // 10,
            "x": [spell(list(map(str, history // 10))) for history in seen],
            "y": [spell(list(map(str, history))) for history in seen],
        }
    )
    assert features["y"] == {"type": "sequence", **options, "shares": "b_id"}
    assert features["x"] == {"type": "sequence", "beside": "y", "shares": "c_id"}


def test_a_list_without_repeats_is_a_sequence_only_by_its_name():
    rng = np.random.default_rng(0)

    def lists():
        return [
            "|".join(f"v{item}" for item in rng.choice(300, rng.integers(1, 9), False)) for _ in range(ROWS)
        ]

    columns = {
        "tags": lists(),
        "recent_videos": lists(),
        "video_id": [f"v{item}" for item in rng.integers(0, 300, ROWS)],
    }
    features = features_of(
        columns | {"history_weights": [json.dumps({"a": 0.5, f"b{row % 9}": 1}) for row in range(ROWS)]}
    )
    assert features["tags"] == {"type": "id", "separator": "|"}
    assert features["history_weights"] == {"type": "id", "multi": True}
    assert features["recent_videos"] == {"type": "sequence", "separator": "|", "shares": "video_id"}


@pytest.mark.parametrize("mark", ["0", "-1"])
def test_padding_is_found_and_does_not_hide_the_candidate(mark):
    rng = np.random.default_rng(0)
    histories = [list(map(str, rng.integers(1, 300, rng.integers(1, 9)))) for _ in range(ROWS)]
    padded = ["|".join(history + [mark] * (60 - len(history))) for history in histories]
    features = features_of({"item_id": rng.integers(1, 300, ROWS), "x": padded})
    assert features["x"] == {"type": "sequence", "separator": "|", "padding": mark, "shares": "item_id"}
