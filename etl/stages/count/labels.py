"""Totalling each day's further labels, for the record of `counts`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from pathlib import Path

from clickcross.common.errors import InputError
from clickcross.common.fingerprint import fingerprint
from clickcross.common.row_groups import RowGroup
from clickcross.etl.spark.tasks import map_row_groups
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.labels import DayLabels
from clickcross.etl.storage.records import CountedLabels
from clickcross.features.encoding.labels import label_definitions
from clickcross.features.encoding.spec import Spec
from clickcross.features.stats.label_counts import LabelTotals, label_totals


def label_inputs(events: Events, spec: Spec, day: str) -> str:
    """Returns a fingerprint of what decides the day's totals, besides its rows."""
    watermark = min(events.label_watermark, events.day(day).total.newest_order + 1)
    return fingerprint(label_definitions(spec.labels, spec.null), watermark)


def count_labels(
    events: Events, spec: Spec, groups: Mapping[str, Sequence[RowGroup]]
) -> dict[str, CountedLabels]:
    """Returns the totals of each day in `groups`.

    Only mature rows count, since a label that is still to arrive would look like a fall in its rate.
    """
    readers = {day: events.labels(spec, day) for day in groups}
    by_file = {group.path: readers[day] for day in groups for group in groups[day]}
    count = partial(_label_task, by_file, range(events.label_watermark))
    results = iter(map_row_groups("Counting labels", count, list(chain(*groups.values()))))
    counted = {}
    for day in groups:
        parts = list(islice(results, len(groups[day])))
        error = next((part for part in parts if isinstance(part, str)), None)
        totals = {
            name: asdict(LabelTotals.sum(part[name] for part in parts if isinstance(part, dict)))
            for name in ([] if error else spec.labels)
        }
        counted[day] = CountedLabels(inputs=label_inputs(events, spec, day), totals=totals, error=error)
    return counted


def _label_task(
    readers: Mapping[Path, DayLabels], orders: range, group: RowGroup
) -> dict[str, LabelTotals] | str:
    """Returns each label's totals, or the error. That is stored, so that a person can skip the day."""
    reader = readers[group.path]
    try:
        return label_totals(reader.labels, reader.read(group, orders))
    except InputError as error:
        return str(error)
