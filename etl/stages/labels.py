"""Reading the further labels from `events`, which stores their columns as text like any other."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from clickcross.common.columns import FILE, LABEL, require_column, stored_name
from clickcross.common.errors import InputError
from clickcross.common.row_groups import RowGroup
from clickcross.common.row_order import ALL_ORDERS
from clickcross.etl.ingest.deliveries import Deliveries
from clickcross.etl.storage.delivery_lists import files_lacking
from clickcross.features.encoding.labels import Label, LabelValues, label_columns, read_labels, rows_from
from clickcross.features.encoding.spec import Spec


class DayLabels(NamedTuple):
    """Reads a spec's labels from the row groups of one day. A Spark task can take it along."""

    day: str
    labels: dict[str, Label]
    null: list[str]
    # The name in `events` of each label's source column.
    columns: dict[str, str]
    # For each label, the day's log files that lack its column.
    lacking: dict[str, list[str]]
    # False for a day that is set aside: its labels are then unknown where they cannot be read.
    is_strict: bool = True

    @classmethod
    def of(cls, spec: Spec, deliveries: Deliveries, day: str, files: Iterable[str]) -> DayLabels:
        """Returns the reader of a day with these log files. Raises `InputError` if no log has a label's column."""
        known = list(deliveries.columns)
        masks = {file: deliveries.files[file].present for file in files}
        columns = {}
        lacking = {}
        for label, column in label_columns(spec.labels).items():
            found = require_column(column, known, "the logs")
            columns[column] = stored_name(found)
            lacking[label] = files_lacking(known.index(found), masks)
        return cls(day, spec.labels, spec.null, columns, lacking)

    def read(self, group: RowGroup, orders: range = ALL_ORDERS) -> LabelValues:
        """Returns the labels of the group's rows with these orders. Raises `InputError` if one is not binary."""
        read = group.read([LABEL], [FILE, *self.columns.values()], orders)
        clicks = read[LABEL].to_numpy()
        columns = {column: read[stored] for column, stored in self.columns.items()}
        try:
            return read_labels(self.labels, columns, clicks, self.null, rows_from(read[FILE], self.lacking))
        except InputError as error:
            if self.is_strict:
                raise InputError(f"{error} The value is in the rows of {self.day}.") from None
            return read_labels(self.labels, {}, clicks)

    def further(self, group: RowGroup, orders: range = ALL_ORDERS) -> dict[str, np.ndarray]:
        """Returns the same without the click, and reads nothing if there is no other label."""
        values = self.read(group, orders).values if self.labels else {}
        return {name: values[name] for name in self.labels}
