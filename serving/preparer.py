"""Encodes a caller's rows for a bundle's model. It needs no torch, so it can also feed an exported model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickcross.common.errors import DamagedFile
from clickcross.features.encoding.encoded import Encoded
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.matrices import network_inputs
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.features.parsing.python_values import ListColumns, holds_objects
from clickcross.features.parsing.unreadable import Expected
from clickcross.serving.bundle import REMEDY, Manifest
from clickcross.serving.drift.monitor import DriftMonitor, Monitor
from clickcross.serving.history_features import ServedHistory
from clickcross.serving.model_registry import bundle_at
from clickcross.serving.onnx_network import named_inputs
from clickcross.serving.row_selector import Rows, RowSelector
from clickcross.serving.row_times import RowTimes
from clickcross.serving.typed_ids import TypedIds

MAX_STRAY_VALUES = 20


class Problems:
    """Counts the values that encoding dropped or could not read."""

    def __init__(self) -> None:
        self.rows = 0
        # For each feature, the number of items dropped from lists that were too long.
        self.truncated: dict[str, int] = {}
        # For each feature, the number of texts that it could not read, and the first of them.
        self.unreadable: dict[str, tuple[int, str]] = {}
        self._expected: dict[str, Expected] = {}

    def add(self, encoded: Encoded, spec: Spec) -> None:
        """Adds the problems found in encoding these rows."""
        self.rows += encoded.rows
        for name, values in encoded.truncated.items():
            self.truncated[name] = self.truncated.get(name, 0) + values
        for name, texts in encoded.unreadable.items():
            count, example = self.unreadable.get(name, (0, texts[0].as_py()))
            self.unreadable[name] = count + len(texts), example
            self._expected[name] = spec.features[name].expected

    def require_readable(self, where: str) -> None:
        """Raises `InputError` if so many values are unreadable that a column must be of the wrong kind."""
        for name, (count, example) in self.unreadable.items():
            if count > MAX_STRAY_VALUES:
                self._expected[name].require_few_unreadable(
                    count, self.rows, example, f"the feature {name!r} of {where}"
                )


class Preparer(RowSelector):
    """Turns raw rows into the inputs of a bundle's model, exactly as training did.

    Rows may be an Arrow table, a pandas or Polars data frame, a mapping of columns, or a list of records.

    Args:
        bundle: A bundle's folder, or the path of a warehouse's champion.

    Attributes:
        columns: The columns that a row must have. Others are ignored.
        monitor: It compares the rows with those of training, and warns if they are far off. `monitor.report()` has the
            figures.

    Raises:
        InputError: There is no bundle there, or it is damaged or from a newer release.
    """

    def __init__(self, bundle: str | Path) -> None:
        self.folder = bundle_at(bundle)
        self.manifest = Manifest.load(self.folder)
        source = self.manifest.source
        with in_bundle():
            self.encoding = Encoding.load(self.folder)
            served = ServedHistory.load(self.folder) if self.encoding.spec.tables else None
            row_times = RowTimes(source, served.counted_until if served else None)
            paths = served.paths(self.folder) if served else {}
            history = load_history_tables(self.encoding, paths, row_times.read_passed)
        super().__init__(self.encoding.spec, source, row_times, history)
        self.served_history = served
        self.monitor: Monitor = DriftMonitor(self.folder, self.manifest, self.encoding, served)
        self._typed_ids = TypedIds(self.encoding, partial(self._warn_once, "The column %r %s"))

    def encode(self, rows: Rows) -> pa.Table:
        """Returns a column for each feature and cross, as the `features` table has it under this encoding.

        Raises:
            InputError: A column is absent or of the wrong kind, or a time or a number is ambiguous or unusable.
        """
        return pa.table(self._encoded(rows).to_arrow())

    def inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the inputs of the exported network, by name. Raises `InputError` as `encode` does."""
        encoded = self._encoded(rows)
        return named_inputs(next(network_inputs(encoded, max(encoded.rows, 1))))

    def checked(self, raw: RawRows, problems: Problems, context: RawRows | None = None) -> Iterator[Encoded]:
        """Encodes the rows in slices, adds to `problems`, and shows each slice to the monitor.

        Raises:
            InputError: A value cannot be read, or is an id that has lost its spelling.
        """
        for rows in self.encoding.in_slices(raw):
            yield self._encode_and_check(rows, problems, context)

    def _encode_and_check(self, raw: RawRows, problems: Problems, context: RawRows | None = None) -> Encoded:
        encoded = self.encoding.encode(raw, context=context)
        # After encoding, which finds the columns that hold only text and so need no check.
        self._typed_ids.require_faithful(raw)
        if context is not None:
            self._typed_ids.require_faithful(context)
        problems.add(encoded, self.encoding.spec)
        for name, texts in encoded.unreadable.items():
            self._warn_once(
                "%s has values that are not %s, such as %r. They count as missing.",
                name,
                self.encoding.spec.features[name].expected.values,
                texts[0].as_py(),
            )
        self.monitor.observe(encoded, raw, context)
        return encoded

    def _raw_of(self, given: dict[str, Any]) -> RawRows:
        raw = super()._raw_of(given)
        if type(raw.columns) is not ListColumns:
            # A column of mixed types has become text, in which a lost spelling no longer shows.
            mixed = {name: values for name, values in given.items() if holds_objects(values)}
            self._typed_ids.require_faithful(RawRows(ListColumns(mixed)))
        return raw

    def _encoded(self, rows: Rows) -> Encoded:
        return self._encode_and_check(self.raw(rows), Problems())


@contextmanager
def in_bundle() -> Iterator[None]:
    """Makes a `DamagedFile` raised in the block give the remedy for a damaged bundle."""
    try:
        yield
    except DamagedFile as error:
        raise DamagedFile(error.path, REMEDY) from None
