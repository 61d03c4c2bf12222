"""The record of `events` as a whole: reading it, drafting the next one, and committing that."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import cast

import pyarrow as pa
from pydantic import BaseModel, Field

from clickcross.common.columns import name_key
from clickcross.common.paths import remove
from clickcross.etl.ingest.deliveries.days import EventsDay, days_of
from clickcross.etl.ingest.deliveries.delivery import Delivery, Hold
from clickcross.etl.ingest.deliveries.ingested_files import IngestedFiles
from clickcross.etl.ingest.deliveries.lists import ListContent, open_lists, store_lists, store_retracted
from clickcross.etl.storage.delivery_lists import unlisted_delivery_lists
from clickcross.etl.storage.records import EventsRecord
from clickcross.etl.storage.table import DataFile, Snapshot
from clickcross.features.parsing.column_types import ColumnType, column_type


class Expiry(BaseModel):
    """The first day that `gc` has kept, and the retention in days that it applied."""

    first: str
    days: int


class Deliveries(BaseModel, arbitrary_types_allowed=True):
    """The record of `events`: its ingested, retracted and held files, each by name."""

    files: IngestedFiles = Field(default_factory=IngestedFiles)
    retracted: dict[str, Delivery] = {}
    holds: dict[str, Hold] = {}
    # Each source column as first spelled, with its Arrow type.
    columns: dict[str, str] = {}
    # The types of value in the rows of format 1, whose deliveries do not say.
    cell_types: dict[str, int] = {}
    # For readers that have no config.
    timezone: str = "UTC"
    # How many commits ingest has made.
    sequence: int = 0
    expiry: Expiry | None = None
    # The types in which the SQL step saw the newest logs, from `schema_as_text`.
    query_schema: str | None = None

    @classmethod
    def of(cls, events: Snapshot[EventsRecord]) -> Deliveries:
        """Reads the deliveries of this version of `events`. Readers share them, so change only a copy."""
        if isinstance(events.record["files"], dict):
            files = IngestedFiles(ListContent.model_validate(events.record).files)
            return cls.model_validate({**events.record, "files": files})
        lists, retracted = open_lists(events)
        files = IngestedFiles({}, lists, events.record["days"])
        return cls.model_validate({**events.record, "files": files, "retracted": retracted})

    def draft(self) -> Deliveries:
        """Returns a copy whose entries may be replaced or removed, and whose holds may be changed.

        It shares the deliveries, since copying all would take seconds in an old warehouse. See `editable`.
        """
        holds = {name: hold.model_copy(deep=True) for name, hold in self.holds.items()}
        return self.model_copy(
            update={"files": self.files.copy(), "retracted": dict(self.retracted), "holds": holds}
        )

    def editable(self, name: str, is_retracted: bool = False) -> Delivery:
        """Replaces a delivery of a `draft` with a copy that may be changed, and returns that."""
        entries = self.retracted if is_retracted else self.files
        entries[name] = entries[name].model_copy(deep=True)
        return entries[name]

    def commit(
        self, events: Snapshot[EventsRecord], schema: pa.Schema, add: Sequence[DataFile], drop: Iterable[str]
    ) -> None:
        """Commits data files to `events`, with these deliveries as its record."""
        summaries = store_lists(events, self.files.stored_lists, self.files.unstored.values())
        derived = {
            "days": {name: day.fingerprint for name, day in self.days().items()},
            "types": self._column_types(),
            "files": [*summaries, *([store_retracted(events, self.retracted)] if self.retracted else [])],
            "summaries": summaries,
        }
        record = cast(EventsRecord, self.model_dump(mode="json", exclude={"files", "retracted"}) | derived)
        events.table.commit(schema, add, drop, record)
        # The previous version's lists stay, for a reader that opened the table just before the commit.
        for path in unlisted_delivery_lists(events.table, [record, events.record]):
            remove(path)

    def days(self) -> dict[str, EventsDay]:
        """Returns every day that has rows, oldest first."""
        return days_of(self.files)

    def columns_in(self, mask: int) -> list[str]:
        """Returns the columns of a mask, whose lowest bit is the first column."""
        return [name for index, name in enumerate(self.columns) if mask >> index & 1]

    def column_mask(self, columns: Iterable[str]) -> int:
        """Returns the mask of these columns."""
        keys = set(map(name_key, columns))
        return sum(1 << index for index, name in enumerate(self.columns) if name_key(name) in keys)

    def open_holds(self) -> dict[str, Hold]:
        """Returns the held files about which no user has decided."""
        return {name: hold for name, hold in self.holds.items() if hold.decision is None}

    def is_accepted(self, delivery: Delivery) -> bool:
        """Returns whether this version of a file was held, and a user has let it in."""
        hold = self.holds.get(delivery.name)
        return hold is not None and hold.accepts(delivery.version)

    def first_retained_day(self, retention: int | None) -> date:
        """Returns the day before which new rows count as expired. A longer retention, or none, lifts the limit."""
        if self.expiry and retention and retention <= self.expiry.days:
            return date.fromisoformat(self.expiry.first)
        return date.min

    def expired_days(self) -> set[str]:
        """Returns the days that had rows past the retention."""
        return {day for summary in self.files.summaries() for day in summary.expired_days}

    def key_files(self, names: Iterable[str] | None = None) -> set[str]:
        """Returns the row key files of the retracted files and of these ingested ones; by default, of all."""
        ingested = self.files.values() if names is None else filter(None, map(self.files.get, names))
        return {file.path for delivery in [*ingested, *self.retracted.values()] for file in delivery.keys}

    def _column_types(self) -> dict[str, ColumnType]:
        bits = dict.fromkeys(self.columns, 0) | self.cell_types
        for summary in self.files.summaries():
            for name, found in summary.cell_types.items():
                bits[name] |= found
        return {name: column_type(found) for name, found in bits.items()}
