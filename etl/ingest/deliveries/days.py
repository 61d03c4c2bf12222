"""The days of `events`: their totals, from the summaries, and their files, from the delivery lists."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from clickcross.common.fingerprint import fingerprint
from clickcross.etl.ingest.deliveries.delivery import Delivery
from clickcross.etl.ingest.deliveries.ingested_files import IngestedFiles
from clickcross.etl.ingest.deliveries.lists import DeliveryList
from clickcross.etl.ingest.deliveries.stats import RowStats, content_id_of
from clickcross.etl.ingest.deliveries.summary import DaySummary

WHOLE_DAY = 24


@dataclass(frozen=True, eq=False)
class EventsDay:
    """What one day of `events` holds, in total and from each log file.

    `rows`, `newest_order`, a stored `fingerprint`, and `rows_of` an unchanged whole day need no delivery list.
    """

    day: str
    # The lists that have rows of the day.
    lists: Sequence[DeliveryList]
    stored_fingerprint: str | None = None

    @cached_property
    def files(self) -> dict[str, RowStats]:
        """What each log file gave to the day."""
        return {delivery.name: delivery.days[self.day] for delivery in self._deliveries}

    @cached_property
    def total(self) -> RowStats:
        total = RowStats()
        for stats in self.files.values():
            total.add(stats)
        return total

    @cached_property
    def rows(self) -> int:
        return sum(summary.rows for summary in self._summaries)

    @property
    def newest_order(self) -> int:
        return max((summary.newest_order for summary in self._summaries), default=0)

    @property
    def clicks(self) -> int:
        return self.total.clicks

    @property
    def rejected(self) -> float:
        """A file's rejected rows are shared among its days, in proportion to their rows."""
        return sum(
            delivery.rejected / max(delivery.rows, 1) * delivery.days[self.day].rows
            for delivery in self._deliveries
        )

    @cached_property
    def fingerprint(self) -> str:
        return self.stored_fingerprint or fingerprint(
            [(name, stats.digest) for name, stats in self.files.items()]
        )

    def content_ids(self, before_hour: int = WHOLE_DAY) -> list[str]:
        """Returns a content id for each file's rows before this hour. The files' names play no part in it."""
        return sorted(stats.content_id(before_hour) for stats in self.files.values())

    def rows_of(self, content_ids: Collection[str]) -> int | None:
        """Returns how many rows these earlier content ids stand for, or None if some of those rows are gone."""
        hour = int(next(iter(content_ids), f"@{WHOLE_DAY}").partition("@")[2])
        # Compacting a source table moves the same rows to other files, so only the sum agrees.
        together = content_id_of((int(content_id[:16], 16) for content_id in content_ids), hour)
        if together == content_id_of((summary.content for summary in self._summaries), WHOLE_DAY):
            return self.rows
        if together == self.total.content_id(hour):
            return sum(self.total.hours[:hour])
        absorbed = [stats for delivery in self._deliveries for stats in delivery.absorbed.get(self.day, [])]
        rows = {
            stats.content_id(hour): sum(stats.hours[:hour]) for stats in [*self.files.values(), *absorbed]
        }
        return (
            sum(rows[content_id] for content_id in content_ids) if rows.keys() >= set(content_ids) else None
        )

    @property
    def _summaries(self) -> list[DaySummary]:
        return [deliveries.summary.days[self.day] for deliveries in self.lists]

    @cached_property
    def _deliveries(self) -> list[Delivery]:
        found = [delivery for deliveries in self.lists for delivery in deliveries.by_day[self.day]]
        return sorted(found, key=lambda delivery: delivery.name)


NO_ROWS = EventsDay("", [])


def days_of(files: IngestedFiles) -> dict[str, EventsDay]:
    """Returns every day that has rows, oldest first."""
    lists = defaultdict[str, list[DeliveryList]](list)
    for deliveries in files.lists():
        for day in deliveries.summary.days:
            lists[day].append(deliveries)
    return {day: EventsDay(day, lists[day], files.fingerprints.get(day)) for day in sorted(lists)}
