import pytest

from clickcross.common.errors import InputError
from clickcross.common.settings import StoredSettings
from clickcross.features.encoding.definitions import Cross
from clickcross.features.encoding.spec import Spec
from clickcross.features.kinds import KINDS
from clickcross.features.source import Source
from clickcross.train.settings import GateSettings, TrainSettings

REQUIRED = {"history": {"of": "a"}, "time": {"part": "hour"}, "vector": {"dim": 2}}
CASES = [
    *((kind, {"type": name} | REQUIRED.get(name, {})) for name, kind in KINDS.items()),
    (Cross, {"of": ["a", "b"]}),
    (Spec, {"features": {"a": {"type": "id"}}}),
    (Source, {"path": "logs", "label": "clicked"}),
    (TrainSettings, {}),
    (GateSettings, {}),
]


@pytest.mark.parametrize(("settings", "values"), CASES)
def test_a_new_option_enters_the_dump_only_once_it_is_set(settings, values):
    class Extended(settings):
        added: float = 1

    before = settings(**values).model_dump()
    assert Extended(**values).model_dump() == Extended(**values, added=1).model_dump() == before
    assert Extended(**values, added=2).model_dump() == before | {"added": 2}


def test_options_that_were_always_stored_stay_in_the_dump():
    class Parent(StoredSettings):
        old: int = 1
        always_stored = "old"

    class Child(Parent):
        older: int = 2
        new: int = 3
        always_stored = "older"

    assert Child().model_dump() == {"old": 1, "older": 2}


def test_a_stored_kind_that_this_installation_lacks_is_named():
    with pytest.raises(InputError, match=r"clickcross that wrote it.*features: zip: unknown type 'prefix'"):
        Spec.of_dump({"features": {"zip": {"type": "prefix"}}})
