"""Which features of which days are due to be counted, and what the counts say of each day."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from clickcross.etl.stages.count.features import CountedFeature, counted_features
from clickcross.etl.stages.count.files import FILE_SCHEMA, read_summaries
from clickcross.etl.stages.count.labels import count_labels, label_inputs
from clickcross.etl.stages.count.tasks import CountWork, count_days
from clickcross.etl.stages.events import Events
from clickcross.etl.stages.incremental import IncrementalStage, StageOutput, StagePlan
from clickcross.etl.storage.records import CountedDay, CountedLabels
from clickcross.etl.storage.warehouse import Warehouse
from clickcross.features.encoding.spec import Spec
from clickcross.features.stats.counts import UNREADABLE
from clickcross.features.stats.day_health import ColumnSummary, shows_leaks
from clickcross.features.stats.label_counts import LabelTotals
from clickcross.features.stats.list_faults import misreading_in

log = logging.getLogger(__name__)


class CountStage(IncrementalStage[CountedDay]):
    """Builds `counts`. A new feature is counted on its own, beside the counts that a day has already.

    Args:
        only: The features to count; by default all, and the further labels too.
    """

    def __init__(self, warehouse: Warehouse, events: Events, spec: Spec, only: Iterable[str] = ()) -> None:
        super().__init__(warehouse.counts, events)
        self._spec = spec
        self._warehouse = warehouse
        self._labels = [] if only else list(spec.labels)
        # The day checks ask for each day's summaries many times.
        self._read_summaries = cache(read_summaries)
        # The values of these change with earlier days, and with those days' checks, which read `counts`.
        uncounted = spec.from_log_sequences
        self._names = [
            name for name in only or spec.features if spec.features[name].counted_as and name not in uncounted
        ]

    def apply(self, plan: StagePlan) -> list[str]:
        days = super().apply(plan)
        for name in self._names if days else ():
            if self._spec.features[name].expected.is_whole_cell:
                self._warn_of_unreadable(name, days)
            elif name in self._spec.sequences and (advice := misreading_in(self._counts_of(name, days[-1:]))):
                log.warning("%s: %s.", name, advice)
        return days

    def _counts_of(self, name: str, days: list[str]) -> Iterator[pa.Table]:
        return self._features[name].read_counts(chain(*self._snapshot.paths(days).values()))

    def _warn_of_unreadable(self, name: str, days: list[str]) -> None:
        """A day check could only say that these vectors or lists are missing, not why."""
        faults = Counter[str]()
        for counts in self._counts_of(name, days):
            for row in counts.filter(pc.starts_with(counts["value"], UNREADABLE)).to_pylist():
                faults[row["value"].removeprefix(UNREADABLE)] += row["impressions"]
        for example, _ in faults.most_common(1):
            message = "%s: %s values are not %s, such as %r. They count as missing."
            log.warning(
                message, name, f"{faults.total():,}", self._spec.features[name].expected.values, example
            )

    def summaries(self, days: Iterable[str]) -> dict[str, dict[str, ColumnSummary]]:
        """Returns the summary of each feature that is counted, by day and feature."""
        summaries = {}
        for day, paths in self._snapshot.paths(days).items():
            stored = self._read_summaries(tuple(paths)) if paths and not self._why_invalid(day) else {}
            summaries[day] = {name: stored[key] for name, key in self._keys.items() if key in stored}
        return summaries

    def label_totals(self, day: str) -> dict[str, LabelTotals]:
        """Returns each further label's totals in the day's mature rows; none unless they are counted."""
        counted = self._counted_labels(day)
        return {name: LabelTotals(**totals) for name, totals in counted["totals"].items()} if counted else {}

    def label_error(self, day: str) -> str | None:
        """Returns why the day's further labels could not be counted, if one of them is not binary."""
        counted = self._counted_labels(day)
        return counted["error"] if counted else None

    def leaks(self, days: Sequence[str]) -> dict[str, str]:
        """Returns the features that leak the label in these days, each with its newest evidence."""
        evidence = defaultdict[str, dict[str, str]](dict)
        for day, summaries in self.summaries(days).items():
            for name, summary in summaries.items():
                if summary.leak:
                    evidence[name][day] = summary.leak
        events = {day: self._events.day(day) for day in days}
        total_rows = sum(day.rows for day in events.values())
        # One day suffices if it is large. Small days must add up to half of the rows.
        return {
            name: f"on {max(by_day)}, {by_day[max(by_day)]}"
            for name, by_day in evidence.items()
            if any(shows_leaks(events[day].rows, events[day].clicks) for day in by_day)
            or 2 * sum(events[day].rows for day in by_day) >= total_rows
        }

    @cached_property
    def _features(self) -> dict[str, CountedFeature]:
        return counted_features(self._events, self._spec, self._names)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {name: str(counted.key) for name, counted in self._features.items()}

    def _why_outdated(self, day: str) -> str | None:
        missing = [name for name, key in self._keys.items() if key not in self._built[day]["counted"]]
        if not self._counted_labels(day):
            missing += self._labels
        return f"{', '.join(missing)} not counted yet" if missing else None

    def _counted_labels(self, day: str) -> CountedLabels | None:
        """Returns the day's stored totals, if they are up to date."""
        if not self._labels or day not in self._built or self._why_invalid(day):
            return None
        counted = self._built[day].get("labels")
        is_current = counted and counted["inputs"] == label_inputs(self._events, self._spec, day)
        return counted if is_current else None

    def _build(self, days: list[str], plan: StagePlan) -> StageOutput[CountedDay]:
        redone = [day for day in days if plan.force or day not in self._built or self._why_invalid(day)]
        entries: dict[str, CountedDay] = {}
        work = []
        by_day = self._events.row_groups(days)
        for day, groups in by_day.items():
            self._events.require_one_decimal_mark(day, self._spec.comma_columns)
            done = [] if day in redone else self._built[day]["counted"]
            missing = {key: self._features[name] for name, key in self._keys.items() if key not in done}
            entries[day] = {"events": self._events.days[day].fingerprint, "counted": [*done, *missing]}
            if day not in redone and "labels" in self._built[day]:
                entries[day]["labels"] = self._built[day]["labels"]
            work.append(CountWork(day, groups, list(missing.values())))
        with self._warehouse.scratch() as scratch:
            written = count_days(self._table, scratch, work)
        due = {
            day: by_day[day]
            for day in days
            if self._labels and (day in redone or not self._counted_labels(day))
        }
        for day, counted in count_labels(self._events, self._spec, due).items():
            entries[day]["labels"] = counted
        return StageOutput(FILE_SCHEMA, written, self._files_of(redone), entries)
