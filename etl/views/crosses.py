"""The view of one cross, over `cross_stats`."""

from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from clickcross.common.columns import DAY, distinct_names
from clickcross.etl.storage.records import CrossFile, CrossLayout, CrossStatsRecord
from clickcross.etl.storage.table import Snapshot
from clickcross.etl.views.encodings import Encodings
from clickcross.etl.views.engine import Engine, View
from clickcross.etl.views.events import CASTS
from clickcross.etl.views.labels import cross_labels

if TYPE_CHECKING:
    from clickcross.features.parsing.column_types import ColumnType

FIXED_COLUMNS = [DAY, "impressions", "clicks", "hash_bucket"]
TAIL = "(tail)"


def cross_view(
    engine: Engine,
    encodings: Encodings,
    stats: Snapshot[CrossStatsRecord],
    name: str,
    entries: dict[str, CrossFile],
) -> View:
    """Returns the view of the cross `name` over the days in `entries`, with a typed column for each member."""
    members = stats.record["crosses"][name]
    layout, types = _layout_and_types(encodings, stats, name, entries)
    # Counts under other bucket boundaries cannot be mapped exactly, so those days show the member as the tail.
    stale_days = sorted(
        day for day in entries if layout["fitted"] and entries[day]["ranges"] != layout["ranges"]
    )
    label_columns, label_warnings = cross_labels(engine, stats.record.get("labels", {}), entries)
    texts = []
    columns = {DAY: DAY}
    for index, (member, column) in enumerate(
        zip(members, distinct_names(members, [*FIXED_COLUMNS, *label_columns]), strict=True)
    ):
        text = value = f"value_{index + 1}"
        if values := layout["ordered"].get(member):
            known = f"{text} IN ({engine.literals(values)})"
            if stale_days and member in layout["fitted"]:
                known += (
                    f" AND {DAY} NOT IN ({', '.join(f'DATE {engine.literal(day)}' for day in stale_days)})"
                )
            text = f"CASE WHEN {known} THEN {text} ELSE {engine.literal(TAIL)} END"
            value = engine.ordered(text, [*values, TAIL])
        elif (kinds := {day_types[index] for day_types in types} - {None}) in ({"integer"}, {"boolean"}):
            value = CASTS[str(kinds.pop())].format(text)
        texts.append(text)
        columns[column] = value
    hash_bucket = engine.call(partial(_hash_buckets, encodings, name, members), pa.int64(), *texts)
    columns |= {"impressions": "impressions", "clicks": "clicks", "hash_bucket": hash_bucket, **label_columns}
    warnings = []
    if stale_days:
        first, last = stale_days[0], stale_days[-1]
        warnings.append(
            f"shows {' and '.join(layout['fitted'])} as {TAIL} in {len(stale_days)} of its days, from {first} to "
            f"{last}, which were counted under other boundaries. "
            f"`clickcross backfill --from {first} --to {last}` counts them again."
        )
    return View(stats, [entry["file"] for entry in entries.values()], columns, warnings + label_warnings)


def _layout_and_types(
    encodings: Encodings, stats: Snapshot[CrossStatsRecord], name: str, entries: dict[str, CrossFile]
) -> tuple[CrossLayout, list[list[ColumnType | None]]]:
    """Returns the cross's layout and each day's member types. Format 1 recorded neither, so they are inferred."""
    if name in stats.record["layouts"]:
        return stats.record["layouts"][name], [entry["types"] for entry in entries.values()]
    from clickcross.etl.stages.cross_stats import layout_of, stored_types

    members = stats.record["crosses"][name]
    encoding = encodings.current
    layout: CrossLayout = {"ranges": "", "ordered": {}, "fitted": []}
    if encoding and name in encoding.spec.crosses and encoding.spec.crosses[name].of == members:
        layout = layout_of(encoding, members)
    return layout, [stored_types(stats.table, entry) for entry in entries.values()]


def _hash_buckets(encodings: Encodings, name: str, members: list[str], *values: pa.Array) -> pa.Array:
    encoding = encodings.current
    if encoding is None or (cross := encoding.spec.crosses.get(name)) is None or cross.of != members:
        return pa.nulls(len(values[0]), pa.int64())
    hashes, known = encoding.cell_hashes(name, values)
    return pa.array((hashes % cross.buckets).astype("int64"), mask=~known)
