"""Click probabilities for raw rows, from a bundle alone: no Spark and no warehouse."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from clickcross.features.columns import name_key, require_column
from clickcross.features.counting import require_few_unreadable
from clickcross.features.encoding import Encoded, Encoding
from clickcross.features.errors import InputError
from clickcross.features.rows import Raw
from clickcross.features.times import detect_time_format, is_plausible, read_times
from clickcross.features.track_record import load_records
from clickcross.features.values import as_text, column_of
from clickcross.train.batching import inputs_of
from clickcross.train.bundle import WEIGHTS_FILE, Manifest
from clickcross.train.embedding import Fields
from clickcross.train.network import Network
from clickcross.train.served_history import ServedHistory

FORWARD_ROWS = 2048
AHEAD = timedelta(days=366)

# An Arrow table or batch, a pandas or Polars data frame, a mapping of columns, or a list of records.
Rows = Any


def fields_of(encoding: Encoding) -> Fields:
    return Fields(encoding.sizes, encoding.spec.shapes, list(encoding.spec.crosses))


class Predictor:
    """An encoding and the weights that go with it."""

    def __init__(self, encoding: Encoding, model: Mapping[str, Any], weights: Path) -> None:
        self.encoding = encoding
        with torch.random.fork_rng(devices=[]):
            self.network = Network(fields_of(encoding), model)
        self.network.load_state_dict(load_file(weights), assign=True)

    @torch.inference_mode()
    def logits(self, raw: Raw, problems: "Problems | None" = None) -> torch.Tensor:
        logits: list[torch.Tensor] = []
        for rows in self.encoding.spec.slices(raw.rows):
            own = raw.sliced(rows) if rows.start or rows.stop < raw.rows else raw
            encoded = self.encoding.encode(own)
            if problems:
                problems.add(encoded, own.rows)
            edges = [*range(0, max(own.rows, 1), FORWARD_ROWS), own.rows]
            logits += map(self.network, inputs_of([list(encoded.fields.values())], edges))
        return torch.cat(logits)


class Problems:
    """What encoding had to leave out of some rows."""

    def __init__(self) -> None:
        self.rows, self.cut = 0, Counter[str]()
        self._unreadable, self._examples = Counter[str](), dict[str, str]()

    def add(self, encoded: Encoded, rows: int) -> None:
        self.rows += rows
        self.cut.update(encoded.cut)
        for name, texts in encoded.unreadable.items():
            self._unreadable[name] += len(texts)
            self._examples.setdefault(name, texts[0].as_py())

    def require_few(self, where: str) -> None:
        """As in training, so that a column of the wrong kind is refused here too."""
        for name, count in self._unreadable.items():
            require_few_unreadable(count, self.rows, self._examples[name], f"the feature {name!r} of {where}")


class Scorer(Predictor):
    def __init__(self, bundle: str | Path) -> None:
        # Resolved once, so that a champion that moves meanwhile cannot mix two bundles.
        folder = Path(bundle).resolve()
        self.manifest = Manifest.load(folder)
        try:
            super().__init__(Encoding.load(folder), self.manifest.config["model"], folder / WEIGHTS_FILE)
            served = ServedHistory.load(folder) if self.encoding.spec.histories else None
            self._history = load_records(self.encoding, served.paths(folder) if served else {})
        except (OSError, SafetensorError, pa.ArrowInvalid) as error:
            raise InputError(f"The model in {folder} is damaged: {error}") from None
        self._counted_until, self._source = served and served.counted_until, self.manifest.source
        self._time = self._source.time if self.encoding.spec.needs_time else None
        # The columns that a row must have. Others are ignored.
        self.columns = list(dict.fromkeys([*self.encoding.spec.columns, *filter(None, [self._time])]))

    def predict(self, rows: Rows) -> np.ndarray:
        """Each row's click probability."""
        problems = Problems()
        logits = self.logits(self.raw(rows), problems)
        problems.require_few("the rows to score")
        return logits.sigmoid().numpy()

    def encode(self, rows: Rows) -> pa.Table:
        """Each feature and cross, as the `features` table has it under this encoding."""
        return pa.table(self.encoding.encode(self.raw(rows)).to_arrow())

    def raw(self, rows: Rows) -> Raw:
        if isinstance(rows, Sequence):
            keys = dict.fromkeys(key for record in rows for key in record) if rows else self.columns
            rows = {key: [record.get(key) for record in rows] for key in keys}
        names = rows if isinstance(rows, Mapping) else getattr(rows, "column_names", None) or rows.columns
        spelled = {name_key(str(name)): name for name in names}
        for name in self.columns:
            if name_key(name) not in spelled:
                require_column(name, list(map(str, names)), "the rows to score")
        columns = {name: column_of(rows[spelled[name_key(name)]]) for name in self.columns}
        if len(set(map(len, columns.values()))) > 1:
            raise InputError("The columns to score differ in length.")
        return Raw(columns, self._times(as_text(columns[self._time])) if self._time else None, self._history)

    def _times(self, texts: pa.Array) -> pa.Array:
        zone, where = self._source.timezone, f"column {self._time!r} of the rows to score"
        if not len(texts):
            return pa.array([], pa.timestamp("us", "UTC"))
        # The logs may hold no time after now, but a row to score may.
        time_format = self._source.time_format or detect_time_format(texts, zone, where, AHEAD)
        times = read_times(texts, time_format, zone)
        if not (plausible := is_plausible(times, AHEAD)).all():
            raise InputError(
                f"In {where}, {texts[(~plausible).arg_max()].as_py() or ''!r} does not read as a time."
            )
        first = times.dt.convert_time_zone(zone).dt.date().min()
        if self._counted_until and isinstance(first, date) and first <= self._counted_until:
            raise InputError(
                f"The model's history features count the clicks up to {self._counted_until}, so a row of {first} "
                f"would be scored with its own outcome. It scores rows from {self._counted_until + timedelta(1)} on."
            )
        return times.to_arrow()
