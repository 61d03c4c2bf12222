"""`init --labels`: the entries of the `labels` section, decided from a sample of the logs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.common.columns import distinct_names, find_column
from clickcross.common.errors import InputError
from clickcross.common.labels import CLICK, UNKNOWN
from clickcross.features.encoding.labels import Label, read_labels
from clickcross.features.source import Source

# A label follows the click if all its positives are clicks, and the chance of that would otherwise be below this.
SIGNIFICANCE = 0.001


def label_entries(
    columns: Mapping[str, pa.Array], clicks: np.ndarray, source: Source, taken: list[str]
) -> dict[str, dict[str, Any]]:
    """Returns each further label's entry in the config, by its name.

    Args:
        columns: The sample of each label's column.
        clicks: 1 or 0 for each row.
        source: The `source` section.
        taken: The names of the features.

    Raises:
        InputError: A column is not binary, or `source` uses it.
    """
    names = distinct_names(map(_name_for, columns), [CLICK, source.label, *taken])
    entries = {}
    for name, column in zip(names, columns, strict=True):
        if find_column(column, source.roles):
            raise InputError(
                f"--labels takes the labels beside the click, and {column!r} is the click or its time."
            )
        entry: dict[str, Any] = {} if name == column else {"column": column}
        try:
            values = read_labels({name: Label(column=column)}, columns, clicks, source.null).values[name]
        except InputError as error:
            raise InputError(
                f"{error} For that, pass it to --exclude, and add it to the config by hand."
            ) from None
        positives = clicks[values == 1]
        if positives.all() and clicks.mean() ** len(positives) < SIGNIFICANCE:
            entry["after"] = source.label
            values = values[clicks == 1]
        if len(positives) and (values == UNKNOWN).any() and not (values == 0).any():
            entry["empty"] = "negative"
        entries[name] = entry
    return entries


def _name_for(column: str) -> str:
    name = re.sub(r"\W+", "_", column).strip("_")
    return name if name[:1].isalpha() else f"label_{name}"
