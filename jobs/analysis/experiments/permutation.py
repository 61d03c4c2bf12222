"""Scoring rows with one field at a time shuffled among them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from clickcross.common import progress
from clickcross.common.columns import name_key
from clickcross.etl.stages.events import LabelledRows
from clickcross.features import ragged
from clickcross.features.encoding.encoded import Field, joined_field
from clickcross.features.encoding.encoding import Encoding
from clickcross.features.encoding.history_table import load_history_tables
from clickcross.features.encoding.rows import RawRows
from clickcross.features.encoding.spec import Spec
from clickcross.serving.predictor import Predictor

PROGRESS_TITLE = "Permuting the fields"


def derived_fields(spec: Spec) -> dict[str, list[str]]:
    """Returns each source feature, with the fields that are derived from it, directly or not.

    Of several features that read the same column, the first is the source of the others.
    """
    first_reader: dict[str, str] = {}
    parents = {}
    for name in spec.fields:
        columns = spec.features[name].columns(name) if name in spec.features else []
        readers = [first_reader.setdefault(name_key(column), name) for column in columns]
        parents[name] = {*spec.members_of(name), *readers} - {name}

    def ancestors(name: str) -> set[str]:
        return parents[name].union(*map(ancestors, parents[name]))

    lineage = {name: ancestors(name) for name in spec.fields}
    return {
        source: [name for name in spec.fields if source in lineage[name]]
        for source in spec.features
        if not parents[source]
    }


def permuted_logits(
    model: Predictor,
    parts: Sequence[LabelledRows],
    history: Mapping[str, Mapping[str, Path]],
    rng: np.random.Generator,
) -> dict[str, torch.Tensor]:
    """Returns for each field the rows' logits when each row takes that field from another row.

    A source feature is permuted in the raw rows, and what is derived from it is encoded again. Any other field is
    permuted alone. `history` has each day's history tables.
    """
    spec = model.encoding.spec
    logits = {name: torch.empty(sum(len(part.labels) for part in parts)) for name in spec.fields}
    # A column may hold lists on one day and text on another, and such rows cannot exchange values.
    alike = defaultdict(list)
    start = 0
    for part in parts:
        types = tuple(column.type for column in part.raw.columns.values())
        alike[types, tuple(part.raw.typed)].append((part, np.arange(start, start + len(part.labels))))
        start += len(part.labels)
    for group in alike.values():
        rows = np.concatenate([positions for _, positions in group])
        donors = rng.permutation(len(rows))
        for name, positions, found in _permuted(model, [part for part, _ in group], history, donors):
            logits[name][rows[positions]] = found
    progress.report(PROGRESS_TITLE, 1, 1)
    return logits


def _permuted(
    model: Predictor,
    parts: Sequence[LabelledRows],
    history: Mapping[str, Mapping[str, Path]],
    donors: np.ndarray,
) -> Iterator[tuple[str, slice, torch.Tensor]]:
    """Yields a field, some rows, and their logits when row i takes that field from row `donors[i]`."""
    encoding = model.encoding
    spec = encoding.spec
    sources = {name: derived for name, derived in derived_fields(spec).items() if derived}
    whole = parts[0].raw._replace(
        columns={name: pa.concat_arrays([part.raw.columns[name] for part in parts]) for name in spec.columns},
        times=pa.concat_arrays([part.raw.times for part in parts]),
        orders=np.concatenate([part.orders for part in parts]),
    )
    encoded = []
    done = 0
    rows = slice(0, 0)
    # Rows keep the history tables of their own day, and only one day's are in memory at a time.
    for paths, of_day in groupby(parts, lambda part: history[part.day]):
        rows = slice(rows.stop, rows.stop + sum(len(part.labels) for part in of_day))
        raw = whole.sliced(rows)._replace(history=load_history_tables(encoding, paths))
        donated = whole.sliced(donors[rows])
        encoded.append(intact := _encode(encoding, raw))
        for name, derived in sources.items():
            read = {
                name_key(column)
                for field in _with_side_lists(spec, name)
                for column in spec.columns_of(field)
            }
            columns = {key: column for key, column in donated.columns.items() if name_key(key) in read}
            times = donated.times if spec.features[name].needs_time else raw.times
            permuted = _encode(encoding, raw._replace(columns={**raw.columns, **columns}, times=times))
            changed = {field: permuted[field] for field in (name, *derived)}
            yield name, rows, model.logits_of(intact | changed)
            progress.report(PROGRESS_TITLE, done := done + raw.rows, len(spec.fields) * whole.rows)
    intact = _concatenate(encoded)
    for name in spec.fields:
        if name not in sources:
            yield name, slice(None), model.logits_of(intact | _donated(spec, intact, name, donors))
            progress.report(PROGRESS_TITLE, done := done + whole.rows, len(spec.fields) * whole.rows)


def _with_side_lists(spec: Spec, name: str) -> list[str]:
    return [name, *spec.sequences.get(name, ())]


def _donated(spec: Spec, fields: Mapping[str, Field], name: str, donors: np.ndarray) -> dict[str, Field]:
    """Returns one field as the donors have it. A sequence's lists stay aligned."""
    if isinstance(bag := fields[name], ragged.Bag) and any(
        name in sides for sides in spec.sequences.values()
    ):
        # The donor's items are cut or repeated to the row's own length.
        donor = donors[ragged.rows_of(bag.offsets)]
        items = bag.offsets[donor] + ragged.positions_of(bag.offsets) % np.diff(bag.offsets)[donor]
        return {name: bag._replace(ids=bag.ids[items])}
    return {field: fields[field].take(donors) for field in _with_side_lists(spec, name)}


def _encode(encoding: Encoding, raw: RawRows) -> dict[str, Field]:
    return _concatenate([encoding.encode(rows).fields for rows in encoding.in_slices(raw)])


def _concatenate(parts: Sequence[Mapping[str, Field]]) -> dict[str, Field]:
    return {name: joined_field([part[name] for part in parts]) for name in parts[0]}
