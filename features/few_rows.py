"""Encoding a few rows, where a call to Arrow for each feature would cost far more than the work."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from clickcross.features.kinds.base import Encoder, Keying
from clickcross.features.rows import Raw
from clickcross.features.spec import Spec

# With more, it pays to find each column's distinct values first.
FEW_ROWS = 2048
NULL = pa.null()
TEXTS = (pa.string(), pa.large_string(), pa.string_view())
PLAIN = {kind.id for kind in (NULL, *TEXTS, pa.bool_(), pa.int32(), pa.int64(), pa.float32(), pa.float64())}


class FewRows:
    """Joins end to end the columns that are read alike, and reads them once."""

    def __init__(self, spec: Spec, encoders: Mapping[str, Encoder]) -> None:
        self._alike = defaultdict[Keying, list[tuple[str, str, Callable[[np.ndarray], np.ndarray]]]](list)
        for name, feature in spec.features.items():
            if feature.keying and (ids_of_keys := encoders[name].ids_of_keys):
                self._alike[feature.keying].append((name, feature.columns(name)[0], ids_of_keys))

    def ids(self, raw: Raw) -> dict[str, np.ndarray]:
        """Of the features that allow it. The others are left to be read one by one."""
        found, rows = {}, raw.rows
        for keying, features in self._alike.items() if 0 < rows <= FEW_ROWS else ():
            by_type = defaultdict(list)
            for feature in features:
                by_type[raw.columns[feature[1]].type.id].append(feature)
            # A column with no value has no type, so it goes along with any.
            nulls = by_type.pop(NULL.id, [])
            for own in by_type.values() or [[]]:
                columns = [raw.columns[column] for _, column, _ in own]
                kind = columns[0].type if own else NULL
                if kind.id not in PLAIN:
                    continue
                keys = keying(pa.concat_arrays([*columns, pa.nulls(rows * len(nulls), kind)]))
                if keys is None:
                    continue
                for (name, _, ids_of_keys), part in zip(own + nulls, keys.reshape(-1, rows), strict=True):
                    found[name] = ids_of_keys(part)
                nulls = []
        return found
