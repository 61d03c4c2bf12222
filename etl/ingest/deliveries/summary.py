"""The summary of a delivery list: what a run must know of the files that it does not touch."""

from collections import defaultdict
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from pydantic import BaseModel

from clickcross.etl.ingest.deliveries.delivery import Delivery, Provenance, Version
from clickcross.etl.ingest.deliveries.stats import RowStats, sum_digests
from clickcross.etl.storage.table import DataFile


class FileGroup(Provenance):
    """Files of the same provenance. A day's files usually make one group."""

    has_rows: bool
    is_expired: bool
    # Each file's version, by its name.
    versions: dict[str, Version]


class DaySummary(NamedTuple):
    """What the files of one list gave to one day."""

    rows: int
    newest_order: int
    # The sum of the rows' digests.
    content: int


class ListSummary(BaseModel):
    """A summary of some ingested files, which is derived from their deliveries alone."""

    groups: list[FileGroup]
    days: dict[str, DaySummary]
    # The unions of the files' `days_read`, `expired`, `rejects`, `portable_signature` and `cell_types`.
    days_read: list[str]
    expired_days: list[str]
    rejects: list[DataFile]
    signatures: list[int]
    cell_types: dict[str, int]
    # Whether `FileStats.may_share_any_day` holds for one of the files.
    may_share_any_day: bool
    # That of the last commit that brought one of the files.
    sequence: int

    @classmethod
    def of(cls, deliveries: Collection[Delivery]) -> ListSummary:
        """Summarizes these deliveries."""
        by_day = defaultdict[str, list[RowStats]](list)
        cell_types = defaultdict[str, int](int)
        for delivery in deliveries:
            for day, stats in delivery.days.items():
                by_day[day].append(stats)
        # Most files have the types of the one before.
        for types, _ in groupby(delivery.cell_types for delivery in deliveries if delivery.days):
            for column, bits in types.items():
                cell_types[column] |= bits
        return cls(
            groups=_groups_of(deliveries),
            days={day: _day_summary(parts) for day, parts in by_day.items()},
            days_read=sorted({day for delivery in deliveries for day in delivery.days_read}),
            expired_days=sorted({day for delivery in deliveries for day in delivery.expired}),
            rejects=[file for delivery in deliveries for file in delivery.rejects],
            signatures=[delivery.portable_signature for delivery in deliveries],
            cell_types=cell_types,
            may_share_any_day=any(delivery.may_share_any_day for delivery in deliveries),
            sequence=max((delivery.sequence for delivery in deliveries), default=0),
        )

    @property
    def newest_order(self) -> int:
        return max((day.newest_order for day in self.days.values()), default=0)


def _groups_of(deliveries: Collection[Delivery]) -> list[FileGroup]:
    provenance = list(Provenance.model_fields)
    groups: dict[str, FileGroup] = {}
    for delivery in deliveries:
        fields = {name: getattr(delivery, name) for name in provenance}
        fields |= {"has_rows": delivery.rows > 0, "is_expired": delivery.is_expired}
        if (key := repr(fields)) not in groups:
            groups[key] = FileGroup(**fields, versions={})
        groups[key].versions[delivery.name] = delivery.version
    return list(groups.values())


def _day_summary(parts: list[RowStats]) -> DaySummary:
    return DaySummary(
        rows=sum(stats.rows for stats in parts),
        newest_order=max(stats.newest_order for stats in parts),
        content=sum_digests(sum(stats.contents) for stats in parts),
    )
