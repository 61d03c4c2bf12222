"""Reading the click label."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickcross.features.errors import InputError
from clickcross.features.values import Values, canonical_ids

SPELLINGS = {
    **dict.fromkeys(["1", "+1", "true", "t", "yes", "y"], 1),
    **dict.fromkeys(["0", "-1", "false", "f", "no", "n"], 0),
}
NOT_BINARY = "the label is not binary (0/1, -1/1, true/false or yes/no)"


class LabelReader:
    """Reads one file's labels, batch by batch."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._seen: set[str] = set()

    def __call__(self, column: pa.Array) -> np.ndarray:
        """1 or 0 for each row as int8, and -1 where the value is no label."""
        values = Values.of(column)
        spelled = pc.utf8_lower(canonical_ids(values.distinct)).tolist()
        self._seen.update(SPELLINGS.keys() & spelled)
        if {"-1", "0"} <= self._seen:
            raise InputError(f"In {self._where}, {NOT_BINARY}: it holds both -1 and 0.")
        return np.array([SPELLINGS.get(text, -1) for text in spelled], np.int8)[values.codes]
