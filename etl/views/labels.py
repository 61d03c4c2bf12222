"""The columns of the further labels in the views of `events`, `features` and each cross."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from clickcross.common.columns import (
    DAY,
    ENCODING,
    FILE,
    LABEL,
    label_column,
    label_counts_of,
    label_rates_of,
    match_column,
    stored_name,
)
from clickcross.etl.storage.delivery_lists import files_lacking, read_deliveries
from clickcross.etl.storage.records import CrossFile, CrossLabel, EventsRecord
from clickcross.etl.storage.table import Snapshot
from clickcross.etl.views.encodings import Encodings
from clickcross.etl.views.engine import Engine


def event_labels(engine: Engine, events: Snapshot[EventsRecord], spec: dict[str, Any]) -> dict[str, str]:
    """Returns the SQL for each further label of a spec in JSON, as the pipeline reads it: 1, 0, or NULL."""
    labels = spec.get("labels", {})
    if not labels:
        return {}
    known = list(events.record["columns"])
    present = {
        name: delivery.get("present", 0) for name, delivery in read_deliveries(events)["files"].items()
    }
    selected = {}
    for name in labels:
        lineage = [name]
        while (parent := labels[lineage[0]].get("after")) in labels:
            lineage.insert(0, parent)
        columns = {
            label: found
            for label in lineage
            if (found := match_column(labels[label].get("column") or label, known))
        }
        parser = _LabelParser(
            {label: labels[label] for label in lineage},
            spec.get("null", []),
            {label: files_lacking(known.index(column), present) for label, column in columns.items()},
        )
        stored = (engine.quoted(stored_name(column)) for column in columns.values())
        selected[label_column(name)] = engine.call(parser, pa.int8(), LABEL, FILE, *stored)
    return selected


@dataclass(frozen=True)
class _LabelParser:
    """A SQL function that gives the last of some labels, from the click, the log file and the labels' columns."""

    # Dumped, since importing pydantic would slow every query.
    labels: dict[str, Any]
    null: list[str]
    # For each label whose column is an argument, the log files that lack it.
    lacking: dict[str, list[str]]

    def __call__(self, clicks: pa.Array, files: pa.Array, *texts: pa.Array) -> pa.Array:
        from clickcross.features.encoding.labels import UNKNOWN, Label, label_columns, read_labels, rows_from

        labels = {name: Label.of_dump(dump) for name, dump in self.labels.items()}
        names = label_columns(labels)
        columns = {names[name]: column for name, column in zip(self.lacking, texts, strict=True)}
        read = read_labels(labels, columns, clicks.to_numpy(), self.null, rows_from(files, self.lacking))
        *_, values = read.values.values()
        return pa.array(values, mask=values == UNKNOWN)


def decoded_labels(engine: Engine, encodings: Encodings, encoding_ids: Collection[str]) -> dict[str, str]:
    """Returns the SQL for each further label in `features`: NULL on days that were encoded with another meaning."""
    from clickcross.features.encoding.labels import UNKNOWN, Label, common_labels

    if not (encodings.current and (labels := encodings.current.spec.labels)):
        return {}
    shared = {}
    for encoding_id in encoding_ids:
        dumps = encodings.stored_spec(encoding_id).get("labels", {})
        shared[encoding_id] = common_labels(
            labels, {name: Label.of_dump(dump) for name, dump in dumps.items()}
        )
    selected = {}
    for name in labels:
        if ids := [encoding_id for encoding_id, names in shared.items() if name in names]:
            value = engine.quoted(label_column(name))
            selected[label_column(name)] = (
                f"CASE WHEN {ENCODING} IN ({engine.literals(ids)}) AND {value} <> {UNKNOWN} THEN {value} END"
            )
    return selected


def cross_labels(
    engine: Engine, labels: Mapping[str, CrossLabel], entries: Mapping[str, CrossFile]
) -> tuple[dict[str, str], list[str]]:
    """Returns the SQL for each further label's counts and rates in a cross, and the warnings for its readers.

    They are NULL on the days that were counted without the label, or with another meaning.
    """
    selected: dict[str, str] = {}
    warnings = []
    for name, label in labels.items():
        days = sorted(day for day, entry in entries.items() if entry.get("labels", {}).get(name) != label)
        rates = label_rates_of(name, label["has_parent"])
        counts = {
            column: engine.quoted(column)
            for column in label_counts_of(name)
            if any(column in pair for pair in rates.values())
        }
        if days:
            dates = ", ".join(f"DATE {engine.literal(day)}" for day in days)
            counts = {
                column: f"CASE WHEN {DAY} NOT IN ({dates}) THEN {value} END"
                for column, value in counts.items()
            }
            warnings.append(
                f"lacks the label {name} in {len(days)} of its days. "
                f"`clickcross backfill --from {days[0]} --to {days[-1]}` counts it."
            )
        selected |= counts
        for rate, (positives, rows) in rates.items():
            selected[rate] = f"CAST({counts[positives]} AS DOUBLE) / nullif({counts[rows]}, 0)"
    return selected, warnings
