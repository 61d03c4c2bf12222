"""Saving and loading an encoding."""

import json

import pytest
from support import fitted

from clickcross.common.errors import InputError
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.files import SPEC_FILE


def test_an_encoding_round_trips_and_its_id_follows_its_content(tmp_path):
    spec = {
        "features": {
            "empty": {"type": "id", "min_count": 9, "column": "f"},
            "f": {"type": "id", "min_count": 1},
        }
    }
    encoding = fitted(spec, {"f": ["a", "b", "b"]})
    encoding.save(tmp_path)
    loaded = Encoding.load(tmp_path)
    assert (loaded.id, loaded.vocabularies) == (encoding.id, encoding.vocabularies)
    assert (
        fitted(spec, {"f": ["b", "a", "b", "b"]}).id == encoding.id != fitted(spec, {"f": ["a", "a", "b"]}).id
    )

    described = json.loads((tmp_path / SPEC_FILE).read_text())
    (tmp_path / SPEC_FILE).write_text(json.dumps(described | {"format": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Encoding.load(tmp_path)


def test_a_cached_encoding_is_read_again_once_values_are_erased(tmp_path):
    encoding = fitted({"features": {"f": {"type": "id", "min_count": 1}}}, {"f": ["a", "b", "b"]})
    encoding.save(tmp_path)
    assert Encoding.load_cached(tmp_path) is Encoding.load_cached(tmp_path)
    erased = encoding.without({"f": [encoding.vocabularies["f"].tolist().index("a")]})
    erased.save_vocabulary(tmp_path)
    assert Encoding.load_cached(tmp_path).vocabularies == erased.vocabularies != encoding.vocabularies
