"""Reading the click."""

import pyarrow as pa
import pytest

from clickcross.common.errors import InputError
from clickcross.features.parsing.labels import LabelReader


def test_a_category_that_no_row_has_is_no_spelling():
    categories = ["0", "1", "-1"]
    read = LabelReader("the file")
    assert read(pa.DictionaryArray.from_arrays([1, 0, None], categories)).tolist() == [1, 0, -1]
    assert read(pa.array([], pa.string())).tolist() == []
    with pytest.raises(InputError, match="both -1 and 0"):
        read(pa.DictionaryArray.from_arrays([2], categories))
